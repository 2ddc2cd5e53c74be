"""Both kinds of context parallelism as ops, which Dynamo need not look into."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from compiled_attn.distributed import all_to_all, ring
from compiled_attn.distributed.chunks import own_rows
from compiled_attn.distributed.documents import read_documents, without_padding
from compiled_attn.distributed.place import Place
from compiled_attn.ops.public import composite
from compiled_attn.ops.public.arguments import autocast
from compiled_attn.ops.public.request import Request, broadcast
from compiled_attn.ops.registration import CompositeOp
from compiled_attn.settings import is_batch_invariant
from compiled_attn.torch_internals import eager

# Its request is cast and broadcast already. Its last argument is the documents' starts, if the host knows them.
Attend = Callable[[Place, Request, Sequence[int] | None], Tensor]


def _define(name: str, attend: Attend) -> None:
    def run(
        group: str, rank: int, ranks: int, balanced: bool, *args: Any, cu_seqlens: Any = None, **options: Any
    ) -> Tensor:
        place, request = Place(group, rank, ranks, balanced), composite.read(*args, **options)
        if eager.are_transforms_active():
            raise NotImplementedError(f"{name.lstrip('_')} does not work under the transforms of torch.func")
        has_no_heads = all(x.ndim == 2 for x in request[:3])
        request = Request._make([*broadcast(*autocast(*request[:3])), *request[3:]])
        out = attend(place, request, None) if cu_seqlens is None else _in_documents(attend, place, request, cu_seqlens)
        return out.squeeze(0) if has_no_heads else out

    arguments = f"str group, int rank, int ranks, bool balanced, {composite.ARGUMENTS}, Tensor? cu_seqlens=None"
    CompositeOp(name, f"({arguments}) -> Tensor", run)


def _in_documents(attend: Attend, place: Place, request: Request, cu_seqlens: Tensor) -> Tensor:
    if is_batch_invariant():
        raise ValueError("cu_seqlens must be None under batch_invariant(), since a document's place decides its tiles")
    documents = read_documents(cu_seqlens, request, place.ranks)
    request = documents.in_request(request)
    if documents.fill_the_sequence:
        return attend(place, request, documents.starts)
    labels = own_rows(documents.labels, 0, place.rank, place.ranks, place.balanced)
    inputs = (without_padding(x, labels) for x in request[:3])
    return without_padding(attend(place, Request._make([*inputs, *request[3:]]), documents.starts), labels)


_define("_ring_attention", ring.attend)
_define("_all_to_all_attention", lambda place, request, _: all_to_all.attend(place, request))
