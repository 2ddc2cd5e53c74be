"""Sizes that are not known until a package runs.

Planning and describing a launch are ordinary Python. Run on `Unknown`s, their arithmetic becomes C++ expressions, and
each `if` that the sizes' ranges do not settle becomes a C++ `if`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch

from compiled_attn.torch_internals.symbols import FloorDiv, Max, Min, Mod, ValueRanges, bound_sympy

Lines = list[str]

_FUNCTIONS = {FloorDiv: "floor_divide", Mod: "floor_remainder", Min: "minimum", Max: "maximum"}


class _Unsettled(Exception):
    def __init__(self, condition: sympy.Basic) -> None:
        self.condition = condition


class Branches:
    """Runs a function once for each way in which its conditions can fall."""

    def __init__(self) -> None:
        self._ranges: dict[sympy.Symbol, ValueRanges[Any]] = {}
        self._answers: dict[sympy.Basic, bool] = {}

    def symbol(self, code: str, values: ValueRanges[Any]) -> sympy.Symbol:
        """Stands for the C++ expression `code`."""
        symbol = sympy.Symbol(code, integer=True)
        self._ranges[symbol] = values
        return symbol

    def number(self, expression: sympy.Basic) -> Any:
        """A Python number, if it is one."""
        return int(expression) if expression.is_Integer else Unknown(expression, self)

    def explore(self, print_body: Callable[[], Lines], answers: dict[sympy.Basic, bool] | None = None) -> Lines:
        """Every body must end by returning. A ValueError becomes a C++ exception."""
        self._answers = answers = answers or {}
        try:
            return print_body()
        except ValueError as error:
            return [f"fail({quoted(str(error))});"]
        except _Unsettled as unsettled:
            condition = unsettled.condition
        (first, shorter), (_, longer) = sorted(
            (
                (test, self.explore(print_body, answers | {test: True, ~test: False}))
                for test in (condition, ~condition)
            ),
            key=lambda branch: len(branch[1]),
        )
        return longer if shorter == longer else [*block(f"if ({to_cpp(first)})", shorter), *longer]

    def upper_bound(self, expression: sympy.Basic) -> float:
        return float(bound_sympy(expression, self._ranges).upper)

    def decide(self, condition: sympy.Basic) -> bool:
        if condition in self._answers:
            return self._answers[condition]
        if (outcomes := bound_sympy(condition, self._ranges)).is_singleton():
            return bool(outcomes.lower)
        raise _Unsettled(condition)


def _arithmetic(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Unknown, other: Any) -> Any:
        operands = self.expression, _expression(other)
        return self.branches.number(function(*(reversed(operands) if is_reflected else operands)))

    return method


def _comparison(relation: Any) -> Callable[..., bool]:
    def method(self: Unknown, other: Any) -> bool:
        difference = sympy.expand(self.expression - _expression(other))
        return self.branches.decide(relation(difference, 0))

    return method


class Unknown:
    """An integer. It never counts as exactly 1: a launch that serves any size serves that one too."""

    def __init__(self, expression: sympy.Expr, branches: Branches) -> None:
        self.expression, self.branches = expression, branches

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, is_reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic(FloorDiv), _arithmetic(FloorDiv, is_reflected=True)
    __mod__ = _arithmetic(Mod)
    __lt__, __le__, __ge__ = map(_comparison, (sympy.Lt, sympy.Le, sympy.Ge))

    @property
    def upper_bound(self) -> float:
        """For planning that is not worth a branch."""
        return self.branches.upper_bound(self.expression)

    def __neg__(self) -> Any:
        return self * -1

    def __eq__(self, other: object) -> bool:
        return _expression(other) != 1 and _comparison(sympy.Eq)(self, other)

    def __gt__(self, other: Any) -> bool:
        return _comparison(sympy.Gt)(self, 0 if _expression(other) == 1 else other)

    def __bool__(self) -> bool:
        return not self == 0  # noqa: SIM201 (`!=` is defined by `==`)

    def __repr__(self) -> str:
        return to_cpp(self)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, Any], kwargs: Any = None) -> Any:
        """`torch.sym_min` and `torch.sym_max`, which unlike Python's own need no branch."""
        unknown, other = args if isinstance(args[0], Unknown) else reversed(args)
        return _arithmetic({torch.sym_min: Min, torch.sym_max: Max}[function])(unknown, other)


def to_cpp(value: Any) -> str:
    expression = _expression(value)
    if expression.is_Atom:
        return str(expression)
    args = [to_cpp(arg) for arg in expression.args]
    if expression.is_Relational:
        return f" {expression.rel_op} ".join(args)
    if expression.is_Add:
        return f"({' + '.join(args)})"
    if expression.is_Mul or expression.is_Pow:
        return " * ".join(args if expression.is_Mul else args[:1] * int(expression.exp))
    name = next(name for kind, name in _FUNCTIONS.items() if isinstance(expression, kind))
    return f"{name}({', '.join(args)})"


def block(head: str, body: Lines) -> Lines:
    return [f"{head} {{".lstrip(), *(f"  {line}" for line in body), "}"]


def quoted(text: str | bytes) -> str:
    encoded = text.encode() if isinstance(text, str) else text
    plain = (chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}" for byte in encoded)
    return f'"{"".join(plain)}"'


def _expression(value: Any) -> Any:
    if isinstance(value, Unknown):
        return value.expression
    return value if isinstance(value, sympy.Basic) else sympy.Integer(value)
