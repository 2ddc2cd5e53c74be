"""What a ring adds up for some of its queries, from the blocks that have them: results, and gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from compiled_attn.kernels.steps import run
from compiled_attn.ops.merge import merge
from compiled_attn.ops.transforms import is_differentiated
from compiled_attn.problem.records import statistic_dtype
from compiled_attn.torch_internals import eager

Results = Sequence[Tensor]  # (out, row_max, log_sum)

# Merging costs a pass over float32 sums, so parts wait until there are this many.
_PARTS_AT_ONCE = 8


class PartialResults:
    """Results of the same queries for different keys."""

    def __init__(self) -> None:
        self._waiting: list[Results] = []
        self._sums: list[Results] = []  # at most one, in float32

    def is_empty(self) -> bool:
        return not (self._waiting or self._sums)

    def add(self, part: Results) -> None:
        if len(self._waiting) > _PARTS_AT_ONCE:
            self._sums, self._waiting = [self.merged(part[1].dtype)], []
        self._waiting.append(part)

    def merged(self, dtype: torch.dtype) -> Results:
        if not self._sums:
            return self._waiting[0] if len(self._waiting) == 1 else _merge(self._waiting, dtype)
        return _merge([*self._sums, _merge(self._waiting, self._sums[0][0].dtype)], dtype)


def _merge(parts: Sequence[Results], dtype: torch.dtype) -> Results:
    """The maxima stay apart from the sums, which float32 would lose beside a fill."""
    outs, maxima, log_sums = map(torch.stack, zip(*parts, strict=True))
    row_max = maxima.masked_fill(log_sums == -math.inf, -math.inf).amax(0)
    row_max = row_max.masked_fill(row_max == -math.inf, 0)
    out, log_sum = merge(outs, maxima - row_max + log_sums, out_dtype=dtype)
    return out, row_max, log_sum


class GradientSum:
    """Adds terms into `total`, whose dtype is theirs. It rounds once, but needs float32 only for three or more."""

    def __init__(self, total: Tensor) -> None:
        self._total, self._is_empty = total, True
        self._later: Tensor | None = None

    def add(self, term: Tensor) -> None:
        if self._is_empty:
            self._total.copy_(term)  # which is free if they are the same rows
        elif self._later is None:
            self._later = term
        else:
            self._later = self._later.to(statistic_dtype(term.dtype))
            accumulate(self._later, term)
        self._is_empty = False

    def finish(self) -> None:
        if self._is_empty:
            self._total.zero_()
        elif self._later is not None:
            accumulate(self._total, self._later)


def accumulate(total: Tensor, term: Tensor) -> None:
    """A compiler does better with torch's own op, which it can fuse."""
    is_direct = eager.are_ordinary([total, term]) and not is_differentiated([total, term])
    (run.accumulate if is_direct else Tensor.add_)(total, term)
