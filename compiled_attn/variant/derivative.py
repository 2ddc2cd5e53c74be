"""Differentiation of an expression."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from compiled_attn.variant.expression import GRAD, SCORE, Expr, constant, load, substitute, walk
from compiled_attn.variant.primitives import PRIMITIVES, Kind


class _Gradient(NamedTuple):
    """It is 0 unless each condition has its outcome.

    They are applied last, since a branch that is not taken may have an infinite slope, as softplus's `exp` does.
    """

    value: Expr
    conditions: Sequence[tuple[Expr, bool]] = ()

    def applied(self, first: int = 0) -> Expr:
        value = self.value
        for condition, outcome in reversed(self.conditions[first:]):
            value = condition.where(value, 0.0) if outcome else condition.where(0.0, value)
        return value

    def plus(self, other: _Gradient) -> _Gradient:
        pairs = list(zip(self.conditions, other.conditions, strict=False))
        shared = next((place for place, (own, theirs) in enumerate(pairs) if own != theirs), len(pairs))
        return _Gradient(self.applied(shared) + other.applied(shared), self.conditions[:shared])


def gradient(root: Expr, source: Expr) -> Expr:
    """The gradient of `source`, a score or a load, in terms of `GRAD`, the gradient of `root`."""
    grads = {root: _Gradient(GRAD)}
    for node in reversed(walk(root)):
        if node in grads and node.op in PRIMITIVES and node.kind is Kind.FLOAT:
            for arg, grad in zip(node.args, _of_arguments(node, grads[node]), strict=False):
                if grad is not None and source in arg.sources:
                    grads[arg] = grads[arg].plus(grad) if arg in grads else grad
    return grads[source].applied() if source in grads else constant(0.0, Kind.FLOAT)


def tangent(root: Expr, tangent_slots: Mapping[int, int]) -> Expr:
    """That of `root`, where `GRAD` is the score's. `tangent_slots` say where some tensors have theirs."""
    total = gradient(root, SCORE)
    for node in walk(root):
        if node.op == "load" and node.value in tangent_slots:
            total += substitute(gradient(root, node), {GRAD: load(tangent_slots[node.value], node.kind, node.args)})
    return total


def _of_arguments(node: Expr, grad: _Gradient) -> list[_Gradient | None]:
    if node.op == "where":
        return [None, *(_Gradient(grad.value, (*grad.conditions, (node.args[0], taken))) for taken in (True, False))]
    derivative = PRIMITIVES[node.op].derivative
    return (
        [_Gradient(value, grad.conditions) for value in derivative(grad.value, node, *node.args)] if derivative else []
    )
