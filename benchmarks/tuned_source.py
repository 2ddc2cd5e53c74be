"""Prints the tuning tables as the source of compiled_attn/kernels/tuned.py."""

from __future__ import annotations

from typing import Any

from compiled_attn.kernels import tuned

_TABLES = (
    ("HOPPER_FORWARD", "HopperTiles", "By head dim, value dim and workload; see tuning.py."),
    ("HOPPER_BACKWARD", "tuple[HopperPass, ...]", "Likewise."),
    ("HOPPER_DETERMINISTIC", "tuple[HopperPass, ...]", "The fastest passes that use no atomics."),
    ("TRITON", "TritonConfig", "By bytes per element, head dim and workload."),
)


def print_tables(gpu: str) -> str:
    lines = [
        f'"""The fastest tiles on an {gpu}. benchmarks/tune.py writes this file."""\n',
        "from compiled_attn.kernels.tiles import HopperPass, HopperTiles, TritonConfig",
        "from compiled_attn.kernels.tiles import TritonTiles as Tiles\n",
        "# fmt: off",
    ]
    for name, kind, comment in _TABLES:
        rows = (f"    {_spell(row)}: {_spell(choice)}," for row, choice in getattr(tuned, name).items())
        lines += [f"# {comment}", f"{name}: dict[tuple[int, int, str], {kind}] = {{", *rows, "}\n"]
    rows = "".join(f"    {_spell(row)},\n" for row in sorted(tuned.TRITON_IS_FASTER))
    lines.append("# The Hopper tables' rows in which Triton beat every candidate.")
    lines.append("TRITON_IS_FASTER: set[tuple[str, int, int, str]] = " + (f"{{\n{rows}}}" if rows else "set()"))
    return "\n".join(lines) + "\n"


def _spell(value: Any) -> str:
    if isinstance(value, str):
        return f'"{value}"'
    if not isinstance(value, tuple):
        return repr(value)
    if not hasattr(value, "_fields"):
        return f"({', '.join(map(_spell, value))}{',' * (len(value) == 1)})"
    defaults = value._field_defaults
    fields = (
        f"{name}={_spell(x)}" if name in defaults else _spell(x)
        for name, x in value._asdict().items()
        if name not in defaults or x != defaults[name]
    )
    return f"{type(value).__name__.replace('TritonTiles', 'Tiles')}({', '.join(fields)})"
