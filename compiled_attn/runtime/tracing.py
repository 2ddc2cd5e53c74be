"""Numbers that write down what is done with them, so that one run of planning serves many lengths.

Their arithmetic becomes lines of Python. Each comparison gives its true outcome, and becomes a guard that the outcome
is the same next time. Any other use, such as a hash or a `range`, fixes the number with a guard on its value.
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Line(NamedTuple):
    """An assignment, or without a `variable` a condition that must hold."""

    variable: str
    code: str


class Trace:
    def __init__(self) -> None:
        self.lines: list[Line] = []
        self.scope: dict[str, Any] = {}  # the objects that the lines name
        self._variables: dict[str, str] = {}  # by their code
        self._guards: set[str] = set()

    def number(self, variable: str, value: float) -> Any:
        return (TracedInt if isinstance(value, int) else TracedFloat)(self, variable, value)

    def compute(self, code: str, value: float) -> Any:
        if code not in self._variables:
            self._variables[code] = f"n{len(self._variables)}"
            self.lines.append(Line(self._variables[code], code))
        return self.number(self._variables[code], value)

    def guard(self, condition: str, outcome: bool = True) -> bool:
        if condition not in self._guards:
            self._guards.add(condition)
            self.lines.append(Line("", condition if outcome else f"not {condition}"))
        return outcome

    def spell(self, value: Any) -> str:
        """Code that gives `value`. Only numbers are written out, so no text of a caller's becomes code."""
        if isinstance(value, Traced):
            return value.variable
        if value is None or type(value) in (bool, int):
            return repr(value)
        name = next((name for name, known in self.scope.items() if known is value), f"constant{len(self.scope)}")
        self.scope[name] = value
        return name


def _arithmetic(symbol: str, function: Callable[..., Any], neutral: int | None = None) -> tuple[Any, Any]:
    """The method and its reflection. `neutral` is the right operand that changes no integer."""

    def compute(trace: Trace, left: Any, right: Any) -> Any:
        if not (isinstance(left, numbers.Real) and isinstance(right, numbers.Real)):
            return NotImplemented
        return trace.compute(
            f"{trace.spell(left)} {symbol} {trace.spell(right)}", function(*map(_value, (left, right)))
        )

    def method(self: Traced, other: Any) -> Any:
        is_neutral = type(other) is int and other == neutral
        return self if is_neutral else compute(self.trace, self, other)

    def reflected(self: Traced, other: Any) -> Any:
        return method(self, other) if symbol in "+*" else compute(self.trace, other, self)

    return method, reflected


def _comparison(symbol: str, function: Callable[..., bool]) -> Callable[..., Any]:
    def method(self: Traced, other: Any) -> Any:
        if not isinstance(other, numbers.Real):
            return NotImplemented
        condition = f"{self.variable} {symbol} {self.trace.spell(other)}"
        return self.trace.guard(condition, function(self.value, _value(other)))

    return method


class Traced:
    def __init__(self, trace: Trace, variable: str, value: Any) -> None:
        self.trace, self.variable, self.value = trace, variable, value

    __add__, __radd__ = _arithmetic("+", operator.add, neutral=0)
    __sub__, __rsub__ = _arithmetic("-", operator.sub, neutral=0)
    __mul__, __rmul__ = _arithmetic("*", operator.mul, neutral=1)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv)
    __truediv__, __rtruediv__ = _arithmetic("/", operator.truediv)
    __mod__, __rmod__ = _arithmetic("%", operator.mod)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)
    __eq__ = _comparison("==", operator.eq)

    def __neg__(self) -> Any:
        return self.trace.compute(f"-{self.variable}", -self.value)

    def __abs__(self) -> Any:
        return at_run_time(abs, self)

    def __bool__(self) -> bool:
        return self != 0

    def fixed(self) -> Any:
        is_nan = self.value != self.value
        self.trace.guard(f"{self.variable} == {self.variable if is_nan else self.trace.spell(self.value)}", not is_nan)
        return self.value

    def __float__(self) -> float:
        return float(self.fixed())

    def __hash__(self) -> int:
        return hash(self.fixed())

    def __repr__(self) -> str:
        return repr(self.fixed())

    def __format__(self, style: str) -> str:
        return format(self.fixed(), style)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, Any], kwargs: Any = None) -> Any:
        """`torch.sym_min` and `torch.sym_max`, which unlike Python's own need no guard."""
        trace = next(arg.trace for arg in args if isinstance(arg, Traced))
        symbol, choose = {torch.sym_min: ("<", min), torch.sym_max: (">", max)}[function]
        left, right = map(trace.spell, args)
        return trace.compute(f"{left} if {left} {symbol} {right} else {right}", choose(map(_value, args)))


@numbers.Integral.register
class TracedInt(Traced):
    __index__ = Traced.fixed


@numbers.Real.register
class TracedFloat(Traced):
    pass


def at_run_time(function: Callable[[Any], Any], number: Any) -> Any:
    """`function(number)`, which for a traced number is called anew each time."""
    if not isinstance(number, Traced):
        return function(number)
    return number.trace.compute(f"{number.trace.spell(function)}({number.variable})", function(number.value))


def is_float(number: Any) -> bool:
    return isinstance(number, float | TracedFloat)


def _value(number: Any) -> Any:
    return number.value if isinstance(number, Traced) else number
