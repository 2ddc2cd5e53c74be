"""Checks of `flash`'s arguments, each naming the argument, what was expected and what was given."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from compiled_attn.problem.validation import FLOAT_DTYPES


def check_inputs(query: Tensor, key: Tensor, value: Tensor) -> None:
    """For tensors that have a head dimension."""
    if query.dtype not in FLOAT_DTYPES:
        raise TypeError(f"query must be float16, bfloat16, float32 or float64, got {query.dtype}")
    for name, tensor in (("key", key), ("value", value)):
        check_device(name, tensor, query)
        if tensor.dtype != query.dtype:
            raise TypeError(f"{name} must have query's dtype, {query.dtype}, got {tensor.dtype}")
    if query.shape[-1] == 0:
        raise ValueError(f"query must have a head dim of at least 1, got shape {tuple(query.shape)}")
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(f"key must have query's head dim, {query.shape[-1]}, got shape {tuple(key.shape)}")
    if value.shape[-2] != key.shape[-2]:
        raise ValueError(f"value must have key's length, {key.shape[-2]}, got shape {tuple(value.shape)}")


def check_heads(query: Tensor, key: Tensor) -> None:
    heads, key_heads = query.shape[-3], key.shape[-3]
    if heads != key_heads and (key_heads == 0 or heads % key_heads != 0):
        raise ValueError(f"key's number of heads must divide query's, {heads}, got {key_heads}")


def check_device(name: str, tensor: Tensor, query: Tensor) -> None:
    if tensor.device != query.device:
        raise ValueError(f"{name} must be on query's device, {query.device}, got {tensor.device}")


def check_operand(name: str, tensor: Tensor, shape: Sequence[int], query: Tensor, may_be_bool: bool = False) -> None:
    check_device(name, tensor, query)
    if tensor.dtype not in FLOAT_DTYPES and not (may_be_bool and tensor.dtype == torch.bool):
        raise TypeError(f"{name} must be {'boolean or ' if may_be_bool else ''}floating, got {tensor.dtype}")
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.ndim > len(shape) or any(size != 1 and size != full for size, full in pairs):
        raise ValueError(f"{name} must broadcast to {tuple(shape)}, got shape {tuple(tensor.shape)}")


def check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 0:
            raise ValueError(f"{name} must be at least 0, got {count}")


def check_sinks(sinks: Tensor, heads: int, query: Tensor) -> None:
    if sinks.shape != (heads,):
        raise ValueError(f"sinks must have shape ({heads},), one per head, got {tuple(sinks.shape)}")
    check_operand("sinks", sinks, sinks.shape, query)


def as_float(name: str, value: Any) -> Any:
    """The dispatcher takes a tensor for a float, but drops its derivative, and cannot read one that is traced."""
    if not isinstance(value, Tensor):
        return value
    if (value.requires_grad and torch.is_grad_enabled()) or forward_ad.unpack_dual(value).tangent is not None:
        advice = "; to learn a scale, multiply the query by it and pass a scale of 1.0" if name == "scale" else ""
        raise TypeError(f"{name} must be a number, which gets no derivative, got a tensor that needs one{advice}")
    return float(value)


def check_numbers(
    dropout_p: float,
    scale: float | None,
    softcap: float | None,
    window_left: int | None,
    window_right: int | None,
    chunk_size: int | None,
    align: str,
) -> None:
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be between 0 and 1, got {dropout_p}")
    if scale is not None and not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be finite, got {scale}")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None for no cap, got {softcap}")
    for name, window in (("window_left", window_left), ("window_right", window_right)):
        if window is not None and window < 0:
            raise ValueError(f"{name} must be at least 0, or None for no limit, got {window}")
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, or None for no chunks, got {chunk_size}")
    if align not in ("top_left", "bottom_right"):
        raise ValueError(f"align must be 'top_left' or 'bottom_right', got {align!r}")
