"""Which rows of a sequence a rank holds, and how it reaches the other ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiled_attn.ops.public import composite
from compiled_attn.ops.registration import CompositeOp
from compiled_attn.torch_internals.distributed import collective_ops

# Waits for tensors that are on their way.
Arrival = Callable[[], Sequence[Tensor]]


class Chunk(NamedTuple):
    """Neighbouring rows of the sequence."""

    start: int  # among its rank's rows
    length: int
    position: int  # in the whole sequence

    def of(self, tensor: Tensor, dim: int = -2) -> Tensor:
        return tensor.narrow(dim, self.start, self.length)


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

    def pass_on(self, tensors: Sequence[Tensor]) -> Arrival:
        """Starts to send these to the next rank, and to receive their like from the previous one."""

        def only_for(rank: int) -> list[int]:
            return [int(each == rank % self.ranks) for each in range(self.ranks)]

        splits = only_for(self.rank - 1), only_for(self.rank + 1)
        pending = [collective_ops.all_to_all_single(x.contiguous()[None], *splits, self.group) for x in tensors]
        return lambda: [collective_ops.wait_tensor(x)[0] for x in pending]

    def trade(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Each has an entry for every rank, and is replaced by every rank's entry for this one."""
        splits = [1] * self.ranks
        pending = [collective_ops.all_to_all_single(x.contiguous(), splits, splits, self.group) for x in tensors]
        return list(map(collective_ops.wait_tensor, pending))


def define_parallel(name: str, attend: Callable[..., Tensor]) -> None:
    """As an op, which Dynamo need not look into. `attend` takes a `Place`, and then `flash`'s arguments."""

    def run(*args: Any, **options: Any) -> Tensor:
        count = len(Place._fields)
        return attend(Place(*args[:count]), *args[count:], **options)

    CompositeOp(name, f"(str group, int rank, int ranks, bool balanced, {composite.ARGUMENTS}) -> Tensor", run)
