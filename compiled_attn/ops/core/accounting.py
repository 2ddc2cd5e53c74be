"""Tells torch what attention costs: its FLOPs, and that its results are worth keeping wherever SDPA's are."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy
from torch.utils.flop_counter import register_flop_formula

from compiled_attn.kernels.reference.spans import spans_of
from compiled_attn.ops import core
from compiled_attn.ops.core.signature import unflatten, unflatten_backward
from compiled_attn.problem.call import Call, tensors_in
from compiled_attn.problem.pose import problem_of
from compiled_attn.torch_internals import eager
from compiled_attn.torch_internals.compiler import mark_compute_intensive

aten, ours = torch.ops.aten, torch.ops.compiled_attn

_SDPA_OPS = (
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
)
# A policy never meets a composite op, but those are the names that users know.
_DENSE_NAMES, _PACKED_NAMES = ("flash", "flash_with_lse"), ("flash_varlen", "flash_varlen_with_lse")


def _count_scores(call: Call[Tensor]) -> int:
    """Hidden scores count too, as they do for SDPA. Without data, every sequence counts as being the longest."""
    problem = problem_of(call)
    if call.sequences is None or any(x.is_meta or isinstance(x, eager.FakeTensor) for x in tensors_in(call)):
        return math.prod([*problem.scores.shape[:-2], *problem.expected_lengths])
    queries, keys = spans_of(call)
    return problem.scores.shape[1] * int((queries.lengths * keys.lengths).sum())


@register_flop_formula(ours.attention_forward, get_raw=True)
def _forward_flops(*args: Any, out_val: Any = None) -> int:
    call = unflatten(args)
    has_qv = call.sequences is not None and call.sequences.qv is not None
    return 2 * _count_scores(call) * (call.query.shape[-1] + (1 + has_qv) * call.value.shape[-1])


@register_flop_formula(ours.attention_backward, get_raw=True)
def _backward_flops(*args: Any, out_val: Any = None) -> int:
    _, call = unflatten_backward(args)
    return 2 * _count_scores(call) * (3 * call.query.shape[-1] + 2 * call.value.shape[-1])


def _under_policy(mode: Any, op: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Where a checkpoint's policy has no wish for our op, it is asked about the ops that ours stands for."""
    if (policy := getattr(mode, "policy_fn", None)) is None:  # it is asked only in the forward, in some versions
        return mode.__torch_dispatch__(op, types, args, kwargs)

    def as_for_sdpa(context: Any, *_: Any, **__: Any) -> Any:
        own = policy(context, op, *args, **kwargs)
        if own not in (False, CheckpointPolicy.PREFER_RECOMPUTE):
            return own
        names = _DENSE_NAMES if unflatten(args).sequences is None else _PACKED_NAMES
        twins = *(getattr(ours, name).default for name in names), *_SDPA_OPS
        wishes = (policy(context, twin, *args[:3]) for twin in twins)
        return next((wish for wish in wishes if wish not in (False, CheckpointPolicy.PREFER_RECOMPUTE)), own)

    mode.policy_fn = as_for_sdpa
    try:
        return mode.__torch_dispatch__(op, types, args, kwargs)
    finally:
        mode.policy_fn = policy


@functools.cache
def tell_partitioner() -> None:
    mark_compute_intensive(core.attention_forward.op)


for _mode in eager.CHECKPOINT_MODES:
    core.attention_forward.custom_op.register_torch_dispatch(_mode, _under_policy)
