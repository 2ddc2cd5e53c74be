"""Reads the ops that programs hold if they were exported in format 1, as calls of today's.

Format 1 had a pair of ops of its own for packed and cached sequences, with four slots and no tile map. Its other ops
are today's without their last arguments.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from compiled_attn.ops import core
from compiled_attn.ops.core import signature
from compiled_attn.ops.registration import CompositeOp
from compiled_attn.problem.call import Call

_SLOTS = 4
# fmt: off
_TENSORS = (
    "sinks", "seed", "qv", "cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k",
    "cache_seqlens", "cache_batch_idx", "cache_leftpad", "page_table", "scheduler_metadata",
    "q_descale", "k_descale", "v_descale", *(f"tensor{slot}" for slot in range(_SLOTS)),
)
# fmt: on
_ARGUMENTS = (
    f"Tensor query, Tensor key, Tensor value, {signature.optional_tensors(_TENSORS)}, SymInt[] ints, float[] floats, "
    "SymInt max_queries, SymInt max_keys, float scale, float dropout_p, bool heads_inner, bool aligns_ends, "
    "int num_splits, int sm_margin, bool deterministic, str variant"
)


def _migrated(args: tuple[Any, ...]) -> Call[Tensor]:
    end = 3 + len(_TENSORS)
    inputs, tables, slots = args[:5], args[5 : end - _SLOTS], args[end - _SLOTS : end]
    ints, floats, max_queries, max_keys, scale, dropout_p, heads_inner, *scheduling, variant = args[end:]
    dense = *inputs, None, *signature.in_slots(slots), ints, floats, scale, dropout_p, heads_inner, variant
    return signature.unflatten([*dense, True, *tables, max_queries, max_keys, *scheduling])


def _backward(*args: Any) -> tuple[Tensor | None, ...]:
    call = core.with_tile_map(_migrated(args[signature.SAVED :]))
    return core.attention_backward(*args[: signature.SAVED], *signature.flatten(call))[: 4 + _SLOTS]


CompositeOp("ragged_forward", f"({_ARGUMENTS}) -> {signature.RESULTS}", lambda *args: core.attend(_migrated(args)))
CompositeOp("ragged_backward", signature.backward_schema(_ARGUMENTS, _SLOTS), _backward)
