"""Where several blocks share out a key head's queries, each leaves a partial sum of that head's gradient."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from compiled_attn.problem.layout import Layout
from compiled_attn.runtime.launch import HostCall, Program


@contextlib.contextmanager
def summed_into(program: Program, gradients: Sequence[Layout | None], shares: int) -> Iterator[Sequence[Layout | None]]:
    """Gives what the launches in the block must write to. That has so many heads for each of a gradient's."""
    if shares == 1:
        yield gradients
        return
    partials = [gradient and _add_partial(program, gradient, shares) for gradient in gradients]
    yield partials
    program.steps += [HostCall(_sum_shares, pair) for pair in zip(partials, gradients, strict=True) if pair[0]]


def _add_partial(program: Program, gradient: Layout, shares: int) -> Layout:
    *leading, heads, keys, width = gradient.shape
    layout = Layout.packed(gradient.dtype, (*leading, heads * shares, keys, width))
    return program.allocate(f"partial_{gradient.variable}", layout)


def _sum_shares(partial: torch.Tensor, total: torch.Tensor) -> None:
    torch.sum(partial.unflatten(-3, (total.shape[-3], -1)), -3, out=total)
