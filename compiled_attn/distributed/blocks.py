"""The calls of the core ops that one rank of a ring makes for another rank's keys."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from compiled_attn.distributed.chunks import Chunk, chunks_of
from compiled_attn.distributed.documents import for_own_rows, has_labels, without_labels
from compiled_attn.distributed.place import Place
from compiled_attn.distributed.route import route_of
from compiled_attn.ops import core
from compiled_attn.ops.core.signature import in_slots
from compiled_attn.problem.call import Call
from compiled_attn.variant.band import Band, evaluate_band
from compiled_attn.variant.expression import AXES, HIDDEN, KEY, QUERY, load, scalar, shift_axes
from compiled_attn.variant.primitives import Kind
from compiled_attn.variant.variant import Variant

Pair = tuple[Chunk, Chunk]  # of queries and of keys


class Block(NamedTuple):
    queries: Chunk
    keys: Chunk
    inputs: Call[Tensor]
    is_home: bool  # the first step's only block, with all the rank's rows; later ones can add into its results

    def of(self, operand: Tensor) -> Tensor:
        """Its part of a tensor that broadcasts to the whole sequence's scores."""
        return _part(operand, self.queries, self.keys)

    def pieces_among(self, pieces: Sequence[Chunk]) -> Iterator[tuple[int, Chunk]]:
        """Which of the rank's pieces of queries it has, and where in its own rows."""
        for index, piece in enumerate(pieces):
            if 0 <= (start := piece.start - self.queries.start) < self.queries.length:
                yield index, piece._replace(start=start)

    def with_row_bias(self, slot: int) -> Call[Tensor]:
        """The same call with a zero added to each row, whose gradient is the sum of the row's score gradients."""
        rows = self.inputs.query.shape[:-1]
        score = Variant.parse(self.inputs.variant).score + load(slot, Kind.FLOAT, AXES[-1 - len(rows) : -1])
        tensors = [*in_slots(self.inputs.tensors)[:slot], self.inputs.query.new_zeros(rows, dtype=torch.float32)]
        return core.with_tile_map(self.inputs._replace(tensors=tensors, variant=Variant.of(score).text))


class Blocks:
    """`inputs` has this rank's query, key and value, and all else as for the whole sequence."""

    def __init__(self, place: Place, inputs: Call[Tensor], starts: Sequence[int] | None) -> None:
        self.place, self.inputs, self.route = place, inputs, route_of(place, inputs, starts)
        self._query_chunks = chunks_of(place.rank, place.ranks, inputs.query.shape[-2], place.balanced)
        # A block has all of a piece's queries, or none.
        self.query_pieces = [piece for chunk in self._query_chunks for piece in self.route.pieces(chunk)]
        self._variant = _placed(inputs.variant, len(inputs.ints))

    def at(self, step: int, key: Tensor, value: Tensor) -> Iterator[Block]:
        """For the keys and values of that step. Hidden blocks are left out, and the rest joined if they can be."""
        source = (self.place.rank - step) % self.place.ranks
        for index, (queries, keys, whole) in enumerate(self._cut(source, step)):
            number = (self.place.rank * self.place.ranks + source) * 4 + index  # of the block among all ranks'
            inputs = whole._replace(
                query=queries.of(whole.query),
                key=keys.of(key),
                value=keys.of(value),
                sinks=None,
                seed=None if whole.seed is None else whole.seed ^ number,
                tensors=[None if x is None else _part(x, queries, keys) for x in whole.tensors],
            )
            if whole.sequences is None:  # packed documents count from their own starts
                inputs = inputs._replace(
                    ints=self._ints(queries, keys), variant=_placed(whole.variant, len(whole.ints)).text
                )
            is_home = step == 0 and (queries.length, keys.length) == (whole.query.shape[-2], key.shape[-2])
            yield Block(queries, keys, core.with_tile_map(inputs), is_home)

    def _cut(self, source: int, step: int) -> Iterator[tuple[Chunk, Chunk, Call[Tensor]]]:
        """Each block's queries and keys, and the call whose positions those are."""
        all_pairs = list(itertools.product(self._query_chunks, self.route.held(source, step)))
        if step == 0 and self._needs_only_labels() and self._as_one(all_pairs):
            rows = Chunk(0, self.inputs.query.shape[-2], 0)  # a sequence of their own
            yield rows, rows, for_own_rows(self.place, self.inputs, self.route.count_documents(self._query_chunks))
            return
        pairs = [pair for each in all_pairs if (pair := self._in_same_documents(*each)) and self._visible(*pair)]
        if len(pairs) > 1 and not _has_positions(self.inputs):
            pairs = self._as_one(pairs) or pairs
        for pair in pairs:
            yield *pair, without_labels(self.inputs) if self.route.are_one_document(*pair) else self.inputs

    def _needs_only_labels(self) -> bool:
        """Whether the rank's own rows need labels, and nothing else that depends on their positions."""
        are_long = all(self.route.are_one_document(chunk, chunk) for chunk in self._query_chunks)
        return has_labels(self.inputs) and not are_long and not _has_positions(without_labels(self.inputs))

    def _in_same_documents(self, queries: Chunk, keys: Chunk) -> Pair | None:
        seen = self.route.in_same_documents(keys, queries)
        seeing = seen and self.route.in_same_documents(queries, seen)
        return (seeing, seen) if seeing and seen else None

    def _ints(self, queries: Chunk, keys: Chunk) -> list[int]:
        return [*self.inputs.ints, queries.position, keys.position, keys.length]

    def _visible(self, queries: Chunk, keys: Chunk) -> Band | None:
        """What the band shows of a block, if anything."""
        low, high = evaluate_band(self._variant.limits, self._ints(queries, keys), queries.length, keys.length)
        low, high = max(low, 1 - queries.length), min(high, keys.length - 1)
        return Band(low, high) if low <= high else None

    def _as_one(self, pairs: Sequence[Pair]) -> list[Pair] | None:
        """One block for them all, if the band would show the same of each were a rank's chunks neighbours."""
        sides = [(min(side), max(side)) for side in zip(*pairs, strict=True)]
        queries, keys = (first._replace(length=last.start + last.length - first.start) for first, last in sides)

        def within(joined: Chunk, chunk: Chunk) -> Chunk:
            return chunk._replace(position=joined.position + chunk.start - joined.start)

        is_same = all(
            self._visible(rows, columns) == self._visible(within(queries, rows), within(keys, columns))
            for rows, columns in itertools.product(*sides)
        )
        return [(queries, keys)] if is_same else None


def _has_positions(call: Call[Tensor]) -> bool:
    return not Variant.parse(call.variant).mixed_score.sources.isdisjoint([QUERY, KEY])


@functools.lru_cache(maxsize=32)
def _placed(text: str, first_slot: int) -> Variant:
    """The variant of a block, whose place in the sequence is in three more ints."""
    variant = Variant.parse(text)
    first_query, first_key, keys = (scalar(first_slot + slot, Kind.INT) for slot in range(3))
    placed = shift_axes(variant.score, {QUERY: first_query, KEY: first_key}, variant.loads)
    # With a limit, Hopper's blocks claim tiles as they go, so one that NCCL holds up delays no other's.
    return Variant.of((keys >= KEY - QUERY).where(placed, HIDDEN))


def _part(operand: Tensor, queries: Chunk, keys: Chunk) -> Tensor:
    for dim, chunk in ((-2, queries), (-1, keys)):
        if operand.ndim >= -dim and operand.shape[dim] != 1:
            operand = operand.narrow(dim, chunk.position, chunk.length)
    return operand
