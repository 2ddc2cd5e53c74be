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
from compiled_attn.ops.public.request import Request
from compiled_attn.ops.registration import CompositeOp

# Its last argument is the documents' starts, if the host knows them.
Attend = Callable[[Place, Request, Sequence[int] | None], Tensor]


def _define(name: str, attend: Attend) -> None:
    def run(
        group: str, rank: int, ranks: int, balanced: bool, *args: Any, cu_seqlens: Any = None, **options: Any
    ) -> Tensor:
        place, request = Place(group, rank, ranks, balanced), composite.read(*args, **options)
        if cu_seqlens is None:
            return attend(place, request, None)
        documents = read_documents(cu_seqlens, request, ranks)
        request = documents.in_request(request)
        if documents.fill_the_sequence:
            return attend(place, request, documents.starts)
        labels = own_rows(documents.labels, 0, rank, ranks, balanced)
        inputs = (without_padding(x, labels) for x in request[:3])
        return without_padding(attend(place, Request._make([*inputs, *request[3:]]), documents.starts), labels)

    arguments = f"str group, int rank, int ranks, bool balanced, {composite.ARGUMENTS}, Tensor? cu_seqlens=None"
    CompositeOp(name, f"({arguments}) -> Tensor", run)


_define("_ring_attention", ring.attend)
_define("_all_to_all_attention", lambda place, request, _: all_to_all.attend(place, request))
