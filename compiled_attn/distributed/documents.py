"""Documents that are packed into the whole sequence. They become a mask, which compares a label for each row."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from compiled_attn.distributed.chunks import own_rows
from compiled_attn.distributed.place import Place
from compiled_attn.kernels import table_values
from compiled_attn.kernels.plan import why_no_gpu_kernel
from compiled_attn.ops.public.arguments import Terms
from compiled_attn.ops.public.request import Condition, Request
from compiled_attn.ops.registration import KernelOp
from compiled_attn.problem.call import Call, Packed, Sequences
from compiled_attn.problem.pose import problem_of
from compiled_attn.runtime import faults
from compiled_attn.torch_internals import eager
from compiled_attn.variant.expression import KEY, QUERY, ZERO, load, substitute
from compiled_attn.variant.primitives import Kind
from compiled_attn.variant.variant import Variant

# Any other label is the position at which the row's document starts, or its chunk of that.
_PADDING, _FAULTY = -1, -2
_SLOT = len(Terms().in_slots())
_OF_QUERY, _OF_KEY = load(_SLOT, Kind.INT, (QUERY, ZERO)), load(_SLOT + 1, Kind.INT, (KEY,))
_SAME_DOCUMENT = _OF_QUERY.apply("eq", _OF_KEY) & (_OF_KEY >= 0)
_LEAST_MEAN_LENGTH = 256  # of documents that are worth packing


class Documents(NamedTuple):
    labels: Tensor
    starts: Sequence[int] | None  # of the labels, and the last one's end, if the host knows them without waiting

    @property
    def fill_the_sequence(self) -> bool:
        """Whether they are known to."""
        return self.starts is not None and (self.starts[0], self.starts[-1]) == (0, len(self.labels))

    def in_request(self, request: Request) -> Request:
        """Its chunks then count from each document's start."""
        condition = Condition(_SAME_DOCUMENT, (self.labels[:, None], self.labels), ())
        return request._replace(options=request.options._replace(chunk_size=None), condition=condition)


def read_documents(cu_seqlens: Tensor, request: Request, ranks: int) -> Documents:
    """`request` has one rank's rows."""
    query, chunk_size = request.query, request.options.chunk_size
    if cu_seqlens.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"cu_seqlens must be int32 or int64, got {cu_seqlens.dtype}")
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] < 1:
        raise ValueError(f"cu_seqlens must have shape (documents + 1,), got {tuple(cu_seqlens.shape)}")
    if (rows := query.shape[-2]) != request.key.shape[-2]:
        raise ValueError(f"with cu_seqlens, query and key must be as long, got {rows} and {request.key.shape[-2]} rows")
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size must be positive, got {chunk_size}")
    starts = cu_seqlens.tolist() if cu_seqlens.is_cpu and eager.are_ordinary([cu_seqlens]) else None
    if starts is not None:
        _check(starts, rows * ranks)
        starts = _with_chunks(starts, chunk_size) if chunk_size else starts
    on_device = cu_seqlens.to(query.device, non_blocking=not query.is_cpu)
    return Documents(_labels(on_device, rows * ranks, chunk_size or 0), starts)


def has_labels(call: Call[Tensor]) -> bool:
    return len(call.tensors) > _SLOT and call.tensors[_SLOT] is not None


def for_own_rows(place: Place, call: Call[Tensor], documents: int | None) -> Call[Tensor]:
    """`call` as a sequence of only the rank's rows, which lie in so many `documents` if the host knows.

    Where that is faster, the documents are packed rather than masked, and so need no tile map.
    """
    whole, plain = call.tensors[_SLOT + 1], without_labels(call)
    assert whole is not None
    labels = own_rows(whole, 0, place.rank, place.ranks, place.balanced)
    if documents is None or not (_can_be_packed(plain) and _gains_from_packing(plain, documents)):
        return call._replace(tensors=[*plain.tensors, labels[:, None], labels])
    changes = F.pad(labels, (1, 1), value=_PADDING).diff()  # there are none if all rows are padding
    packed = Packed(changes.nonzero_static(size=documents + 1, fill_value=0).flatten().int())
    return plain._replace(sequences=Sequences(packed, packed))


def _can_be_packed(call: Call[Tensor]) -> bool:
    return call.query.shape[:-3] == (1,) and call.query.numel() > 0 and all(x is None for x in call.tensors)


def _gains_from_packing(call: Call[Tensor], documents: int) -> bool:
    """The reference would pad each document to the longest, and a GPU kernel's scratch pads each by a tile.

    `use_kernel` has no say, since a backward must decide alike in order to draw the same dropout mask.
    """
    are_long = call.query.shape[-2] >= documents * _LEAST_MEAN_LENGTH
    return are_long and call.query.is_cuda and not why_no_gpu_kernel(problem_of(call))


def without_labels(call: Call[Tensor]) -> Call[Tensor]:
    """The same for queries and keys that all lie in one document."""
    return call._replace(tensors=call.tensors[:_SLOT], variant=_unlabelled(call.variant))


@functools.lru_cache(maxsize=32)
def _unlabelled(variant: str) -> str:
    return Variant.of(substitute(Variant.parse(variant).score, {_OF_QUERY: ZERO, _OF_KEY: ZERO})).text


def without_padding(tensor: Tensor, labels: Tensor) -> Tensor:
    """Rows of padding may hold anything, and so may their gradients. They become zeros, or NaN after a fault."""
    fills = torch.where(labels == _FAULTY, math.nan, 0.0).to(tensor.dtype)
    return tensor.where(labels[:, None] >= 0, fills[:, None])


def _with_chunks(starts: list[int], chunk_size: int) -> list[int]:
    firsts = (at for start, end in itertools.pairwise(starts) for at in range(start, end, chunk_size))
    return [*firsts, starts[-1]]


def _check(starts: Sequence[int], length: int) -> None:
    for place, (start, end) in enumerate(itertools.pairwise([0, *starts, length])):
        if end < start:
            place = min(place, len(starts) - 1)
            raise ValueError(
                f"cu_seqlens must stay between 0 and {length}, and never fall, got {starts[place]} at {place}"
            )


def _make_labels(cu_seqlens: Tensor, length: int, chunk_size: int) -> Tensor:
    faults.raise_reported(device := cu_seqlens.device)
    if table_values.are_checked(device):
        _check(cu_seqlens.tolist(), length)
    starts, positions = cu_seqlens.long().contiguous(), torch.arange(length, device=device)
    falls = starts.diff(prepend=starts.new_zeros(1), append=starts.new_full((1,), length)) < 0
    faults.report(falls * faults.Fault.CU_SEQLENS.value)
    following = torch.searchsorted(starts, positions, right=True)
    labels = starts[following - 1]
    if chunk_size:
        labels = positions - (positions - labels) % chunk_size
    labels = labels.masked_fill((following == 0) | (following == len(starts)), _PADDING)
    return labels.masked_fill(falls.any(), _FAULTY).int()


_labels = KernelOp(
    "_document_labels",
    "(Tensor cu_seqlens, SymInt length, SymInt chunk_size) -> Tensor",
    _make_labels,
    lambda cu_seqlens, length, _: cu_seqlens.new_empty(length, dtype=torch.int32),
)
