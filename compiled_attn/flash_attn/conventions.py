"""What all of flash-attn 2's functions have in common: the order and meaning of arguments, and the results' dtype."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ParamSpec

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

Parameters = ParamSpec("Parameters")
Window = Sequence[int] | Tensor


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


def scoring_options(
    scale: float | None,
    causal: bool,
    window: Window,
    softcap: float,
    alibi_slopes: Tensor | None,
    chunk: int = 0,
    sinks: Tensor | None = None,
) -> dict[str, Any]:
    """As `flash` names them."""
    return {
        "scale": scale,
        "is_causal": causal,
        "window_left": window_limit(window[0]),
        "window_right": window_limit(window[1]),
        "softcap": softcap if softcap > 0 else None,
        "alibi_slopes": alibi_slopes,
        "chunk_size": chunk_limit(chunk),
        "sinks": sinks,
    }


def window_limit(size: int | Tensor) -> int | None:
    size = int(size) if isinstance(size, Tensor) else size
    return None if size < 0 else size


def chunk_limit(size: int | None) -> int | None:
    return size if size is not None and size > 0 else None


def cache_capacity(k_cache: Tensor, page_table: Tensor | None) -> int:
    """How many tokens one sequence can hold."""
    return k_cache.shape[1] * (1 if page_table is None else page_table.shape[-1])


def length_hint(length: int | Tensor | None) -> int | None:
    """Reading one from a GPU would stall the host, and it is only a hint."""
    if isinstance(length, Tensor):
        return int(length) if length.is_cpu and not torch.compiler.is_compiling() else None
    if length is None or not torch.compiler.is_compiling():
        return length
    return length if guard_or_false(length >= 0) or guard_or_false(length < 0) else None  # neither, after `item()`


def as_packed(tensor: Tensor, starts: Tensor | None) -> tuple[Tensor, Tensor]:
    """As `(tokens, heads, dim)`, with where each sequence starts."""
    if starts is not None:
        return tensor, starts
    if tensor.ndim != 4:
        raise ValueError(f"without cu_seqlens, tensors must be (batch, length, heads, dim), got {tuple(tensor.shape)}")
    batch, length = tensor.shape[:2]
    return tensor.flatten(0, 1), torch.arange(batch + 1, dtype=torch.int32, device=tensor.device) * length


def by_batch(statistic: Tensor, q: Tensor) -> Tensor:
    """From `(heads, tokens)` to `(batch, heads, length)`, unless `q` is packed."""
    return statistic if q.ndim == 3 else statistic.unflatten(1, q.shape[:2]).transpose(0, 1).contiguous()


def places_in_qkv(qkv: Tensor, query_heads: int | None) -> list[tuple[Any, ...]]:
    """The indices of the queries, the keys and the values."""
    batch_and_length = slice(None), slice(None)
    if qkv.ndim == 5 and qkv.shape[2] == 3:
        return [(*batch_and_length, place) for place in range(3)]
    if qkv.ndim != 4 or query_heads is None or qkv.shape[2] <= query_heads or (qkv.shape[2] - query_heads) % 2:
        raise ValueError(
            "qkv must have shape (batch, length, 3, heads, dim) or (batch, length, num_heads_q + 2 * key heads, dim), "
            f"got {tuple(qkv.shape)} and num_heads_q={query_heads}"
        )
    first_value = (qkv.shape[2] + query_heads) // 2
    spans = slice(query_heads), slice(query_heads, first_value), slice(first_value, None)
    return [(*batch_and_length, span) for span in spans]
