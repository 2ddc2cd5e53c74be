"""Writes the tuning tables as the source of each back end's tuned.py."""

from __future__ import annotations

from pathlib import Path
from types import ModuleType
from typing import Any

from compiled_attn.kernels.cuda.ampere import tuned as ampere
from compiled_attn.kernels.cuda.hopper import tuned as hopper
from compiled_attn.kernels.triton_common import tuned as triton

# For each module, its imports, and each table's name, type and comment.
_MODULES = {
    hopper: (
        ["from compiled_attn.kernels.cuda.hopper.config import HopperPass, HopperTiles"],
        ("FORWARD", "HopperTiles", "By head dim, value dim and workload; see tuning.py."),
        ("BACKWARD", "tuple[HopperPass, ...]", "Likewise."),
        ("DETERMINISTIC", "tuple[HopperPass, ...]", "The fastest passes that use no atomics."),
    ),
    ampere: (
        ["from compiled_attn.kernels.cuda.ampere.config import AmperePass, AmpereTiles"],
        ("FORWARD", "AmpereTiles", "By KiB of shared memory, head dim and workload; see tuning.py."),
        ("BACKWARD", "tuple[AmperePass, ...]", "Likewise."),
        ("DETERMINISTIC", "tuple[AmperePass, ...]", "The passes that use no atomics."),
    ),
    triton: (
        [
            "from compiled_attn.kernels.triton_common.config import TritonConfig",
            "from compiled_attn.kernels.triton_common.config import TritonTiles as Tiles",
        ],
        ("CONFIGS", "TritonConfig", "By bytes per element, head dim and workload."),
    ),
}


def write_tables(module: ModuleType, package: Path, gpu: str) -> None:
    imports, *tables = _MODULES[module]
    lines = [
        f'"""The fastest tiles on an {gpu}. benchmarks/tune.py writes this file."""',
        "",
        *imports,
        "",
        "# fmt: off",
    ]
    for name, kind, comment in tables:
        rows = (f"    {_spell(row)}: {_spell(choice)}," for row, choice in getattr(module, name).items())
        lines += [f"# {comment}", f"{name}: dict[tuple[int, int, str], {kind}] = {{", *rows, "}\n"]
    path = package.joinpath(*module.__name__.split(".")[1:]).with_suffix(".py")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines), encoding="utf-8")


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
