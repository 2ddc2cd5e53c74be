"""The variant that `flash`'s options describe."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from compiled_attn.variant.band import required_conditions
from compiled_attn.variant.expression import AXES, HIDDEN, KEY, QUERY, SCORE, TRUE, ZERO, Expr, load, scalar
from compiled_attn.variant.primitives import Kind
from compiled_attn.variant.variant import Variant


class Broadcast(NamedTuple):
    """What the variant's structure takes from a tensor."""

    dtype: torch.dtype
    varies: tuple[bool, ...]  # per dimension: is its size other than 1?


class Present(NamedTuple):
    """Which options are present. Their values travel beside the variant: see `ints` and `floats` below."""

    attn_mask: Broadcast | None
    bias: Broadcast | None
    alibi_slopes: Broadcast | None  # with two more dimensions of size 1, so that it broadcasts to the scores
    softcap: bool
    is_causal: bool
    window_left: bool
    window_right: bool
    chunk_size: bool


# Tensor slots hold (attn_mask, bias, alibi_slopes).
_MASK, _BIAS, _SLOPES = range(3)
# ints: (position of the first query, window_left, window_right, chunk_size).
FIRST_QUERY, _WINDOW_LEFT, _WINDOW_RIGHT, _CHUNK_SIZE = (scalar(slot, Kind.INT) for slot in range(4))
# floats: (softcap, 1 / softcap), so that the kernels need not divide.
_SOFTCAP, _INVERSE_SOFTCAP = (scalar(slot, Kind.FLOAT) for slot in range(2))
_SAME_CHUNK = ((QUERY + FIRST_QUERY) // _CHUNK_SIZE).apply("eq", KEY // _CHUNK_SIZE)


@functools.cache
def variant_for(present: Present) -> Variant:
    i, j = QUERY + FIRST_QUERY, KEY
    score, visible = SCORE, TRUE
    if present.softcap:
        score = (score * _INVERSE_SOFTCAP).apply("tanh") * _SOFTCAP
    if present.alibi_slopes:
        score -= _load(_SLOPES, present.alibi_slopes) * (i - j).apply("abs").to(Kind.FLOAT)
    if present.bias:
        score = _add(score, _load(_BIAS, present.bias), present.bias.dtype)
    if present.attn_mask and present.attn_mask.dtype == torch.bool:
        visible &= _load(_MASK, present.attn_mask)
    elif present.attn_mask:
        score = _add(score, _load(_MASK, present.attn_mask).apply("mask"), present.attn_mask.dtype)
    if present.is_causal:
        visible &= j <= i
    if present.window_left:
        visible &= i - _WINDOW_LEFT <= j
    if present.window_right:
        visible &= j <= i + _WINDOW_RIGHT
    if present.chunk_size:
        visible &= _SAME_CHUNK
    return Variant.of(visible.where(score, HIDDEN))


def chunk_size_of(variant: Variant, ints: Sequence[int]) -> int:
    """0 unless the variant shows each query only its own chunk."""
    return ints[_CHUNK_SIZE.value] if _SAME_CHUNK in required_conditions(variant.score) else 0


def _load(slot: int, tensor: Broadcast) -> Expr:
    aligned = AXES[len(AXES) - len(tensor.varies) :]
    indices = [axis if varies else ZERO for axis, varies in zip(aligned, tensor.varies, strict=True)]
    return load(slot, Kind.BOOL if tensor.dtype == torch.bool else Kind.FLOAT, indices)


def _add(score: Expr, addend: Expr, dtype: torch.dtype) -> Expr:
    return score.apply("add_half" if dtype == torch.float16 else "add", addend)
