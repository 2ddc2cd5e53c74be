"""The second half of a written-out attention: the softmax, and the average of the values that its weights give."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from compiled_attn.lowering.graph import views
from compiled_attn.lowering.graph.coordinates import FEATURE, Coordinates, arrange, axes_of, whole
from compiled_attn.lowering.graph.dataflow import Value
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.sizes import Size
from compiled_attn.lowering.sites.lift.lifter import MAX_DEPTH, Lifter
from compiled_attn.lowering.sites.lift.operands import Operand, Operands
from compiled_attn.lowering.sites.lift.pointwise import POINTWISE
from compiled_attn.lowering.sites.site import Gate, Located, Selection, axes_for
from compiled_attn.lowering.sites.written_out.products import read_product
from compiled_attn.lowering.sites.written_out.softmax import Softmax, find_softmax, may_be_softmax
from compiled_attn.lowering.sites.written_out.weights import SUMS, Path, paths_to_values
from compiled_attn.variant.expression import AXES, HEAD, KEY, QUERY, Expr


class Average(NamedTuple):
    softmax: Softmax
    axes: dict[Expr, Size]
    scores: Located
    weights: set[Value]  # the softmax, with the views, casts, gates and dropout after it
    gates: list[Gate]
    values: Located
    output: Located  # their product
    selection: Selection | None


def averages_with(softmax: Softmax) -> list[Average]:
    """Its own, and those of other softmaxes whose weights are added to its own, as in differential attention."""
    terms = [(softmax, path) for path in paths_to_values(softmax)]
    if any(step.op in SUMS for _, path in terms for step in path.steps):
        terms = _terms_summed_in(terms[0][1].output)
    averages = [_assign_axes(*term) for term in terms]
    for average in averages:  # the parts of one softmax are all inside each one's site
        average.weights.update(step for other, path in terms if other is average.softmax for step in path.steps)
    if len({(average.output.coordinates, *average.axes.items()) for average in averages}) > 1:
        raise Decline("softmaxes with different axes are added")
    return averages


def sinks_of(average: Average, followed: set[Value]) -> Operand | float | None:
    """A logit per head, or one number for all."""
    if (sinks := average.softmax.sinks) is None:
        return None
    axes, end = average.axes, average.output.value
    coordinates: Coordinates = tuple(() if KEY in axes_of((dim,)) else dim for dim in average.scores.coordinates)
    lifter = Lifter(end, (), Operands(axes, end.example.device, set()), end, MAX_DEPTH)
    if sinks.op in POINTWISE and (lifted := lifter.lift(sinks, coordinates)).is_constant():
        followed |= lifter.followed
        return float(lifted.value)
    while axes_of(coordinates) - {HEAD} or sinks.node is None:
        if not (views.is_view(sinks) or views.is_float_cast(sinks)) or not end.flow.can_move(sinks, end.time):
            reason = "the extra logit does not depend on the head alone"
            raise Decline(reason, "expand it from a tensor with one per head", sinks.maker)
        followed.add(sinks)
        sinks, coordinates = sinks.inputs[0], views.pull(sinks, coordinates)
    return Operand(sinks, arrange(coordinates, {HEAD: axes[HEAD]}))


def _terms_summed_in(output: Value) -> list[tuple[Softmax, Path]]:
    flow, terms = output.flow, list[tuple[Softmax, Path]]()
    for node in filter(may_be_softmax, flow.nodes[: output.time]):
        with contextlib.suppress(Decline):
            if softmax := find_softmax(flow.result(node)):
                terms += ((softmax, path) for path in paths_to_values(softmax) if path.output is output)
    steps = {step for _, other in terms for step in other.steps}
    for step in (step for _, other in terms for step in (*other.steps[1:], output)):
        if step.op in SUMS and not steps.issuperset(step.inputs):
            advice = "multiply that by the values apart, and add the two outputs"
            raise Decline("something other than a softmax is added to the weights", advice, step.maker)
        if step.op not in SUMS and len(steps.intersection(step.inputs)) > 1:
            raise Decline("a sum of softmaxes is multiplied by another softmax", obstacle=step.maker)
    return terms


def _assign_axes(softmax: Softmax, path: Path) -> Average:
    weights, output = path
    shape, product = weights[0].shape, read_product(output)
    own, other = (product.left, product.right) if product.left.value is weights[-1] else (product.right, product.left)
    key_dim = softmax.dim
    # Queries run along a dimension that the values do not vary along.
    for query_dim in reversed([dim for dim in range(len(shape)) if dim != key_dim]):
        order = [*(dim for dim in range(len(shape)) if dim not in (query_dim, key_dim)), query_dim, key_dim]
        axis_of = dict(zip(order, AXES[-len(order) :], strict=True))
        scores = tuple(whole(axis_of[dim], size) for dim, size in enumerate(shape))
        coordinates, gates, selection = path.at(scores)
        dims = dict(zip(own.labels, coordinates, strict=True))
        if dims[product.summed] != whole(KEY, shape[key_dim]):
            raise Decline("the softmax runs over another axis than the product with the values", "check its `dim`")
        sizes = dict(zip(other.labels, other.value.shape, strict=True))
        features = [label for label, size in sizes.items() if size != 1 and not dims.get(label)]
        if len(features) != 1 or other.value is weights[-1]:
            raise Decline("the values do not have one axis of features", obstacle=output.maker)
        dims = dict.fromkeys(other.labels, ()) | dims | {features[0]: whole(FEATURE, sizes[features[0]])}
        values = Located(other.value, other.coordinates(dims))
        if QUERY not in axes_of(values.coordinates):
            axes = axes_for(tuple(shape[dim] for dim in order))
            result = Located(output, tuple(dims[label] for label in product.labels))
            return Average(
                softmax, axes, Located(softmax.logits, scores), set(weights), gates, values, result, selection
            )
    raise Decline("each query has values of its own", obstacle=output.maker)
