"""Recognises a softmax, whether it is one call or written out, with or without its maximum and a sink."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

from torch.fx import Node

from compiled_attn.lowering.graph import views
from compiled_attn.lowering.graph.coordinates import Coordinates, broadcast, whole
from compiled_attn.lowering.graph.dataflow import Value
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.read import name_of
from compiled_attn.lowering.sites.site import Located, check_shape
from compiled_attn.variant.expression import AXES

_CALLS = {"softmax", "special_softmax", "safe_softmax"}
_LOG_CALLS = {"log_softmax", "special_log_softmax"}
LOG_SUMS = {"logsumexp", "special_logsumexp"}
DIVISIONS = {"div", "divide", "true_divide"}
_JOINS = {"cat", "concat", "concatenate"}
# Every softmax has exactly one of these.
ANCHORS = {*_CALLS, "exp"}
# One that is written out also has one of these.
NORMALISERS = {*_LOG_CALLS, *LOG_SUMS, "sum"}
SOFTMAX_OPS = {*ANCHORS, *NORMALISERS, *_JOINS, "amax", "detach"}


class Softmax(NamedTuple):
    logits: Value
    dim: int
    weights: Value
    steps: frozenset[Value]  # after the logits, up to the weights
    shifts: frozenset[Value] = frozenset()  # the row's maximum, which changes neither result nor gradient
    sinks: Value | None = None  # a column that joins the logits, and is dropped from the weights
    pending_sum: Value | None = None  # if set, it is the output that gets divided by this


class _Reduction(NamedTuple):
    """One number per row of `source`."""

    source: Value
    dim: int
    result: Value
    steps: frozenset[Value]


def may_be_softmax(node: Node) -> bool:
    return node.op.startswith("call") and name_of(node).strip("_") in ANCHORS


def find_softmax(anchor: Value) -> Softmax | None:
    """None for an exponential that is no part of one."""
    if anchor.op == "exp":
        softmax = _from_logarithms(anchor) or _from_sum(anchor)
    elif anchor.op in _CALLS:
        check_shape(anchor.shape)
        softmax = Softmax(anchor.inputs[0], anchor.args["dim"] % len(anchor.shape), anchor, frozenset({anchor}))
    else:
        raise Decline("the softmax's arguments cannot be read")
    return softmax and _without_sinks(_without_maximum(softmax))


def late_division(softmax: Softmax, output: Located, scores: Coordinates) -> tuple[Located, set[Value]]:
    """The normalised output, and the steps to it. These are none, unless the softmax left its sum pending."""
    if softmax.pending_sum is None:
        return output, set()
    steps = {output.value}
    while (reader := output.value.flow.only_reader(output.value)) is not None:
        steps.add(reader)
        if views.is_view(reader) or views.is_float_cast(reader):
            output = Located(reader, views.push(reader, output.coordinates))
            continue
        total = _divisor(reader, output, scores)
        if total and total.result is softmax.pending_sum:
            return Located(reader, output.coordinates), steps | total.steps
        break
    raise Decline("the exponentials are not divided by exactly their sum", "leave out any epsilon, or call `softmax`")


def _from_logarithms(exp: Value) -> Softmax | None:
    """`log_softmax(x).exp()` or `(x - x.logsumexp()).exp()`."""
    logarithms, casts = uncast(exp.inputs[0])
    if logarithms.op in _LOG_CALLS:
        check_shape(exp.shape)
        dim, steps = logarithms.args["dim"] % len(exp.shape), casts
    elif total := _subtrahend(logarithms, LOG_SUMS):
        dim, steps = total.dim, casts | total.steps
    else:
        return None
    return Softmax(logarithms.inputs[0], dim, exp, steps | {logarithms, exp})


def _from_sum(exp: Value) -> Softmax | None:
    readers, casts = exp.flow.readers(exp), set()
    while cast := next((reader for reader in readers if reader and views.is_identity(reader)), None):
        readers = [reader for reader in readers if reader is not cast] + exp.flow.readers(cast)
        casts.add(cast)
    sums = [reader for reader in readers if reader and reader.op == "sum" and len(reader.args.get("dim") or ()) == 1]
    if len(sums) != 1:
        return None
    coordinates = _own_coordinates(exp)
    for reader in filter(None, readers):
        dividend = next((source for source in reader.inputs if source is exp or source in casts), exp)
        if (total := _divisor(reader, Located(dividend, coordinates), coordinates)) and total.result is sums[0]:
            return Softmax(exp.inputs[0], total.dim, reader, total.steps | casts | {exp, reader})
    steps = uncast(sums[0].inputs[0])[1] | {sums[0]}
    return Softmax(exp.inputs[0], sums[0].args["dim"][0] % len(exp.shape), exp, steps, pending_sum=sums[0])


def _without_maximum(softmax: Softmax) -> Softmax:
    difference, casts = uncast(softmax.logits)
    maximum = _subtrahend(difference, {"amax"}, transparent={"detach"})
    if maximum is None or maximum.dim != softmax.dim:
        return softmax
    steps = softmax.steps | casts | {difference}
    return softmax._replace(logits=difference.inputs[0], steps=steps, shifts=maximum.steps)


def _without_sinks(softmax: Softmax) -> Softmax:
    joined, casts = uncast(softmax.logits)
    if joined.op not in _JOINS or len(joined.inputs) != 2 or softmax.pending_sum:
        return softmax
    kept = softmax.weights.flow.only_reader(softmax.weights)
    while kept and views.is_identity(kept):
        casts, kept = casts | {kept}, kept.flow.only_reader(kept)
    if kept is None or kept.op not in ("slice", "narrow") or kept.args.get("step", 1) != 1:
        return softmax
    start, rank = kept.args["start"] or 0, len(joined.shape)
    if start not in (0, 1) or {joined.args["dim"] % rank, kept.args["dim"] % rank} != {softmax.dim}:
        return softmax
    logits, sinks = joined.inputs[start], joined.inputs[1 - start]
    if kept.shape != logits.shape or len(sinks.shape) != rank or sinks.shape[softmax.dim] != 1:
        return softmax
    return softmax._replace(logits=logits, weights=kept, steps=softmax.steps | casts | {joined, kept}, sinks=sinks)


def _subtrahend(value: Value, reductions: Container[str], transparent: Container[str] = ()) -> _Reduction | None:
    """The reduction, if `value` is some rows less a reduction of their own."""
    if value.op not in ("sub", "subtract") or len(value.inputs) != 2 or value.args["alpha"] != 1:
        return None
    rows, other = value.inputs
    if rows.shape != value.shape or not 2 <= len(rows.shape) <= len(AXES):
        return None
    coordinates = _own_coordinates(rows)
    found = _reduction(Located(other, broadcast(coordinates, other.shape)), coordinates, reductions, transparent)
    return found if found and found.source is uncast(rows)[0] else None


def _divisor(value: Value, dividend: Located, rows: Coordinates) -> _Reduction | None:
    """The sum, if `value` divides `dividend` by a sum over `rows`."""
    others = [source for source in value.inputs if source is not dividend.value]
    if len(value.inputs) != 2 or len(others) != 1 or value.shape != dividend.value.shape:
        return None
    divisor, steps = others[0], set()
    if value.op in ("mul", "multiply"):
        if divisor.op == "mul" and divisor.args["other"] == 1:  # as Python spells `1 / x`
            steps, divisor = {divisor}, divisor.inputs[0]
        if divisor.op != "reciprocal":
            return None
        steps, divisor = steps | {divisor}, divisor.inputs[0]
    elif value.op not in DIVISIONS or value.args.get("rounding_mode") or divisor is not value.args["other"]:
        return None
    found = _reduction(Located(divisor, broadcast(dividend.coordinates, divisor.shape)), rows, {"sum"})
    return found and found._replace(steps=found.steps | steps)


def _reduction(
    located: Located, rows: Coordinates, reductions: Container[str], transparent: Container[str] = ()
) -> _Reduction | None:
    """Follows `located` back to a reduction, which must give each position the result for its own row in `rows`."""
    (value, coordinates), steps = located, set()
    while value.op not in reductions:
        if views.is_view(value):
            try:
                coordinates = views.pull(value, coordinates)
            except Decline:  # it may still be an ordinary operand
                return None
        elif not (views.is_float_cast(value) or value.op in transparent):
            return None
        steps.add(value)
        value = value.inputs[0]
    dims = value.args.get("dim") or []
    if len(dims) != 1 or len(value.inputs[0].shape) != len(rows) or not value.dtype.is_floating_point:
        return None
    dim = dims[0] % len(rows)
    if (*coordinates[:dim], *coordinates[dim + value.args["keepdim"] :]) != (*rows[:dim], *rows[dim + 1 :]):
        return None
    source, casts = uncast(value.inputs[0], transparent)
    return _Reduction(source, dim, value, casts | steps | {value})


def uncast(value: Value, transparent: Container[str] = ()) -> tuple[Value, frozenset[Value]]:
    """What `value` was cast or copied from, and those steps."""
    casts = set()
    while views.is_identity(value) or value.op in transparent:
        casts.add(value)
        value = value.inputs[0]
    return value, frozenset(casts)


def _own_coordinates(value: Value) -> Coordinates:
    """An axis for each dimension, before it is known which is which."""
    check_shape(value.shape)
    return tuple(map(whole, AXES, value.shape))
