"""Programs as people write them, without this package and with it, in milliseconds that include the host's time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import contest
import report
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from transformers.models.qwen2_5_vl import configuration_qwen2_5_vl, modeling_qwen2_5_vl

import compiled_attn.transformers  # noqa: F401
from compiled_attn.diagnostics import timing

Ways = dict[str, Callable[[], Any]]


def randn(*shape: int, scale: float = 1) -> Tensor:
    return (torch.randn(shape, device="cuda", dtype=torch.bfloat16) * scale).requires_grad_()


def trained(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Ways:
    def step(compiled: Callable[..., Tensor]) -> Any:
        out = compiled(*inputs)
        return torch.autograd.grad(out, inputs, out.detach())

    return {way: functools.partial(step, contest.compiled(function, way == "with")) for way in ("without", "with")}


def blocks(batch: int, length: int, heads: int, dim: int, is_causal: bool) -> Ways:
    width = heads * dim
    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)] * 4

    def model(x: Tensor, *weights: Tensor) -> Tensor:
        for qkv, out, up, down in zip(*[iter(weights)] * 4, strict=True):
            q, k, v = (F.rms_norm(x, (width,)) @ qkv).unflatten(-1, (3, heads, dim)).permute(2, 0, 3, 1, 4)
            x = x + F.scaled_dot_product_attention(q, k, v, is_causal=is_causal).transpose(1, 2).flatten(2) @ out
            x = x + F.gelu(F.rms_norm(x, (width,)) @ up) @ down
        return x

    return trained(model, [randn(batch, length, width), *(randn(*shape, scale=shape[0] ** -0.5) for shape in shapes)])


def vision_tower() -> Ways:
    def run_with(attention: str) -> Callable[[], Any]:
        config = configuration_qwen2_5_vl.Qwen2_5_VLVisionConfig(depth=4, hidden_size=1280, fullatt_block_indexes=[3])
        kind = modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel
        tower = kind._from_config(config, attn_implementation=attention, dtype=torch.bfloat16).cuda().eval()
        return torch.no_grad()(lambda: tower(patches, grid))

    patches, grid = randn(96 * 96, 1176), torch.tensor([[1, 96, 96]], device="cuda")
    return {"without": run_with("sdpa"), "with": run_with("compiled_attn")}


def programs() -> Iterator[tuple[str, Ways]]:
    yield "SDPA blocks, 12 x 1,024", blocks(12, 1024, 12, 64, is_causal=True)
    yield "SDPA blocks, 16,384", blocks(1, 16384, 16, 128, is_causal=True)
    yield "SDPA blocks, 32,768", blocks(1, 32768, 12, 128, is_causal=False)

    starts = torch.arange(9, dtype=torch.int32, device="cuda") * 4096

    def packed(*inputs: Tensor) -> Any:
        return varlen_attn(*inputs, starts, starts, 4096, 4096, window_size=(-1, 0))

    yield "varlen_attn", trained(packed, [randn(32768, 16, 128) for _ in range(3)])

    inputs = contest.random_inputs(8, 2048, *[(16, 64)] * 3, (16, 32), (1, 32), dtype=torch.bfloat16)
    padding = torch.arange(2048, device="cuda") >= torch.randint(1024, 2048, (8, 1, 1, 1), device="cuda")

    def masked_twice(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (q @ k.mT / 8).masked_fill(padding, -torch.inf).softmax(-1).masked_fill(padding, 0) @ v

    def two_products(q: Tensor, k: Tensor, v: Tensor, rotary_q: Tensor, rotary_k: Tensor) -> Tensor:
        return ((q @ k.mT + rotary_q @ rotary_k.mT) / 10).softmax(-1) @ v

    yield "a mask before and after the softmax", trained(masked_twice, inputs[:3])
    yield "a sum of two products", trained(two_products, inputs)
    yield "vision tower", vision_tower()


def measure(name: str, ways: Ways) -> dict[str, Any]:
    for call in ways.values():
        call()
    times = timing.milliseconds(ways)
    return {"program": name} | times | {"gain": times["without"] / times["with"]}


if __name__ == "__main__":
    options = report.parser_for("programs", __doc__).parse_args()
    report.write([measure(*program) for program in programs()], options.out)
