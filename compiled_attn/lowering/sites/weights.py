"""The way of a softmax's weights to the product with the values, and the changes on it that the op can take over."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from compiled_attn.lowering.graph import views
from compiled_attn.lowering.graph.coordinates import Coordinates, arrange, axes_of, broadcast
from compiled_attn.lowering.graph.dataflow import Value
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.read import PRODUCTS
from compiled_attn.lowering.graph.sizes import ONE, Size
from compiled_attn.lowering.sites.lift import Lifter
from compiled_attn.lowering.sites.operands import Operand
from compiled_attn.lowering.sites.site import Gate, Located
from compiled_attn.lowering.sites.softmax import DIVISIONS, Softmax
from compiled_attn.variant.band import required_conditions
from compiled_attn.variant.expression import HIDDEN, KEY, QUERY, SCORE, Expr
from compiled_attn.variant.masking import FAR_FILL
from compiled_attn.variant.primitives import Kind

KEEP_WEIGHTS_INSIDE = "do not return or keep them, as `output_attentions=True` does"
SUMS = {"add": 1, "sub": -1, "subtract": -1}
_ZEROS = ("zeros", "zeros_like", "new_zeros")
_CONSTANTS = {"full": "fill_value", "full_like": "fill_value", "new_full": "fill_value", "scalar_tensor": "s"}
_CHANGED = "the weights are changed before they meet the values"
_USE_SIMPLER_GATES = "multiply them only by masks, and by factors that are the same for all queries or for all keys"


class Change(NamedTuple):
    """As a `Gate`, but `by` is still a tensor of the graph."""

    op: Any
    by: Any
    step: Value

    @property
    def is_mask(self) -> bool:
        return self.op in ("keep", "drop")

    @property
    def is_matrix(self) -> bool:
        return isinstance(self.by, Located) and {QUERY, KEY} <= axes_of(self.by.coordinates)


class Path(NamedTuple):
    steps: list[Value]  # the weights, and all that is made of them before the product
    output: Value

    def at(self, coordinates: Coordinates) -> tuple[Coordinates, list[Change]]:
        """The last step's coordinates, given the first's, and the changes between them."""
        changes = []
        for weights, step in zip(self.steps, self.steps[1:], strict=False):
            if (change := _read_change(step, weights)) is None:
                coordinates = views.push(step, coordinates)
            elif isinstance(change.by, Value):
                changes.append(change._replace(by=Located(change.by, broadcast(coordinates, change.by.shape))))
            elif change.by != 1:
                changes.append(change)
        return coordinates, changes


def path_to_values(softmax: Softmax) -> Path:
    steps, flow = [softmax.weights], softmax.weights.flow
    while (reader := flow.only_reader(steps[-1], ignoring=softmax.steps)) is not None:
        if reader.op in PRODUCTS and reader.op != "baddbmm":
            return Path(steps, reader)
        if _read_change(reader, steps[-1]) and softmax.pending_sum:
            raise Decline(_CHANGED, "divide them by their sum first", reader.maker)
        steps.append(reader)
    if softmax.logits.maker.op == "placeholder":
        raise Decline("the scores come from outside the graph", "keep graph breaks out of the attention")
    products = [reader for reader in flow.readers(steps[-1]) if reader and reader.op in PRODUCTS]
    onlooker = flow.onlooker([*softmax.steps, *steps], products[:1])
    raise Decline("the weights are used for more than one product with the values", KEEP_WEIGHTS_INSIDE, onlooker)


def without_expansion(change: Change, end: Value, followed: set[Value]) -> Change:
    """A mask for each key is often expanded to the scores' shape."""
    located, passed = change.by, []
    with contextlib.suppress(Decline):
        while change.is_matrix and views.is_view(view := located.value) and end.flow.can_move(view, end.time):
            located = Located(view.inputs[0], views.pull(view, located.coordinates))
            passed.append(view)
            if located.value.node and not (narrower := change._replace(by=located)).is_matrix:
                followed.update(passed)
                return narrower
    return change


def as_gate(change: Change, axes: Mapping[Expr, Size]) -> Gate:
    if not isinstance(change.by, Located):
        return Gate(change.op, change.by)
    (value, coordinates), varying = change.by, axes_of(change.by.coordinates)
    if change.is_matrix or value.node is None:
        raise Decline(_CHANGED, _USE_SIMPLER_GATES, change.step.maker)
    arrangement = arrange(coordinates, {axis: size if axis in varying else ONE for axis, size in axes.items()})
    return Gate(change.op, Operand(value, arrangement), KEY in varying)


def check_order(changes: Sequence[Change]) -> None:
    """The op knows which rows of the softmax are NaN, and not what a factor has made of them."""
    for place, change in enumerate(changes):
        if change.op == "zero_nan" and any(earlier.op in ("mul", "div") for earlier in changes[:place]):
            raise Decline("`nan_to_num` comes after a factor", "apply it to the softmax itself", change.step.maker)


def shown_by(mask: Change, lifter: Lifter) -> Expr:
    condition = lifter.lift_exactly(*mask.by).to(Kind.BOOL)
    return condition if mask.op == "keep" else ~condition


def absorb_masks(
    score: Expr, changes: Sequence[Change], lifter: Lifter, has_statistics: bool
) -> tuple[Expr, list[Change]]:
    """A mask that the scores have had already only zeroes the rows without a key, as the op does by itself."""
    left = []
    for change in changes:
        if change.is_mask:
            visible = shown_by(change, lifter)
            is_filled = score.op == "where" and score.args[2].is_fill() and score.args[2].value <= FAR_FILL
            if is_filled and score.args[0] is visible and not has_statistics:
                score = visible.where(score.args[1], HIDDEN)
            if set(required_conditions(visible.where(SCORE, HIDDEN))) <= set(required_conditions(score)):
                continue
        left.append(change)
    return score, left


def _read_change(step: Value, weights: Value) -> Change | None:
    """None for a step that only moves, casts or drops out the `weights`. A sum gives each term a factor."""
    if views.is_view(step) or views.is_float_cast(step) or step.op == "dropout":
        return None
    args, others = step.args, [source for source in step.inputs if source is not weights]
    if step.shape == weights.shape and len(others) == len(step.inputs) - 1:
        is_first = args.get("self") is weights
        if step.op in ("mul", "multiply"):
            factor = args["other" if is_first else "self"]
            return Change("keep" if others and factor.dtype == torch.bool else "mul", factor, step)
        if step.op in DIVISIONS and is_first and not args.get("rounding_mode"):
            return Change("div", args["other"], step)
        if step.op in SUMS and others:
            return Change("mul", 1 if is_first else SUMS[step.op] * args["alpha"], step)
        if step.op == "neg":
            return Change("mul", -1, step)
        if step.op == "masked_fill" and is_first and _is_zero(args["value"]):
            return Change("drop", args["mask"], step)
        if step.op == "where" and _is_zero(args["other" if is_first else "self"]):
            return Change("keep" if is_first else "drop", args["condition"], step)
        if step.op == "nan_to_num" and not args["nan"]:
            return Change("zero_nan", None, step)
    raise Decline(_CHANGED, _USE_SIMPLER_GATES, step.maker)


def _is_zero(arg: Any) -> bool:
    if not isinstance(arg, Value):
        return arg == 0
    if arg.op in views.CASTS:
        return _is_zero(arg.inputs[0])
    return arg.op in _ZEROS or (arg.op in _CONSTANTS and arg.args[_CONSTANTS[arg.op]] == 0)
