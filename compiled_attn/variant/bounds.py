"""Ranges of integer expressions. Integers mean int64, as in torch; a range tells where 32 bits give the same result."""

from __future__ import annotations

import itertools
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

# Lengths stay below this, so that a sum of several still fits in 32 bits. Larger run-time integers come in pieces.
MAX_SIZE = 2**28


def is_wide(value: Any) -> bool:
    """Whether a run-time integer must come in pieces. A symbolic one never does."""
    return isinstance(value, numbers.Integral) and not -MAX_SIZE < value < MAX_SIZE  # type: ignore[operator]


class Bounds(NamedTuple):
    low: int
    high: int

    @classmethod
    def signed(cls, bits: int) -> Bounds:
        return cls(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)

    def within(self, other: Bounds) -> bool:
        return other.low <= self.low and self.high <= other.high


INT32, INT64 = Bounds.signed(32), Bounds.signed(64)
INDEX = Bounds(0, MAX_SIZE - 1)
SCALAR = Bounds(1 - MAX_SIZE, MAX_SIZE - 1)

# Each of these takes its extremes at the corners of its arguments' ranges.
_MONOTONE: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "minimum": min,
    "maximum": max,
}


def infer_bounds(op: str, args: Sequence[Bounds]) -> Bounds:
    """The range of an integer primitive's result. An unlisted primitive may give any int64."""
    if op in _MONOTONE:
        values = [_MONOTONE[op](a, b) for a, b in itertools.product(*args)]
    elif op == "neg":
        values = [-end for end in args[0]]
    elif op == "abs":
        values = [0, *map(abs, args[0])]
    elif op == "floordiv":
        corners = [a // b for a, b in itertools.product(*args)] if args[1].low > 0 else None
        values = corners or [0, *args[0], *(-end for end in args[0])]
    elif op == "mod":
        values = [0, min(args[1].low + 1, 0), max(args[1].high - 1, 0)]
    elif op in ("least", "most"):
        values = [*args[0]]
    elif op == "where":
        values = [*args[1], *args[2]]
    else:
        return INT64
    bounds = Bounds(min(values), max(values))
    return bounds if bounds.within(INT64) else INT64
