"""Separates a variant's masks from its arithmetic, which tells what a tile map may skip."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from compiled_attn.variant.expression import HIDDEN, SCORE, TRUE, Expr, constant, substitute, transform, walk, with_args
from compiled_attn.variant.primitives import FILL, PRIMITIVES, Kind

_NOTHING = constant(0.0, Kind.FLOAT)
_UNKNOWN = constant(float("nan"), Kind.FLOAT)  # fails every comparison, so it neither hides nor keeps a key
# A fill at or below this, such as -1e9, is taken to hide its key: float32 has no digits left there for a softmax.
# One between this and `FILL` is near, and hides its key only where the products are shown to be too small to lift it.
FAR_FILL = -9e8
# How far a product may move a score, so that a near fill stays 2,000 below a kept key.
_SAFE_REACH = -FILL / 4 - 1000
_BOUNDED = {op for op, primitive in PRIMITIVES.items() if primitive.is_bounded}


class Masking(NamedTuple):
    """Conditions on a key inside the band. None of them reads the score."""

    clear: Expr  # no mask touches the key
    hidden: Expr  # its score is -inf
    filled: Expr | None  # its score is so low that it has no weight beside a kept key; None if all fills are -inf
    kept: Expr | None  # its score is of ordinary size


def split_masks(score: Expr, fill: float = FAR_FILL) -> tuple[Masking | None, Expr]:
    """The masks of `score`, if it has any, and `score` as it reads where they are clear."""
    masks = [node for node in walk(score) if _is_mask(node)]
    if not masks:
        return None, score
    conditions = [node.args[0] if node.op == "where" else node.args[0].apply("eq", 0.0) for node in masks]
    clear = functools.reduce(operator.and_, conditions)
    when_clear = {node.args[0]: TRUE for node in masks if node.op == "where"}
    when_clear |= {node: _NOTHING for node in masks if node.op == "mask"}

    # A bias cannot lift a key from -inf. It can make a finite fill the best of its row, so there it is read too.
    finite = any(node.op == "mask" or node.args[2] is not HIDDEN for node in masks)
    shift = _shift(score, with_biases=finite)
    filled, kept = (shift <= fill, shift > fill / 2) if finite else (None, None)
    return Masking(clear, shift.apply("eq", HIDDEN), filled, kept), substitute(score, when_clear)


def largest_safe_product(score: Expr, floats: Sequence[float]) -> float:
    """The size of the raw score up to which near fills hide their keys. It is 0 if none can be given."""
    # For each node: its distance from its shift is at most `gain * |raw score| + offset`.
    reaches: dict[Expr, tuple[float, float]] = {}
    for node in (node for node in walk(score) if node.kind is Kind.FLOAT and SCORE in node.sources):
        gains, offsets = ([reaches[arg][which] for arg in node.args if arg in reaches] for which in (0, 1))
        if node is SCORE or node.op in _BOUNDED:
            reaches[node] = (1, 0) if node is SCORE else (0, 1)
        elif node.op in ("add", "add_half", "sub"):
            reaches[node] = sum(gains), sum(offsets)
        elif node.op in ("minimum", "maximum", "neg", "where") and gains:
            reaches[node] = max(gains), max(offsets)
        elif factor := _factor(node, floats):
            reaches[node] = gains[0] * factor, offsets[0] * factor
        else:
            return 0
    gain, offset = reaches.get(score, (0, 0))
    return 0 if offset >= _SAFE_REACH else (_SAFE_REACH - offset) / gain if gain else math.inf


def _factor(node: Expr, floats: Sequence[float]) -> float | None:
    """The size of the number by which `node` multiplies its other argument, if it is such a product."""
    number = node.args[-1] if SCORE in node.args[0].sources else node.args[0]
    is_given = number.op == "scalar" and number.value < len(floats)
    size = abs(number.value if number.is_constant() else floats[number.value] if is_given else 0)
    return size if node.op == "mul" else 1 / size if node.op == "div" and number is node.args[1] and size else None


def _is_mask(node: Expr) -> bool:
    is_selection = node.op == "where" and node.args[2].is_fill()
    return (is_selection or node.op == "mask") and SCORE not in node.args[0].sources


def _shift(score: Expr, with_biases: bool) -> Expr:
    """What `score` adds to a value of ordinary size, such as the raw score."""

    def rule(node: Expr, args: list[Expr]) -> Expr:
        if SCORE not in node.sources:
            return node
        varying = [SCORE in arg.sources for arg in node.args]
        if node.op in ("add", "add_half", "sub"):
            keep = [
                with_biases or varies or any(map(_is_mask, walk(arg)))
                for arg, varies in zip(args, varying, strict=True)
            ]
            return with_args(node, [arg if kept else _NOTHING for arg, kept in zip(args, keep, strict=True)])
        if node.op in ("minimum", "maximum", "neg") or (node.op == "where" and not varying[0]):
            return with_args(node, args)
        if node.kind is not Kind.FLOAT:
            return node
        shifts = args[1:] if node.op == "where" else [arg for arg, v in zip(args, varying, strict=True) if v]
        if node.op in _BOUNDED or all(shift is _NOTHING for shift in shifts):
            return _NOTHING
        return with_args(node, args) if _shrinks(node) else _UNKNOWN

    return transform(score, rule)


def _shrinks(node: Expr) -> bool:
    """Whether `node` scales down by a constant. Scaling up could pass an ordinary bias off as a fill."""
    if node.op == "mul":
        return any(arg.is_constant() and 0 < arg.value <= 1 for arg in node.args)
    return node.op == "div" and node.args[1].is_constant() and node.args[1].value >= 1
