"""Chooses the kernel for a problem, and its configuration."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import NamedTuple

import torch

from compiled_attn.kernels import tuning
from compiled_attn.kernels.device import Device, is_installed
from compiled_attn.kernels.problem import BackwardProblem, Layout, Problem
from compiled_attn.variant.expression import KEY, QUERY, SCORE

MAX_GPU_HEAD_DIM = 256
# With fewer queries, as in decoding, a tile is mostly padding.
_MIN_QUERIES = 16
# On a CPU, the reference kernel gains only by skipping tiles, or by not storing very many scores.
_MIN_CPU_SCORES_IF_SKIPPING, _MIN_CPU_SCORES = 2**23, 2**26


class Plan(NamedTuple):
    kernel: str
    hopper: tuning.HopperTiles | None = None
    triton: tuning.TritonConfig | None = None


class Refusal(NamedTuple):
    reason: str


class Requirement(NamedTuple):
    need: str
    holds: Callable[[Problem], bool]


def runs_triton(device: Device) -> bool:
    is_nvidia = device.arch.startswith("sm") and int(device.arch[2:]) >= 80
    is_interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    return (is_nvidia or device.arch.startswith("gfx") or is_interpreted) and is_installed("triton")


def _suits_tma(layout: Layout) -> bool:
    return layout.has_aligned_rows and (layout.strides[-2] > 0 or layout.shape[-2] == 1)


_TRITON = Requirement("Triton and a GPU that it supports", lambda p: runs_triton(p.scores.device))

# In order of preference.
REQUIREMENTS: dict[str, tuple[Requirement, ...]] = {
    "hopper": (
        Requirement("a Hopper GPU (sm90)", lambda p: p.scores.device.arch == "sm90"),
        Requirement("the cuda-bindings package", lambda p: is_installed("cuda.bindings")),
        _TRITON,
        Requirement("float16 or bfloat16", lambda p: p.dtype.itemsize == 2),
        Requirement("a head dim of 64, 128 or 256", lambda p: p.head_dim in (64, 128, 256)),
        Requirement("values as wide as keys", lambda p: p.value_dim == p.head_dim),
        Requirement(
            "distinct rows that start at multiples of 16 bytes",
            lambda p: all(map(_suits_tma, (p.query, p.key, p.value))),
        ),
    ),
    "triton": (
        _TRITON,
        # The interpreter's bfloat16 products are wrong.
        Requirement("a GPU for bfloat16", lambda p: p.dtype != torch.bfloat16 or p.scores.device.type != "cpu"),
        Requirement("float16, bfloat16 or float32", lambda p: p.dtype != torch.float64),
        Requirement(f"head dims up to {MAX_GPU_HEAD_DIM}", lambda p: max(p.head_dim, p.value_dim) <= MAX_GPU_HEAD_DIM),
    ),
    "reference": (),
}


def plan(problem: Problem, kernel: str | None = None) -> Plan | Refusal:
    """The plan for `kernel`, or with None for the first kernel that takes the problem."""
    if kernel is None:
        return best_plan(problem)
    for need, holds in REQUIREMENTS[kernel]:
        if not holds(problem):
            where = problem.scores.device.arch or problem.scores.device.type
            given = f"{problem.dtype} on {where}, with head dims {problem.head_dim} and {problem.value_dim}"
            return Refusal(f"the {kernel} kernel needs {need}; got {given}")
    return Plan(
        kernel,
        hopper=tuning.HOPPER[problem.head_dim, _workload(problem)] if kernel == "hopper" else None,
        triton=_triton_config(problem) if kernel != "reference" else None,
    )


def best_plan(problem: Problem) -> Plan:
    candidates = REQUIREMENTS if problem.scores.device.type == "cuda" else ["reference"]
    return next(found for name in candidates if isinstance(found := plan(problem, name), Plan))


def plan_backward(task: BackwardProblem, kernel: str | None = None) -> Plan | Refusal:
    """Follows the forward's plan, except that Triton takes what the Hopper backward cannot."""
    found = plan(task.forward, kernel)
    if isinstance(found, Refusal) or found.kernel != "hopper":
        return found
    problem = task.forward
    is_plain = problem.scores.variant.mixed_score is SCORE and not problem.dropout_p
    tiles = tuning.HOPPER_BACKWARD.get((problem.head_dim, is_plain))
    is_taken = (
        tiles is not None
        and not task.deterministic  # it adds up the queries' gradient in whatever order its blocks arrive
        and 2 * problem.query.shape[-2] > tiles.queries  # or its float32 sums would be mostly padding
        and _suits_tma(task.grad_out)
    )
    return found._replace(hopper=tiles) if is_taken else Plan("triton", triton=found.triton)


def why_eager_wins(problem: Problem) -> str | None:
    """The reason to expect unfused attention to be faster, if there is one."""
    scores = problem.scores
    if scores.shape[-2] < _MIN_QUERIES:
        return f"there are fewer than {_MIN_QUERIES} queries"
    if scores.device.type == "cpu":
        skips_tiles = scores.variant.limits or {QUERY, KEY} <= scores.variant.mask_sources
        needed = _MIN_CPU_SCORES_IF_SKIPPING if skips_tiles else _MIN_CPU_SCORES
        return f"on a CPU, fewer than {needed:,} scores are faster stored" if math.prod(scores.shape) < needed else None
    fallback = plan(problem, "triton")
    return fallback.reason if isinstance(fallback, Refusal) else None


def why_sdpa_wins(problem: Problem, has_mask: bool) -> str | None:
    """Likewise for torch's fused kernels. They visit every tile of a dense mask, which is where ours gain."""
    if isinstance(refusal := plan(problem, "hopper"), Refusal):
        return f"SDPA is replaced only on the hopper kernel, and {refusal.reason}"
    return why_eager_wins(problem) if has_mask else "without a mask, SDPA is about as fast"


def _workload(problem: Problem) -> str:
    variant = problem.scores.variant
    if variant.clear_score is not SCORE or problem.dropout_p:
        return "heavy"
    band, (queries, keys) = problem.scores.band, problem.scores.shape[-2:]
    is_banded = band.low > -queries or band.high < keys
    return "short rows" if variant.masking or (is_banded and min(keys, band.high - band.low) <= 2048) else "plain"


def _triton_config(problem: Problem) -> tuning.TritonConfig:
    table = tuning.TRITON_ELSEWHERE
    if problem.scores.device.arch == "sm90":
        table = tuning.TRITON_SM90 | (tuning.TRITON_SM90_HEAVY if _workload(problem) == "heavy" else {})
    width = max(problem.head_dim, problem.value_dim)
    return next(config for (size, dim), config in table.items() if size == problem.dtype.itemsize and width <= dim)
