"""Masks, biases and short sequences, forward plus backward, in milliseconds, beside SDPA and FlexAttention.

We and SDPA read a dense mask in every call. FlexAttention's block mask is built outside its time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import contest
import report
import torch
import torch.nn.functional as F
from contest import OURS, Attend
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

LENGTH = 4096


class Workload(NamedTuple):
    name: str
    inputs: list[Tensor]
    options: dict[str, Any]  # of `flash`
    peers: dict[str, Attend]


def inputs(batch: int, heads: int, length: int, dim: int, dtype: torch.dtype = torch.bfloat16) -> list[Tensor]:
    return contest.random_inputs(batch, length, *[(heads, dim)] * 3, dtype=dtype)


def sdpa(**options: Any) -> dict[str, Attend]:
    return {"SDPA": functools.partial(F.scaled_dot_product_attention, **options)}


def flex(**options: Any) -> dict[str, Attend]:
    return {"Flex": contest.compiled(functools.partial(flex_attention, **options), is_fused=False)}


def masked() -> Iterator[Workload]:
    long = inputs(4, 16, LENGTH, 128)
    lengths, i = torch.tensor([4096, 3000, 2048, 1000], device="cuda"), torch.arange(LENGTH, device="cuda")
    rules: dict[str, Callable[..., Tensor]] = {
        "causal and padding": lambda b, h, m, n: (m >= n) & (n < lengths[b]),
        "window of 1,024": lambda b, h, m, n: (m >= n) & (m - n < 1024),
        "documents of 700": lambda b, h, m, n: (m >= n) & (m // 700 == n // 700),
    }
    for name, rule in rules.items():
        mask = rule(i[:4, None, None, None], 0, i[:, None], i).expand(4, 1, -1, -1).contiguous()
        peers = sdpa(attn_mask=mask) | flex(block_mask=create_block_mask(rule, 4, None, LENGTH, LENGTH))
        yield Workload(name, long, {"attn_mask": mask}, peers)
    causal = create_block_mask(lambda b, h, m, n: m >= n, None, None, LENGTH, LENGTH)
    capped = flex(block_mask=causal, score_mod=lambda score, *_: 50 * torch.tanh(score / 50))
    yield Workload("causal softcap", long, {"is_causal": True, "softcap": 50.0}, capped)
    dropout = {"is_causal": True, "dropout_p": 0.1}
    yield Workload("causal dropout", long, dropout, sdpa(**dropout))


def short() -> Iterator[Workload]:
    bias = torch.randn(1, 12, 1024, 1024, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    peers = sdpa(attn_mask=bias) | flex(score_mod=lambda score, b, h, m, n: score + bias[0, h, m, n])
    yield Workload("T5 bias with gradient", inputs(16, 12, 1024, 64), {"bias": bias}, peers)

    pair = torch.randn(1, 4, 384, 384, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    keep = torch.rand(384, 1, 1, 384, device="cuda") > 0.1
    peers = {"SDPA": lambda *qkv: F.scaled_dot_product_attention(*qkv, pair.masked_fill(~keep, -1e9))}
    yield Workload("pair bias and key mask", inputs(384, 4, 384, 32), {"bias": pair, "attn_mask": keep}, peers)
    yield Workload("ViT, 197 tokens", inputs(256, 12, 197, 64), {}, sdpa())
    yield Workload("float32", inputs(8, 12, 1024, 64, torch.float32), {}, sdpa())


def measure(workload: Workload) -> dict[str, Any]:
    name, tensors, options, peers = workload
    contenders = {OURS: contest.ours(**options), "its Triton kernel": contest.ours("triton", **options), **peers}
    biases = [options["bias"]] if "bias" in options else []
    forward, backward = contest.run(contenders, tensors, biases, is_random="dropout_p" in options)
    totals = {contender: forward[contender] + backward[contender] for contender in forward}
    return {"workload": name} | totals | {"over the best peer": min(map(totals.__getitem__, peers)) / totals[OURS]}


if __name__ == "__main__":
    options = report.parser_for("variants", __doc__).parse_args()
    torch._functorch.config.donated_buffer = False  # each backward runs many times
    report.write([measure(workload) for group in (masked, short) for workload in group()], options.out)
