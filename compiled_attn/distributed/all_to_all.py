"""Context parallelism by an all-to-all: each rank attends to the whole sequence, in its share of the heads."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from compiled_attn.distributed.chunks import chunks_of, in_order, own_rows
from compiled_attn.distributed.place import Place
from compiled_attn.ops.public import composite
from compiled_attn.ops.public.arguments import Terms, with_key_heads_for
from compiled_attn.ops.public.request import Request

# Where each of these has its heads.
_HEAD_DIMS = Terms(attn_mask=-3, bias=-3, alibi_slopes=-1, sinks=-1)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, place: Place, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.place = place
        return tuple(place.all_to_all(tensors))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_AllToAll.apply(ctx.place, *grads)


def attend(place: Place, request: Request) -> Tensor:
    query, key, value = request[:3]
    rank, ranks, balanced = place.rank, place.ranks, place.balanced
    if (heads := query.shape[-3]) % ranks:
        raise ValueError(f"the number of ranks, {ranks}, must divide query's heads, got {heads}; use ring_attention")
    for x in (query, key):
        chunks_of(rank, ranks, x.shape[-2], balanced)  # raises before anything is sent

    def own_heads(name: str, tensor: Any, dim: int) -> Any:
        if tensor is None or tensor.ndim < -dim or tensor.shape[dim] == 1:
            return tensor
        if tensor.shape[dim] != heads:
            raise ValueError(f"{name} must have query's {heads} heads, got shape {tuple(tensor.shape)}")
        return tensor.narrow(dim, rank * heads // ranks, heads // ranks)

    terms = Terms._make(map(own_heads, Terms._fields, request.terms, _HEAD_DIMS))
    by_rank = (x.unflatten(-3, (ranks, -1)).movedim(-4, 0) for x in (query, *with_key_heads_for(ranks, key, value)))
    query, key, value = (in_order(x, -2, balanced) for x in _AllToAll.apply(place, *by_rank))
    out = composite.attend(request._replace(query=query, key=key, value=value, terms=terms), rank)[0]
    (out,) = _AllToAll.apply(place, torch.stack([own_rows(out, -2, each, ranks, balanced) for each in range(ranks)]))
    return out.movedim(0, -4).flatten(-4, -3)
