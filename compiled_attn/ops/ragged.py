"""The ops that reach the kernels for packed sequences and caches. Exported programs hold these schemas.

All of their queries, keys and values are (batch, head, row, column). Packed ones have a batch of 1.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_attn.kernels import auxiliary, dispatch
from compiled_attn.kernels.reference.ragged import differentiable_forward
from compiled_attn.ops import core, forward_only, gradients
from compiled_attn.ops.registration import define, implement
from compiled_attn.ops.slots import SAVED
from compiled_attn.problem.calls import RaggedOptions, separate_ragged, traced_layouts, traced_problem
from compiled_attn.problem.device import Device
from compiled_attn.problem.layout import Tensors
from compiled_attn.problem.ragged_validation import is_trainable
from compiled_attn.problem.records import AppendProblem

SLOTS = 4
# fmt: off
TENSORS = (
    "query", "key", "value", "sinks", "seed", "qv", "cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k",
    "cache_seqlens", "cache_batch_idx", "cache_leftpad", "page_table", "scheduler_metadata",
    "q_descale", "k_descale", "v_descale", *(f"tensor{slot}" for slot in range(SLOTS)),
)
APPENDED = (
    "key_cache", "value_cache", "query", "key", "value", "cache_seqlens", "cu_seqlens_q", "cu_seqlens_k_new",
    "cache_batch_idx", "cache_leftpad", "page_table", "k_descale", "v_descale",
    "rotary_cos", "rotary_sin", "rotary_seqlens",
)
# fmt: on


def _optional(names: Sequence[str]) -> str:
    return ", ".join(f"Tensor? {name}" for name in names)


ragged_forward, ragged_backward = core.define_both_directions(
    "ragged",
    f"Tensor query, Tensor key, Tensor value, {_optional(TENSORS[3:])}, SymInt[] ints, float[] floats, "
    "SymInt max_queries, SymInt max_keys, float scale, float dropout_p, bool heads_inner, bool aligns_ends, "
    "int num_splits, int sm_margin, bool deterministic, str variant",
    SLOTS,
)
cache_append = define(
    "cache_append",
    "(Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor query, Tensor key, Tensor value, Tensor cache_seqlens, "
    f"{_optional(APPENDED[6:])}, bool rotary_interleaved, bool rotary_per_query) -> (Tensor rotated, Tensor lengths)",
)


def by_name(names: Sequence[str], args: Sequence[Any]) -> Tensors:
    return {name: tensor for name, tensor in zip(names, args, strict=False) if tensor is not None}


def separate(args: Sequence[Any]) -> tuple[Tensors, RaggedOptions]:
    return separate_ragged(by_name(TENSORS, args), args[len(TENSORS) :])


def run_forward(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """As the dense forward. Rows outside every sequence count as having no key and no sink."""
    return dispatch.forward(*separate(args))


def _fake_forward(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    return core.empty_results(args[0], args[2], RaggedOptions(*args[len(TENSORS) :]).heads_inner)


def _backward(*given: Any) -> tuple[Tensor | None, ...]:
    (grad_out, grad_lse, out, row_max, log_sum, grad_slots), (tensors, options) = given[:SAVED], separate(given[SAVED:])
    _require_derivatives(tensors)
    results = dispatch.backward(tensors, options, out, row_max, log_sum, grad_out, grad_lse, grad_slots)
    return tuple(map(results.get, core.GRADIENTS[: 4 + SLOTS]))


def _fake_backward(*given: Any) -> tuple[Tensor | None, ...]:
    (*_, log_sum, grad_slots), args = given[:SAVED], given[SAVED:]
    tensors, numbers = args[: len(TENSORS)], args[len(TENSORS) :]
    return core.empty_gradients(tensors[:3], tensors[-SLOTS:], grad_slots, log_sum, RaggedOptions(*numbers).heads_inner)


def run_append(*args: Any) -> tuple[Tensor, Tensor]:
    """Without rotary embedding, `rotated` is empty. `lengths` count the new keys too."""
    results = auxiliary.append(by_name(APPENDED, args), *args[len(APPENDED) :])
    torch.autograd.graph.increment_version(args[:2])
    return results


def _fake_append(*args: Any) -> tuple[Tensor, ...]:
    task = AppendProblem(traced_layouts(by_name(APPENDED, args)), False, False, Device("meta"))
    return tuple(layout.empty(args[0].device) for layout in task.results.values())


def _plain(*args: Any) -> tuple[Tensor, Tensor]:
    tensors, options = separate(args)
    _require_derivatives(tensors)
    return differentiable_forward(traced_problem(tensors, options), tensors)


def _require_derivatives(tensors: Tensors) -> None:
    if not is_trainable(tensors):
        forward_only.refuse()


def _save(ctx: Any, args: tuple[Any, ...], results: tuple[Tensor, ...]) -> None:
    ctx.is_trainable = is_trainable(by_name(TENSORS, args))
    if ctx.is_trainable:
        _of_forward.save(ctx, args, results)  # type: ignore[misc]
    else:
        forward_only.remember_inputs(ctx, args)
        ctx.mark_non_differentiable(results[1])


def _differentiate(ctx: Any, *grads: Tensor | None) -> Sequence[Tensor | None]:
    """The backward op has no result for `qv` or a descale, so a compiler would drop it if only they need one."""
    return _of_forward.backward(ctx, *grads) if ctx.is_trainable else forward_only.refused_gradients(ctx, grads)  # type: ignore[misc]


_of_forward, _of_backward = gradients.derivatives(_plain, ragged_backward, len(TENSORS) - SLOTS, SLOTS)
implement(ragged_forward, run_forward, _fake_forward, _of_forward._replace(save=_save, backward=_differentiate))
implement(ragged_backward, _backward, _fake_backward, _of_backward)
implement(cache_append, run_append, _fake_append)
