"""Emits what makes eager's results of those of the forward op."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from compiled_attn.lowering.graph.coordinates import FEATURE, Coordinates, arrange
from compiled_attn.lowering.graph.emit import Emitter
from compiled_attn.lowering.graph.sizes import ONE, Size
from compiled_attn.lowering.sites.site import Gate, Site, Statistic
from compiled_attn.problem.records import statistic_dtype
from compiled_attn.variant.expression import KEY, Expr

aten = torch.ops.aten


class Results(NamedTuple):
    out: Node
    row_max: Node
    log_sum: Node


def apply_gate(emit: Emitter, gate: Gate, rows: Node, by: Any) -> Node:
    """To the rows of the values or of the output."""
    if gate.op in ("mul", "div"):
        return emit.call(aten.mul.Tensor if gate.op == "mul" else aten.div.Tensor, rows, by)
    hidden = emit.call(aten.logical_not.default, by) if gate.op == "keep" else by
    return emit.call(aten.masked_fill.Scalar, rows, hidden, 0)


def nan_rows(emit: Emitter, results: Results) -> Node:
    """Those in which eager's softmax is NaN, but for the ones without a key, which are zeros already."""
    is_finite = emit.call(aten.lt.Scalar, emit.call(aten.add.Tensor, results.row_max, results.log_sum), math.inf)
    return emit.call(aten.unsqueeze.default, emit.call(aten.logical_not.default, is_finite), -1)


def renormalised(emit: Emitter, masked: Results, unmasked: Results) -> Node:
    """The output for weights that are masked after the softmax."""
    log_sum = emit.call(aten.masked_fill.Scalar, unmasked.log_sum, _is_empty(emit, unmasked), 0)
    maxima = emit.call(aten.sub.Tensor, masked.row_max, unmasked.row_max)
    share = emit.call(
        aten.exp.default, emit.call(aten.add.Tensor, maxima, emit.call(aten.sub.Tensor, masked.log_sum, log_sum))
    )
    return emit.call(aten.mul.Tensor, masked.out, emit.call(aten.unsqueeze.default, share, -1))


def output(emit: Emitter, out: Node, site: Site) -> Node:
    """Gives the op's result eager's shape and strides, in a tensor that the graph is free to overwrite."""
    coordinates, stride_order = site.result.coordinates, site.result.value.stride_order
    assert site.value.arrangement is not None
    axes = {axis: size for axis, size in site.axes.items() if axis is not KEY}
    axes[FEATURE] = site.value.arrangement.merged[-1]
    outermost_first = tuple(coordinates[dim] for dim in stride_order)
    if site.selection is None:
        out = _laid_out(emit, out, axes, outermost_first)
    else:
        parts = _laid_out(emit, out, axes, (site.selection.dim, *outermost_first))
        out = emit.call(aten.select.int, parts, 0, site.selection.position)
        out = emit.call(aten.clone.default, out)  # eager's starts at the start of its storage
    return emit.permute(out, _inverse(stride_order))


def statistic(emit: Emitter, results: Results, wanted: Statistic, site: Site) -> Node:
    value = wanted.value
    if wanted.is_maximum:
        rows = emit.call(aten.masked_fill.Scalar, results.row_max, _is_empty(emit, results), -math.inf)
    else:
        rows = emit.call(aten.add.Tensor, results.row_max, results.log_sum)
    if not value.example.requires_grad:
        rows = emit.call(aten.detach.default, rows)
    rows = _laid_out(emit, rows, {axis: size for axis, size in site.axes.items() if axis is not KEY}, wanted.rows)
    if wanted.other_dims:
        rows = emit.call(aten.amax.default if wanted.is_maximum else aten.logsumexp.default, rows, wanted.other_dims)
    if wanted.factor != 1:
        rows = emit.call(aten.mul.Tensor, rows, wanted.factor)
    rows = emit.call(aten.reshape.default, rows, emit.numbers(value.shape))
    return emit.cast(rows, statistic_dtype(site.dtype), value.dtype)


def _is_empty(emit: Emitter, results: Results) -> Node:
    return emit.call(aten.eq.Scalar, results.log_sum, -math.inf)


def _laid_out(emit: Emitter, node: Node, axes: Mapping[Expr, Size], coordinates: Coordinates) -> Node:
    """A contiguous copy with these coordinates, of a tensor that has a dimension for each axis."""
    split, order, _, parts, merged = arrange(coordinates, axes)
    node = emit.permute(emit.reshape(node, merged, parts), _inverse(order))
    node = emit.call(aten.clone.default, node, memory_format=torch.contiguous_format)
    return emit.reshape(node, split, tuple(math.prod((digit.size for digit in dim), start=ONE) for dim in coordinates))


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(position) for position in range(len(order))]
