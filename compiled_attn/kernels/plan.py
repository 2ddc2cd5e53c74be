"""Chooses the kernel for a problem, and its configuration."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import NamedTuple

import torch

from compiled_attn.kernels import tuned, tuning
from compiled_attn.kernels.device import Device, is_installed
from compiled_attn.kernels.problem import BackwardProblem, Problem
from compiled_attn.kernels.tiles import HopperPass, HopperTiles, TritonConfig
from compiled_attn.variant.expression import KEY, QUERY

MAX_GPU_HEAD_DIM = 256
# With fewer queries, as in decoding, a tile is mostly padding.
_MIN_QUERIES = 16
# On a CPU, the reference kernel gains only by skipping tiles, or by not storing very many scores.
_MIN_CPU_SCORES_IF_SKIPPING, _MIN_CPU_SCORES = 2**23, 2**26


class Plan(NamedTuple):
    kernel: str
    hopper: HopperTiles | None = None
    triton: TritonConfig | None = None
    hopper_passes: tuple[HopperPass, ...] = ()  # of a backward


class Refusal(NamedTuple):
    reason: str


class Requirement(NamedTuple):
    need: str
    holds: Callable[[Problem], bool]


def runs_triton(device: Device) -> bool:
    is_nvidia = device.is_nvidia and int(device.arch[2:]) >= 80
    is_interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    return (is_nvidia or device.arch.startswith("gfx") or is_interpreted) and is_installed("triton")


_TRITON = Requirement("Triton and a GPU that it supports", lambda p: runs_triton(p.scores.device))
_NARROW_HEADS = Requirement(
    f"head dims up to {MAX_GPU_HEAD_DIM}", lambda p: max(p.head_dim, p.value_dim) <= MAX_GPU_HEAD_DIM
)

# In order of preference.
REQUIREMENTS: dict[str, tuple[Requirement, ...]] = {
    "hopper": (
        Requirement("a Hopper GPU (sm90)", lambda p: p.scores.device.arch == "sm90"),
        Requirement("the cuda-bindings package", lambda p: is_installed("cuda.bindings")),
        _TRITON,
        Requirement("float16 or bfloat16", lambda p: p.dtype.itemsize == 2),
        _NARROW_HEADS,
        Requirement("head dims that are multiples of 8", lambda p: p.head_dim % 8 == p.value_dim % 8 == 0),
        Requirement(
            "distinct rows that start at multiples of 16 bytes",
            lambda p: p.query.suits_tma and p.key.suits_tma and p.value.suits_tma,
        ),
    ),
    "triton": (
        _TRITON,
        # The interpreter's bfloat16 products are wrong.
        Requirement("a GPU for bfloat16", lambda p: p.dtype != torch.bfloat16 or p.scores.device.type != "cpu"),
        Requirement("float16, bfloat16 or float32", lambda p: p.dtype != torch.float64),
        _NARROW_HEADS,
    ),
    "reference": (),
}


def plan(problem: Problem, kernel: str | None = None) -> Plan | Refusal:
    """The plan for `kernel`, or with None for the first kernel that takes the problem."""
    if kernel is None:
        return best_plan(problem)
    return refusal(problem, kernel) or Plan(
        kernel,
        hopper=tuning.hopper_forward(problem) if kernel == "hopper" else None,
        triton=tuning.triton_config(problem) if kernel != "reference" else None,
    )


def refusal(problem: Problem, kernel: str) -> Refusal | None:
    for need, holds in REQUIREMENTS[kernel]:
        if not holds(problem):
            where = problem.scores.device.arch or problem.scores.device.type
            given = f"{problem.dtype} on {where}, with head dims {problem.head_dim} and {problem.value_dim}"
            return Refusal(f"the {kernel} kernel needs {need}; got {given}")
    return None


def best_plan(problem: Problem) -> Plan:
    candidates = REQUIREMENTS if problem.scores.device.type == "cuda" else ["reference"]
    found = next(found for name in candidates if isinstance(found := plan(problem, name), Plan))
    return _unless_slower(found, "forward", problem)


def plan_backward(task: BackwardProblem, kernel: str | None = None) -> Plan | Refusal:
    """Like `plan`. Triton takes a gradient that TMA cannot read, even if the Hopper kernel was asked for."""
    found = plan(task.forward, kernel or "hopper")
    if isinstance(found, Refusal) or found.kernel != "hopper":
        return plan(task.forward, kernel)
    if not task.grad_out.suits_tma:
        return Plan("triton", triton=found.triton)
    found = found._replace(hopper_passes=tuning.hopper_backward(task))
    return (
        found if kernel else _unless_slower(found, "deterministic" if task.deterministic else "backward", task.forward)
    )


def _unless_slower(found: Plan, direction: str, problem: Problem) -> Plan:
    if found.kernel == "hopper" and (direction, *tuning.hopper_row(problem, direction)) in tuned.TRITON_IS_FASTER:
        return Plan("triton", triton=found.triton)
    return found


def why_eager_wins(problem: Problem) -> str | None:
    """The reason to expect unfused attention to be faster, if there is one."""
    scores = problem.scores
    if scores.shape[-2] < _MIN_QUERIES:
        return f"there are fewer than {_MIN_QUERIES} queries"
    if scores.device.type == "cpu":
        skips_tiles = scores.variant.limits or {QUERY, KEY} <= scores.variant.mask_sources
        needed = _MIN_CPU_SCORES_IF_SKIPPING if skips_tiles else _MIN_CPU_SCORES
        return f"on a CPU, fewer than {needed:,} scores are faster stored" if math.prod(scores.shape) < needed else None
    return refused.reason if (refused := refusal(problem, "triton")) else None


def why_sdpa_wins(problem: Problem, has_mask: bool) -> str | None:
    """Likewise for torch's fused kernels. They visit every tile of a dense mask, which is where ours gain."""
    if refused := refusal(problem, "hopper"):
        return f"SDPA is replaced only on the hopper kernel, and {refused.reason}"
    return why_eager_wins(problem) if has_mask else "without a mask, SDPA is about as fast"
