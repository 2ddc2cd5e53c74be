"""Matches a call of `F.scaled_dot_product_attention`, whose dense mask can then be lifted like any other."""

from __future__ import annotations

import sympy
import torch
from torch.fx import Node

from compiled_attn.kernels import peers
from compiled_attn.kernels.peers import SDPA_BACKENDS, is_backend_chosen
from compiled_attn.lowering.graph.coordinates import Coordinates, broadcast
from compiled_attn.lowering.graph.dataflow import Dataflow, Value
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.duals import is_inside_jvp
from compiled_attn.lowering.graph.read import SDPA, name_of
from compiled_attn.lowering.graph.sizes import as_number
from compiled_attn.lowering.sites.calls import match_call
from compiled_attn.lowering.sites.lift.lifter import Lifter, hidden_below_range, sunk_below_range
from compiled_attn.lowering.sites.site import Located, Site
from compiled_attn.variant.expression import HIDDEN, KEY, QUERY, SCORE, Expr
from compiled_attn.variant.primitives import Kind


def match_sdpa(call: Value) -> Site:
    if call.op != SDPA:
        raise Decline("the call's arguments cannot be read")
    # Only its math backend, which stores the scores, has a forward mode. So to choose that one there is no preference.
    stores_scores = "_jvp_increment_nesting" in call.flow.names and is_inside_jvp(call.maker)
    if not stores_scores:
        obey_chosen_backend(call.maker, call.flow)
    *inputs, mask = (call.args[name] for name in ("query", "key", "value", "attn_mask"))
    if mask is not None and mask.dtype not in (torch.bool, call.dtype) and not _is_autocast(call):
        raise Decline("the mask has a dtype of its own", "pass a boolean mask")
    scale = call.args["scale"]
    scale = as_number(inputs[0].shape[-1] ** sympy.Rational(-1, 2)) if scale is None else scale

    def build(lifter: Lifter, scores: Coordinates) -> Expr:
        score = SCORE * lifter.operands.number(scale, Kind.FLOAT)
        if mask is not None:
            score = _masked(score, lifter, Located(mask, broadcast(scores, mask.shape)), call.dtype)
        return (KEY <= QUERY).where(score, HIDDEN) if call.args["is_causal"] else score

    peer = peers.WRITTEN_OUT if stores_scores else peers.SDPA if mask is None else peers.MASKED_SDPA
    site = match_call(peer, inputs, call, build)
    site.dropout_p, site.dropout = call.args["dropout_p"], call
    return site


def obey_chosen_backend(call: Node, flow: Dataflow) -> None:
    """In a graph, `sdpa_kernel` is a node that sets the backends, and another that restores them."""
    earlier = reversed(flow.nodes[: flow.positions[call]]) if "_sdpa_kernel" in flow.names else ()
    if (switch := next((node for node in earlier if name_of(node) == "_sdpa_kernel"), None)) is None:
        is_chosen = is_backend_chosen()
    else:
        backends = switch.args[0] if isinstance(switch.args[0], list | tuple) else ()
        is_chosen = len({each.args[0] for each in backends if isinstance(each, Node)} & SDPA_BACKENDS.keys()) < 2
    if is_chosen:
        raise Decline("one backend was chosen with `sdpa_kernel`", "remove that block, or name a second backend")


def _masked(score: Expr, lifter: Lifter, mask: Located, dtype: torch.dtype) -> Expr:
    lifted = lifter.lift(*mask)
    if mask.value.dtype == torch.bool:
        return lifted.where(score, HIDDEN)
    addend = lifter.mark_masks(lifted)
    if mask.value.dtype != dtype:  # autocast narrows the mask, which turns a fill beyond its range into -inf
        addend = hidden_below_range(lifted, addend, dtype)
    elif dtype.itemsize == 2 and lifter.may_overflow(addend, dtype):
        score = sunk_below_range(addend, score, dtype)
    return score + addend  # SDPA adds in float32, where a float16 fill does not swallow the score


def _is_autocast(call: Value) -> bool:
    device = call.example.device.type
    states = [torch.is_autocast_enabled(device)]
    for node in call.flow.nodes[: call.time]:
        if name_of(node) == "_enter_autocast":
            states.append(bool(node.args[2]) if node.args[0] == device else states[-1])
        elif name_of(node) == "_exit_autocast" and len(states) > 1:
            states.pop()
    return states[-1]
