"""The pointwise primitives: one row gives an operation its types, its spellings and its derivative."""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

# An addend at or below this may be a mask's fill. It is just above float16's minimum.
FILL = -60000.0
# From here down, float16 has only multiples of 32. float32 has only those too, beside `_ROUNDER`.
_COARSE_HALVES, _ROUNDER = -32768.0, 1.5 * 2**28


class Kind(enum.Enum):
    BOOL = "bool"
    INT = "int"
    FLOAT = "float"


# A type rule maps the kinds of the arguments to the kind of the result.
TypeRule = dict[tuple[Kind, ...], Kind]
_B, _I, _F = Kind.BOOL, Kind.INT, Kind.FLOAT
_FLOAT: TypeRule = {(_F,): _F}
_FLOATS: TypeRule = {(_F, _F): _F}
_INTS: TypeRule = {(_I, _I): _I}
_BOOLS: TypeRule = {(_B, _B): _B}
_NUMBER: TypeRule = {(_I,): _I, (_F,): _F}
_NUMBERS: TypeRule = _INTS | _FLOATS
_COMPARISON: TypeRule = {(_I, _I): _B, (_F, _F): _B}


@dataclass(frozen=True)
class Primitive:
    """`triton` and `cuda` are format strings over the arguments; they may call `functions.py` and `functions.cuh`."""

    types: TypeRule
    torch: Callable[..., torch.Tensor]
    triton: str
    cuda: str
    # (gradient, result, *arguments) -> a gradient per argument. Absent where all are zero, and for `where`.
    derivative: Callable[..., tuple[Any, ...]] | None = None
    # The operation on Python numbers, where constants are worth folding.
    fold: Callable[..., Any] | None = None
    # Whether the result lies within [-1, 1], which lets masks around it skip tiles.
    is_bounded: bool = False


def _add_half(score: torch.Tensor, addend: torch.Tensor) -> torch.Tensor:
    """Autograd must see an add even where the sum is rounded."""
    total = score + addend
    rounding = ((total / 32).round() * 32 - total).detach()
    return total + torch.where((addend <= FILL) & (total <= _COARSE_HALVES) & (total > -_ROUNDER), rounding, 0)


def _to_winner(grad: Any, first_wins: Any, second_wins: Any) -> tuple[Any, Any]:
    """As in torch, a tie splits the gradient."""
    tie = grad * 0.5
    return first_wins.where(grad, second_wins.where(0.0, tie)), second_wins.where(grad, first_wins.where(0.0, tie))


# fmt: off
PRIMITIVES: dict[str, Primitive] = {
    "add": Primitive(_NUMBERS, torch.add, "{0} + {1}", "{0} + {1}", lambda g, y, a, b: (g, g), operator.add),
    "sub": Primitive(_NUMBERS, torch.sub, "{0} - {1}", "{0} - {1}", lambda g, y, a, b: (g, -g), operator.sub),
    "mul": Primitive(_NUMBERS, torch.mul, "{0} * {1}", "{0} * {1}", lambda g, y, a, b: (g * b, g * a), operator.mul),
    "div": Primitive(_FLOATS, torch.div, "{0} / {1}", "fast_divide({0}, {1})",
                     lambda g, y, a, b: (g / b, -g * y / b)),
    "floordiv": Primitive(_INTS, torch.floor_divide, "floor_divide({0}, {1})", "floor_divide({0}, {1})"),
    "mod": Primitive(_INTS, torch.remainder, "floor_remainder({0}, {1})", "floor_remainder({0}, {1})"),
    "neg": Primitive(_NUMBER, torch.neg, "-{0}", "-{0}", lambda g, y, a: (-g,), operator.neg),
    "abs": Primitive(_NUMBER, torch.abs, "tl.abs({0})", "abs({0})",
                     lambda g, y, a: ((a > 0.0).where(g, (a < 0.0).where(-g, 0.0)),), abs),
    "minimum": Primitive(_NUMBERS, torch.minimum, "minimum({0}, {1})", "minimum({0}, {1})",
                         lambda g, y, a, b: _to_winner(g, a < b, b < a)),
    "maximum": Primitive(_NUMBERS, torch.maximum, "maximum({0}, {1})", "maximum({0}, {1})",
                         lambda g, y, a, b: _to_winner(g, a > b, b > a)),

    "exp": Primitive(_FLOAT, torch.exp, "tl.exp({0})", "expf({0})", lambda g, y, a: (g * y,)),
    "log": Primitive(_FLOAT, torch.log, "tl.log({0})", "logf({0})", lambda g, y, a: (g / a,)),
    "expm1": Primitive(_FLOAT, torch.expm1, "expm1({0})", "expm1f({0})", lambda g, y, a: (g * (y + 1.0),)),
    "log1p": Primitive(_FLOAT, torch.log1p, "log1p({0})", "log1pf({0})", lambda g, y, a: (g / (a + 1.0),)),
    "sqrt": Primitive(_FLOAT, torch.sqrt, "tl.sqrt({0})", "fast_sqrt({0})", lambda g, y, a: (g * 0.5 / y,)),
    "tanh": Primitive(_FLOAT, torch.tanh, "tanh({0})", "fast_tanh({0})",
                      lambda g, y, a: (g * (1.0 - y * y),), is_bounded=True),
    "sigmoid": Primitive(_FLOAT, torch.sigmoid, "tl.sigmoid({0})", "fast_divide(1.f, 1.f + expf(-{0}))",
                         lambda g, y, a: (g * y * (1.0 - y),), is_bounded=True),
    "erf": Primitive(_FLOAT, torch.erf, "tl.erf({0})", "erff({0})",
                     lambda g, y, a: (g * (-a * a).apply("exp") * (2 / math.sqrt(math.pi)),), is_bounded=True),
    "sin": Primitive(_FLOAT, torch.sin, "tl.sin({0})", "__sinf(within_a_turn({0}))",
                     lambda g, y, a: (g * a.apply("cos"),), is_bounded=True),
    "cos": Primitive(_FLOAT, torch.cos, "tl.cos({0})", "__cosf(within_a_turn({0}))",
                     lambda g, y, a: (-g * a.apply("sin"),), is_bounded=True),

    "lt": Primitive(_COMPARISON, torch.lt, "{0} < {1}", "{0} < {1}", fold=operator.lt),
    "le": Primitive(_COMPARISON, torch.le, "{0} <= {1}", "{0} <= {1}", fold=operator.le),
    "eq": Primitive(_COMPARISON | _BOOLS, torch.eq, "{0} == {1}", "{0} == {1}", fold=operator.eq),
    "and": Primitive(_BOOLS, torch.logical_and, "{0} & {1}", "{0} & {1}", fold=operator.and_),
    "or": Primitive(_BOOLS, torch.logical_or, "{0} | {1}", "{0} | {1}", fold=operator.or_),
    "not": Primitive({(_B,): _B}, torch.logical_not, "{0} == 0", "!{0}", fold=operator.not_),
    "where": Primitive({(_B, kind, kind): kind for kind in Kind}, torch.where, "tl.where({0}, {1}, {2})",
                       "{0} ? {1} : {2}"),
    # The torch spelling widens this to the float type in use.
    "to_float": Primitive({(_I,): _F}, torch.Tensor.clone, "{0}.to(tl.float32)", "float({0})", fold=float),

    # Identity. Marks an addend as a mask, mostly zeros and fills, so that it earns a tile map.
    "mask": Primitive(_FLOAT, lambda a: a, "{0}", "{0}", lambda g, y, a: (g,), lambda a: a),
    # Identity. Around the raw score, it asks the forward for each row's true maximum, which costs Hopper's some speed.
    "exact_max": Primitive(_FLOAT, lambda a: a, "{0}", "{0}", lambda g, y, a: (g,)),
    # Adds a float16 value. A fill swallows an ordinary score in float16, so there the sum is rounded as in float16.
    "add_half": Primitive(_FLOATS, _add_half,
                          f"tl.where(({{1}} <= {FILL}) & ({{0}} + {{1}} <= {_COARSE_HALVES}), "
                          f"{{0}} + {{1}} - {_ROUNDER} + {_ROUNDER}, {{0}} + {{1}})",
                          f"{{1}} <= {FILL}f && {{0}} + {{1}} <= {_COARSE_HALVES}f ? "
                          f"{{0}} + {{1}} - {_ROUNDER}f + {_ROUNDER}f : {{0}} + {{1}}", lambda g, y, a, b: (g, g)),
}
# fmt: on
