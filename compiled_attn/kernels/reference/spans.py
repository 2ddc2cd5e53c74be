"""Where sequences lie in packed tensors and caches, clamped as the GPU kernels clamp it. The host reads no value."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from compiled_attn.problem.layout import Tensors
from compiled_attn.problem.records import Problem, capacity


class Spans(NamedTuple):
    """By sequence."""

    starts: Tensor
    lengths: Tensor

    @classmethod
    def of(cls, tensors: Tensors, batch: int, rows: int, starts: str, lengths: str = "", skips: str = "") -> Spans:
        first = torch.zeros(batch, dtype=torch.int64, device=tensors["query"].device)
        end = first + rows
        if starts in tensors:
            first = between(tensors[starts][:-1], first, end)
            end = between(tensors[starts][1:], first, end)
        if lengths in tensors:
            end = between(first + tensors[lengths], first, end)
        if skips in tensors:
            first = between(tensors[skips], first, end)
        return cls(first, end - first)

    def owners(self, rows: int) -> tuple[Tensor, Tensor, Tensor]:
        """For each packed row: its sequence, its place there, and whether it is in use."""
        row = torch.arange(rows, device=self.starts.device)
        sequence = ((self.starts <= row[:, None]).sum(-1) - 1).clamp(min=0)
        place = row - self.starts[sequence]
        return sequence, place, (place >= 0) & (place < self.lengths[sequence])


def spans_of(problem: Problem, tensors: Tensors) -> tuple[Spans, Spans]:
    """Of the queries and of the keys."""
    batch, lengths = problem.scores.shape[0], "cache_seqlens" if problem.has("cache_seqlens") else "seqused_k"
    return (
        Spans.of(tensors, batch, problem.query.shape[2], "cu_seqlens_q", "seqused_q"),
        Spans.of(tensors, batch, capacity(problem.tables, problem.key), "cu_seqlens_k", lengths, "cache_leftpad"),
    )


def first_seen_keys(problem: Problem, queries: Spans, keys: Spans) -> Tensor:
    """Slots and page numbers before these may hold anything."""
    assert problem.ragged is not None
    if not problem.skips_first_keys:
        return torch.zeros_like(keys.lengths)
    first_query = (keys.lengths - queries.lengths).clamp(min=0) * problem.ragged.aligns_ends
    first = (first_query + problem.ragged_band.low).clamp(min=0)
    has_chunks = not isinstance(chunk := problem.chunk_size, int) or chunk > 0
    return torch.maximum(first, first_query // chunk * chunk) if has_chunks else first


def between(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return torch.minimum(torch.maximum(values, low), high)


def cache_places(tensors: Tensors, cache: Tensor, sequence: Tensor, slot: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The indices into `cache`'s first axis and its rows, and whether those needed no clamping."""
    pages = tensors.get("page_table")
    row = tensors["cache_batch_idx"][sequence].long() if "cache_batch_idx" in tensors else sequence
    rows, page_size = (cache if pages is None else pages).shape[0], cache.shape[-2]
    room = capacity(tensors, cache)
    is_valid = (row >= 0) & (row < rows) & (slot >= 0) & (slot < room)
    row, slot = row.clamp(0, rows - 1), slot.clamp(0, room - 1)
    if pages is None:
        return row, slot, is_valid
    page = pages[row, slot // page_size].long()
    return page.clamp(0, cache.shape[0] - 1), slot % page_size, is_valid & (page >= 0) & (page < cache.shape[0])
