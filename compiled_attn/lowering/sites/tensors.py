"""Follows the views around an attention, to where its queries, keys and values are stored and its output ends up."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

import torch

from compiled_attn.lowering.graph import views
from compiled_attn.lowering.graph.coordinates import FEATURE, arrange, axes_of, digits_of
from compiled_attn.lowering.graph.dataflow import Value
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.sizes import ONE, Number, Size, quotient
from compiled_attn.lowering.sites.lift.operands import Operand
from compiled_attn.lowering.sites.site import Located, Summand
from compiled_attn.variant.expression import HEAD, KEY, QUERY, Expr


def origin(factor: Located, scores_axes: Mapping[Expr, Size], output: Value, skipped: set[Value]) -> Located:
    """The tensor that `factor` was made from by views, repeats and widening casts, none of which need be stored."""
    axes = {**scores_axes, FEATURE: _feature_size(factor)}
    found, passed = factor, []
    with contextlib.suppress(Decline):
        while True:
            value = factor.value
            is_widened = views.is_float_cast(value)
            is_widened = is_widened and torch.promote_types(value.inputs[0].dtype, value.dtype) == value.dtype
            if not (is_widened or views.is_view(value)) or not value.flow.can_move(value, output.time):
                break
            factor = Located(value.inputs[0], views.pull(value, factor.coordinates))
            arrange(factor.coordinates, axes)
            passed.append(value)
            if FEATURE not in axes_of(factor.coordinates):
                break
            if factor.value.node is not None:
                found = factor
                skipped.update(passed)
    return found


def _feature_size(factor: Located) -> Size:
    return next(digit.extent for digit in digits_of(factor.coordinates) if digit.source is FEATURE)


def arranged_factors(
    products: Sequence[tuple[Located, Located, Number]], values: Located, axes: dict[Expr, Size], may_group: bool = True
) -> tuple[list[Summand], Operand]:
    """Queries as (..., H, L, D), keys as (..., Hkv, S, D) and values as (..., Hkv, S, Dv)."""
    shared = *(keys for _, keys, _ in products), values
    steps = [digit.step for x in shared for digit in digits_of(x.coordinates) if digit.source is HEAD]
    steps += [] if may_group else [ONE]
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

    summands = [Summand(arranged(q, QUERY, ONE), arranged(k, KEY, group), factor) for q, k, factor in products]
    return summands, arranged(values, KEY, group)


def views_after(output: Located) -> list[Located]:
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
