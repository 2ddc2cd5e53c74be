"""Ops that only move elements about, as maps between the coordinates of their result and of their source."""

from __future__ import annotations

from collections.abc import Callable

import sympy
import torch

from compiled_attn.lowering.graph.coordinates import Coordinates, Dim, broadcast, index_of, regroup, whole
from compiled_attn.lowering.graph.dataflow import Value
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.sizes import Size, same
from compiled_attn.problem.validation import FLOAT_DTYPES
from compiled_attn.variant.expression import Expr

_RESHAPES = {
    *("view", "reshape", "unsafe_view", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("contiguous", "clone", "alias"),
}
_PERMUTES = {"permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "mT", "numpy_T"}
_BROADCASTS = {"expand", "expand_as", "broadcast_to"}
_SELECTIONS = {"slice", "narrow", "select", "repeat", "repeat_interleave"}
VIEWS = _RESHAPES | _PERMUTES | _BROADCASTS | _SELECTIONS
CASTS = {"to", "to_copy", "type_as"}


def is_view(value: Value) -> bool:
    if value.op == "dropout":
        return not value.args["train"] or value.args["p"] == 0
    # Without a `self`, `repeat_interleave` makes indices from its counts.
    return value.op in VIEWS and value.inputs == [value.args.get("self")] and value.dtype == value.inputs[0].dtype


def is_identity(value: Value) -> bool:
    """Whether each element stays in its place, at most in another float type."""
    return is_float_cast(value) or (
        is_view(value) and value.op not in _PERMUTES and value.shape == value.inputs[0].shape
    )


def is_selection(value: Value) -> bool:
    """Whether a view leaves elements out, or repeats them."""
    return value.op in _SELECTIONS and value.shape != value.inputs[0].shape


def is_float_cast(value: Value) -> bool:
    """A cast through eight bits is none: it quantises on purpose, so the kernel cannot leave it out."""
    if value.op not in CASTS or value.example.device != value.inputs[0].example.device:
        return False
    return value.dtype in FLOAT_DTYPES and value.inputs[0].dtype in FLOAT_DTYPES


def push(value: Value, coordinates: Coordinates) -> Coordinates:
    """The coordinates of a view, given its source's. Only views that keep each element once have any."""
    if value.op in _PERMUTES:
        return tuple(coordinates[dim] for dim in _permutation(value))
    if is_selection(value):
        raise Decline("only part of the weights is used")
    if value.shape == value.inputs[0].shape:
        return coordinates
    return regroup(coordinates, value.shape)


def _refuse_arithmetic(size: Size) -> Expr:
    raise Decline("only part of a tensor is used")


def pull(value: Value, coordinates: Coordinates, integer: Callable[[Size], Expr] = _refuse_arithmetic) -> Coordinates:
    """The coordinates of a view's source, given the view's. A slice needs `integer`, to express its offset."""
    shape = value.inputs[0].shape
    if value.op in _PERMUTES:
        order = _permutation(value)
        return tuple(coordinates[order.index(dim)] for dim in range(len(order)))
    if value.shape == shape:
        return coordinates
    if value.op in _BROADCASTS:
        return broadcast(coordinates, shape)
    if value.op == "repeat":
        tiled = zip(
            coordinates[len(coordinates) - len(shape) :], value.args["repeats"][-len(shape) :], shape, strict=False
        )
        return tuple(regroup((dim,), (sympy.sympify(count), size))[1] for dim, count, size in tiled)
    if value.op not in _SELECTIONS:
        return regroup(coordinates, shape)
    if value.args["dim"] is None:
        raise Decline("a reshape mixes axes")
    dim = value.args["dim"] % len(shape)
    rest = coordinates[dim + (value.op != "select") :]
    return (*coordinates[:dim], _selected(value, coordinates, dim, integer), *rest)


def _selected(value: Value, coordinates: Coordinates, dim: int, integer: Callable[[Size], Expr]) -> Dim:
    args, size = value.args, value.inputs[0].shape[dim]
    if value.op == "select":
        return whole(integer(_from_front(args["index"], size)), size)
    if value.op == "repeat_interleave":
        return regroup((coordinates[dim],), (size, sympy.sympify(args["repeats"])))[0]
    if same(value.shape[dim], size):
        return coordinates[dim]
    offset = index_of(coordinates[dim], integer) * integer(sympy.sympify(args.get("step", 1)))
    return whole(offset + integer(_from_front(args["start"] or 0, size)), size)


def _from_front(index: int | Size, size: Size) -> Size:
    index = sympy.sympify(index)
    if index.is_nonnegative:
        return index
    if index.is_negative:
        return sympy.Max(size + index, 0)
    raise Decline("a slice may count from either end")


def _permutation(value: Value) -> list[int]:
    """Each dimension's place in the source, found by running the op on a tensor whose sizes are those places."""
    source, *options = value.args.values()
    probe = torch.empty(tuple(range(len(source.shape))), device="meta")
    return list(value.call.overload(probe, *options).shape)
