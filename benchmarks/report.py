"""Results as a Markdown table and a JSON file."""

from __future__ import annotations

import argparse
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch


def parser_for(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path("results", name), help="writes OUT.md and OUT.json")
    return parser


def write(rows: Sequence[Mapping[str, Any]], out: Path) -> None:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([_cell(row.get(column)) for column in columns] for row in rows)]
    setting = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    table = f"{setting['gpu']}, torch {setting['torch']}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)
    out.parent.mkdir(parents=True, exist_ok=True)
    Path(f"{out}.md").write_text(table, encoding="utf-8")
    Path(f"{out}.json").write_text(json.dumps({**setting, "rows": rows}, indent=1), encoding="utf-8")
    print(table)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3g}" if value < 100 else f"{value:.0f}"
    return "" if value is None else str(value)
