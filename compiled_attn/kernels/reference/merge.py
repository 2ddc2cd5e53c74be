"""Joins partial results, in plain PyTorch."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def merge(outs: Tensor, lses: Tensor, out_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    weights, lse = part_weights(lses)
    out = (weights[..., None] * without_empty(outs, lses)).sum(0)
    return out.to(out_dtype).contiguous(), lse.contiguous()


def merge_into(total: Sequence[Tensor], part: Sequence[Tensor]) -> Sequence[Tensor]:
    """Each is (out, row_max, log_sum). The maxima stay apart from the sums, which float32 would lose beside a fill."""
    outs, maxima, log_sums = map(torch.stack, zip(total, part, strict=True))
    row_max = maxima.masked_fill(log_sums == -math.inf, -math.inf).amax(0)
    row_max = row_max.masked_fill(row_max == -math.inf, 0)
    out, log_sum = merge(outs, maxima - row_max + log_sums, total[0].dtype)
    for target, result in zip(total, (out, row_max, log_sum), strict=True):
        target.copy_(result)
    return total  # a launcher that gives None counts as not having run


def part_weights(lses: Tensor) -> tuple[Tensor, Tensor]:
    """Each part's share, and the log-sum-exp of all."""
    highest = lses.detach().amax(0)
    highest = highest.masked_fill(highest == -math.inf, 0)
    total = (weights := (lses - highest).exp()).sum(0)
    divisor = total.masked_fill(total == 0, 1)
    return weights / divisor, (highest + divisor.log()).masked_fill(total == 0, -math.inf)


def without_empty(outs: Tensor, lses: Tensor) -> Tensor:
    """A part that saw no key may hold anything."""
    return outs.masked_fill((lses == -math.inf)[..., None], 0)
