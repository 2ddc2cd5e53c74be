"""Where several blocks share out a key head's queries, each leaves a partial sum of that head's gradient."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from compiled_attn.problem.layout import Layout
from compiled_attn.runtime.launch import HostCall, Program


def add_partial(program: Program, gradient: Layout, shares: int) -> Layout:
    """It has so many heads for each of the gradient's."""
    *leading, heads, keys, width = gradient.shape
    layout = Layout.packed(gradient.dtype, (*leading, heads * shares, keys, width))
    return program.allocate(f"partial_{gradient.variable}", layout)


def add_totals(program: Program, partials: Iterable[Layout | None], gradients: Iterable[Layout | None]) -> None:
    program.steps += [HostCall(_sum_shares, pair) for pair in zip(partials, gradients, strict=True) if pair[0]]


def _sum_shares(partial: torch.Tensor, total: torch.Tensor) -> None:
    torch.sum(partial.unflatten(-3, (total.shape[-3], -1)), -3, out=total)
