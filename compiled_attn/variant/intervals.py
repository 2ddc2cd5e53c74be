"""Interval arithmetic: what an expression can be anywhere in a block of scores, without looking at each score.

Whatever depends on the query alone, or on the key alone, is evaluated along that side of the block, and gives its
"least" and its "most". That covers document numbers, padding and rows of an image. The rest follows from those ends.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from compiled_attn.variant.bounds import INT32, INT64
from compiled_attn.variant.expression import KEY, QUERY, TRUE, Expr, constant, walk, with_args
from compiled_attn.variant.primitives import Kind

_NAN = constant(math.nan, Kind.FLOAT)
_ARITHMETIC = ("add", "sub", "mul", "neg", "abs", "minimum", "maximum", "to_float", "mask")


class Interval(NamedTuple):
    """A truth value holds everywhere if `low` does, and nowhere unless `high` does. NaN ends say nothing of a float."""

    low: Expr
    high: Expr


def is_one_sided(*nodes: Expr) -> bool:
    """Whether they all ignore the query, or all the key."""
    return not all(any(axis in node.sources for node in nodes) for axis in (QUERY, KEY))


def interval_of(root: Expr) -> Interval:
    """For an expression that does not read the score."""
    known: dict[Expr, Interval] = {}
    for node in walk(root):
        if QUERY not in node.sources and KEY not in node.sources:
            known[node] = Interval(node, node)
        elif is_one_sided(node):
            known[node] = Interval(Expr("least", node.kind, (node,)), Expr("most", node.kind, (node,)))
        else:
            known[node] = _of_primitive(node, [known[arg] for arg in node.args])
    return known[root]


def _of_primitive(node: Expr, args: Sequence[Interval]) -> Interval:
    a, b = args[0], args[-1]
    match node.op:
        case "not":
            return Interval(~a.high, ~a.low)
        case "and" | "or":
            return Interval(a.low.apply(node.op, b.low), a.high.apply(node.op, b.high))
        case "lt":
            return Interval(a.high < b.low, ~(b.high <= a.low))
        case "le":
            return Interval(a.high <= b.low, ~(b.high < a.low))
        case "eq" if a.low.kind is Kind.BOOL:
            return _selected(a, b, Interval(~b.high, ~b.low))
        case "eq":
            return Interval((a.high <= b.low) & (b.high <= a.low), ~((a.high < b.low) | (b.high < a.low)))
        case "where":
            return _selected(*args)
        case op if op in _ARITHMETIC:
            return _of_arithmetic(node, args)
    return _if_constant(node, args)


def _anything(node: Expr) -> Interval:
    if node.kind is Kind.INT:
        return Interval(*(constant(end, Kind.INT) for end in node.bounds))
    return Interval(~TRUE, TRUE) if node.kind is Kind.BOOL else Interval(_NAN, _NAN)


def _hull(values: Iterable[Expr]) -> Interval:
    distinct = list(dict.fromkeys(values))
    ops = ("and", "or") if distinct[0].kind is Kind.BOOL else ("minimum", "maximum")
    return Interval(*(functools.reduce(lambda a, b, op=op: a.apply(op, b), distinct) for op in ops))  # type: ignore[misc]


def _either(condition: Expr, if_true: Interval, if_false: Interval) -> Interval:
    return Interval(*map(condition.where, if_true, if_false))


def _selected(condition: Interval, if_true: Interval, if_false: Interval) -> Interval:
    both = Interval(_hull((if_true.low, if_false.low)).low, _hull((if_true.high, if_false.high)).high)
    return _either(condition.low, if_true, _either(condition.high, both, if_false))


def _of_arithmetic(node: Expr, args: Sequence[Interval]) -> Interval:
    if any(arg.low is _NAN for arg in args):
        return _anything(node)
    result = _hull(with_args(node, list(corner)) for corner in itertools.product(*args))
    if node.op == "abs":
        result = Interval(args[0].low.apply("maximum", -args[0].high).apply("maximum", 0), result.high)
    if node.kind is Kind.FLOAT:  # between these two ends, infinities may have cancelled
        return _either(result.low.apply("eq", -math.inf) & result.high.apply("eq", math.inf), _anything(node), result)
    if node.bounds != INT64 or node.op in ("minimum", "maximum"):
        return result
    cannot_overflow = _all((arg.low > INT32.low) & (arg.high < INT32.high) for arg in args)
    return _either(cannot_overflow, result, _anything(node))


def _if_constant(node: Expr, args: Sequence[Interval]) -> Interval:
    """Its value where no argument varies within the block, as when a table of blocks is read."""
    if any(arg.kind is Kind.FLOAT or arg in (QUERY, KEY) for arg in node.args):
        return _anything(node)
    value = with_args(node, [arg.low for arg in args])
    are_constant = _all(arg.low.apply("eq", arg.high) for arg in args)
    return _either(are_constant, Interval(value, value), _anything(node))


def _all(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.and_, conditions)
