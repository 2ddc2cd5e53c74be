"""`torch.ops.compiled_attn.flash` and `flash_with_lse`: options become a variant, and the core ops do the rest."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiled_attn.ops import checks, core, nested, sharded
from compiled_attn.ops.arguments import are_concrete, autocast, draw_seed, has_heads_inner, in_slots_for, read_options
from compiled_attn.ops.registration import define_composite, would_reach_kernel
from compiled_attn.ops.slots import flatten
from compiled_attn.problem.calls import Inputs
from compiled_attn.problem.layout import RANK
from compiled_attn.problem.memo import by_layouts
from compiled_attn.variant.variant import Variant

ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0.0, bool is_causal=False, *, "
    "float? scale=None, bool enable_gqa=False, Tensor? bias=None, float? softcap=None, Tensor? alibi_slopes=None, "
    "Tensor? sinks=None, SymInt? window_left=None, SymInt? window_right=None, SymInt? chunk_size=None, "
    'str align="top_left"'
)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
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
    shard: int = 0,
) -> Sequence[Tensor]:
    """(out, row_max, log_sum). Each `shard` has a dropout mask of its own, even if the ranks share a seed."""
    query, key, value = autocast(query, key, value)
    tensors = {"query": query, "key": key, "value": value}
    for name, tensor in (("attn_mask", attn_mask), ("bias", bias), ("alibi_slopes", alibi_slopes), ("sinks", sinks)):
        if tensor is not None:
            tensors[name] = tensor
    numbers = dropout_p, is_causal, scale, softcap, window_left, window_right, chunk_size, align
    is_concrete = are_concrete(tensors, numbers)
    call = (_remembered_call if is_concrete else _work_out_call)(tensors, *numbers)
    forward = core.run_forward if is_concrete and would_reach_kernel(tensors.values()) else core.attention_forward
    is_sharded = not is_concrete and sharded.has_any(tensors.values())

    def run(query: Tensor, key: Tensor, value: Tensor, *operands: Tensor | None) -> Sequence[Tensor]:
        seed = draw_seed(query.device, shard) if dropout_p else None
        options = call.ints, call.floats, call.scale, dropout_p, call.heads_inner, call.variant.text
        inputs = Inputs(query, key, value, sinks, seed, None, operands, *options)
        return sharded.attend(inputs) if is_sharded else forward(*flatten(core.with_tile_map(inputs)))

    operands = in_slots_for(tensors)
    if call.is_ready:
        return run(query, key, value, *operands)
    results = _over_extra_dims(run, *broadcast(query, key, value), *operands)
    return results if max(query.ndim, key.ndim, value.ndim) > 2 else [result.squeeze(0) for result in results]


class _Call(NamedTuple):
    """What follows from the arguments' layouts and the options."""

    is_ready: bool  # the core op takes query, key and value as they are
    variant: Variant
    ints: list[Any]
    floats: list[float]
    scale: float
    heads_inner: bool


def _work_out_call(
    tensors: Mapping[str, Tensor],
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    softcap: float | None,
    window_left: int | None,
    window_right: int | None,
    chunk_size: int | None,
    align: str,
) -> _Call:
    checks.check_numbers(dropout_p, scale, softcap, window_left, window_right, chunk_size, align)
    given = tensors["query"], tensors["key"], tensors["value"]
    query, key, _ = expanded = broadcast(*given)
    *rows, head_dim = query.shape
    shape = (*rows, key.shape[-2])
    offset = shape[-1] - shape[-2] if align == "bottom_right" else 0
    variant, ints, floats = read_options(
        tensors, shape, offset, is_causal, softcap, window_left, window_right, chunk_size
    )
    return _Call(
        is_ready=query.ndim <= RANK and all(map(operator.is_, given, expanded)),
        variant=variant,
        ints=ints,
        floats=floats,
        scale=1 / math.sqrt(head_dim) if scale is None else scale,
        heads_inner=has_heads_inner(query),
    )


_remembered_call = by_layouts(_work_out_call)


def broadcast(*tensors: Tensor) -> Sequence[Tensor]:
    """Query, key and value with a head dimension and the same leading ones, checked."""
    for name, tensor in zip(("query", "key", "value"), tensors, strict=True):
        if tensor.ndim < 2:
            raise ValueError(f"{name} must have shape (..., length, head dim), got {tuple(tensor.shape)}")
    query, key, value = (x.unsqueeze(0) if x.ndim == 2 else x for x in tensors)
    checks.check_inputs(query, key, value)
    if not (key.ndim == value.ndim == query.ndim and key.shape[:-2] == value.shape[:-2]) or (
        query.shape[:-3] != key.shape[:-3] or query.shape[-3] == 1 != key.shape[-3]
    ):
        try:
            *leading, key_heads = torch.broadcast_shapes((*query.shape[:-3], 1), key.shape[:-2], value.shape[:-2])
        except RuntimeError:
            shapes = ", ".join(str(tuple(x.shape)) for x in tensors)
            raise ValueError(f"the leading dims of query, key and value must broadcast, got shapes {shapes}") from None
        query = query.expand(*leading, key_heads if query.shape[-3] == 1 else -1, -1, -1)
        key, value = (x.expand(*leading, key_heads, -1, -1) for x in (key, value))
    heads, key_heads = query.shape[-3], key.shape[-3]
    if heads != key_heads and (key_heads == 0 or heads % key_heads != 0):
        raise ValueError(f"key's number of heads must divide query's, {heads}, got {key_heads}")
    return query, key, value


def _over_extra_dims(call: Any, *tensors: Any) -> Sequence[Tensor]:
    """The kernels index two batch dimensions. Any before those are looped over, so that no mask is expanded."""
    query = tensors[0]
    if query.ndim <= RANK:
        return call(*tensors)

    def part(tensor: Tensor | None, index: int) -> Tensor | None:
        if tensor is None or tensor.ndim < query.ndim:
            return tensor
        return tensor[index] if tensor.shape[0] > index else tensor.sum(0, dtype=tensor.dtype)  # sizes 1 and 0

    count = query.shape[0]
    parts = [_over_extra_dims(call, *(part(x, index) for x in tensors)) for index in range(max(count, 1))]
    return [torch.stack(results)[:count] for results in zip(*parts, strict=True)]


def flash(*args: Any, **options: Any) -> Tensor:
    if nested.has_any(args):
        return nested.attend(*args, **options)[0]
    return attend(*args, **options)[0]


def flash_with_lse(*args: Any, **options: Any) -> tuple[Tensor, Tensor]:
    if nested.has_any(args):
        return nested.attend(*args, **options)
    out, row_max, log_sum = attend(*args, **options)
    return out, row_max + log_sum


define_composite("flash", f"({ARGUMENTS}) -> Tensor", flash)
define_composite("flash_with_lse", f"({ARGUMENTS}) -> (Tensor, Tensor)", flash_with_lse)
