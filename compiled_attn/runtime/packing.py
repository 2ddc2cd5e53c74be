"""Where C++ expects each leaf of a kernel's parameters."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from compiled_attn.problem.layout import round_up
from compiled_attn.runtime.launch import Constant, Integer, Pointer, TensorMap, leaves
from compiled_attn.runtime.tracing import is_float

TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT = 128, 64


class Packing(NamedTuple):
    size: int
    starts: list[int]  # of each parameter
    fields: list[tuple[int, Any]]  # each leaf, after its offset


def pack(parameters: Sequence[Any]) -> Packing:
    """Each parameter is a leaf, or a tuple for a struct."""
    fields: list[tuple[int, Any]] = []
    end = 0

    def add(field: Any) -> int:
        nonlocal end
        alignment = max((min(_size(leaf), TENSOR_MAP_ALIGNMENT) for _, leaf in leaves(field)), default=1)
        start = end = round_up(end, alignment)
        if isinstance(field, tuple):
            for member in field:
                add(member)
            end = round_up(end, alignment)
        else:
            fields.append((start, field))
            end += _size(field)
        return start

    starts = [add(parameter) for parameter in parameters]
    return Packing(end + TENSOR_MAP_ALIGNMENT, starts, fields)  # C++ gives a struct without members a byte


def format_of(leaf: Any) -> str:
    """As `struct` spells it."""
    match leaf:
        case TensorMap():
            return f"{TENSOR_MAP_BYTES}s"
        case Pointer():
            return "Q"
        case Constant() | Integer(bits=64):
            return "q"
    return "f" if is_float(leaf) else "i"


def number_in(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, Constant | Integer) else leaf


def _size(leaf: Any) -> int:
    return struct.calcsize(format_of(leaf))
