"""Prints the structs of a kernel's arguments as CUDA, from the classes that describe them in Python."""

from __future__ import annotations

import re
import typing
from typing import Any

from compiled_attn.kernels import arguments

_SHARED = (
    arguments.Matrix,
    arguments.Sizes,
    arguments.Dropout,
    arguments.Side,
    arguments.Table,
    arguments.Addressing,
    arguments.SplitKV,
    arguments.Results,
)


def shared_structs() -> str:
    """Those of kernels/arguments.py. `Scoring` is `ScoringWith` the operands of a kernel's variant."""
    return "\n".join([*(_struct(each, each.__name__) for each in _SHARED), _struct(arguments.Scoring, "ScoringWith")])


def arguments_struct(record: Any, name: str = "Arguments") -> str:
    """After the structs in it that only CUDA kernels have."""
    hints = dict.fromkeys(typing.get_type_hints(record).values())
    own = [hint for hint in hints if hasattr(hint, "_fields") and hint.__module__ != arguments.__name__]
    return "\n".join([*(arguments_struct(hint, hint.__name__) for hint in own), _struct(record, name)])


def cuda_types(record: Any) -> dict[str, str]:
    """By field."""
    hints = typing.get_type_hints(record, include_extras=True)
    return {name: hint.__metadata__[0] if typing.get_origin(hint) else hint.__name__ for name, hint in hints.items()}


def _struct(record: Any, name: str) -> str:
    members = "".join(f"  {kind} {field};\n" for field, kind in cuda_types(record).items())
    template = "template <typename T>\n" if re.search(r"\bT\b", members) else ""
    return f"{template}struct {name} {{\n{members}}};"
