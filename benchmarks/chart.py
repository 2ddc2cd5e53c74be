"""Draws the results of dense.py. Needs matplotlib, and no GPU."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

COLOURS = {"compiled_attn": "#d95f02", "FA3": "#1b6ca8", "cuDNN": "#5aa469", "FA2": "#9a9a9a"}


def draw_panel(axes: Any, rows: list[dict[str, Any]]) -> None:
    names = [name for name in COLOURS if any(name in row for row in rows)]
    width = 0.8 / len(names)
    for index, name in enumerate(names):
        places = [place + (index - (len(names) - 1) / 2) * width for place in range(len(rows))]
        axes.bar(places, [row.get(name, 0) for row in rows], width, label=name, color=COLOURS[name])
    labels = [f"{row['length'] // 1024}k" + "\ncausal" * row["causal"] for row in rows]
    axes.set_xticks(range(len(rows)), labels, fontsize=8)
    axes.spines[["top", "right"]].set_visible(False)


def draw(results: dict[str, Any], out: Path) -> None:
    dims = sorted({row["head dim"] for row in results["rows"]})
    figure, panels = plt.subplots(2, len(dims), figsize=(11, 5.5), sharey=True, squeeze=False, layout="constrained")
    for direction, line in zip(("forward", "backward"), panels, strict=True):
        line[0].set_ylabel("TFLOP/s")
        for dim, axes in zip(dims, line, strict=True):
            draw_panel(axes, [row for row in results["rows"] if (row["pass"], row["head dim"]) == (direction, dim)])
            axes.set_title(f"{direction.capitalize()}, head dim {dim}", fontsize=10)
    figure.legend(*panels[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(f"Dense attention in bfloat16 on an {results['gpu']}")
    figure.savefig(out, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("results", "dense.json"))
    parser.add_argument("--out", type=Path, default=Path("docs", "dense.png"))
    options = parser.parse_args()
    draw(json.loads(options.results.read_text(encoding="utf-8")), options.out)
