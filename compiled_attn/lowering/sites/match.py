"""Finds the attention around a softmax: forward to the product with the values, and back to the one of the scores."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from compiled_attn.lowering.graph import views
from compiled_attn.lowering.graph.coordinates import FEATURE, Coordinates, arrange, axes_of, whole
from compiled_attn.lowering.graph.dataflow import Value
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.read import PRODUCTS
from compiled_attn.lowering.graph.sizes import Size
from compiled_attn.lowering.sites.lift import MAX_DEPTH, TOO_MANY_STEPS, Lifter
from compiled_attn.lowering.sites.operands import Operand, Operands
from compiled_attn.lowering.sites.pointwise import POINTWISE
from compiled_attn.lowering.sites.products import read_product
from compiled_attn.lowering.sites.site import (
    Located,
    Site,
    arranged_factors,
    axes_for,
    lift_variant,
    origin,
    views_after,
)
from compiled_attn.lowering.sites.softmax import Softmax, late_division
from compiled_attn.problem.validation import FLOAT_DTYPES
from compiled_attn.variant.expression import AXES, HEAD, KEY, QUERY, Expr

_KEEP_WEIGHTS_INSIDE = "do not return or keep them, as `output_attentions=True` does"


class _Average(NamedTuple):
    """The second half of an attention, from the softmax's input on."""

    axes: dict[Expr, Size]
    scores: Located
    weights: list[Value]  # the softmax, with the views, casts and dropout after it
    values: Located
    output: Located  # their product


def match(softmax: Softmax) -> Site:
    average = _assign_axes(softmax, *_path_to_output(softmax))
    first_reason = None
    for product in _products_behind(softmax.logits):
        try:
            return _match_product(product, softmax, average)
        except Decline as reason:
            first_reason = first_reason or reason
    raise first_reason or Decline(
        f"no chain of fewer than {MAX_DEPTH} pointwise ops leads from a matrix product to the softmax",
        "change the scores only with pointwise ops, such as `where`, and keep graph breaks out of the attention",
    )


def _path_to_output(softmax: Softmax) -> tuple[list[Value], Value]:
    weights = [softmax.weights]
    while (reader := softmax.weights.flow.only_reader(weights[-1], ignoring=softmax.steps)) is not None:
        if reader.op in PRODUCTS and reader.op != "baddbmm":
            return weights, reader
        if not (views.is_view(reader) or views.is_float_cast(reader) or reader.op == "dropout"):
            advice = "apply a factor per query to the output instead, and one per key to the values"
            raise Decline("the weights are changed before they meet the values", advice)
        weights.append(reader)
    if softmax.logits.node is not None and softmax.logits.node.op == "placeholder":
        raise Decline("the scores come from outside the graph", "keep graph breaks out of the attention")
    raise Decline("the weights are used for more than one product with the values", _KEEP_WEIGHTS_INSIDE)


def _assign_axes(softmax: Softmax, weights: list[Value], output: Value) -> _Average:
    shape, product = weights[0].shape, read_product(output)
    own, other = (product.left, product.right) if product.left.value is weights[-1] else (product.right, product.left)
    key_dim = softmax.dim
    # Queries run along a dimension that the values do not vary along.
    for query_dim in reversed([dim for dim in range(len(shape)) if dim != key_dim]):
        order = [*(dim for dim in range(len(shape)) if dim not in (query_dim, key_dim)), query_dim, key_dim]
        axis_of = dict(zip(order, AXES[-len(order) :], strict=True))
        scores = coordinates = tuple(whole(axis_of[dim], size) for dim, size in enumerate(shape))
        for step in weights[1:]:
            coordinates = views.push(step, coordinates)
        dims = dict(zip(own.labels, coordinates, strict=True))
        if dims[product.summed] != whole(KEY, shape[key_dim]):
            raise Decline("the softmax runs over another axis than the product with the values", "check its `dim`")
        sizes = dict(zip(other.labels, other.value.shape, strict=True))
        features = [label for label, size in sizes.items() if size != 1 and not dims.get(label)]
        if len(features) != 1 or other.value is weights[-1]:
            raise Decline("the values do not have one axis of features")
        dims = dict.fromkeys(other.labels, ()) | dims | {features[0]: whole(FEATURE, sizes[features[0]])}
        values = Located(other.value, other.coordinates(dims))
        if QUERY not in axes_of(values.coordinates):
            axes = axes_for(tuple(shape[dim] for dim in order))
            result = Located(output, tuple(dims[label] for label in product.labels))
            return _Average(axes, Located(softmax.logits, scores), weights, values, result)
    raise Decline("each query has values of its own")


def _is_in_chain(value: Value) -> bool:
    return value.dtype in (*FLOAT_DTYPES, torch.bool) and (value.op in POINTWISE or views.is_view(value))


def _products_behind(scores: Value) -> Iterator[Value]:
    """Nearest first. A bias can come from a product too, so there may be several."""
    seen, level = {scores}, [scores]
    for _ in range(MAX_DEPTH):
        yield from (value for value in level if value.op in PRODUCTS)
        sources = [source for value in level if _is_in_chain(value) for source in value.inputs]
        level = [source for source in dict.fromkeys(sources) if source not in seen]
        seen.update(level)


def _chain(product: Value, scores: Value) -> set[Value]:
    """The values on the paths from `product` to `scores`."""
    readers: dict[Value, list[Value]] = {scores: []}
    pending = [scores]
    while pending:
        value = pending.pop()
        if value is not product and value.time >= product.time and _is_in_chain(value):
            for source in value.inputs:
                if source not in readers:
                    pending.append(source)
                readers.setdefault(source, []).append(value)
    chain, level = set(), {product}
    for _ in range(MAX_DEPTH):  # lifting recurses along the longest path
        chain |= level
        level = {reader for value in level for reader in readers.get(value, ())}
    if level:
        raise Decline(TOO_MANY_STEPS)
    return chain


def _match_product(product: Value, softmax: Softmax, average: _Average) -> Site:
    axes, scores, weights, values, output = average
    flow, end = product.flow, output.value
    chain = _chain(product, scores.value)
    result, division = late_division(softmax, output, scores.coordinates)
    steps = {*softmax.steps, *weights, *division}
    inside = chain | softmax.shifts | steps
    if flow.escapes(inside - {result.value}, result.value) or values.value in inside:
        raise Decline("the scores or the weights are also used elsewhere", _KEEP_WEIGHTS_INSIDE)
    if not all(flow.can_move(step, end.time) for step in steps):
        raise Decline("gradients are switched on or off halfway")
    if end.dtype not in FLOAT_DTYPES or {step.example.device for step in chain} != {end.example.device}:
        raise Decline("the scores are not floats on the values' device")
    dropouts = [step for step in weights if step.op == "dropout" and not views.is_view(step)]
    if len(dropouts) > 1:
        raise Decline("dropout is applied twice", "apply it once, with the combined probability")

    head_dim = read_product(product).depth
    lifter, variant, scale = lift_variant(lambda lifter: lifter.lift(*scores), product, chain, axes, head_dim, end)
    assert lifter.product_coordinates is not None
    queries, keys = _factors(Located(product, lifter.product_coordinates))
    followed = lifter.followed
    queries, keys, values = (origin(x, axes, end, followed) for x in (queries, keys, values))
    # Autocast narrows the factors to the product's dtype; a factor that was only widened is as good unwidened.
    dtypes = [min(product.dtype, x.value.dtype, key=lambda dtype: dtype.itemsize) for x in (queries, keys)]
    tail = views_after(result)
    return Site(
        *arranged_factors(queries, keys, values, axes),
        dtype=functools.reduce(torch.promote_types, dtypes, end.dtype),
        variant=variant,
        operands=lifter.operands,
        scale=scale,
        output=end,
        result=tail[-1],
        replaced={*inside, *(step.value for step in tail)},
        followed=followed,
        dropout_p=dropouts[0].args["p"] if dropouts else 0.0,
        sinks=_sinks(softmax, average, followed),
    )


def _factors(scores: Located) -> tuple[Located, Located]:
    """The queries and the keys."""
    product = read_product(scores.value)
    dims = dict(zip(product.labels, scores.coordinates, strict=True)) | {product.summed: whole(FEATURE, product.depth)}
    left, right = (Located(factor.value, factor.coordinates(dims)) for factor in (product.left, product.right))
    queries, keys = (right, left) if KEY in axes_of(left.coordinates) else (left, right)
    if KEY in axes_of(queries.coordinates) or QUERY in axes_of(keys.coordinates):
        raise Decline("the first product is not of queries and keys")
    return queries, keys


def _sinks(softmax: Softmax, average: _Average, followed: set[Value]) -> Operand | float | None:
    """A logit per head, or one number for all."""
    if (sinks := softmax.sinks) is None:
        return None
    axes, end = average.axes, average.output.value
    coordinates: Coordinates = tuple(() if KEY in axes_of((dim,)) else dim for dim in average.scores.coordinates)
    lifter = Lifter(end, (), Operands(axes, end.example.device, set()), end, MAX_DEPTH)
    if sinks.op in POINTWISE and (lifted := lifter.lift(sinks, coordinates)).is_constant():
        followed |= lifter.followed
        return float(lifted.value)
    while axes_of(coordinates) - {HEAD} or sinks.node is None:
        if not (views.is_view(sinks) or views.is_float_cast(sinks)) or not end.flow.can_move(sinks, end.time):
            raise Decline(
                "the extra logit does not depend on the head alone", "expand it from a tensor with one per head"
            )
        followed.add(sinks)
        sinks, coordinates = sinks.inputs[0], views.pull(sinks, coordinates)
    return Operand(sinks, arrange(coordinates, {HEAD: axes[HEAD]}))
