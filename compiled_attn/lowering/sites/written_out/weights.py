"""The way of a softmax's weights to the product with the values, and the gates on it that the op can take over."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from compiled_attn.lowering.graph import views
from compiled_attn.lowering.graph.coordinates import Coordinates, axes_of, broadcast
from compiled_attn.lowering.graph.dataflow import Value
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.read import PLAIN_PRODUCTS
from compiled_attn.lowering.graph.sizes import Number
from compiled_attn.lowering.sites.lift.lifter import Lifter, floats_in
from compiled_attn.lowering.sites.site import Gate, GateOp, Located, Selection
from compiled_attn.lowering.sites.written_out.softmax import DIVISIONS, Softmax
from compiled_attn.variant.band import required_conditions
from compiled_attn.variant.expression import HIDDEN, KEY, QUERY, SCORE, Expr
from compiled_attn.variant.masking import FAR_FILL
from compiled_attn.variant.primitives import FILL, Kind

KEEP_WEIGHTS_INSIDE = "do not return or keep them, as `output_attentions=True` does"
SUMS = {"add": 1, "sub": -1, "subtract": -1}
_ZEROS = ("zeros", "zeros_like", "new_zeros")
_CONSTANTS = {"full": "fill_value", "full_like": "fill_value", "new_full": "fill_value", "scalar_tensor": "s"}
_CHANGED = "the weights are changed before they meet the values"
_SEVERAL_PRODUCTS = "the weights are used for more than one product with the values"
_USE_SIMPLER_GATES = "multiply them only by masks, and by factors that are the same for all queries or for all keys"


class Path(NamedTuple):
    steps: list[Value]  # the weights, and all that is made of them on one way to the product
    output: Value

    def at(self, coordinates: Coordinates) -> tuple[Coordinates, list[Gate], Selection | None]:
        """The last step's coordinates, given the first's, and what happens between them."""
        gates: list[Gate] = []
        selection = None
        for weights, step in itertools.pairwise(self.steps):
            is_per_key = is_dropout(step)
            if step.op == "select" and selection is None:
                if not isinstance(step.args["index"], int):  # Inductor misreads our output if it depends on data
                    raise Decline("the part of the weights that is used varies", obstacle=step.maker)
                dim = step.args["dim"] % len(coordinates)
                selection = Selection(coordinates[dim], step.args["index"])
                coordinates = (*coordinates[:dim], *coordinates[dim + 1 :])
            elif found := _read_gate(step, weights):
                op, by = found
                located = Located(by, broadcast(coordinates, by.shape)) if isinstance(by, Value) else by
                gates.append(Gate(op, located, step))
                is_per_key = gates[-1].is_per_key
            else:
                coordinates = views.push(step, coordinates)
            # All that are selected from one softmax share one call, which drops out and gates its keys in one way.
            if selection and is_per_key:
                raise Decline("a part of the weights is changed for each key", "do that before selecting", step.maker)
        if selection and not axes_of((selection.dim,)).isdisjoint((QUERY, KEY)):
            raise Decline("only part of the weights is used")
        _check_order(gates)
        return coordinates, gates, selection


def is_dropout(step: Value) -> bool:
    """One that is switched off is a view."""
    return step.op == "dropout" and not views.is_view(step)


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
            elif softmax.pending_sum and (reader.op == "select" or _read_gate(reader, steps[-1])):
                raise Decline(_CHANGED, "divide them by their sum first", reader.maker)
            else:
                _read_gate(reader, steps[-1])  # which declines a step that it does not know
                pending.append([*steps, reader])
    if len({path.output for path in paths}) > 1:
        raise Decline(_SEVERAL_PRODUCTS, obstacle=paths[1].output.maker)
    return paths


def _seen_elsewhere(softmax: Softmax, steps: Sequence[Value], readers: Sequence[Value]) -> Decline:
    if softmax.logits.maker.op == "placeholder":
        return Decline("the scores come from outside the graph", "keep graph breaks out of the attention")
    products = [reader for reader in readers if reader.op in PLAIN_PRODUCTS]
    reader = softmax.weights.flow.outside_reader([*softmax.steps, *steps], products[:1])
    return Decline(_SEVERAL_PRODUCTS, KEEP_WEIGHTS_INSIDE, reader)


def without_expansion(gate: Gate, end: Value, followed: set[Value]) -> Gate:
    """A mask for each key is often expanded to the scores' shape."""
    if not (isinstance(located := gate.by, Located) and gate.is_matrix):
        return gate
    passed = []
    with contextlib.suppress(Decline):
        while views.is_view(view := located.value) and end.flow.can_move(view, end.time):
            located = Located(view.inputs[0], views.pull(view, located.coordinates))
            passed.append(view)
            if located.value.node and not (narrower := gate._replace(by=located)).is_matrix:
                followed.update(passed)
                return narrower
    return gate


def check_gate(gate: Gate) -> None:
    """Declines unless it can move to the values or to the output."""
    is_stored = not isinstance(gate.by, Located) or gate.by.value.node is not None
    # A divisor may be 0 for a hidden key, whose value would then be infinite.
    if gate.is_matrix or not is_stored or (gate.op == "div" and gate.is_per_key):
        raise Decline(_CHANGED, _USE_SIMPLER_GATES, gate.step.maker)


def _check_order(gates: Sequence[Gate]) -> None:
    """The op knows which rows of the softmax are NaN, and not what a factor or a sum has made of them."""
    for place, gate in enumerate(gates):
        if gate.op == "zero_nan" and any(earlier.op in ("mul", "div") for earlier in gates[:place]):
            raise Decline(
                "`nan_to_num` comes after a factor or a sum", "apply it to the softmax itself", gate.step.maker
            )


def clears_a_factor(mask: Gate, gates: Sequence[Gate]) -> bool:
    """Whether it may hide an infinity or a NaN that an earlier one of `gates` has for padding, such as 1 / 0."""
    factors = (gate for gate in gates[: gates.index(mask)] if gate.op in ("mul", "div"))
    is_selection = mask.is_per_key and mask.step.op in ("masked_fill", "where")
    return is_selection and any(gate.axes & {QUERY, KEY} or (gate.axes and gate.op == "div") for gate in factors)


def check_masks(gates: Sequence[Gate]) -> None:
    """Such a mask must come after its factors in the op too, which it does if they all move to the values."""
    for_output = [gate for gate in gates if gate.is_mask or not gate.is_per_key]
    for mask in (gate for gate in gates if gate.is_mask):
        if clears_a_factor(mask, gates if mask.is_matrix else for_output):
            reason = "a mask comes after a factor that may be infinite where it hides"
            raise Decline(reason, "apply the mask first", mask.step.maker)


def shown_by(mask: Gate, lifter: Lifter) -> Expr:
    assert isinstance(mask.by, Located)
    condition = lifter.lift_exactly(*mask.by).to(Kind.BOOL)
    return condition if mask.op == "keep" else ~condition


def absorb_masks(score: Expr, gates: Sequence[Gate], lifter: Lifter, has_statistics: bool) -> tuple[Expr, list[Gate]]:
    """Leaves out the masks whose keys the scores hide already, and factors of 1."""
    left = []
    for gate in gates:
        if gate.is_mask and not clears_a_factor(gate, gates):
            visible = shown_by(gate, lifter)
            # A mask that ignores the key may follow a selection, and must not change the call that all of them share.
            if gate.is_per_key and not has_statistics and _only_fill_is_outside(visible, score):
                score = visible.where(score.args[1], HIDDEN)
            if set(required_conditions(visible.where(SCORE, HIDDEN))) <= set(required_conditions(score)):
                continue
        if gate.op != "mul" or gate.by != 1:
            left.append(gate)
    return score, left


def _only_fill_is_outside(visible: Expr, score: Expr) -> bool:
    """Then the fill is as good as -inf. Beside another one, it would get a share of a row that has only filled keys."""
    if score.op != "where" or score.args[0] is not visible or not score.args[2].is_fill():
        return False
    # A large number of either sign may be one, since it may be subtracted.
    floats = floats_in(score.args[1])
    may_be_fills = (node.op == "load" or (node.is_constant() and abs(node.value) >= -FILL) for node in floats)
    return score.args[2].value <= FAR_FILL and not any(may_be_fills)


def _read_gate(step: Value, weights: Value) -> tuple[GateOp, Value | Number | None] | None:
    """None for a step that only moves, casts or drops out the `weights`. A sum gives each term a factor."""
    if views.is_view(step) or views.is_float_cast(step) or step.op == "dropout":
        return None
    args, others = step.args, [source for source in step.inputs if source is not weights]
    if step.shape == weights.shape and len(others) == len(step.inputs) - 1:
        is_first = args.get("self") is weights
        if step.op in ("mul", "multiply"):
            factor = args["other" if is_first else "self"]
            source = factor.inputs[0] if others and factor.op in views.CASTS else factor
            return ("keep", source) if others and source.dtype == torch.bool else ("mul", factor)
        if step.op in DIVISIONS and is_first and not args.get("rounding_mode"):
            return "div", args["other"]
        if step.op in SUMS and others:
            return "mul", 1 if is_first else SUMS[step.op] * args["alpha"]
        if step.op == "neg":
            return "mul", -1
        if step.op == "masked_fill" and is_first and _is_zero(args["value"]):
            return "drop", args["mask"]
        if step.op == "where" and _is_zero(args["other" if is_first else "self"]):
            return "keep" if is_first else "drop", args["condition"]
        if step.op == "nan_to_num" and not args["nan"]:
            return "zero_nan", None
    raise Decline(_CHANGED, _USE_SIMPLER_GATES, step.maker)


def _is_zero(arg: Any) -> bool:
    if not isinstance(arg, Value):
        return arg == 0
    if arg.op in views.CASTS:
        return _is_zero(arg.inputs[0])
    return arg.op in _ZEROS or (arg.op in _CONSTANTS and arg.args[_CONSTANTS[arg.op]] == 0)
