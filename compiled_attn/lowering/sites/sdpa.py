"""Matches a call of `F.scaled_dot_product_attention`, whose dense mask can then be lifted like any other."""

from __future__ import annotations

import sympy
import torch
from torch.fx import Node

from compiled_attn.lowering.graph.coordinates import FEATURE, Digit, broadcast, whole
from compiled_attn.lowering.graph.dataflow import Value
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.read import SDPA, name_of
from compiled_attn.lowering.graph.sizes import ONE, Size, as_number, quotient, same
from compiled_attn.lowering.sites.lift import Lifter
from compiled_attn.lowering.sites.site import (
    Located,
    Site,
    arranged_factors,
    axes_for,
    check_shape,
    lift_variant,
    origin,
    views_after,
)
from compiled_attn.problem.validation import FLOAT_DTYPES
from compiled_attn.variant.expression import AXES, HEAD, HIDDEN, KEY, QUERY, SCORE, Expr
from compiled_attn.variant.primitives import Kind

_BACKENDS = {
    "CUDNN_ATTENTION": "cudnn",
    "FLASH_ATTENTION": "flash",
    "EFFICIENT_ATTENTION": "mem_efficient",
    "MATH": "math",
}


def allows_every_backend() -> bool:
    """False inside an `sdpa_kernel` block around the call that is being compiled."""
    return all(getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _BACKENDS.values())


def match_sdpa(call: Value) -> Site:
    if call.op != SDPA:
        raise Decline("the call's arguments cannot be read")
    if _has_chosen_backend(call):
        raise Decline("a backend was chosen with `sdpa_kernel`", "remove that block")
    query, key, value, mask = (call.args[name] for name in ("query", "key", "value", "attn_mask"))
    shape = (*call.shape[:-1], key.shape[-2])
    check_shape(shape)
    if call.dtype not in FLOAT_DTYPES or any(size in (0, 1) for size in (query.shape[-1], value.shape[-1])):
        raise Decline("the heads are not vectors of floats")
    if mask is not None and mask.dtype not in (torch.bool, call.dtype) and not _is_autocast(call):
        raise Decline("the mask has a dtype of its own", "pass a boolean mask")
    axes = axes_for(shape)
    *leading, rows, columns = scores = tuple(map(whole, AXES[-len(shape) :], shape))
    scale = as_number(query.shape[-1] ** sympy.Rational(-1, 2)) if call.args["scale"] is None else call.args["scale"]

    def build(lifter: Lifter) -> Expr:
        score = SCORE * lifter.operands.number(scale, Kind.FLOAT)
        if mask is not None:
            score = _masked(score, lifter, Located(mask, broadcast(scores, mask.shape)), call.dtype)
        return (KEY <= QUERY).where(score, HIDDEN) if call.args["is_causal"] else score

    lifter, variant, scale = lift_variant(build, call, (), axes, query.shape[-1], call)

    def located(factor: Value, positions: tuple[Digit, ...]) -> Located:
        dims = [*leading, positions, whole(FEATURE, factor.shape[-1])]
        if len(factor.shape) > 2:
            dims[-3] = _heads(axes[HEAD], factor.shape[-3])
        return origin(Located(factor, broadcast(tuple(dims), factor.shape)), axes, call, lifter.followed)

    tail = views_after(Located(call, (*leading, rows, whole(FEATURE, value.shape[-1]))))
    return Site(
        *arranged_factors(located(query, rows), located(key, columns), located(value, columns), axes),
        dtype=call.dtype,
        variant=variant,
        operands=lifter.operands,
        scale=scale,
        output=call,
        result=tail[-1],
        replaced={step.value for step in tail},
        followed=lifter.followed,
        dropout_p=call.args["dropout_p"],
    )


def _masked(score: Expr, lifter: Lifter, mask: Located, dtype: torch.dtype) -> Expr:
    lifted = lifter.lift(*mask)
    if mask.value.dtype == torch.bool:
        return lifted.where(score, HIDDEN)
    addend = lifter.mark_masks(lifted)
    if mask.value.dtype != dtype:  # autocast narrows the mask, which turns a fill beyond its range into -inf
        addend = (lifted < torch.finfo(dtype).min * (1 + torch.finfo(dtype).eps / 4)).where(HIDDEN, addend)
    return score + addend  # SDPA adds in float32, where a float16 fill does not swallow the score


def _heads(query_heads: Size, heads: Size) -> tuple[Digit, ...]:
    group = ONE if same(query_heads, heads) else quotient(query_heads, heads)
    if group is None:
        raise Decline("the heads do not form groups", "mark the head dimensions as static")
    return (Digit(HEAD, query_heads, group, heads),) if heads != 1 else ()


def _is_autocast(call: Value) -> bool:
    device = call.example.device.type
    states = [torch.is_autocast_enabled(device)]
    for node in call.flow.nodes[: call.time]:
        if name_of(node) == "_enter_autocast":
            states.append(bool(node.args[2]) if node.args[0] == device else states[-1])
        elif name_of(node) == "_exit_autocast" and len(states) > 1:
            states.pop()
    return states[-1]


def _has_chosen_backend(call: Value) -> bool:
    """In a graph, `sdpa_kernel` is a node that sets the backends, and another that restores them."""
    if "_sdpa_kernel" in call.flow.names:
        for node in reversed(call.flow.nodes[: call.time]):
            if name_of(node) == "_sdpa_kernel":
                backends = node.args[0] if isinstance(node.args[0], list | tuple) else ()
                return not _BACKENDS.keys() <= {each.args[0] for each in backends if isinstance(each, Node)}
    return not allows_every_backend()
