"""Where sequences lie in packed tensors and caches, clamped as the GPU kernels clamp it. The host reads no value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiled_attn.problem.call import (
    Cache,
    Call,
    Packed,
)
from compiled_attn.problem.records import Problem
from compiled_attn.variant.expression import BATCH, HIDDEN, KEY, QUERY, load, substitute
from compiled_attn.variant.options import FIRST_QUERY
from compiled_attn.variant.primitives import Kind
from compiled_attn.variant.variant import TENSOR_SLOTS, Variant


class Spans(NamedTuple):
    """By sequence."""

    starts: Tensor
    lengths: Tensor

    @classmethod
    def of(cls, side: Packed[Tensor] | Cache[Tensor] | None, batch: int, rows: int, device: torch.device) -> Spans:
        first = torch.zeros(batch, dtype=torch.int64, device=device)
        end = first + rows
        if isinstance(side, Packed):
            first = between(side.starts[:-1], first, end)
            end = between(side.starts[1:], first, end)
        if (lengths := side and (side.used if isinstance(side, Packed) else side.lengths)) is not None:
            end = between(first + lengths, first, end)
        if isinstance(side, Cache) and side.left_padding is not None:
            first = between(side.left_padding, first, end)
        return cls(first, end - first)

    def owners(self, rows: int) -> tuple[Tensor, Tensor, Tensor]:
        """For each packed row: its sequence, its place there, and whether it is in use."""
        row = torch.arange(rows, device=self.starts.device)
        sequence = ((self.starts <= row[:, None]).sum(-1) - 1).clamp(min=0)
        place = row - self.starts[sequence]
        return sequence, place, (place >= 0) & (place < self.lengths[sequence])


def spans_of(call: Call[Tensor]) -> tuple[Spans, Spans]:
    """Of the queries and of the keys."""
    sequences = call.sequences
    assert sequences is not None
    batch, device = sequences.count(call.query), call.query.device
    return (
        Spans.of(sequences.queries, batch, call.query.shape[2], device),
        Spans.of(sequences.keys, batch, sequences.capacity(call.key), device),
    )


def within_sequences(variant: Variant, aligns_ends: bool) -> Variant:
    """For a dense call on padded sequences, whose tensors come from `with_lengths`."""
    queries, keys = (load(TENSOR_SLOTS + side, Kind.INT, [BATCH]) for side in range(2))
    score = substitute(variant.score, {FIRST_QUERY: FIRST_QUERY + keys - queries} if aligns_ends else {})
    return Variant.of(((queries > QUERY) & (keys > KEY)).where(score, HIDDEN))


def with_lengths(tensors: Sequence[Any], queries: Tensor, keys: Tensor) -> tuple[Any, ...]:
    return *tensors, *[None] * (TENSOR_SLOTS - len(tensors)), queries, keys


def first_seen_keys(problem: Problem, queries: Spans, keys: Spans) -> Tensor:
    """Slots and page numbers before these may hold anything."""
    if not problem.skips_first_keys:
        return torch.zeros_like(keys.lengths)
    first_query = (keys.lengths - queries.lengths).clamp(min=0) * problem.sequences.aligns_ends
    first = (first_query + problem.scores.band.low).clamp(min=0)
    has_chunks = not isinstance(chunk := problem.chunk_size, int) or chunk > 0
    return torch.maximum(first, first_query // chunk * chunk) if has_chunks else first


def between(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return torch.minimum(torch.maximum(values, low), high)


def cache_places(tables: Cache[Tensor], cache: Tensor, sequence: Tensor, slot: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The indices into `cache`'s first axis and its rows, and whether those needed no clamping."""
    pages, row = tables.pages, sequence if tables.rows is None else tables.rows[sequence].long()
    rows, page_size = (cache if pages is None else pages).shape[0], cache.shape[-2]
    room = tables.capacity(cache)
    is_valid = (row >= 0) & (row < rows) & (slot >= 0) & (slot < room)
    row, slot = row.clamp(0, rows - 1), slot.clamp(0, room - 1)
    if pages is None:
        return row, slot, is_valid
    page = pages[row, slot // page_size].long()
    return page.clamp(0, cache.shape[0] - 1), slot % page_size, is_valid & (page >= 0) & (page < cache.shape[0])
