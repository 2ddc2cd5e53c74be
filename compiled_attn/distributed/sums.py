"""What a ring adds up for a rank's queries, from the blocks that have them: results, and gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from torch import Tensor

from compiled_attn.distributed.blocks import Block
from compiled_attn.distributed.chunks import Chunk
from compiled_attn.kernels.reference import merge as reference
from compiled_attn.kernels.steps import run
from compiled_attn.ops.transforms import is_differentiated
from compiled_attn.problem.records import statistic_dtype
from compiled_attn.torch_internals import eager

Term = Sequence[Tensor]  # a matrix, and then any statistics of its rows
AddInto = Callable[[Term, Term], None]


class Sum:
    """Adds terms into `total`, whose dtypes are theirs. It rounds once, but needs float32 only for three or more."""

    def __init__(self, total: Term, add_into: AddInto) -> None:
        self.total, self.count, self._add_into = total, 0, add_into
        self._later: Term = ()  # the sum of all but the first

    def add(self, term: Term) -> None:
        self.count += 1
        if self.count == 1:
            for target, source in zip(self.total, term, strict=True):
                target.copy_(source)  # which is free if they are the same rows
        elif self.count == 2:
            self._later = term
        else:
            if self.count == 3:
                self._later = [x.to(statistic_dtype(x.dtype), copy=True) for x in self._later]
            self._add_into(self._later, term)

    def finish(self) -> None:
        if self._later:
            self._add_into(self.total, self._later)
        elif not self.count:
            for target in self.total:
                target.zero_()


class QuerySums:
    """A `Sum` for each piece of a rank's queries. A home block's term becomes the total without a copy."""

    def __init__(self, pieces: Sequence[Chunk], allocate: Callable[[], Term], add_into: AddInto) -> None:
        self._pieces, self._allocate, self._add_into = pieces, allocate, add_into

    @functools.cached_property
    def _total(self) -> Term:
        return self._allocate()

    @functools.cached_property
    def by_piece(self) -> list[Sum]:
        return [Sum(rows_of(self._total, piece), self._add_into) for piece in self._pieces]

    def add(self, block: Block, term: Term) -> None:
        if block.is_home:
            self._total = term
        for index, rows in block.pieces_among(self._pieces):
            self.by_piece[index].add(rows_of(term, rows))

    def finish(self) -> Term:
        for each in self.by_piece:
            each.finish()
        return self._total


def rows_of(term: Term, rows: Chunk) -> Term:
    matrix, *statistics = term
    return rows.of(matrix), *(rows.of(x, -1) for x in statistics)


def add_gradients(totals: Sequence[Tensor], terms: Sequence[Tensor]) -> None:
    for total, term in zip(totals, terms, strict=True):
        (run.accumulate if _are_direct([total, term]) else Tensor.add_)(total, term)


def add_results(total: Term, part: Term) -> None:
    """Overwrites `total`. Each is (out, row_max, log_sum) of the same queries, for different keys."""
    (run.merge_into if _are_direct([*total, *part]) else reference.merge_into)(total, part)


def _are_direct(tensors: Sequence[Tensor]) -> bool:
    """A compiler does better with torch's own ops, which it can fuse."""
    return eager.are_ordinary(tensors) and not is_differentiated(tensors)
