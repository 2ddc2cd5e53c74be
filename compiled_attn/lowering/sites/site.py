"""One attention in the terms of the forward op, and the steps that every way of matching one shares."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch.fx import Node

from compiled_attn.kernels.peers import Peer
from compiled_attn.lowering.graph import views
from compiled_attn.lowering.graph.coordinates import FEATURE, Coordinates, Dim, arrange, axes_of, digits_of
from compiled_attn.lowering.graph.dataflow import Value
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.sizes import ONE, Number, Shape, Size, as_number, quotient
from compiled_attn.lowering.sites.lift import MAX_DEPTH, TOO_MANY_STEPS, Lifter
from compiled_attn.lowering.sites.operands import Operand, Operands
from compiled_attn.problem.layout import RANK
from compiled_attn.problem.validation import FLOAT_DTYPES
from compiled_attn.variant.derivative import gradient
from compiled_attn.variant.expression import AXES, HEAD, KEY, QUERY, SCORE, Expr, substitute, walk
from compiled_attn.variant.text import MAX_NODES
from compiled_attn.variant.variant import TENSOR_SLOTS, Variant


class Located(NamedTuple):
    value: Value
    coordinates: Coordinates


class Summand(NamedTuple):
    """One of the products whose sum is the scores. They become one product, of heads that are joined."""

    query: Operand
    key: Operand
    factor: Number = 1


class Gate(NamedTuple):
    """A change to the weights that is as good on the values, if it varies by key, or else on the output."""

    op: Literal["mul", "div", "keep", "drop", "zero_nan"]
    by: Operand | Number | None
    is_per_key: bool = False


class Selection(NamedTuple):
    """Only the heads or the batches at this position along `dim` reach the output."""

    dim: Dim
    position: Number


class Statistic(NamedTuple):
    """A further result: the scores' maximum or log-sum-exp over some dimensions, among them the keys'."""

    value: Value
    is_maximum: bool
    rows: Coordinates  # of the scores, but with one key
    other_dims: tuple[int, ...] = ()
    factor: float = 1.0


@dataclasses.dataclass
class Site:
    peer: Peer
    summands: list[Summand]
    value: Operand
    dtype: torch.dtype
    variant: Variant
    operands: Operands
    scale: Number
    output: Value  # the product with the values
    result: Located  # the last view of the output, which the fused op's result replaces
    replaced: set[Value]  # seen by nothing outside the site
    followed: set[Value]  # no longer needed here, though perhaps elsewhere
    dropout_p: Number = 0.0
    dropout: Value | None = None  # sites that share one drop the same weights
    sinks: Operand | float | None = None
    gates: Sequence[Gate] = ()
    selection: Selection | None = None
    statistics: Sequence[Statistic] = ()
    # If a mask comes after the softmax, this site has it before, and takes its rows' sums from one that lacks it.
    unmasked: Site | None = None
    # If set, the variant's only masks are those of a `BlockMask`, and this load gives the state of a score's block.
    block_state: Expr | None = None
    anchor: Node | None = None  # a call that is no value, which goes when its results have

    @functools.cached_property
    def time(self) -> int:
        """The fused op runs before the node at this position. It is the output's, unless a statistic is due earlier."""
        flow, time = self.output.flow, self.output.time
        inside = {value.maker for value in self.replaced} | flow.unused
        users = (user for statistic in self.statistics for user in statistic.value.maker.users if user not in inside)
        if (due := min((flow.positions.get(user, time) for user in users), default=time)) >= time:
            return time
        ready = max(value.time for value in self.inputs)
        for earlier in range(due, ready, -1):
            if flow.grad_mode(earlier) == flow.grad_mode(earlier - 1) == flow.grad_mode(time):
                return earlier
        reason = "a statistic of the scores is used before all of the attention's inputs are known"
        raise Decline(reason, "use it after the product with the values", flow.nodes[due])

    @property
    def inputs(self) -> list[Value]:
        factors = (factor for summand in self.summands for factor in summand)
        given = *factors, self.value, self.sinks, *self.operands.tensors, *(gate.by for gate in self.gates)
        return [operand.value for operand in given if isinstance(operand, Operand)]

    @property
    def axes(self) -> Mapping[Expr, Size]:
        """Of the scores."""
        return self.operands.axes


def check_shape(scores: Shape) -> None:
    if not 2 <= len(scores) <= RANK or 0 in scores:
        raise Decline(f"the scores are empty, or do not have 2 to {RANK} dimensions")


def axes_for(scores: Shape) -> dict[Expr, Size]:
    """The sizes by axis, for dimensions in the op's order. The op always has heads."""
    shape = (ONE, *scores) if len(scores) == 2 else scores
    return dict(zip(AXES[-len(shape) :], shape, strict=True))


def lift_variant(
    build: Callable[[Lifter], Expr],
    product: Value,
    chain: Collection[Value],
    axes: dict[Expr, Size],
    head_dim: Size,
    output: Value,
) -> tuple[Lifter, Variant, Number]:
    """The variant and the scale. If following the operands gives too large a variant, they are loaded as they are."""
    for depth in (MAX_DEPTH, 0):
        operands = Operands(axes, output.example.device, head_dim.free_symbols)
        lifter = Lifter(product, chain, operands, output, depth)
        score, scale = _fold_scale(build(lifter), operands)
        score = operands.compact(score)
        if SCORE not in score.sources:
            raise Decline("the softmax does not depend on the product")
        if len(operands.tensors) <= TENSOR_SLOTS and (variant := _small_variant(score)):
            return lifter, variant, scale
    if len(operands.tensors) <= TENSOR_SLOTS:
        raise Decline(TOO_MANY_STEPS)
    reason = f"the scores are combined with more than {TENSOR_SLOTS} tensors"
    raise Decline(reason, "add the biases to one another first")


def _small_variant(score: Expr) -> Variant | None:
    """None if `score` is too large, or a mask or a derivative that kernels compute from it is."""
    try:
        variant = Variant.of(score)
    except ValueError:
        return None
    masks = [condition for condition in variant.masking or () if condition is not None]
    derivatives = [gradient(variant.shown_score, source) for source in (SCORE, *variant.loads)]
    return variant if all(len(walk(each)) <= MAX_NODES for each in (*masks, *derivatives)) else None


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


def origin(factor: Located, scores_axes: Mapping[Expr, Size], output: Value, skipped: set[Value]) -> Located:
    """The tensor that `factor` was made from by views, repeats and widening casts, none of which need be stored."""
    axes = {**scores_axes, FEATURE: _feature_size(factor)}
    found, passed = factor, []
    with contextlib.suppress(Decline):
        while True:
            value = factor.value
            is_widened = views.is_float_cast(value) and value.inputs[0].dtype in FLOAT_DTYPES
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
