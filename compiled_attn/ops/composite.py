"""`torch.ops.compiled_attn.flash` and `flash_with_lse`: options become a variant, and the core ops do the rest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compiled_attn.kernels.dispatch import Inputs
from compiled_attn.kernels.problem import RANK
from compiled_attn.ops import checks, core
from compiled_attn.variant.bounds import MAX_SIZE
from compiled_attn.variant.options import Broadcast, Options, variant_for
from compiled_attn.variant.variant import Variant

_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0.0, bool is_causal=False, *, "
    "float? scale=None, bool enable_gqa=False, Tensor? bias=None, float? softcap=None, Tensor? alibi_slopes=None, "
    "Tensor? sinks=None, SymInt? window_left=None, SymInt? window_right=None, SymInt? chunk_size=None, "
    'str align="top_left"'
)
SEED_RANGE = 2**63 - 1


def _attend(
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
) -> Sequence[Tensor]:
    """(out, row_max, log_sum)."""
    checks.check_numbers(dropout_p, scale, softcap, window_left, window_right, chunk_size, align)
    has_heads = max(query.ndim, key.ndim, value.ndim) > 2
    query, key, value = _broadcast(*_autocast(query, key, value))
    *rows, head_dim = query.shape
    shape = (*rows, key.shape[-2])
    if attn_mask is not None:
        checks.check_operand("attn_mask", attn_mask, shape, query, may_be_bool=True)
    if bias is not None:
        checks.check_operand("bias", bias, shape, query)
    if alibi_slopes is not None:
        checks.check_operand("alibi_slopes", alibi_slopes, shape[:-2], query)
        alibi_slopes = alibi_slopes[..., None, None]
    if sinks is not None:
        checks.check_sinks(sinks, query)

    tensors = [attn_mask, bias, alibi_slopes]
    sizes = window_left, window_right, chunk_size
    ints: list[Any] = [shape[-1] - shape[-2] if align == "bottom_right" else 0]
    ints += [0 if size is None else torch.sym_min(size, MAX_SIZE - 1) for size in sizes]
    floats = [softcap, 1 / softcap] if softcap is not None else []
    scale = 1 / math.sqrt(head_dim) if scale is None else scale

    def call(query: Tensor, key: Tensor, value: Tensor, *tensors: Tensor | None) -> Sequence[Tensor]:
        present = softcap is not None, is_causal, *(size is not None for size in sizes)
        variant = variant_for(Options._make([*map(_describe, tensors), *present]))
        seed = torch.randint(SEED_RANGE, (), device=query.device) if dropout_p else None
        tile_map = _tile_map(variant, tensors, ints, floats, query, key)
        options = scale, dropout_p, _has_heads_inner(query), variant.text
        return core.attention_forward(
            *core.flatten(Inputs(query, key, value, sinks, seed, tile_map, tensors, ints, floats, *options))
        )

    results = _over_extra_dims(call, query, key, value, *tensors)
    return results if has_heads else [result.squeeze(0) for result in results]


def _autocast(*tensors: Tensor) -> Sequence[Tensor]:
    device = tensors[0].device.type
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return [x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors]


def _broadcast(*tensors: Tensor) -> Sequence[Tensor]:
    """Query, key and value with a head dimension and the same leading ones, checked."""
    for name, tensor in zip(("query", "key", "value"), tensors, strict=True):
        if tensor.ndim < 2:
            raise ValueError(f"{name} must have shape (..., length, head dim), got {tuple(tensor.shape)}")
    query, key, value = (x.unsqueeze(0) if x.ndim == 2 else x for x in tensors)
    checks.check_inputs(query, key, value)
    if not (key.ndim == value.ndim == query.ndim and key.shape[:-2] == value.shape[:-2]) or (
        query.shape[:-3] != key.shape[:-3] or query.shape[-3] == 1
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


def _describe(tensor: Tensor | None) -> Broadcast | None:
    return None if tensor is None else Broadcast(tensor.dtype, tuple(bool(size != 1) for size in tensor.shape))


def _has_heads_inner(query: Tensor) -> bool:
    """Results follow the layout of a query that was transposed from (..., L, H, D), as SDPA's do."""
    head_stride, row_stride = query.stride()[-3:-1]
    return not query.is_contiguous() and statically_known_true(head_stride <= row_stride)


def _tile_map(
    variant: Variant, tensors: Sequence[Tensor | None], ints: list[int], floats: list[float], query: Tensor, key: Tensor
) -> Tensor | None:
    if variant.masking is None:
        return None
    masks = [x.detach() if x is not None and slot in variant.mask_slots else None for slot, x in enumerate(tensors)]
    shape = (*query.shape[:-1], key.shape[-2])
    return core.tile_map(*core.in_slots(masks), ints, floats, shape, query.device, variant.text)


def _flash(*args: Any, **options: Any) -> Tensor:
    return _attend(*args, **options)[0]


def _flash_with_lse(*args: Any, **options: Any) -> tuple[Tensor, Tensor]:
    out, row_max, log_sum = _attend(*args, **options)
    return out, row_max + log_sum


_library = torch.library.Library("compiled_attn", "FRAGMENT")
for _name, _returns, _function in (
    ("flash", "Tensor", _flash),
    ("flash_with_lse", "(Tensor, Tensor)", _flash_with_lse),
):
    _library.define(f"{_name}({_ARGUMENTS}) -> {_returns}", tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(_name, _function, "CompositeImplicitAutograd")
