"""The way of a softmax's weights to the product with the values, and the changes on it that the op can take over."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from compiled_attn.lowering.graph import views
from compiled_attn.lowering.graph.coordinates import Coordinates, arrange, axes_of, broadcast
from compiled_attn.lowering.graph.dataflow import Value
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.read import PLAIN_PRODUCTS
from compiled_attn.lowering.graph.sizes import ONE, Size
from compiled_attn.lowering.sites.lift.lifter import Lifter
from compiled_attn.lowering.sites.lift.operands import Operand
from compiled_attn.lowering.sites.site import Gate, Located, Selection
from compiled_attn.lowering.sites.written_out.softmax import DIVISIONS, Softmax
from compiled_attn.variant.band import required_conditions
from compiled_attn.variant.expression import HIDDEN, KEY, QUERY, SCORE, Expr, walk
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
    def axes(self) -> frozenset[Expr]:
        """Along which it varies."""
        return axes_of(self.by.coordinates) if isinstance(self.by, Located) else frozenset()

    @property
    def is_mask(self) -> bool:
        return self.op in ("keep", "drop")

    @property
    def is_matrix(self) -> bool:
        return {QUERY, KEY} <= self.axes


class Path(NamedTuple):
    steps: list[Value]  # the weights, and all that is made of them on one way to the product
    output: Value

    def at(self, coordinates: Coordinates) -> tuple[Coordinates, list[Change], Selection | None]:
        """The last step's coordinates, given the first's, and what happens between them."""
        changes: list[Change] = []
        selection = None
        for weights, step in itertools.pairwise(self.steps):
            if step.op == "select" and selection is None:
                dim = step.args["dim"] % len(coordinates)
                selection = Selection(coordinates[dim], step.args["index"])
                coordinates = (*coordinates[:dim], *coordinates[dim + 1 :])
            elif change := _read_change(step, weights):
                by = change.by
                changes.append(
                    change._replace(by=Located(by, broadcast(coordinates, by.shape)))
                    if isinstance(by, Value)
                    else change
                )
            else:
                coordinates = views.push(step, coordinates)
            # All that are selected from one softmax share one call, which drops out and gates its keys in one way.
            is_for_keys = bool(changes) and changes[-1].step is step and KEY in changes[-1].axes
            if selection and (is_for_keys or (step.op == "dropout" and not views.is_view(step))):
                raise Decline("a part of the weights is changed for each key", "do that before selecting", step.maker)
        if selection and not axes_of((selection.dim,)).isdisjoint((QUERY, KEY)):
            raise Decline("only part of the weights is used")
        _check_order(changes)
        return coordinates, changes, selection


def paths_to_values(softmax: Softmax) -> list[Path]:
    """Several if groups of heads are selected from the weights, and added up."""
    paths, pending, flow = [], [[softmax.weights]], softmax.weights.flow
    while pending:
        steps = pending.pop(0)
        readers = [reader for reader in flow.readers(steps[-1]) if reader not in softmax.steps]
        known = list(filter(None, readers))
        are_selections = all(flow.result(reader.maker).op == "select" for reader in known)
        if not known or len(known) < len(readers) or (len(known) > 1 and not are_selections):
            raise _seen_elsewhere(softmax, steps, known)
        for reader in known:
            if reader.op in PLAIN_PRODUCTS:
                paths.append(Path(steps, reader))
            elif softmax.pending_sum and (reader.op == "select" or _read_change(reader, steps[-1])):
                raise Decline(_CHANGED, "divide them by their sum first", reader.maker)
            else:
                _read_change(reader, steps[-1])  # which declines a step that it does not know
                pending.append([*steps, reader])
    if len({path.output for path in paths}) > 1:
        raise Decline("the weights are used for more than one product with the values", obstacle=paths[1].output.maker)
    return paths


def _seen_elsewhere(softmax: Softmax, steps: Sequence[Value], readers: Sequence[Value]) -> Decline:
    if softmax.logits.maker.op == "placeholder":
        return Decline("the scores come from outside the graph", "keep graph breaks out of the attention")
    products = [reader for reader in readers if reader.op in PLAIN_PRODUCTS]
    onlooker = softmax.weights.flow.onlooker([*softmax.steps, *steps], products[:1])
    return Decline("the weights are used for more than one product with the values", KEEP_WEIGHTS_INSIDE, onlooker)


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
    (value, coordinates), varying = change.by, change.axes
    # A divisor may be 0 for a hidden key, whose value would then be infinite.
    if change.is_matrix or value.node is None or (change.op == "div" and KEY in varying):
        raise Decline(_CHANGED, _USE_SIMPLER_GATES, change.step.maker)
    arrangement = arrange(coordinates, {axis: size if axis in varying else ONE for axis, size in axes.items()})
    return Gate(change.op, Operand(value, arrangement), KEY in varying)


def _check_order(changes: Sequence[Change]) -> None:
    """The op knows which rows of the softmax are NaN, and not what a factor or a sum has made of them."""
    for place, change in enumerate(changes):
        if change.op == "zero_nan" and any(earlier.op in ("mul", "div") for earlier in changes[:place]):
            raise Decline(
                "`nan_to_num` comes after a factor or a sum", "apply it to the softmax itself", change.step.maker
            )


def shown_by(mask: Change, lifter: Lifter) -> Expr:
    condition = lifter.lift_exactly(*mask.by).to(Kind.BOOL)
    return condition if mask.op == "keep" else ~condition


def absorb_masks(
    score: Expr, changes: Sequence[Change], lifter: Lifter, has_statistics: bool
) -> tuple[Expr, list[Change]]:
    """Leaves out the masks whose keys the scores hide already, and factors of 1."""
    left = []
    for change in changes:
        if change.is_mask:
            visible = shown_by(change, lifter)
            if _only_fill_is_outside(visible, score) and not has_statistics:
                score = visible.where(score.args[1], HIDDEN)
            if set(required_conditions(visible.where(SCORE, HIDDEN))) <= set(required_conditions(score)):
                continue
        if change.op != "mul" or change.by != 1:
            left.append(change)
    return score, left


def _only_fill_is_outside(visible: Expr, score: Expr) -> bool:
    """Then the fill is as good as -inf. Beside another one, it would get a share of a row that has only filled keys."""
    if score.op != "where" or score.args[0] is not visible or not score.args[2].is_fill():
        return False
    may_be_fills = (node.is_fill() or (node.op == "load" and node.kind is Kind.FLOAT) for node in walk(score.args[1]))
    return score.args[2].value <= FAR_FILL and not any(may_be_fills)


def _read_change(step: Value, weights: Value) -> Change | None:
    """None for a step that only moves, casts or drops out the `weights`. A sum gives each term a factor."""
    if views.is_view(step) or views.is_float_cast(step) or step.op == "dropout":
        return None
    args, others = step.args, [source for source in step.inputs if source is not weights]
    if step.shape == weights.shape and len(others) == len(step.inputs) - 1:
        is_first = args.get("self") is weights
        if step.op in ("mul", "multiply"):
            factor = args["other" if is_first else "self"]
            source = factor.inputs[0] if others and factor.op in views.CASTS else factor
            return (
                Change("keep", source, step) if others and source.dtype == torch.bool else Change("mul", factor, step)
            )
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
