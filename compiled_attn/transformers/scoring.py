"""What a layer does to its scores, apart from masking them."""

from __future__ import annotations

from typing import TypedDict, TypeGuard

from torch import Tensor


class Scoring(TypedDict):
    """Keywords that `flash` and `flash_varlen` both take."""

    dropout_p: float
    scale: float | None
    softcap: float | None
    bias: Tensor | None
    sinks: Tensor | None


def are_per_query(sinks: Tensor | None) -> TypeGuard[Tensor]:
    """Then they are one more column of the scores, (batch, heads, length, 1). The kernels take one for each head."""
    return sinks is not None and sinks.ndim == 4 and sinks.shape[-1] == 1


def with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """A sink takes its share of the row's weight, and has no value."""
    return (out * (lse[..., None] - sinks).sigmoid()).to(out.dtype)
