"""Sizes as sympy expressions. Unlike a SymInt, these can be hashed and compared without adding a guard."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, TypeAlias

import sympy
import torch

from compiled_attn.torch_internals.symbols import FloorDiv

Size: TypeAlias = sympy.Expr
Shape: TypeAlias = tuple[Size, ...]
# An op's scalar argument: a Python number if it is known now, and an expression otherwise.
Number: TypeAlias = bool | int | float | sympy.Expr

ONE = sympy.S.One
SYMBOLIC = (torch.SymInt, torch.SymFloat)


def as_shape(sizes: Iterable[Any]) -> Shape:
    return tuple(_simplified(size.node.expr) if isinstance(size, SYMBOLIC) else sympy.Integer(size) for size in sizes)


def as_number(value: Any) -> Number:
    value = _simplified(value.node.expr) if isinstance(value, SYMBOLIC) else value
    if isinstance(value, sympy.Expr) and value.is_number:
        return int(value) if value.is_integer else float(value)
    return value


@functools.lru_cache(maxsize=1024)
def _simplified(size: sympy.Expr) -> sympy.Expr:
    """Without divisions that are exact, such as the `(s * s) // s` that torch leaves."""
    return size.replace(FloorDiv, lambda a, b: quotient(a, b) or FloorDiv(a, b))


def quotient(dividend: Size, divisor: Size) -> Size | None:
    """The exact quotient, if it is a whole number for every value of the symbols."""
    ratio = dividend / divisor
    if not (ratio.is_integer or ratio.is_number):
        ratio = sympy.cancel(ratio)
    return ratio if ratio.is_integer else None


def same(a: Size, b: Size) -> bool:
    return a == b or sympy.expand(a - b) == 0


def estimate(size: Size, examples: Iterable[Any]) -> int:
    """A typical value of `size`: the one that these tensors and numbers were traced with, or else a small one."""
    if size.is_number:
        return int(size)
    dims = [dim for each in examples for dim in (each.shape if isinstance(each, torch.Tensor) else [each])]
    traced = [dim.node for dim in dims if isinstance(dim, torch.SymInt)]
    size = size.xreplace({dim.expr: sympy.Integer(dim.hint) for dim in traced if dim.hint is not None})
    return int(size.xreplace(dict.fromkeys(size.free_symbols, sympy.Integer(64))))
