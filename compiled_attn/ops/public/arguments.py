"""What the public ops all do with their arguments."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compiled_attn.ops.public import checks
from compiled_attn.problem.layout import RANK
from compiled_attn.variant.bounds import MAX_SIZE
from compiled_attn.variant.options import Broadcast, Present, variant_for

SEED_RANGE = 2**63 - 1
_AUTOCAST_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class Terms(NamedTuple):
    """The tensors among `flash`'s options."""

    attn_mask: Any = None
    bias: Any = None
    alibi_slopes: Any = None
    sinks: Any = None

    def in_slots(self) -> tuple[Tensor | None, ...]:
        """What the variant of `read_options` loads."""
        slopes = self.alibi_slopes
        return self.attn_mask, self.bias, None if slopes is None else slopes.unsqueeze(-1).unsqueeze(-1)


class Options(NamedTuple):
    """The others."""

    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    softcap: float | None = None
    window_left: int | None = None
    window_right: int | None = None
    chunk_size: int | None = None
    align: str = "top_left"


FLOAT_OPTIONS = ("dropout_p", "scale", "softcap")


def with_floats(options: Mapping[str, Any]) -> dict[str, Any]:
    """For keywords that go straight to an op."""
    return {name: checks.as_float(name, x) if name in FLOAT_OPTIONS else x for name, x in options.items()}


class Numbers(NamedTuple):
    """The fields of a `Call` that follow from the options and the tensors' layouts."""

    ints: Sequence[Any]
    floats: Sequence[float]
    scale: float
    dropout_p: float
    heads_inner: bool
    variant: str


def read_options(
    query: Any, terms: Terms, options: Options, shape: Sequence[int], is_ragged: bool = False, is_packed: bool = False
) -> Numbers:
    """For scores of `shape`. It checks them too, and takes tensors or their layouts."""
    checks.check_numbers(options.dropout_p, *options[2:])
    attn_mask, bias, alibi_slopes, sinks = terms
    if attn_mask is not None:
        checks.check_operand("attn_mask", attn_mask, shape, query, may_be_bool=True)
    if bias is not None:
        checks.check_operand("bias", bias, shape, query)
    if alibi_slopes is not None:
        checks.check_operand("alibi_slopes", alibi_slopes, shape[:-2], query)
    if sinks is not None:
        checks.check_sinks(sinks, shape[-3], query)
    left: Any
    right: Any
    dropout_p, is_causal, scale, softcap, left, right, chunk, align = options
    if is_ragged and chunk is not None:  # without a tile map, only a window lets tiles be skipped
        left, right = (chunk - 1 if size is None else torch.sym_min(size, chunk - 1) for size in (left, right))
    # Each of a ragged call's sequences has a first position of its own, which kernels add.
    first_query = shape[-1] - shape[-2] if align == "bottom_right" and not is_ragged else 0
    operands = _describe(attn_mask), _describe(bias), _describe(alibi_slopes, missing_dims=2)
    switches = softcap is not None, bool(is_causal), *(size is not None for size in (left, right, chunk))
    return Numbers(
        ints=(
            first_query,
            *(0 if size is None else torch.sym_min(size, MAX_SIZE - 1) for size in (left, right, chunk)),
        ),
        floats=() if softcap is None else (softcap, 1 / softcap),
        scale=1 / math.sqrt(query.shape[-1]) if scale is None else scale,
        dropout_p=dropout_p,
        heads_inner=is_packed or has_heads_inner(query),  # which would guard on a count of tokens from `nonzero`
        variant=variant_for(Present._make([*operands, *switches])).text,
    )


def _describe(tensor: Tensor | None, missing_dims: int = 0) -> Broadcast | None:
    """`tensor` as the kernels get it, with `missing_dims` more at its end."""
    if tensor is None:
        return None
    return Broadcast(tensor.dtype, (*(bool(size != 1) for size in tensor.shape), *[False] * missing_dims)[-RANK:])


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """For its device."""
    if tensor.is_cuda:  # the name of any other device takes a microsecond to get
        return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None
    device = tensor.device.type
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


def autocast(*tensors: Tensor) -> Sequence[Tensor]:
    if (dtype := autocast_dtype(tensors[0])) is None:
        return tensors
    return [x.to(dtype) if x.dtype in _AUTOCAST_DTYPES else x for x in tensors]


def draw_seed(device: torch.device, shard: int = 0) -> Tensor:
    seed = torch.randint(SEED_RANGE, (), device=device)
    return seed ^ shard if shard else seed


def with_key_heads_for(shares: int, key: Tensor, value: Tensor) -> Sequence[Tensor]:
    """Repeats their heads until each of so many equal shares of the query's heads has its own."""
    if (copies := shares // math.gcd(int(key.shape[-3]), shares)) == 1:
        return key, value
    return [x.unsqueeze(-3).expand(*x.shape[:-2], copies, -1, -1).flatten(-4, -3) for x in (key, value)]


def has_heads_inner(query: Any) -> bool:
    """Results follow the layout of a query that was transposed from (..., L, H, D), as SDPA's do."""
    head_stride, row_stride = query.stride()[-3:-1]
    return not query.is_contiguous() and statically_known_true(head_stride <= row_stride)
