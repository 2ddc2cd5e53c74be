"""Reverse-mode differentiation of an expression."""

from __future__ import annotations

from compiled_attn.variant.expression import GRAD, Expr, constant, walk
from compiled_attn.variant.primitives import PRIMITIVES, Kind


def gradient(root: Expr, source: Expr) -> Expr:
    """The gradient of `source`, a score or a load, in terms of `GRAD`, the gradient of `root`."""
    grads = {root: GRAD}
    for node in reversed(walk(root)):
        derivative = PRIMITIVES[node.op].derivative if node.op in PRIMITIVES else None
        if derivative is None or node not in grads or node.kind is not Kind.FLOAT:
            continue
        for arg, grad in zip(node.args, derivative(grads[node], node, *node.args), strict=True):
            if grad is not None and source in arg.sources:
                grads[arg] = grads[arg] + grad if arg in grads else grad
    return grads.get(source, constant(0.0, Kind.FLOAT))
