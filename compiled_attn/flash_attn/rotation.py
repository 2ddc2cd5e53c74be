"""`flash_attn.ops.triton.rotary`: turns pairs of columns by the angles of each token's position."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiled_attn.torch_internals import eager

__all__ = ["apply_rotary"]

_HAS_TRITON = importlib.util.find_spec("triton") is not None


class Part(NamedTuple):
    """Some heads of a tensor, with their tokens' angles."""

    place: tuple[Any, ...]
    cos: Tensor
    sin: Tensor


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """`x` is `(batch, length, heads, dim)`, or packed by `cu_seqlens`. The tables are `(positions, pairs)`."""
    if x.ndim != (4 if cu_seqlens is None else 3):
        expected = "(batch, length, heads, dim)" if cu_seqlens is None else "(tokens, heads, dim), as it is packed"
        raise ValueError(f"x must have shape {expected}, got {tuple(x.shape)}")
    cos, sin = angles_of(x, cos, sin, seqlen_offsets, cu_seqlens)
    return rotate(x, [Part((), cos, -sin if conjugate else sin)], interleaved, inplace)


def angles_of(
    x: Tensor, cos: Tensor, sin: Tensor, offsets: int | Tensor, starts: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The tables' rows for the tokens of `x`."""
    if cos.ndim != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[-1]:
        shapes = f"{tuple(cos.shape)} and {tuple(sin.shape)}"
        raise ValueError(f"cos and sin must have one shape, (positions, at most {x.shape[-1] // 2}), got {shapes}")
    if cos.device != x.device or sin.device != x.device:
        raise ValueError(f"cos and sin must be on {x.device}, got {cos.device} and {sin.device}")
    count = x.shape[0] if starts is None else starts.shape[0] - 1
    if isinstance(offsets, Tensor) and offsets.shape != (count,):
        raise ValueError(f"seqlen_offsets must have shape ({count},), got {tuple(offsets.shape)}")
    rows: Any
    if starts is not None:
        tokens = torch.arange(x.shape[0], dtype=starts.dtype, device=x.device)
        sequence = (torch.searchsorted(starts.contiguous(), tokens, right=True) - 1).clamp(0, count - 1)
        rows = tokens - starts[sequence] + (offsets[sequence] if isinstance(offsets, Tensor) else offsets)
        rows = rows.where((tokens >= starts[0]) & (tokens < starts[-1]), 0)  # the others are padding
    elif isinstance(offsets, Tensor):
        rows = offsets[:, None] + torch.arange(x.shape[1], device=x.device)
    elif 0 <= offsets <= cos.shape[0] - x.shape[1]:
        rows = slice(offsets, offsets + x.shape[1])
    else:
        raise ValueError(f"cos and sin have {cos.shape[0]} positions, but {x.shape[1]} tokens start at {offsets}")
    return cos.detach()[rows], sin.detach()[rows]


def rotate(x: Tensor, parts: Sequence[Part], interleaved: bool, inplace: bool) -> Tensor:
    """As in flash-attn, autograd does not see a write in place: gradients flow through the result, not through `x`.

    If it did, a write to the queries would spoil the keys that were unbound from the same tensor. Forward mode,
    `torch.func` and `torch.export` must see it, since they lose what is written to `.data`.
    """
    is_tracked = x.requires_grad and torch.is_grad_enabled()
    shows_writes = eager.is_exporting() or eager.is_in_dual_level() or eager.are_transforms_active()
    if not (shows_writes or torch.compiler.is_compiling()):
        return (_Rotation.apply if is_tracked else _rotated)(x, parts, interleaved, inplace)
    out = x.clone()
    for place, cos, sin in parts:
        _turn_with_torch(x[place], out[place], cos, sin, interleaved)
    if inplace and shows_writes:
        return x.copy_(out)
    if inplace:
        x.data.copy_(out.detach())
    return x if inplace and not is_tracked else out


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, parts: Sequence[Part], interleaved: bool, inplace: bool) -> Tensor:
        ctx.parts, ctx.interleaved = parts, interleaved
        return _rotated(x, parts, interleaved, inplace)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        backwards = [part._replace(sin=-part.sin) for part in ctx.parts]
        return rotate(grad, backwards, ctx.interleaved, inplace=False), None, None, None


def _rotated(x: Tensor, parts: Sequence[Part], interleaved: bool, inplace: bool) -> Tensor:
    turns_all = parts[0].place == () and 2 * parts[0].cos.shape[-1] == x.shape[-1]
    out = x if inplace else torch.empty_like(x) if turns_all else x.clone()
    turn = _turn_with_torch
    if _HAS_TRITON and x.is_cuda and type(x) is Tensor and x.dtype != torch.float64:
        from compiled_attn.flash_attn.rotary_kernel import turn
    for place, cos, sin in parts:
        turn(x.data[place], out.data[place], cos, sin, interleaved)
    return out


def _turn_with_torch(x: Tensor, out: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> None:
    pairs, dtype = cos.shape[-1], torch.promote_types(x.dtype, torch.float32)
    sides = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    first, second = (x[..., side].to(dtype) for side in sides)
    cos, sin = cos[..., None, :], sin[..., None, :]
    out[..., sides[0]], out[..., sides[1]] = first * cos - second * sin, first * sin + second * cos
