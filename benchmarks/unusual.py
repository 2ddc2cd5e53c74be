"""Sparse, wide and lopsided calls beside their peers: forward plus backward in milliseconds, with the host's time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import contest
import report
import torch
import torch.nn.functional as F
from contest import OURS, Attend
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import compiled_attn
from compiled_attn.diagnostics import timing

Steps = dict[str, Callable[[], Any]]


def inputs_for(batch: int, heads: int, dim: int, queries: int, keys: int) -> list[Tensor]:
    return [contest.random_inputs(batch, n, (heads, dim), dtype=torch.bfloat16)[0] for n in (queries, keys, keys)]


def steps(functions: Mapping[str, Attend], inputs: Sequence[Tensor]) -> Steps:
    def step(attend: Attend) -> Any:
        return torch.autograd.grad(attend(*inputs), inputs, inputs[0].detach())

    return {name: functools.partial(step, attend) for name, attend in functions.items()}


def sparse(
    is_visible: Callable[[Tensor, Tensor], Tensor], heads: int, dim: int, length: int, peer: bool = True
) -> Steps:
    def written_out(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        i = torch.arange(length, device="cuda")
        return (q @ k.mT * dim**-0.5).masked_fill(~is_visible(i[:, None], i), -torch.inf).softmax(-1) @ v

    functions = {OURS: contest.compiled(written_out, is_fused=True)}
    if peer:
        # Compiling it saves memory, but takes minutes for the neighbours.
        create = create_block_mask if length <= 16384 else torch.compile(create_block_mask)
        blocks = create(lambda b, h, i, j: is_visible(i, j), None, None, length, length)
        functions["peer"] = contest.compiled(functools.partial(flex_attention, block_mask=blocks), is_fused=False)
    return steps(functions, inputs_for(1, heads, dim, length, length))


def beside_sdpa(*inputs: Tensor, **options: Any) -> Steps:
    functions = {OURS: compiled_attn.flash, "peer": F.scaled_dot_product_attention}
    return steps({name: functools.partial(attend, **options) for name, attend in functions.items()}, inputs)


def are_neighbours(i: Tensor, j: Tensor) -> Tensor:
    rows, columns = (i // 128).clamp(8, 119) - j // 128, (i % 128).clamp(8, 119) - j % 128
    return (rows.abs() <= 8) & (columns.abs() <= 8)


def within(document: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda i, j: (j <= i) & (document[i] == document[j])


def calls() -> Iterator[tuple[str, Steps]]:
    yield "neighbours", sparse(are_neighbours, 16, 64, 16384)
    chosen = (torch.rand(256, 256, device="cuda") < 0.1) | torch.eye(256, device="cuda", dtype=torch.bool)
    yield "a tenth of the blocks", sparse(lambda i, j: chosen[i // 128, j // 128], 12, 128, 32768)
    yield "documents", sparse(within((torch.rand(131072, device="cuda") < 1 / 1500).cumsum(0)), 4, 128, 131072)
    for length in (10**5, 10**6):
        is_visible = within(torch.arange(length, device="cuda") // 1500)
        yield f"documents in {length:,}", sparse(is_visible, 4, 128, length, peer=False)
    yield "head dim 512", beside_sdpa(*inputs_for(1, 1, 512, 16384, 16384))
    yield "head dim 512, causal", beside_sdpa(*inputs_for(1, 16, 512, 4096, 4096), is_causal=True)
    yield "4,096 on 77", beside_sdpa(*inputs_for(16, 16, 64, 4096, 77))
    yield "64 on 16,384", beside_sdpa(*inputs_for(4, 8, 64, 64, 16384))
    yield "16 tokens", beside_sdpa(*inputs_for(8192, 8, 64, 16, 16))
    bias = torch.randn(1, 4, 49, 49, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    yield "windows of 49", beside_sdpa(*inputs_for(8192, 4, 32, 49, 49), bias)


def measure(name: str, ways: Steps) -> dict[str, Any]:
    for step in ways.values():
        step()
    times, before = timing.milliseconds(ways), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    ways[OURS]()
    row = {"call": name} | times | {"our MiB": (torch.cuda.max_memory_allocated() - before) / 2**20}
    return row | ({"gain": times["peer"] / times[OURS]} if "peer" in times else {})


if __name__ == "__main__":
    options = report.parser_for("unusual", __doc__).parse_args()
    torch.manual_seed(0)
    report.write([measure(*call) for call in calls()], options.out)
