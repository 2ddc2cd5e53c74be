"""Checks of the shapes and dtypes in calls on packed sequences and caches.

They only compare sizes with each other, so they also run while tracing, and before anything is written to a cache.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from compiled_attn.problem.layout import FP8, Layout
from compiled_attn.problem.records import sequence_count
from compiled_attn.problem.validation import FLOAT_DTYPES

Layouts = Mapping[str, Layout]

_BY_SEQUENCE = ("seqused_q", "seqused_k", "cache_seqlens", "cache_batch_idx", "cache_leftpad", "rotary_seqlens")
_STARTS = ("cu_seqlens_q", "cu_seqlens_k", "cu_seqlens_k_new")
# The tensors of integers, which kernels read as int32.
TABLES = (*_STARTS, *_BY_SEQUENCE, "page_table", "scheduler_metadata")
_EIGHT_BITS = (FP8, torch.int8)
_CACHE_TABLES = ("cache_seqlens", "cache_batch_idx", "cache_leftpad", "page_table")


def check_ragged(tensors: Layouts, dropout_p: float, key: str = "key", value: str = "value") -> None:
    """`key` and `value` are those tensors' names."""
    batch = _check_sequences(tensors, key, value)
    query, values = tensors["query"], tensors[value]
    if "qv" in tensors:
        _expect(tensors, "qv", (*query.shape[:-1], values.shape[-1]), [query.dtype])
    for name, scaled in (("q_descale", "query"), ("k_descale", key), ("v_descale", value)):
        if name in tensors:
            _expect(tensors, name, (batch, values.shape[1]), [torch.float32])
            if tensors[scaled].dtype not in _EIGHT_BITS:
                raise TypeError(f"{name} is for an 8-bit {scaled}, got {tensors[scaled].dtype}")
        elif tensors[scaled].dtype == torch.int8:
            raise ValueError(f"an int8 {scaled} needs {name}, which says what its integers stand for, got None")
    if "seqused_q" in tensors and "cu_seqlens_q" not in tensors:
        raise ValueError("seqused_q needs packed queries, got no cu_seqlens_q")
    if "cu_seqlens_k" in tensors and (given := [name for name in _CACHE_TABLES if name in tensors]):
        raise ValueError(f"packed keys are no cache, got cu_seqlens_k beside {given[0]}")
    if dropout_p and not is_trainable(tensors):
        raise ValueError(f"dropout_p must be 0 with a cache, 8 bits or qv, got {dropout_p}")


def is_trainable(tensors: Mapping[str, Any]) -> bool:
    """Whether a ragged call, given by its tensors or their layouts, has a backward."""
    is_packed = "cu_seqlens_q" in tensors and "cu_seqlens_k" in tensors
    return is_packed and "qv" not in tensors and tensors["key"].dtype in FLOAT_DTYPES


def check_append(tensors: Layouts) -> None:
    check_ragged(tensors, 0, "key_cache", "value_cache")
    batch, is_packed = sequence_count(tensors, tensors["query"]), "cu_seqlens_k_new" in tensors
    _expect(tensors, "key", (None,) * 4)
    for name in ("key", "value"):
        cache = tensors[f"{name}_cache"]
        shape = 1 if is_packed else batch, cache.shape[1], tensors["key"].shape[2], cache.shape[3]
        _expect(tensors, name, shape, [cache.dtype, *(FLOAT_DTYPES if cache.dtype in _EIGHT_BITS else ())])
        if any(stride == 0 and size > 1 for size, stride in zip(cache.shape, cache.strides, strict=True)):
            raise ValueError(f"{name}_cache must not be expanded if it is written to, got strides {cache.strides}")
    if "cache_seqlens" not in tensors:
        raise ValueError("cache_seqlens must say where key and value are appended, got None")
    if any(name in tensors for name in ("rotary_cos", "rotary_sin", "rotary_seqlens")):
        _check_rotary(tensors)


def _check_rotary(tensors: Layouts) -> None:
    if "rotary_cos" not in tensors or "rotary_sin" not in tensors:
        raise ValueError("rotary embedding needs both rotary_cos and rotary_sin")
    _expect(tensors, "rotary_cos", (None, None), (*FLOAT_DTYPES, FP8))
    _expect(tensors, "rotary_sin", tensors["rotary_cos"].shape, [tensors["rotary_cos"].dtype])
    (positions, pairs), head_dim = tensors["rotary_cos"].shape, tensors["query"].shape[-1]
    if positions == 0 or not 0 < 2 * pairs <= head_dim:
        raise ValueError(f"rotary_cos must have rows of 1 to {head_dim // 2} angles, got shape {(positions, pairs)}")


def _check_sequences(tensors: Layouts, key: str, value: str) -> int:
    """Returns their count."""
    _expect(tensors, "query", (1 if "cu_seqlens_q" in tensors else None, None, None, None), (*FLOAT_DTYPES, FP8))
    query = tensors["query"]
    if "cu_seqlens_q" in tensors:
        _expect(tensors, "cu_seqlens_q", (None,))
    if (batch := sequence_count(tensors, query)) < 0:
        raise ValueError("cu_seqlens_q must have one entry more than there are sequences, got none")
    rows = None if "cache_batch_idx" in tensors else batch
    shapes: dict[str, tuple[int | None, ...]] = dict.fromkeys((*_STARTS, "scheduler_metadata"), (batch + 1,))
    for name, shape in (shapes | dict.fromkeys(_BY_SEQUENCE, (batch,)) | {"page_table": (rows, None)}).items():
        if name in tensors:
            _expect(tensors, name, shape, (torch.int32, torch.int64))

    leading = 1 if "cu_seqlens_k" in tensors else None
    dtypes = [FP8] if query.dtype == FP8 else [query.dtype, *_EIGHT_BITS]
    _expect(tensors, key, (leading, None, None, query.shape[-1]), dtypes)
    _expect(tensors, value, (*tensors[key].shape[:-1], None), [tensors[key].dtype])
    count, heads, *_ = tensors[key].shape
    if heads == 0 or query.shape[1] % heads != 0:
        raise ValueError(f"{key}'s number of heads must divide query's, {query.shape[1]}, got {heads}")
    is_by_sequence = not any(name in tensors for name in ("cu_seqlens_k", "cache_batch_idx", "page_table"))
    if is_by_sequence and count < batch:
        raise ValueError(f"{key} must have a row for each of {batch} sequences, got shape {tuple(tensors[key].shape)}")
    for name in (key, "page_table"):
        if name in tensors and tensors[name].shape[0] == 0 and batch > 0:
            raise ValueError(f"{name} must not be empty, got shape {tuple(tensors[name].shape)}")
    return batch


def _expect(tensors: Layouts, name: str, shape: Sequence[int | None], dtypes: Collection[torch.dtype] = ()) -> None:
    """None stands for any size."""
    given = tensors[name]
    if dtypes and given.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {given.dtype}")
    pairs = zip(given.shape, shape, strict=False)
    if len(given.shape) != len(shape) or any(wanted is not None and size != wanted for size, wanted in pairs):
        expected = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape ({expected}), got {tuple(given.shape)}")
