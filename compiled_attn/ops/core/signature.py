"""The core ops' schemas, and the way between their flat arguments and the records of problem/call.py.

Exported programs hold these schemas, so an argument is only ever added at the end, with a default. A variant's tensors
travel in a fixed number of optional slots, so that each has a gradient output of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from compiled_attn.problem.call import Append, Cache, Call, Descales, Masks, Packed, Rotary, Saved, Sequences
from compiled_attn.problem.tangents import Tangents
from compiled_attn.variant.bounds import MAX_SIZE
from compiled_attn.variant.variant import TENSOR_SLOTS

_PACKING = ("cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k")
_CACHING = ("cache_seqlens", "cache_batch_idx", "cache_leftpad", "page_table", "scheduler_metadata")
_SEQUENCE_TENSORS = ("qv", *_PACKING, *_CACHING, "q_descale", "k_descale", "v_descale")
# The arguments that kernels read as int32.
TABLES = (*_PACKING, *_CACHING, "cu_seqlens_k_new", "rotary_seqlens")

FIRST_SLOT = Call._fields.index("tensors")
END_OF_SLOTS = FIRST_SLOT + TENSOR_SLOTS
_DENSE = len(Call._fields) + TENSOR_SLOTS - 2
# The forward's other tensors, which a dense call leaves out.
SEQUENCE_TENSORS = slice(_DENSE + 1, _DENSE + 1 + len(_SEQUENCE_TENSORS))
# A backward takes so many arguments before the forward's.
SAVED = len(Saved._fields)


def optional_tensors(names: Sequence[str], default: str = "") -> str:
    return ", ".join(f"Tensor? {name}{default}" for name in names)


def backward_schema(arguments: str, slots: int) -> str:
    saved = "Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor row_max, Tensor log_sum, int grad_slots"
    of_slots = optional_tensors([f"grad_tensor{slot}" for slot in range(slots)])
    return (
        f"({saved}, {arguments}) -> (Tensor grad_query, Tensor grad_key, Tensor grad_value, Tensor delta, {of_slots})"
    )


_OPERANDS = optional_tensors([f"tensor{slot}" for slot in range(TENSOR_SLOTS)]) + ", SymInt[] ints, float[] floats"
DENSE_CALL = (
    f"Tensor query, Tensor key, Tensor value, Tensor? sinks, Tensor? seed, Tensor? tile_map, {_OPERANDS}, "
    "float scale, float dropout_p, bool heads_inner, str variant"
)
CALL = (
    f"{DENSE_CALL}, bool is_ragged=False, {optional_tensors(_SEQUENCE_TENSORS, '=None')}, "
    f"SymInt max_queries={MAX_SIZE}, SymInt max_keys={MAX_SIZE}, bool aligns_ends=False, int num_splits=0, "
    "int sm_margin=0, bool deterministic=False, bool has_no_gradient=False"
)
_TANGENTS = [f"tangent_{name}" for name in (*Call._fields[:4], *(f"tensor{slot}" for slot in range(TENSOR_SLOTS)))]
TANGENT_SCHEMA = (
    f"(Tensor out, Tensor row_max, Tensor log_sum, {optional_tensors(_TANGENTS)}, {DENSE_CALL}) -> (Tensor, Tensor)"
)
# That op takes so many arguments before the forward's.
TANGENTS = 3 + len(_TANGENTS)
RESULTS = "(Tensor out, Tensor row_max, Tensor log_sum)"
MASKS = (
    f"{_OPERANDS}, SymInt[] shape, Device device, str variant, {optional_tensors(_PACKING, '=None')}, "
    "bool aligns_ends=False"
)
APPEND = (
    "Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor query, Tensor key, Tensor value, Tensor cache_seqlens, "
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k_new, Tensor? cache_batch_idx, Tensor? cache_leftpad, "
    "Tensor? page_table, Tensor? k_descale, Tensor? v_descale, Tensor? rotary_cos, Tensor? rotary_sin, "
    "Tensor? rotary_seqlens, bool rotary_interleaved, bool rotary_per_query"
)


def in_slots(tensors: Sequence[Any]) -> tuple[Any, ...]:
    return *tensors, *[None] * (TENSOR_SLOTS - len(tensors))


def flatten(call: Call[Any]) -> tuple[Any, ...]:
    """The forward op's arguments."""
    dense = *call[:FIRST_SLOT], *in_slots(call.tensors), *call[FIRST_SLOT + 1 : -1]
    if (sequences := call.sequences) is None:
        return dense
    return *dense, True, sequences.qv, *_packing(sequences), *sequences.cache, *sequences.descales, *sequences[4:]


def unflatten(args: Sequence[Any]) -> Call[Any]:
    """The dispatcher leaves out the last arguments if they have their defaults."""
    sequences = None
    if len(args) > _DENSE and args[_DENSE]:
        sequences = _sequences(*args[_DENSE + 1 :], *[None] * (SEQUENCE_TENSORS.stop - len(args)))
    return Call._make([*args[:FIRST_SLOT], args[FIRST_SLOT:END_OF_SLOTS], *args[END_OF_SLOTS:_DENSE], sequences])


def unflatten_backward(args: Sequence[Any]) -> tuple[Saved[Any], Call[Any]]:
    return Saved._make(args[:SAVED]), unflatten(args[SAVED:])


def unflatten_tangents(args: Sequence[Any]) -> tuple[Tangents[Any], Call[Any]]:
    first_slot = TANGENTS - TENSOR_SLOTS
    return Tangents._make([*args[:first_slot], args[first_slot:TANGENTS]]), unflatten(args[TANGENTS:])


def flatten_masks(masks: Masks[Any]) -> tuple[Any, ...]:
    dense = *in_slots(masks.tensors), *masks[1:-1]
    return dense if masks.sequences is None else (*dense, *_packing(masks.sequences), masks.sequences.aligns_ends)


def unflatten_masks(args: Sequence[Any]) -> Masks[Any]:
    end = TENSOR_SLOTS + len(Masks._fields) - 2
    query_starts, key_starts, used_queries, used_keys, aligns_ends = [*args[end:], *[None] * 5][:5]
    queries, keys = _packed(query_starts, used_queries, "q"), _packed(key_starts, used_keys, "k")
    sequences = Sequences(queries, keys or Cache(), aligns_ends=bool(aligns_ends)) if queries or keys else None
    return Masks._make([args[:TENSOR_SLOTS], *args[TENSOR_SLOTS:end], sequences])


def flatten_append(append: Append[Any]) -> tuple[Any, ...]:
    sequences, cache = append.sequences, append.sequences.cache
    starts = (packed and packed.starts for packed in (sequences.queries, append.new_keys))
    tables = cache.lengths, *starts, cache.rows, cache.left_padding, cache.pages
    return *append[:5], *tables, *sequences.descales[1:], *(append.rotary or (None, None, None, False, False))


def unflatten_append(args: Sequence[Any]) -> Append[Any]:
    lengths, query_starts, key_starts, rows, left_padding, pages, *descales = args[5:13]
    cache = Cache(lengths, rows, left_padding, pages)
    sequences = Sequences(_packed(query_starts, None, "q"), cache, descales=Descales(None, *descales))
    rotary = rotary_of(*args[13:])
    return Append._make([*args[:5], sequences, _packed(key_starts, None, "k_new"), rotary])


def rotary_of(cos: Any, sin: Any, offsets: Any, interleaved: bool, per_query: bool) -> Rotary[Any] | None:
    if cos is None and sin is None and offsets is None:
        return None
    if cos is None or sin is None:
        raise ValueError("rotary embedding needs both rotary_cos and rotary_sin")
    return Rotary(cos, sin, offsets, interleaved, per_query)


def _sequences(qv: Any, query_starts: Any, key_starts: Any, used_queries: Any, used_keys: Any, *rest: Any) -> Any:
    cache, keys = Cache._make(rest[:5]), _packed(key_starts, used_keys, "k")
    if keys and (given := [name for name, table in zip(_CACHING, cache, strict=True) if table is not None]):
        raise ValueError(f"packed keys are no cache, got cu_seqlens_k beside {given[0]}")
    return Sequences(_packed(query_starts, used_queries, "q"), keys or cache, qv, Descales._make(rest[5:8]), *rest[8:])


def _packed(starts: Any, used: Any, side: str) -> Packed[Any] | None:
    if starts is None and used is not None:
        raise ValueError(f"seqused_{side} is for packed sequences, got no cu_seqlens_{side}")
    return None if starts is None else Packed(starts, used)


def _packing(sequences: Sequences[Any]) -> tuple[Any, ...]:
    queries, keys = (packed or (None, None) for packed in (sequences.queries, sequences.packed_keys))
    return queries[0], keys[0], queries[1], keys[1]
