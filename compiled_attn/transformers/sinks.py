"""Sinks that differ from query to query, where the kernels take one for each head."""

from __future__ import annotations

from typing import TypeGuard

from torch import Tensor


def are_per_query(sinks: Tensor | None) -> TypeGuard[Tensor]:
    """Then they are one more column of the scores: (batch, heads, length, 1)."""
    return sinks is not None and sinks.ndim == 4 and sinks.shape[-1] == 1


def with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """A sink takes its share of the row's weight, and has no value."""
    return (out * (lse[..., None] - sinks).sigmoid()).to(out.dtype)
