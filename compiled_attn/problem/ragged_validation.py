"""Checks of the shapes and dtypes in calls on packed sequences and caches.

They only compare sizes with each other, so they also run while tracing, and before anything is written to a cache.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch

from compiled_attn.problem.call import Append, Call, Masks, Packed, Sequences
from compiled_attn.problem.layout import FP8
from compiled_attn.problem.validation import FLOAT_DTYPES

_EIGHT_BITS = (FP8, torch.int8)
_INTEGERS = (torch.int32, torch.int64)


def check_ragged(call: Call[Any], suffix: str = "") -> None:
    """The caller knows the keys and values by names with this `suffix`."""
    query, value, sequences = call.query, call.value, call.sequences
    assert sequences is not None
    key_name, value_name = f"key{suffix}", f"value{suffix}"
    batch = _check_tables(query, sequences)
    _check_keys(call, sequences, key_name, value_name)
    _expect("qv", sequences.qv, (*query.shape[:-1], value.shape[-1]), [query.dtype])
    for name, descale, scaled_name, scaled in zip(
        ("q_descale", "k_descale", "v_descale"), sequences.descales, ("query", key_name, value_name), call, strict=False
    ):
        _expect(name, descale, (batch, value.shape[1]), [torch.float32])
        dtype = scaled.dtype  # type: ignore[union-attr]
        if descale is not None and dtype not in _EIGHT_BITS:
            raise TypeError(f"{name} is for an 8-bit {scaled_name}, got {dtype}")
        if descale is None and dtype == torch.int8:
            raise ValueError(f"an int8 {scaled_name} needs {name}, which says what its integers stand for, got None")
    if call.dropout_p and not call.has_backward:
        raise ValueError(f"dropout_p must be 0 with a cache, 8 bits or qv, got {call.dropout_p}")


def check_append(append: Append[Any]) -> None:
    check_ragged(Call(append.query, append.key_cache, append.value_cache, sequences=append.sequences), "_cache")
    batch = append.sequences.count(append.query)
    _check_packed(append.new_keys, batch, "k_new")
    _expect("key", append.key, (None,) * 4)
    for name, new, cache in (("key", append.key, append.key_cache), ("value", append.value, append.value_cache)):
        shape = 1 if append.new_keys else batch, cache.shape[1], append.key.shape[2], cache.shape[3]
        _expect(name, new, shape, [cache.dtype, *(FLOAT_DTYPES if cache.dtype in _EIGHT_BITS else ())])
        if is_expanded(cache):
            raise ValueError(f"{name}_cache must not be expanded if it is written to, got strides {cache.stride()}")
    if append.sequences.cache.lengths is None:
        raise ValueError("cache_seqlens must say where key and value are appended, got None")
    if rotary := append.rotary:
        _expect("rotary_seqlens", rotary.offsets, (batch,), _INTEGERS)
        _expect("rotary_cos", rotary.cos, (None, None), (*FLOAT_DTYPES, FP8))
        _expect("rotary_sin", rotary.sin, rotary.cos.shape, [rotary.cos.dtype])
        (positions, pairs), most = rotary.cos.shape, append.query.shape[-1] // 2
        if positions == 0 or not 0 < pairs <= most:
            raise ValueError(f"rotary_cos must have rows of 1 to {most} angles, got shape {(positions, pairs)}")


def is_expanded(tensor: Any) -> bool:
    """Then several of its elements share their memory, and it cannot be written to."""
    strides = tensor.stride()
    return 0 in strides and any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, strides, strict=True))


def check_packed_masks(masks: Masks[Any]) -> None:
    if masks.sequences is None:
        return
    if len(masks.shape) != 4 or not (masks.sequences.queries and masks.sequences.packed_keys):
        raise ValueError(f"a packed tile map needs scores of 4 dims, cu_seqlens_q and cu_seqlens_k, got {masks.shape}")
    _check_packed(masks.sequences.queries, masks.shape[0], "q")
    _check_packed(masks.sequences.packed_keys, masks.shape[0], "k")


def _check_tables(query: Any, sequences: Sequences[Any]) -> int:
    """Returns the count of sequences."""
    _expect("query", query, (1 if sequences.queries else None, None, None, None), (*FLOAT_DTYPES, FP8))
    if sequences.queries:
        _expect("cu_seqlens_q", sequences.queries.starts, (None,))
    if (batch := sequences.count(query)) < 0:
        raise ValueError("cu_seqlens_q must have one entry more than there are sequences, got none")
    _check_packed(sequences.queries, batch, "q")
    _check_packed(sequences.packed_keys, batch, "k")
    cache = sequences.cache
    _expect("cache_seqlens", cache.lengths, (batch,), _INTEGERS)
    _expect("cache_batch_idx", cache.rows, (batch,), _INTEGERS)
    _expect("cache_leftpad", cache.left_padding, (batch,), _INTEGERS)
    _expect("page_table", cache.pages, (batch if cache.rows is None else None, None), _INTEGERS)
    _expect("scheduler_metadata", cache.schedule, (batch + 1,), _INTEGERS)
    return batch


def _check_packed(packed: Packed[Any] | None, batch: int, side: str) -> None:
    if packed:
        _expect(f"cu_seqlens_{side}", packed.starts, (batch + 1,), _INTEGERS)
        _expect(f"seqused_{side}", packed.used, (batch,), _INTEGERS)


def _check_keys(call: Call[Any], sequences: Sequences[Any], key_name: str, value_name: str) -> None:
    query, key, cache, batch = call.query, call.key, sequences.cache, sequences.count(call.query)
    dtypes = [FP8] if query.dtype == FP8 else [query.dtype, *_EIGHT_BITS]
    _expect(key_name, key, (1 if sequences.packed_keys else None, None, None, None), dtypes)
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(f"{key_name} must have query's head dim, {query.shape[-1]}, got {key.shape[-1]}")
    _expect(value_name, call.value, (*key.shape[:-1], None), [key.dtype])
    count, heads, *_ = key.shape
    if heads == 0 or query.shape[1] % heads != 0:
        layout = "" if sequences.packed_keys else "; a query's heads go before its length, and a cache's too"
        raise ValueError(f"{key_name}'s number of heads must divide query's, {query.shape[1]}, got {heads}{layout}")
    if not sequences.packed_keys and cache.rows is None and cache.pages is None and count < batch:
        raise ValueError(f"{key_name} must have a row for each of {batch} sequences, got shape {tuple(key.shape)}")
    for name, tensor in ((key_name, key), ("page_table", cache.pages)):
        if tensor is not None and tensor.shape[0] == 0 and batch > 0:
            raise ValueError(f"{name} must not be empty, got shape {tuple(tensor.shape)}")


def _expect(name: str, given: Any, shape: Sequence[int | None], dtypes: Collection[torch.dtype] = ()) -> None:
    """Of a tensor that is there. None stands for any size."""
    if given is None:
        return
    if dtypes and given.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {given.dtype}")
    pairs = zip(given.shape, shape, strict=False)
    if len(given.shape) != len(shape) or any(wanted is not None and size != wanted for size, wanted in pairs):
        expected = ", ".join("any" if size is None else str(size) for size in shape) + "," * (len(shape) == 1)
        raise ValueError(f"{name} must have shape ({expected}), got {tuple(given.shape)}")
