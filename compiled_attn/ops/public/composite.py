"""`torch.ops.compiled_attn.flash` and `flash_with_lse`: options become a variant, and the core ops do the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_attn.ops import core
from compiled_attn.ops.public import nested, sharded
from compiled_attn.ops.public.arguments import Options, Terms, draw_seed
from compiled_attn.ops.public.op import PublicOp
from compiled_attn.ops.public.request import Request, call_for
from compiled_attn.problem.call import Call
from compiled_attn.problem.layout import RANK
from compiled_attn.torch_internals import eager

ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0.0, bool is_causal=False, *, "
    "float? scale=None, bool enable_gqa=False, Tensor? bias=None, float? softcap=None, Tensor? alibi_slopes=None, "
    "Tensor? sinks=None, SymInt? window_left=None, SymInt? window_right=None, SymInt? chunk_size=None, "
    'str align="top_left"'
)


def read(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    bias: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    window_left: int | None = None,
    window_right: int | None = None,
    chunk_size: int | None = None,
    align: str = "top_left",
) -> Request:
    options = Options(dropout_p, is_causal, scale, softcap, window_left, window_right, chunk_size, align)
    return Request(query, key, value, Terms(attn_mask, bias, alibi_slopes, sinks), options)


def attend(request: Request, shard: int = 0) -> Sequence[Tensor]:
    """(out, row_max, log_sum). Each `shard` has a dropout mask of its own, even if the ranks share a seed."""
    query, key, value, terms, options, *_ = request
    tensors = query, key, value, *terms
    is_ordinary = eager.are_ordinary(tensors)
    if not is_ordinary and nested.has_any(query, key, value):
        return nested.attend(query, key, value, terms, options)

    def run(call: Call[Tensor]) -> Sequence[Tensor]:
        if call.dropout_p:
            call = call._replace(seed=draw_seed(query.device, shard))
        return sharded.attend(call) if not is_ordinary and sharded.has_any(tensors) else core.attend(call)

    results = _over_extra_dims(run, call_for(request, is_ordinary))
    return results if query.ndim > 2 or key.ndim > 2 or value.ndim > 2 else [result.squeeze(0) for result in results]


def _over_extra_dims(run: Callable[[Call[Tensor]], Sequence[Tensor]], call: Call[Tensor]) -> Sequence[Tensor]:
    """The kernels index two batch dimensions. Any before those are looped over, so that no mask is expanded."""
    if (rank := call.query.ndim) <= RANK:
        return run(call)

    def at(index: int) -> Call[Tensor]:
        def pick(tensor: Any) -> Any:
            if tensor is None or tensor.ndim < rank:
                return tensor
            return tensor[index] if tensor.shape[0] > index else tensor.sum(0, dtype=tensor.dtype)  # sizes 1 and 0

        query, key, value, *tensors = map(pick, (*call[:3], *call.tensors))
        return call._replace(query=query, key=key, value=value, tensors=tensors)

    count = call.query.shape[0]
    each = [_over_extra_dims(run, at(index)) for index in range(max(count, 1))]
    return [torch.stack(results)[:count] for results in zip(*each, strict=True)]


flash, flash_with_lse = (PublicOp("flash", ARGUMENTS, read, attend, with_lse) for with_lse in (False, True))
