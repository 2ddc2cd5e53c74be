"""What all of flash-attn 2's functions have in common: the order of their arguments, and the dtype of their results."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, ParamSpec

import torch
from torch import Tensor

Parameters = ParamSpec("Parameters")


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _is_flag(value: Any) -> bool:
    return isinstance(value, bool) or (not isinstance(value, float) and "bool" in str(getattr(value, "dtype", "")))


def _is_not_a_matrix(value: Any) -> bool:
    return value is not None and not (isinstance(value, Tensor) and value.ndim == 2)


# True for what flash-attn 2 never has in an argument's place, and FlashAttention-3 does. The comments say what that is.
_IS_MISPLACED: dict[str, Callable[[Any], bool]] = {
    "dropout_p": lambda x: x is None or _is_array(x) or x >= 1,  # softmax_scale, seqused_q
    "softmax_scale": lambda x: _is_flag(x) or _is_array(x),  # causal, seqused_k, page_table
    "causal": _is_array,  # qv, cu_seqlens_q
    "window_size": lambda x: x is None or _is_flag(x),  # q_descale, causal
    "rotary_cos": _is_not_a_matrix,  # qv
    "cache_seqlens": lambda x: isinstance(x, Tensor) and x.is_floating_point(),  # rotary_sin
    "cache_batch_idx": lambda x: isinstance(x, int),  # cache_seqlens
    "block_table": _is_not_a_matrix,  # cache_leftpad
}


def as_in_flash_attn(function: Callable[Parameters, Any]) -> Callable[Parameters, Any]:
    """Refuses a call in FlashAttention-3's order, and leaves autocast out, as flash-attn is no op that it knows."""
    parameters = inspect.signature(function).parameters.values()
    names = tuple(x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD)
    required = sum(x.kind is x.POSITIONAL_OR_KEYWORD and x.default is x.empty for x in parameters)

    @functools.wraps(function)
    def call(*args: Parameters.args, **keywords: Parameters.kwargs) -> Any:
        if len(args) > required:
            further = [name for name in keywords if name not in names]
            _check_order(function.__name__, dict(zip(names, args, strict=False)), further)
        first = args[0] if args else keywords.get(names[0])
        device = first.device.type if isinstance(first, Tensor) and not first.is_meta else "cpu"
        if not torch.is_autocast_enabled(device):
            return function(*args, **keywords)
        with torch.autocast(device, enabled=False):
            return function(*args, **keywords)

    return call


def _check_order(function: str, by_position: Mapping[str, Any], further_keywords: Collection[str]) -> None:
    misplaced = [name for name, value in by_position.items() if name in _IS_MISPLACED and _IS_MISPLACED[name](value)]
    # A lone scale looks like a dropout rate, and lengths look like rows of the cache. There the keywords may tell.
    if further_keywords and by_position.get("dropout_p") and "softmax_scale" not in by_position:
        misplaced.append("dropout_p")
    if further_keywords and by_position.get("cache_batch_idx") is not None and by_position["cache_seqlens"] is None:
        misplaced.append("cache_batch_idx")
    if misplaced:
        raise TypeError(
            f"{function} takes its arguments in flash-attn 2's order, but the one in the place of {misplaced[0]} "
            "suggests FlashAttention-3's. Pass the optional arguments by keyword"
        )
