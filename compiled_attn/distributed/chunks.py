"""Which rows of a sequence a rank holds."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Chunk(NamedTuple):
    """Neighbouring rows of the sequence."""

    start: int  # among the rows of the tensor that holds it
    length: int
    position: int  # in the whole sequence

    def of(self, tensor: Tensor, dim: int = -2) -> Tensor:
        return tensor.narrow(dim, self.start, self.length)

    @property
    def end(self) -> int:
        return self.position + self.length

    def between(self, position: int, end: int) -> Chunk | None:
        """Its rows at these positions, if it has any."""
        position, end = max(position, self.position), min(end, self.end)
        return Chunk(self.start + position - self.position, end - position, position) if position < end else None


def chunks_of(rank: int, ranks: int, rows: int, balanced: bool) -> list[Chunk]:
    """Of a rank that has so many rows."""
    if not balanced:
        return [Chunk(0, rows, rank * rows)]
    if rows % 2:
        raise ValueError(f"with balanced=True, each rank must have an even number of rows, got {rows}")
    half = rows // 2
    return [Chunk(0, half, rank * half), Chunk(half, half, (2 * ranks - 1 - rank) * half)]


def own_rows(whole: Tensor, dim: int, rank: int, ranks: int, balanced: bool) -> Tensor:
    chunks = chunks_of(rank, ranks, whole.shape[dim] // ranks, balanced)
    return torch.cat([whole.narrow(dim, chunk.position, chunk.length) for chunk in chunks], dim)


def in_order(by_rank: Tensor, dim: int, balanced: bool) -> Tensor:
    """The whole sequence, from all ranks' tensors in a stack."""
    shards = by_rank.unbind(0)
    if not balanced:
        return torch.cat(shards, dim)
    early, late = zip(*(shard.unflatten(dim, (2, -1)).unbind(dim % shard.ndim) for shard in shards), strict=True)
    return torch.cat([*early, *reversed(late)], dim)


def swap_heads_and_rows(tensor: Tensor) -> Tensor:
    """A model's projections have rows before heads. torch copies several times faster along that order."""
    return tensor.transpose(-2, -3)


def joined(chunks: Sequence[Chunk], tensor: Tensor) -> Tensor:
    """Those of its rows, side by side."""
    if len(chunks) == 1:
        return chunks[0].of(tensor)
    return swap_heads_and_rows(torch.cat([swap_heads_and_rows(chunk.of(tensor)) for chunk in chunks], -3))


def rows_in(chunks: Sequence[Chunk]) -> int:
    return sum(chunk.length for chunk in chunks)


def overlaps(first: Sequence[Chunk], second: Sequence[Chunk]) -> Iterator[tuple[Chunk, Chunk]]:
    """The rows that two tensors have in common, as each holds them."""
    for one, other in itertools.product(first, second):
        if (in_one := one.between(other.position, other.end)) and (in_other := other.between(one.position, one.end)):
            yield in_one, in_other
