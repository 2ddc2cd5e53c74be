"""`torch.func.jvp` of attention beside Inductor's code for it, in milliseconds that include the host's time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import contest
import report
import torch
from contest import OURS, Attend
from torch import Tensor

from compiled_attn.diagnostics import timing

BATCH, LENGTH, WIDTH = 4, 2048, 1024


def written_out(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


def tangent_of(attend: Attend) -> Callable[..., Tensor]:
    """It takes the query, the key and the value, and then their tangents."""
    return lambda *tensors: torch.func.jvp(attend, tensors[:3], tensors[3:])[1]


def measure(dim: int) -> dict[str, Any]:
    tensors = [torch.randn(BATCH, WIDTH // dim, LENGTH, dim, device="cuda", dtype=torch.bfloat16) for _ in range(6)]
    functions = {
        OURS: tangent_of(contest.ours()),
        "its Triton kernel": tangent_of(contest.ours("triton")),
        "written out and fused": contest.compiled(tangent_of(written_out), is_fused=True),
        "Inductor": contest.compiled(tangent_of(written_out), is_fused=False),
    }
    calls = {name: functools.partial(function, *tensors) for name, function in functions.items()}
    want = calls["Inductor"]().float()
    for name, call in calls.items():
        assert (call() - want).norm() < 0.02 * want.norm(), f"{name} has another result"
    times = timing.milliseconds(calls)
    return {"head dim": dim} | times | {"gain": times["Inductor"] / times[OURS]}


if __name__ == "__main__":
    options = report.parser_for("tangents", __doc__).parse_args()
    report.write([measure(dim) for dim in (64, 128, 256)], options.out)
