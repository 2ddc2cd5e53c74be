"""One attention, in the terms of the forward op."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch.fx import Node

from compiled_attn.kernels.peers import Peer
from compiled_attn.lowering.graph.coordinates import Coordinates, Dim, axes_of
from compiled_attn.lowering.graph.dataflow import Value
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.sizes import ONE, Number, Shape, Size
from compiled_attn.lowering.sites.lift.operands import Operand, Operands
from compiled_attn.problem.layout import RANK
from compiled_attn.variant.expression import AXES, KEY, QUERY, Expr
from compiled_attn.variant.variant import Variant

GateOp = Literal["mul", "div", "keep", "drop", "zero_nan"]


class Located(NamedTuple):
    value: Value
    coordinates: Coordinates


class Summand(NamedTuple):
    """One of the products whose sum is the scores. They become one product, of heads that are joined."""

    query: Operand
    key: Operand
    factor: Number = 1


class Gate(NamedTuple):
    """A factor or a mask on the weights. It is as good on the values if it varies by key, and else on the output."""

    op: GateOp
    by: Located | Number | None
    step: Value  # that applies it

    @property
    def axes(self) -> frozenset[Expr]:
        """Along which it varies."""
        return axes_of(self.by.coordinates) if isinstance(self.by, Located) else frozenset()

    @property
    def is_mask(self) -> bool:
        return self.op in ("keep", "drop")

    @property
    def is_per_key(self) -> bool:
        return KEY in self.axes

    @property
    def is_matrix(self) -> bool:
        """Then it fits neither the values nor the output, and is none of a site's `gates`."""
        return {QUERY, KEY} <= self.axes


class Selection(NamedTuple):
    """Only the heads or the batches at this position along `dim` reach the output."""

    dim: Dim
    position: int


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
        return [operand.value for operand in given if isinstance(operand, Operand | Located)]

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
