"""The calls of the core ops that one rank of a ring makes for another rank's keys."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from compiled_attn.distributed.place import Chunk, Place, chunks_of
from compiled_attn.kernels.calls import Inputs
from compiled_attn.ops import core
from compiled_attn.variant.band import Band, evaluate_band
from compiled_attn.variant.expression import HIDDEN, KEY, QUERY, Expr, scalar, shift_axes
from compiled_attn.variant.primitives import Kind
from compiled_attn.variant.variant import Variant


class Block(NamedTuple):
    queries: Chunk
    keys: Chunk
    inputs: Inputs

    def of(self, operand: Tensor) -> Tensor:
        """Its part of a tensor that broadcasts to the whole sequence's scores."""
        return _part(operand, self.queries, self.keys)


class Blocks:
    """`inputs` has this rank's query, key and value, and all else as for the whole sequence."""

    def __init__(self, place: Place, inputs: Inputs) -> None:
        self.place, self.inputs = place, inputs
        self.query_chunks = chunks_of(place.rank, place.ranks, inputs.query.shape[-2], place.balanced)
        variant = Variant.parse(inputs.variant)
        first_query, first_key, keys = (scalar(len(inputs.ints) + slot, Kind.INT) for slot in range(3))

        def with_open_limit(score: Expr) -> Variant:
            """With a limit, Hopper's blocks claim tiles as they go, so one that NCCL holds up delays no other's."""
            return Variant.of((keys >= KEY - QUERY).where(score, HIDDEN))

        self._placed = with_open_limit(shift_axes(variant.score, {QUERY: first_query, KEY: first_key}, variant.loads))
        has_positions = not variant.mixed_score.sources.isdisjoint([QUERY, KEY])
        self._inside_band = None if has_positions else with_open_limit(variant.mixed_score)

    def against(self, source: int, key: Tensor, value: Tensor) -> Iterator[Block]:
        """For the keys and values of rank `source`. Hidden blocks are left out, and wholly visible ones joined."""
        chunks = itertools.product(
            self.query_chunks, chunks_of(source, self.place.ranks, key.shape[-2], self.place.balanced)
        )
        pairs, variant = [pair for pair in chunks if self._is_touched(*pair)], self._placed
        if self._inside_band and pairs and all(self._is_inside(*pair) for pair in pairs):
            joined = _joined([queries for queries, _ in pairs]), _joined([keys for _, keys in pairs])
            if joined[0].length * joined[1].length == len(pairs) * pairs[0][0].length * pairs[0][1].length:
                pairs, variant = [joined], self._inside_band
        for index, (queries, keys) in enumerate(pairs):
            number = (self.place.rank * self.place.ranks + source) * 4 + index  # of the block among all ranks'
            inputs = self.inputs._replace(
                query=queries.of(self.inputs.query),
                key=keys.of(key),
                value=keys.of(value),
                sinks=None,
                seed=None if self.inputs.seed is None else self.inputs.seed ^ number,
                tensors=[None if x is None else _part(x, queries, keys) for x in self.inputs.tensors],
                ints=self._ints(queries, keys),
                variant=variant.text,
            )
            yield Block(queries, keys, core.with_tile_map(inputs))

    def _ints(self, queries: Chunk, keys: Chunk) -> list[int]:
        return [*self.inputs.ints, queries.position, keys.position, keys.length]

    def _band(self, queries: Chunk, keys: Chunk) -> Band:
        return evaluate_band(self._placed.limits, self._ints(queries, keys), queries.length, keys.length)

    def _is_touched(self, queries: Chunk, keys: Chunk) -> bool:
        low, high = self._band(queries, keys)
        return high > -queries.length and low < keys.length

    def _is_inside(self, queries: Chunk, keys: Chunk) -> bool:
        low, high = self._band(queries, keys)
        return low <= 1 - queries.length and high >= keys.length - 1


def _joined(chunks: Sequence[Chunk]) -> Chunk:
    """The rank's rows that cover these, whose positions then mean nothing."""
    start = min(chunk.start for chunk in chunks)
    return Chunk(start, max(chunk.start + chunk.length for chunk in chunks) - start, 0)


def _part(operand: Tensor, queries: Chunk, keys: Chunk) -> Tensor:
    for dim, chunk in ((-2, queries), (-1, keys)):
        if operand.ndim >= -dim and operand.shape[dim] != 1:
            operand = operand.narrow(dim, chunk.position, chunk.length)
    return operand
