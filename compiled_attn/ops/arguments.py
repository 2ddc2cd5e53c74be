"""What the public ops all do with their arguments."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compiled_attn.ops import checks
from compiled_attn.problem.layout import RANK
from compiled_attn.variant.bounds import MAX_SIZE
from compiled_attn.variant.options import Broadcast, Present, variant_for
from compiled_attn.variant.variant import Variant

SEED_RANGE = 2**63 - 1
_CONCRETE_TYPES = frozenset([Tensor, torch.nn.Parameter, int, float, bool, str, type(None)])
_AUTOCAST_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def read_options(
    tensors: Mapping[str, Tensor],
    shape: Sequence[int],
    first_query: int,
    is_causal: bool,
    softcap: float | None,
    *sizes: int | None,
) -> tuple[Variant, list[Any], list[float]]:
    """The variant with its ints and floats, for scores of `shape`. `sizes` are those of the window and the chunks."""
    query = tensors["query"]
    attn_mask, bias, alibi_slopes, sinks = map(tensors.get, ("attn_mask", "bias", "alibi_slopes", "sinks"))
    if attn_mask is not None:
        checks.check_operand("attn_mask", attn_mask, shape, query, may_be_bool=True)
    if bias is not None:
        checks.check_operand("bias", bias, shape, query)
    if alibi_slopes is not None:
        checks.check_operand("alibi_slopes", alibi_slopes, shape[:-2], query)
    if sinks is not None:
        checks.check_sinks(sinks, shape[-3], query)
    operands = _describe(attn_mask), _describe(bias), _describe(alibi_slopes, missing_dims=2)
    switches = softcap is not None, is_causal, *(size is not None for size in sizes)
    return (
        variant_for(Present._make([*operands, *switches])),
        [first_query, *(0 if size is None else torch.sym_min(size, MAX_SIZE - 1) for size in sizes)],
        [] if softcap is None else [softcap, 1 / softcap],
    )


def in_slots_for(tensors: Mapping[str, Tensor]) -> tuple[Tensor | None, ...]:
    """What the variant of `read_options` loads."""
    slopes = tensors.get("alibi_slopes")
    return tensors.get("attn_mask"), tensors.get("bias"), None if slopes is None else slopes[..., None, None]


def _describe(tensor: Tensor | None, missing_dims: int = 0) -> Broadcast | None:
    """`tensor` as the kernels get it, with `missing_dims` more at its end."""
    if tensor is None:
        return None
    return Broadcast(tensor.dtype, (*(bool(size != 1) for size in tensor.shape), *[False] * missing_dims)[-RANK:])


def are_concrete(tensors: Mapping[str, Tensor], numbers: Iterable[Any]) -> bool:
    """False under tracing and transforms, where sizes may be symbols and tensors have no address."""
    is_plain = _CONCRETE_TYPES.issuperset(map(type, (*tensors.values(), *numbers)))
    return is_plain and not torch._C._are_functorch_transforms_active()


def autocast(*tensors: Tensor) -> Sequence[Tensor]:
    device = tensors[0].device.type
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return [x.to(dtype) if x.dtype in _AUTOCAST_DTYPES else x for x in tensors]


def draw_seed(device: torch.device, shard: int = 0) -> Tensor:
    seed = torch.randint(SEED_RANGE, (), device=device)
    return seed ^ shard if shard else seed


def with_key_heads_for(shares: int, key: Tensor, value: Tensor) -> Sequence[Tensor]:
    """Repeats their heads until each of so many equal shares of the query's heads has its own."""
    if (copies := shares // math.gcd(int(key.shape[-3]), shares)) == 1:
        return key, value
    return [x.unsqueeze(-3).expand(*x.shape[:-2], copies, -1, -1).flatten(-4, -3) for x in (key, value)]


def has_heads_inner(query: Tensor) -> bool:
    """Results follow the layout of a query that was transposed from (..., L, H, D), as SDPA's do."""
    head_stride, row_stride = query.stride()[-3:-1]
    return not query.is_contiguous() and statically_known_true(head_stride <= row_stride)
