"""Which element of a tensor belongs to which position of the attention, kept exact through reshapes.

Each dimension's index is a mixed-radix number whose digits come from the attention's axes. After
`scores.view(B * H, L, S)`, the first dimension has the digits (batch, head); under `repeat_kv`, a key's head dimension
has the single digit `head // group`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.sizes import ONE, Shape, Size, quotient, same
from compiled_attn.variant.expression import ZERO, Expr
from compiled_attn.variant.primitives import Kind

# The axis along a head's features. It appears in coordinates, and never in a variant.
FEATURE = Expr("input", Kind.INT, value="feature")


class Digit(NamedTuple):
    """`source // step % size`, where `source` is an axis or a computed index, and lies below `extent`."""

    source: Expr
    extent: Size
    step: Size
    size: Size


Dim: TypeAlias = tuple[Digit, ...]  # most significant first; empty for a size of 1
Coordinates: TypeAlias = tuple[Dim, ...]


def whole(source: Expr, size: Size) -> Dim:
    return () if size == 1 else (Digit(source, size, ONE, size),)


def digits_of(coordinates: Iterable[Dim]) -> list[Digit]:
    return [digit for dim in coordinates for digit in dim]


def axes_of(coordinates: Coordinates) -> frozenset[Expr]:
    return frozenset().union(*(digit.source.sources for digit in digits_of(coordinates)))


def broadcast_sizes(coordinates: Coordinates, axes: Mapping[Expr, Size]) -> dict[Expr, Size]:
    """`axes`, with a size of 1 for those that a tensor with these coordinates does not vary along."""
    varying = axes_of(coordinates)
    return {axis: size if axis in varying else ONE for axis, size in axes.items()}


def index_of(dim: Dim, integer: Callable[[Size], Expr]) -> Expr:
    index = ZERO
    for position, (source, extent, step, size) in enumerate(dim):
        value = source // integer(step)
        value = value if same(step * size, extent) else value % integer(size)
        index = index * integer(size) + value if position else value
    return index


def broadcast(coordinates: Coordinates, shape: Shape) -> Coordinates:
    """The coordinates of an operand of `shape`, given those of the result that it is broadcast to."""
    aligned = coordinates[len(coordinates) - len(shape) :]
    return tuple(() if size == 1 else dim for dim, size in zip(aligned, shape, strict=True))


def regroup(coordinates: Coordinates, shape: Shape) -> Coordinates:
    """The coordinates after a reshape, in either direction."""
    pending, dims = _merged(digits_of(coordinates)), []
    for needed in shape:
        taken = []
        while needed != 1:
            if pending and (rest := quotient(needed, pending[0].size)) is not None:
                taken.append(pending.pop(0))
                needed = rest
            elif pending and (low := quotient(pending[0].size, needed)) is not None:
                taken.append(pending[0]._replace(step=pending[0].step * low, size=needed))
                pending[0], needed = pending[0]._replace(size=low), ONE
            else:
                raise Decline("a reshape mixes axes")
        dims.append(tuple(taken))
    if pending:
        raise Decline("a reshape mixes axes")
    return tuple(dims)


def _merged(digits: Sequence[Digit]) -> list[Digit]:
    merged: list[Digit] = []
    for digit in digits:
        if merged and merged[-1][:2] == digit[:2] and same(merged[-1].step, digit.step * digit.size):
            digit = digit._replace(size=merged.pop().size * digit.size)
        merged.append(digit)
    return merged


class Arrangement(NamedTuple):
    """How to give a tensor one dimension per axis: split it into its digits, permute, fill the gaps, and merge."""

    split: Shape
    order: tuple[int, ...]
    with_gaps: Shape  # has a 1 for each part of an axis that the tensor does not vary along
    filled: Shape
    merged: Shape


def arrange(coordinates: Coordinates, axes: Mapping[Expr, Size]) -> Arrangement:
    """Declines unless the tensor's elements are those at all positions of `axes`, each once."""
    digits = digits_of(coordinates)
    parts = [part for axis, size in axes.items() for part in _parts(digits, axis, size)]
    order = tuple(position for position, _ in parts if position is not None)
    if len(order) != len(digits):
        raise Decline("an operand is indexed in a way that no view expresses")
    with_gaps = tuple(ONE if position is None else size for position, size in parts)
    split, filled = tuple(digit.size for digit in digits), tuple(size for _, size in parts)
    return Arrangement(split, order, with_gaps, filled, tuple(axes.values()))


def _parts(digits: Sequence[Digit], axis: Expr, size: Size) -> list[tuple[int | None, Size]]:
    """The positions and sizes of the digits that make up `axis`, most significant first; None marks a gap."""
    own = {position: digit for position, digit in enumerate(digits) if digit.source is axis}
    by_step = sorted(
        own, key=lambda position: sum(quotient(own[position].step, d.step) is not None for d in own.values())
    )
    parts: list[tuple[int | None, Size]] = []
    for position in (*by_step, None):
        covered = math.prod((part_size for _, part_size in parts), start=ONE)
        gap = quotient(size if position is None else own[position].step, covered)
        if gap is None or (position is not None and not same(own[position].extent, size)):
            raise Decline("an operand is indexed in a way that no view expresses")
        parts += [(None, gap)] if gap != 1 else []
        parts += [(position, own[position].size)] if position is not None else []
    return parts[::-1]
