"""A rank's gradients of its keys and values. The terms of a home block become the totals without a copy."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from compiled_attn.distributed.blocks import Block, Blocks
from compiled_attn.distributed.chunks import Chunk, overlaps, rows_in, swap_heads_and_rows
from compiled_attn.distributed.place import Arrival
from compiled_attn.distributed.sums import add_gradients
from compiled_attn.problem.records import statistic_dtype


class KeyGradients:
    """A rank keeps its own terms. The others' sums follow the keys round the ranks, and then go straight back.

    They have only the rows that the keys had when they left.
    """

    def __init__(self, blocks: Blocks) -> None:
        self._place, self._route, self._inputs = blocks.place, blocks.route, blocks.inputs
        self._arrival: Arrival = lambda: self._zeros(self._travelling(self._place.rank - 1))

    @functools.cached_property
    def _own(self) -> Sequence[Tensor]:
        """A row gets at most three terms here, which are not worth a copy in float32."""
        return [torch.zeros_like(x) for x in (self._inputs.key, self._inputs.value)]

    def add(self, step: int, terms: Sequence[tuple[Block, Sequence[Tensor]]]) -> None:
        """Each term is for some of the rows that this rank holds at that step."""
        if len(terms) == 1 and terms[0][0].is_home:
            self._own = terms[0][1]
            return
        source = self._place.rank - step
        held = self._route.held(source, step)
        sums, rows = (self._arrival(), self._travelling(source)) if step else (self._own, held)
        for block, grads in terms:
            _add(sums, rows, grads, _parts_of(block.keys, held))
        if step == self._route.last_step > 0:
            self._arrival = self._place.pass_on(sums, rows_in(self._travelling(self._place.rank)), -step)
        elif step:
            self._arrival = self._place.pass_on(sums, rows_in(self._travelling(source - 1)))

    def totals(self) -> Sequence[Tensor]:
        if self._route.last_step:
            rank = self._place.rank
            _add(self._own, self._route.held(rank, 0), self._arrival(), self._travelling(rank))
        return self._own

    def _travelling(self, source: int) -> list[Chunk]:
        return self._route.held(source, 1)

    def _zeros(self, chunks: Sequence[Chunk]) -> list[Tensor]:
        dtype, pair = statistic_dtype(self._inputs.key.dtype), (self._inputs.key, self._inputs.value)
        shapes = [(*x.shape[:-3], rows_in(chunks), x.shape[-3], x.shape[-1]) for x in pair]  # as they are sent
        return [swap_heads_and_rows(pair[0].new_zeros(shape, dtype=dtype)) for shape in shapes]


def _parts_of(keys: Chunk, held: Sequence[Chunk]) -> list[Chunk]:
    """A block's keys, which may join two chunks, by their true positions."""
    parts = (
        x.between(x.position + keys.start - x.start, x.position + keys.start + keys.length - x.start) for x in held
    )
    return [part._replace(start=part.start - keys.start) for part in parts if part]


def _add(totals: Sequence[Tensor], rows: Sequence[Chunk], terms: Sequence[Tensor], term_rows: Sequence[Chunk]) -> None:
    for in_total, in_term in overlaps(rows, term_rows):
        add_gradients(list(map(in_total.of, totals)), list(map(in_term.of, terms)))
