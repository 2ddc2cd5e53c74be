"""Time and memory of a training step: eager attention with and without fusion, and the model's SDPA attention."""

from __future__ import annotations

import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import models
import report
import torch

import compiled_attn
from compiled_attn.diagnostics import timing

WAYS = ("fused", "unfused", "SDPA")
WITHOUT_SDPA = ("bloom",)


def measure(name: str, way: str, all_compiled: Any, gpu: Any) -> dict[str, float]:
    """Runs in a process of its own, so that the contenders compile side by side and are then timed one by one."""
    try:
        if way != "fused":
            compiled_attn.disable()
        step = models.training_step(name, models.WORKLOADS[name], "sdpa" if way == "SDPA" else "eager")
        step()
        torch.cuda.empty_cache()
    finally:
        all_compiled.wait()
    with gpu:
        figures = timing.milliseconds({f"{way} ms": step}, rounds=5, turn_ms=80)
        figures[f"{way} GiB"] = models.activation_gib(step)
        torch.cuda.empty_cache()
    return figures


def contest(names: list[str]) -> list[dict[str, Any]]:
    jobs = [(name, way) for name in names for way in WAYS if way != "SDPA" or name not in WITHOUT_SDPA]
    rows = {name: {"model": name, "batch": "{} x {}".format(*models.WORKLOADS[name])} for name in names}
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(jobs), context) as pool:
        shared = manager.Barrier(len(jobs)), manager.Lock()
        for name, future in [(name, pool.submit(measure, name, way, *shared)) for name, way in jobs]:
            rows[name] |= future.result()
    for row in rows.values():
        row["over the faster"] = min(row["unfused ms"], row.get("SDPA ms", math.inf)) / row["fused ms"]
    return list(rows.values())


if __name__ == "__main__":
    parser = report.parser_for("training", __doc__)
    parser.add_argument("--models", nargs="+", choices=models.WORKLOADS, default=list(models.WORKLOADS))
    parser.add_argument("--at-once", type=int, default=3, help="models to hold on the GPU together; each takes 20 GiB")
    options = parser.parse_args()
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    groups = (
        options.models[first : first + options.at_once] for first in range(0, len(options.models), options.at_once)
    )
    report.write([row for group in groups for row in contest(group)], options.out)
