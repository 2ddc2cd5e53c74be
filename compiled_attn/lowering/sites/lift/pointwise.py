"""What each pointwise or constructing ATen op computes at one position, in a variant's primitives."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, Protocol

import torch

from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.views import CASTS
from compiled_attn.torch_internals import eager
from compiled_attn.variant.expression import Expr, Operand, constant
from compiled_attn.variant.primitives import Kind


class Arguments(Protocol):
    """An op's arguments, by the names in its schema, at one position of its result."""

    kind: Kind  # of the result
    raw: dict[str, Any]

    @property
    def dtype(self) -> torch.dtype:
        """Of the result."""

    def __getitem__(self, name: str) -> Expr:
        """Converted to the result's kind."""

    def stored(self, name: str) -> Expr:
        """Converted to the result's dtype, which rounds a constant."""

    def integer(self, name: str) -> Expr: ...

    def truth(self, name: str) -> Expr: ...

    def compared(self, first: str = "self", second: str = "other") -> tuple[Expr, Expr]:
        """The two in their common type, with exactly eager's values."""

    def reciprocal(self, name: str) -> Expr | None:
        """Taken ahead of the kernel, if the argument is a number."""

    def add(self, left: Expr, right: Expr) -> Expr: ...

    def index(self, dim: int) -> Expr: ...


Rule = Callable[[Arguments], Expr]

_LARGEST_WHOLE_POWER = 8


def _add(x: Arguments) -> Expr:
    return (
        x["self"] | x["other"] if x.kind is Kind.BOOL and x.raw["alpha"] else x.add(x["self"], x["other"] * x["alpha"])
    )


def _multiply(x: Arguments) -> Expr:
    return x["self"] & x["other"] if x.kind is Kind.BOOL else x["self"] * x["other"]


def _divide(x: Arguments) -> Expr:
    if x.raw.get("rounding_mode") == "floor":
        return x["self"] // x["other"]
    if x.raw.get("rounding_mode"):
        raise Decline("a division is rounded towards zero")
    reciprocal = x.reciprocal("other")
    return x["self"] / x["other"] if reciprocal is None else x["self"] * reciprocal


def _power(x: Arguments) -> Expr:
    base, exponent = x["self"], x["exponent"]
    if base.is_constant() and base.value > 0:
        return (exponent * math.log(base.value)).apply("exp")
    if not exponent.is_constant() or exponent.value == 0 or x.raw["exponent"] != exponent.value:
        raise Decline("a power has neither a positive number as its base nor a number as its exponent")
    if (size := abs(exponent.value)) == 0.5:
        power = base.apply("sqrt")
    elif size % 1:
        power = base.apply("eq", 0).where(0, (base.apply("log") * size).apply("exp"))
    elif size <= _LARGEST_WHOLE_POWER:
        power = functools.reduce(operator.mul, [base] * int(size))
    else:
        raise Decline(f"an exponent is above {_LARGEST_WHOLE_POWER}")
    return power if exponent.value > 0 else constant(1, x.kind) / power


def _finite(x: Arguments) -> Expr:
    value = result = x["self"]
    if x.kind is Kind.FLOAT:
        limits = torch.finfo(x.dtype)
        for name, found, default in (
            ("nan", ~_equal(value, value), 0.0),
            ("posinf", value.apply("eq", math.inf), limits.max),
            ("neginf", value.apply("eq", -math.inf), limits.min),
        ):
            result = found.where(default if x.raw[name] is None else x.stored(name), result)
    return result


def _sign(x: Arguments) -> Expr:
    return (x["self"] > 0).to(x.kind) - (x["self"] < 0).to(x.kind)


def _between(value: Expr, low: Operand, high: Operand) -> Expr:
    """It has no gradient at a bound. torch decomposes the activations that need this into `clamp`, which may have."""
    return (value <= low).where(low, (value >= high).where(high, value))


def _power_of_two(x: Arguments) -> int:
    if not isinstance(bits := x.raw["other"], int) or not 0 <= bits < 63:
        raise Decline("a shift is not by a number")
    return 2**bits


def _clamp(x: Arguments) -> Expr:
    """Selections, because at a bound `clamp` passes the whole gradient or none, where `maximum` passes half."""
    value = x["self"]
    is_strict = x.kind is not Kind.FLOAT or eager.clamp_has_gradient_at_bound()
    below, above = (operator.lt, operator.gt) if is_strict else (operator.le, operator.ge)
    for name, is_beyond in (("min", below), ("max", above)):
        if x.raw.get(name) is not None:
            if not isinstance(x.raw[name], int | float) and x.kind is Kind.FLOAT:
                raise Decline("a clamp's bound varies")
            value = is_beyond(value, x.stored(name)).where(x.stored(name), value)
    return value


def _logit(x: Arguments) -> Expr:
    """Unlike its decomposition, it has a gradient at its bounds in every version of torch."""
    value, eps = x["self"], x.raw["eps"]
    if eps is not None:
        if not isinstance(eps, int | float):
            raise Decline("a clamp's bound varies")
        value = (value < eps).where(eps, (value > 1 - eps).where(1 - eps, value))
    return (value / (1 - value)).apply("log")


def _times_log(primitive: str) -> Rule:
    """Where the factor is 0, its decomposition gives that no gradient even if the logarithm is finite."""

    def rule(x: Arguments) -> Expr:
        factor, other = x["self"], x["other"]
        log = other.apply(primitive)
        is_void = factor.apply("eq", 0) & _equal(other, other) & ~(log.apply("abs") < math.inf)
        return is_void.where(0, factor * log)

    return rule


def _extreme(primitive: str) -> Rule:
    return lambda x: x.stored("self").apply(primitive, x.stored("other"))


def _unary(primitive: str) -> Rule:
    return lambda x: x["self"].apply(primitive)


def _comparison(compare: Callable[[Expr, Expr], Expr]) -> Rule:
    return lambda x: compare(*x.compared())


def _triangle(keeps: Callable[[Expr, Expr], Expr]) -> Rule:
    return lambda x: keeps(x.index(-1), x.index(-2) + x.integer("diagonal")).where(x["self"], 0)


def _range(x: Arguments) -> Expr:
    index = x.index(0).to(x.kind)
    index = index * x["step"] if "step" in x.raw else index
    return index + x["start"] if "start" in x.raw else index


def _equal(a: Expr, b: Expr) -> Expr:
    return a.apply("eq", b)


_RULES: dict[str, Rule] = {
    "add": _add,
    "sub subtract": lambda x: x["self"] - x["other"] * x["alpha"],
    "rsub": lambda x: x["other"] - x["self"] * x["alpha"],
    "mul multiply": _multiply,
    "div divide true_divide": _divide,
    "floor_divide": lambda x: x["self"] // x["other"],
    "remainder": lambda x: x["self"] % x["other"],
    "reciprocal": lambda x: constant(1, x.kind) / x["self"],
    "rsqrt": lambda x: constant(1, x.kind) / x["self"].apply("sqrt"),
    "square": lambda x: x["self"] * x["self"],
    "pow": _power,
    "relu": lambda x: (x["self"] <= 0).where(0, x["self"]),
    "hardtanh": lambda x: _between(x["self"], x["min_val"], x["max_val"]),
    "relu6": lambda x: _between(x["self"], 0, 6),
    "hardsigmoid": lambda x: _between(x["self"], -3, 3) * (1 / 6) + 0.5,
    "hardswish": lambda x: x["self"] * (_between(x["self"], -3, 3) * (1 / 6) + 0.5),
    "rshift bitwise_right_shift": lambda x: x["self"] // _power_of_two(x),
    "lshift bitwise_left_shift": lambda x: x["self"] * _power_of_two(x),
    "clamp clip clamp_min clamp_max": _clamp,
    "maximum max": _extreme("maximum"),
    "minimum min": _extreme("minimum"),
    **{name: _unary(name) for name in ("neg", "abs", "exp", "log", "sqrt", "tanh", "sigmoid", "erf", "sin", "cos")},
    # torch decomposes other functions into these, and goes no further.
    "exp2": lambda x: (x["self"] * math.log(2)).apply("exp"),
    **{name: _unary(name) for name in ("expm1", "log1p")},
    "log2": lambda x: x["self"].apply("log") * (1 / math.log(2)),
    "log10": lambda x: x["self"].apply("log") * (1 / math.log(10)),
    "sinh": lambda x: (x["self"].apply("expm1") - (-x["self"]).apply("expm1")) * 0.5,
    "cosh": lambda x: (x["self"].apply("exp") + (-x["self"]).apply("exp")) * 0.5,
    "logit": _logit,
    "xlogy": _times_log("log"),
    "special_xlog1py": _times_log("log1p"),
    "sign sgn": _sign,
    "isnan": lambda x: ~_equal(*x.compared("self", "self")),
    "nan_to_num": _finite,
    **{name: _comparison(getattr(operator, name)) for name in ("lt", "le", "gt", "ge")},
    "eq": _comparison(_equal),
    "ne": _comparison(lambda a, b: ~_equal(a, b)),
    "and bitwise_and": lambda x: x["self"] & x["other"],
    "or bitwise_or": lambda x: x["self"] | x["other"],
    "xor bitwise_xor": lambda x: (x["self"] | x["other"]) & ~(x["self"] & x["other"]),
    "logical_xor": lambda x: (~_equal(x.truth("self"), x.truth("other"))).to(x.kind),
    "bitwise_not": lambda x: ~x["self"],
    "logical_and": lambda x: (x.truth("self") & x.truth("other")).to(x.kind),
    "logical_or": lambda x: (x.truth("self") | x.truth("other")).to(x.kind),
    "logical_not": lambda x: (~x.truth("self")).to(x.kind),
    "where": lambda x: x.truth("condition").where(x.stored("self"), x.stored("other")),
    "masked_fill": lambda x: x.truth("mask").where(x.stored("value"), x["self"]),
    "tril": _triangle(operator.le),
    "triu": _triangle(operator.ge),
    "arange": _range,
    "zeros zeros_like new_zeros": lambda x: constant(0, x.kind),
    "ones ones_like new_ones": lambda x: constant(1, x.kind),
    "full full_like new_full": lambda x: x.stored("fill_value"),
    "scalar_tensor": lambda x: x.stored("s"),
    "fill": lambda x: x.stored("value"),
    " ".join(CASTS): lambda x: x.stored("self"),
}
POINTWISE = {name: rule for names, rule in _RULES.items() for name in names.split()}
