"""Finds the attention around a softmax: forward to the product with the values, and back to the one of the scores."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from compiled_attn.kernels.problem import RANK
from compiled_attn.kernels.validation import FLOAT_DTYPES
from compiled_attn.lowering import views
from compiled_attn.lowering.coordinates import FEATURE, Coordinates, arrange, axes_of, digits_of, whole
from compiled_attn.lowering.dataflow import Value
from compiled_attn.lowering.decline import Decline
from compiled_attn.lowering.lift import MAX_DEPTH, Lifter
from compiled_attn.lowering.operands import Operand, Operands
from compiled_attn.lowering.pointwise import POINTWISE
from compiled_attn.lowering.products import PRODUCTS, read_product
from compiled_attn.lowering.sizes import ONE, Number, Size, as_number, quotient
from compiled_attn.variant.expression import AXES, HEAD, KEY, QUERY, SCORE, Expr, substitute, walk
from compiled_attn.variant.text import MAX_NODES
from compiled_attn.variant.variant import TENSOR_SLOTS, Variant

SOFTMAXES = {"softmax", "special_softmax", "safe_softmax"}
KNOWN_OPS = {*SOFTMAXES, *PRODUCTS, *POINTWISE, *views.VIEWS, "dropout", "index"}


class Located(NamedTuple):
    value: Value
    coordinates: Coordinates


@dataclasses.dataclass
class Site:
    """One attention, in the terms of the forward op."""

    axes: dict[Expr, Size]  # of the scores
    query: Operand
    key: Operand
    value: Operand
    dtype: torch.dtype
    variant: Variant
    operands: Operands
    scale: Number
    dropout: Value | None
    output: Value  # the product with the values
    result: Located  # the last view of the output, which the fused op's result replaces
    replaced: set[Value]  # seen by nothing outside the site
    followed: set[Value]  # no longer needed here, though perhaps elsewhere


def match(softmax: Value) -> Site:
    if softmax.op not in SOFTMAXES or len(softmax.shape) < 2:
        raise Decline("it is not a softmax over a matrix")
    if len(softmax.shape) > RANK or 0 in softmax.shape:
        raise Decline(f"the scores are empty or have more than {RANK} dimensions")
    weights, output = _path_to_output(softmax)
    axes, scores, values, result = _assign_axes(weights, output)
    first_reason = None
    for product in _products_behind(softmax.inputs[0]):
        try:
            return _match_product(product, Located(softmax.inputs[0], scores), weights, axes, values, result)
        except Decline as reason:
            first_reason = first_reason or reason
    raise first_reason or Decline("no chain of pointwise ops leads from a matrix product to the softmax")


def _path_to_output(softmax: Value) -> tuple[list[Value], Value]:
    """The softmax with the views, casts and dropout after it, and the product that they lead to."""
    weights = [softmax]
    while (reader := softmax.flow.only_reader(weights[-1])) is not None:
        if reader.op in PRODUCTS and reader.op != "baddbmm":
            return weights, reader
        if not (views.is_view(reader) or views.is_float_cast(reader) or reader.op == "dropout"):
            raise Decline("the weights are changed before they meet the values")
        weights.append(reader)
    raise Decline("the weights are used for more than one product with the values")


def _assign_axes(weights: list[Value], output: Value) -> tuple[dict[Expr, Size], Coordinates, Located, Located]:
    """The axes' sizes, and the coordinates of the softmax, the values and the output."""
    shape, product = weights[0].shape, read_product(output)
    own, other = (product.left, product.right) if product.left.value is weights[-1] else (product.right, product.left)
    key_dim = weights[0].args["dim"] % len(shape)
    # Queries run along a dimension that the values do not vary along.
    for query_dim in reversed([dim for dim in range(len(shape)) if dim != key_dim]):
        order = [*(dim for dim in range(len(shape)) if dim not in (query_dim, key_dim)), query_dim, key_dim]
        axis_of = dict(zip(order, AXES[-len(order) :], strict=True))
        scores = coordinates = tuple(whole(axis_of[dim], size) for dim, size in enumerate(shape))
        for step in weights[1:]:
            coordinates = views.push(step, coordinates)
        dims = dict(zip(own.labels, coordinates, strict=True))
        if dims[product.summed] != whole(KEY, shape[key_dim]):
            raise Decline("the softmax runs over another axis than the product with the values")
        sizes = dict(zip(other.labels, other.value.shape, strict=True))
        features = [label for label, size in sizes.items() if size != 1 and not dims.get(label)]
        if len(features) != 1 or other.value is weights[-1]:
            raise Decline("the values do not have one axis of features")
        dims = dict.fromkeys(other.labels, ()) | dims | {features[0]: whole(FEATURE, sizes[features[0]])}
        values = Located(other.value, other.coordinates(dims))
        if QUERY not in axes_of(values.coordinates):
            axes = ({HEAD: ONE} if len(shape) == 2 else {}) | {axis_of[dim]: shape[dim] for dim in order}
            return axes, scores, values, Located(output, tuple(dims[label] for label in product.labels))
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

    @functools.cache
    def depends(value: Value) -> bool:
        if value is product or value.time < product.time or not _is_in_chain(value):
            return value is product
        if found := any([depends(source) for source in value.inputs]):  # noqa: C419 (every path is visited)
            chain.add(value)
        return found

    chain = {product}
    depends(scores)
    return chain


def _match_product(
    product: Value, scores: Located, weights: list[Value], axes: dict[Expr, Size], values: Located, output: Located
) -> Site:
    flow, end = product.flow, output.value
    chain = _chain(product, scores.value)
    if flow.escapes(chain | set(weights), end) or any(source in chain for source in end.inputs):
        raise Decline("the scores or the weights are also used elsewhere")
    if not all(flow.can_move(step, end.time) for step in weights):
        raise Decline("gradients are switched on or off halfway")
    if end.dtype not in FLOAT_DTYPES or {step.example.device for step in chain} != {end.example.device}:
        raise Decline("the scores are not floats on the values' device")
    dropouts = [step for step in weights if step.op == "dropout" and not views.is_view(step)]
    if len(dropouts) > 1:
        raise Decline("dropout is applied twice")

    lifter, score, scale = _lift(product, chain, scores, axes, end)
    assert lifter.product_coordinates is not None
    queries, keys = _factors(Located(product, lifter.product_coordinates))
    skipped: set[Value] = set()
    queries, keys, values = (_origin(x, lifter.operands, end, skipped) for x in (queries, keys, values))
    # Autocast narrows the factors to the product's dtype; a factor that was only widened is as good unwidened.
    dtypes = [min(product.dtype, x.value.dtype, key=lambda dtype: dtype.itemsize) for x in (queries, keys)]
    tail = _views_after(output)
    return Site(
        axes,
        *_arranged(queries, keys, values, axes),
        dtype=functools.reduce(torch.promote_types, dtypes, end.dtype),
        variant=Variant.of(score),
        operands=lifter.operands,
        scale=scale,
        dropout=dropouts[0] if dropouts else None,
        output=end,
        result=tail[-1],
        replaced={*chain, *weights, *(step.value for step in tail)},
        followed=lifter.followed | skipped,
    )


def _lift(
    product: Value, chain: set[Value], scores: Located, axes: dict[Expr, Size], output: Value
) -> tuple[Lifter, Expr, Number]:
    """If following the operands gives too large a variant, they are loaded as they are."""
    factors = read_product(product)
    head_dim = factors.left.value.shape[factors.left.labels.index(factors.summed)]
    for depth in (MAX_DEPTH, 0):
        operands = Operands(axes, output.example.device, head_dim.free_symbols)
        lifter = Lifter(product, chain, operands, output, depth)
        score, scale = _fold_scale(lifter.lift(*scores), operands)
        score = operands.compact(score)
        if SCORE not in score.sources:
            raise Decline("the softmax does not depend on the product")
        if len(operands.tensors) <= TENSOR_SLOTS and len(walk(score)) <= MAX_NODES:
            return lifter, score, scale
    raise Decline(f"the scores are combined with more than {TENSOR_SLOTS} tensors, or in too many steps")


def _fold_scale(score: Expr, operands: Operands) -> tuple[Expr, Number]:
    """Moves the factors that are applied first out of the variant, since the kernels scale for free."""
    scale: Number = 1.0
    while len(users := [node for node in walk(score) if SCORE in node.args]) == 1 and users[0].op == "mul":
        factor = users[0].args[users[0].args[0] is SCORE]
        if factor.op not in ("constant", "scalar"):
            break
        number = factor.value if factor.is_constant() else operands.floats[factor.value]
        score, scale = substitute(score, {users[0]: SCORE}), number if scale == 1 else scale * number
    return score, as_number(scale)


def _factors(scores: Located) -> tuple[Located, Located]:
    """The queries and the keys."""
    product = read_product(scores.value)
    head_dim = product.left.value.shape[product.left.labels.index(product.summed)]
    dims = dict(zip(product.labels, scores.coordinates, strict=True)) | {product.summed: whole(FEATURE, head_dim)}
    left, right = (Located(factor.value, factor.coordinates(dims)) for factor in (product.left, product.right))
    queries, keys = (right, left) if KEY in axes_of(left.coordinates) else (left, right)
    if KEY in axes_of(queries.coordinates) or QUERY in axes_of(keys.coordinates):
        raise Decline("the first product is not of queries and keys")
    return queries, keys


def _origin(factor: Located, operands: Operands, output: Value, skipped: set[Value]) -> Located:
    """The tensor that `factor` was made from by views, repeats and widening casts, none of which need be stored."""
    axes = {**operands.axes, FEATURE: _feature_size(factor)}
    found, passed = factor, []
    with contextlib.suppress(Decline):
        while True:
            value = factor.value
            is_widened = views.is_float_cast(value) and value.inputs[0].dtype in FLOAT_DTYPES
            is_widened = is_widened and torch.promote_types(value.inputs[0].dtype, value.dtype) == value.dtype
            if not (is_widened or views.is_view(value)) or not value.flow.can_move(value, output.time):
                break
            factor = Located(value.inputs[0], views.pull(value, factor.coordinates, _no_arithmetic))
            arrange(factor.coordinates, axes)
            passed.append(value)
            if FEATURE not in axes_of(factor.coordinates):
                break
            if factor.value.node is not None:
                found = factor
                skipped.update(passed)
    return found


def _no_arithmetic(size: Size) -> Expr:
    raise Decline("a factor is a slice")


def _feature_size(factor: Located) -> Size:
    return next(digit.extent for digit in digits_of(factor.coordinates) if digit.source is FEATURE)


def _arranged(
    queries: Located, keys: Located, values: Located, axes: dict[Expr, Size]
) -> tuple[Operand, Operand, Operand]:
    """As (..., H, L, D), (..., Hkv, S, D) and (..., Hkv, S, Dv)."""
    steps = [digit.step for x in (keys, values) for digit in digits_of(x.coordinates) if digit.source is HEAD]
    group = next(
        (g for g in steps if all(quotient(step, g) is not None for step in steps)), ONE if steps else axes[HEAD]
    )

    def arranged(factor: Located, rows: Expr, group: Size) -> Operand:
        heads = quotient(axes[HEAD], group)
        if heads is None or factor.value.node is None:
            raise Decline("the heads do not form groups")
        coordinates = tuple(
            tuple(d._replace(extent=d.extent / group, step=d.step / group) if d.source is HEAD else d for d in dim)
            for dim in factor.coordinates
        )
        leading = {axis: heads if axis is HEAD else size for axis, size in axes.items() if axis not in (QUERY, KEY)}
        return Operand(factor.value, arrange(coordinates, leading | {rows: axes[rows], FEATURE: _feature_size(factor)}))

    return arranged(queries, QUERY, ONE), arranged(keys, KEY, group), arranged(values, KEY, group)


def _views_after(output: Located) -> list[Located]:
    """The output and the reshapes that follow it. Writing it in their final layout saves a copy."""
    flow, tail = output.value.flow, [output]
    with contextlib.suppress(Decline):
        while (reader := flow.only_reader(tail[-1].value)) and views.is_view(reader) and reader.op != "dropout":
            if not flow.can_move(reader, output.value.time):
                break
            tail.append(Located(reader, views.push(reader, tail[-1].coordinates)))
    while tail[-1].value.node is None and len(tail) > 1:
        tail.pop()
    if tail[-1].value.node is None:
        raise Decline("the output is a step inside another op")
    return tail
