"""Which rows of a sequence a rank holds, and how it reaches the other ranks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiled_attn.ops.registration import KernelOp
from compiled_attn.torch_internals import eager
from compiled_attn.torch_internals.distributed import collective_ops

# Waits for tensors that are on their way.
Arrival = Callable[[], Sequence[Tensor]]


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


class Place(NamedTuple):
    group: str
    rank: int
    ranks: int
    balanced: bool
    gradient: Tensor | None = None  # in a backward, the one that it was given

    def pass_on(self, tensors: Sequence[Tensor], rows: int, distance: int = 1) -> Arrival:
        """Starts to send these so many ranks on, and to receive their like, with so many rows, from as far back."""

        def only_for(rank: int, size: int) -> list[int]:
            return [size if each == rank % self.ranks else 0 for each in range(self.ranks)]

        shapes, pending = [(*x.shape[:-2], rows, x.shape[-1]) for x in tensors], []
        for x, shape in zip(tensors, shapes, strict=True):
            splits = only_for(self.rank - distance, math.prod(shape)), only_for(self.rank + distance, x.numel())
            sent = x.contiguous() if eager.are_ordinary([x]) else _to_send(x, self.gradient, next(_serial_numbers))
            pending.append(collective_ops.all_to_all_single(sent.flatten(), *splits, self.group))
        return lambda: [collective_ops.wait_tensor(x).view(shape) for x, shape in zip(pending, shapes, strict=True)]

    def trade(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Each has an entry for every rank, and is replaced by every rank's entry for this one."""
        splits = [1] * self.ranks
        pending = [collective_ops.all_to_all_single(x.contiguous(), splits, splits, self.group) for x in tensors]
        return list(map(collective_ops.wait_tensor, pending))


def _copy(tensor: Tensor, *_: Any) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


# Ranks have different graphs, but must make the same exchanges. A compiler would merge two that send equal tensors,
# and move those of a backward into the forward if they depend on no gradient.
_to_send = KernelOp("_to_send", "(Tensor tensor, Tensor? gradient, int serial_number) -> Tensor", _copy, _copy)
_serial_numbers = itertools.count()
