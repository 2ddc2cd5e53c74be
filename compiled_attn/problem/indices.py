"""Whether a variant's computed indices stay inside their tables, as eager demands of them.

Kernels clamp such an index, which keeps them inside the tensor. Where intervals cannot show that this changes nothing,
the call also looks at each position.
"""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from compiled_attn.problem.layout import padded_shape
from compiled_attn.problem.records import Scores
from compiled_attn.variant.bounds import INT64, Bounds, infer_bounds
from compiled_attn.variant.expression import AXES, ZERO, Expr, scalar, walk
from compiled_attn.variant.primitives import Kind


class IndexCheck(NamedTuple):
    is_outside: Expr
    scores: Scores  # with the tables' sizes as further ints, and of size 1 along each axis that no such index reads


def index_check(scores: Scores) -> IndexCheck | None:
    """None if every index is known to be inside."""
    gathers = [
        (index, size)
        for node in scores.variant.loads
        if (layout := scores.tensors[node.value])
        for index, size in zip(node.args, layout.shape, strict=True)
        if index is not ZERO and index not in AXES
    ]
    shape, ints = scores.shape, scores.ints
    if not (open_cases := [(index, size) for index, size in gathers if not is_inside(index, size, shape, ints)]):
        return None
    sizes = (scalar(len(scores.ints) + slot, Kind.INT) for slot in range(len(open_cases)))
    conditions = ((index < 0) | (index >= size) for (index, _), size in zip(open_cases, sizes, strict=True))
    is_outside = functools.reduce(operator.or_, conditions)
    shape = tuple(
        size if axis in is_outside.sources else 1 for axis, size in zip(AXES, padded_shape(scores.shape), strict=True)
    )
    return IndexCheck(is_outside, scores._replace(shape=shape, ints=(*scores.ints, *(size for _, size in open_cases))))


def is_inside(index: Expr, size: int, shape: Sequence[int], ints: Sequence[int]) -> bool:
    """Whether intervals show that it is, for scores of this `shape`."""
    if not all(isinstance(x, numbers.Integral) for x in (size, *shape, *ints)):  # symbols have no value
        return False
    ranges = {axis: Bounds(0, length - 1) for axis, length in zip(AXES, padded_shape(shape), strict=True)}
    ranges |= {scalar(slot, Kind.INT): Bounds(value, value) for slot, value in enumerate(ints)}
    for node in walk(index):
        if node not in ranges:
            ranges[node] = _range_of_selection(node, ranges) if node.op == "where" else _range_of(node, ranges)
    return 0 in shape or ranges[index].within(Bounds(0, size - 1))


def _range_of(node: Expr, ranges: Mapping[Expr, Bounds]) -> Bounds:
    if node.kind is not Kind.INT or node.op == "load":
        return INT64
    return node.bounds if node.is_constant() else infer_bounds(node.op, [ranges[arg] for arg in node.args])


def _range_of_selection(node: Expr, ranges: dict[Expr, Bounds]) -> Bounds:
    """A branch knows how the comparison before it fell, as clamps and negative indices need."""
    condition, *branches = node.args
    if condition.op not in ("lt", "le") or condition.args[0].kind is not Kind.INT:
        return _range_of(node, ranges)
    (left, right), gap = condition.args, int(condition.op == "lt")
    found: list[int] = []
    for branch, (low, high, least) in zip(branches, ((left, right, gap), (right, left, 1 - gap)), strict=True):
        if ranges[low].low + least <= ranges[high].high:
            known = ranges | {
                low: ranges[low]._replace(high=min(ranges[low].high, ranges[high].high - least)),
                high: ranges[high]._replace(low=max(ranges[high].low, ranges[low].low + least)),
            }
            is_known = branch in (low, high) or branch.op == "where" or not branch.args
            found += known[branch] if is_known else _range_of(branch, known)
    return Bounds(min(found), max(found))
