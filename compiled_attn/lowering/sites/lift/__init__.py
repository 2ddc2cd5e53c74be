"""Lifts the ops on the scores into a variant, and collects the tensors and numbers that it reads."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TypeVar

from compiled_attn.lowering.graph.dataflow import Value
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.sizes import Number, Size, as_number
from compiled_attn.lowering.sites.lift.lifter import MAX_DEPTH, TOO_MANY_STEPS, Lifter
from compiled_attn.lowering.sites.lift.operands import Operands
from compiled_attn.variant.derivative import gradient
from compiled_attn.variant.expression import SCORE, Expr, substitute, walk
from compiled_attn.variant.text import MAX_NODES
from compiled_attn.variant.variant import TENSOR_SLOTS, Variant

_Extra = TypeVar("_Extra")


def lift_variant(
    build: Callable[[Lifter], tuple[Expr, _Extra]],
    product: Value,
    chain: Collection[Value],
    axes: dict[Expr, Size],
    head_dim: Size,
    output: Value,
) -> tuple[Lifter, Variant, Number, _Extra]:
    """The variant and the scale of the score that `build` gives, and whatever it gives beside that.

    If following the operands gives too large a variant, `build` runs again, and they are loaded as they are.
    """
    for depth in (MAX_DEPTH, 0):
        operands = Operands(axes, output.example.device, head_dim.free_symbols)
        lifter = Lifter(product, chain, operands, output, depth)
        score, extra = build(lifter)
        score, scale = _fold_scale(score, operands)
        score = operands.compact(score)
        if SCORE not in score.sources:
            raise Decline("the softmax does not depend on the product")
        if len(operands.tensors) <= TENSOR_SLOTS and (variant := _small_variant(score)):
            return lifter, variant, scale, extra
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
    while len(users := [node for node in walk(score) if SCORE in node.args]) == 1:
        if (scaled := operands.split_factor(users[0])) is None:
            break
        _, number = scaled
        score, scale = substitute(score, {users[0]: SCORE}), number if scale == 1 else scale * number
    return score, as_number(scale)
