"""Finds the maxima and log-sum-exps of the scores that a program uses beside the output."""

from __future__ import annotations

import contextlib

from compiled_attn.lowering.graph.coordinates import Coordinates
from compiled_attn.lowering.graph.dataflow import Value
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.read import example_of, is_plain_tensor, name_of
from compiled_attn.lowering.sites.site import Statistic
from compiled_attn.lowering.sites.written_out.softmax import LOG_SUMS, Softmax, uncast

_MAXIMA = ("amax", "max")
# `x.max(dim).values` ends in one of the last two.
_NAMES = {*_MAXIMA, *LOG_SUMS, "getitem", "getattr"}


def find_statistics(softmax: Softmax, scores: Coordinates, inside: set[Value]) -> tuple[list[Statistic], set[Value]]:
    """Those that anything but the values `inside` the site reads, and the steps from the scores to them."""
    flow, source = softmax.logits.flow, uncast(softmax.logits)[0]
    nodes_inside, rank = {value.maker for value in inside}, len(scores)
    rows = tuple(() if dim == softmax.dim else digits for dim, digits in enumerate(scores))
    statistics, steps = [], set[Value]()
    for node in flow.nodes[source.time + 1 :] if softmax.sinks is None else ():
        if name_of(node) not in _NAMES or not is_plain_tensor(example_of(node)) or node in flow.unused:
            continue
        with contextlib.suppress(Decline):
            value = flow.result(node)
            if value.op not in (*_MAXIMA, *LOG_SUMS) or len(value.inputs) != 1 or set(node.users) <= nodes_inside:
                continue
            reduced, casts = uncast(value.inputs[0], {"detach"})
            dims = {dim % rank for dim in value.args.get("dim") or range(rank)}
            is_maximum = value.op in _MAXIMA
            # The op does not know where a maximum was, and so cannot send a gradient there.
            is_differentiated = value.example.requires_grad and any(name_of(x) != "detach" for x in node.users)
            # Under `no_grad` it keeps a tangent and has no gradient, which a `detach` cannot express.
            if value.example.requires_grad and not all(flow.can_move(x, softmax.weights.time) for x in (value, *casts)):
                continue
            if reduced is source and softmax.dim in dims and not (is_maximum and is_differentiated):
                statistics.append(Statistic(value, is_maximum, rows, tuple(sorted(dims - {softmax.dim}))))
                steps |= casts
    return statistics, steps
