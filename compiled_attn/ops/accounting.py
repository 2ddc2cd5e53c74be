"""Tells torch what attention costs: its FLOPs, and that its results are worth keeping wherever SDPA's are."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint
from torch.utils.checkpoint import CheckpointPolicy
from torch.utils.flop_counter import register_flop_formula

from compiled_attn.kernels.reference.spans import spans_of
from compiled_attn.ops import core, ragged
from compiled_attn.ops.registration import library
from compiled_attn.ops.slots import SAVED
from compiled_attn.problem.calls import traced_problem

aten, ours = torch.ops.aten, torch.ops.compiled_attn

_SDPA_OPS = (
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
)
# A policy never meets a composite op, but that is the name that users know.
_PUBLIC_NAMES = {
    core.attention_forward: ("flash", "flash_with_lse"),
    ragged.ragged_forward: ("flash_varlen", "flash_varlen_with_lse"),
}


def _dense_scores(query: Tensor, key: Tensor, *_: Any) -> int:
    """Hidden scores count too, as they do for SDPA."""
    return math.prod(query.shape[:-1]) * key.shape[-2]


def _ragged_scores(*args: Any) -> int:
    """Without data, every sequence counts as being the longest."""
    tensors, options = ragged.separate(args)
    problem = traced_problem(tensors, options)
    if any(x.is_meta or isinstance(x, torch._subclasses.FakeTensor) for x in tensors.values()):
        return math.prod([*problem.scores.shape[:2], *problem.expected_lengths])
    queries, keys = spans_of(problem, tensors)
    return problem.scores.shape[1] * int((queries.lengths * keys.lengths).sum())


def _register_flops(forward: Any, backward: Any, count_scores: Callable[..., int]) -> None:
    @register_flop_formula(forward.overloadpacket, get_raw=True)
    def of_forward(*args: Any, out_val: Any = None) -> int:
        has_qv = forward is ragged.ragged_forward and args[ragged.TENSORS.index("qv")] is not None
        return 2 * count_scores(*args) * (args[0].shape[-1] + (1 + has_qv) * args[2].shape[-1])

    @register_flop_formula(backward.overloadpacket, get_raw=True)
    def of_backward(*given: Any, out_val: Any = None) -> int:
        args = given[SAVED:]
        return 2 * count_scores(*args) * (3 * args[0].shape[-1] + 2 * args[2].shape[-1])


def _under_policy(mode: Any, op: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Where a checkpoint's policy has no wish for our op, it is asked about the ops that ours stands for."""
    if (policy := getattr(mode, "policy_fn", None)) is None:  # it is asked only in the forward, in some versions
        return mode.__torch_dispatch__(op, types, args, kwargs)

    def as_for_sdpa(context: Any, *_: Any, **__: Any) -> Any:
        own = policy(context, op, *args, **kwargs)
        if own not in (False, CheckpointPolicy.PREFER_RECOMPUTE):
            return own
        twins = *(getattr(ours, name).default for name in _PUBLIC_NAMES[op]), *_SDPA_OPS
        wishes = (policy(context, twin, *args[:3]) for twin in twins)
        return next((wish for wish in wishes if wish not in (False, CheckpointPolicy.PREFER_RECOMPUTE)), own)

    mode.policy_fn = as_for_sdpa
    try:
        return mode.__torch_dispatch__(op, types, args, kwargs)
    finally:
        mode.policy_fn = policy


@functools.cache
def tell_partitioner() -> None:
    """Under a memory budget, it would recompute any op that is not in its list of costly ones. Slow to import."""
    from torch._functorch import partitioners

    theirs = partitioners.get_default_op_list

    def with_ours() -> Any:
        op_types = theirs()
        op_types.compute_intensive_ops.update(op.overloadpacket for op in _PUBLIC_NAMES)
        return op_types

    partitioners.get_default_op_list = with_ours


_register_flops(core.attention_forward, core.attention_backward, _dense_scores)
_register_flops(ragged.ragged_forward, ragged.ragged_backward, _ragged_scores)
for _op in _PUBLIC_NAMES:
    for _mode in (checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode):
        torch.library.register_torch_dispatch(_op, _mode, _under_policy, lib=library)
