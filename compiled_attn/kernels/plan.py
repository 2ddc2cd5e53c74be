"""Chooses the kernel for a problem, and its configuration."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import NamedTuple

import torch

from compiled_attn.kernels import tuned, tuning
from compiled_attn.kernels.tiles import DecodeTiles, HopperPass, HopperTiles, TritonConfig
from compiled_attn.problem.device import Device, is_installed
from compiled_attn.problem.layout import FP8, ceil_div
from compiled_attn.problem.records import BackwardProblem, Problem
from compiled_attn.variant.expression import KEY, QUERY

MAX_GPU_HEAD_DIM, MAX_LATENT_DIM = 256, 512
# With fewer queries, as in decoding, a tile is mostly padding.
_MIN_QUERIES = 16
# The Hopper kernel for decoding reads the keys again for every 16 rows, and Triton's for every 64.
_MAX_HOPPER_DECODE_ROWS = 16
# On a CPU, the reference kernel gains only by skipping tiles, or by not storing very many scores.
_MIN_CPU_SCORES_IF_SKIPPING, _MIN_CPU_SCORES = 2**23, 2**26


class Plan(NamedTuple):
    kernel: str
    hopper: HopperTiles | None = None
    triton: TritonConfig | None = None
    hopper_passes: tuple[HopperPass, ...] = ()  # of a backward
    decode: DecodeTiles | None = None  # for a forward on the kernel for decoding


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


def _has_nvrtc() -> bool:
    from compiled_attn.kernels.cuda.hopper.compiler import has_nvrtc

    return has_nvrtc()


def converts_fp8(device: Device) -> bool:
    return not device.is_nvidia or int(device.arch[2:]) >= 89


def _has_room_for_qv(problem: Problem) -> bool:
    device = problem.scores.device
    is_large = problem.has("qv") and problem.dtype == torch.float32 and problem.value_dim > MAX_GPU_HEAD_DIM
    return not (is_large and device.is_nvidia) or device.shared_memory >= 128 << 10


# In order of preference.
REQUIREMENTS: dict[str, tuple[Requirement, ...]] = {
    "hopper": (
        Requirement("a Hopper GPU (sm90)", lambda p: p.scores.device.arch == "sm90"),
        Requirement("the cuda-bindings package", lambda p: is_installed("cuda.bindings")),
        _TRITON,
        Requirement("float16, bfloat16 or FP8", lambda p: p.dtype.itemsize <= 2),
        Requirement("a call without qv", lambda p: not p.has("qv")),
        _NARROW_HEADS,
        Requirement(
            "head dims that are multiples of 8, or of 16 in eight bits",
            lambda p: p.head_dim * p.key.dtype.itemsize % 16 == p.value_dim * p.key.dtype.itemsize % 16 == 0,
        ),
        Requirement(
            "distinct rows that start at multiples of 16 bytes",
            lambda p: p.query.suits_tma and p.key.suits_tma and p.value.suits_tma,
        ),
        Requirement("a working NVRTC", lambda p: _has_nvrtc()),
    ),
    "triton": (
        _TRITON,
        # The interpreter's bfloat16 products are wrong.
        Requirement("a GPU for bfloat16", lambda p: p.dtype != torch.bfloat16 or p.scores.device.type != "cpu"),
        Requirement("float16, bfloat16 or float32", lambda p: p.dtype != torch.float64),
        Requirement("sm89 or later for FP8", lambda p: p.key.dtype != FP8 or converts_fp8(p.scores.device)),
        Requirement(
            f"head dims up to {MAX_GPU_HEAD_DIM}, or {MAX_LATENT_DIM} for packed or cached values without dropout",
            lambda p: _NARROW_HEADS.holds(p) or _is_latent(p),
        ),
        Requirement(f"128 KiB of shared memory for a float32 qv wider than {MAX_GPU_HEAD_DIM}", _has_room_for_qv),
    ),
    "reference": (),
}


def plan(problem: Problem, kernel: str | None = None) -> Plan | Refusal:
    """The plan for `kernel`, or with None for the first kernel that takes the problem."""
    if kernel is None:
        return best_plan(problem)
    return refusal(problem, kernel) or _plan_on(kernel, problem)


def _plan_on(kernel: str, problem: Problem) -> Plan:
    if kernel == "reference":
        return Plan(kernel)
    found = Plan(kernel, triton=tuning.triton_config(problem))
    if has_few_queries(problem) or not _forward_takes(problem, kernel):
        return found._replace(decode=(tuning.hopper_decode if kernel == "hopper" else tuning.triton_decode)(problem))
    return found._replace(hopper=tuning.hopper_forward(problem)) if kernel == "hopper" else found


def _is_latent(problem: Problem) -> bool:
    is_offered = problem.ragged is not None and not problem.dropout_p
    return is_offered and problem.head_dim <= MAX_GPU_HEAD_DIM and problem.value_dim <= MAX_LATENT_DIM


def has_few_queries(problem: Problem) -> bool:
    """Whether it pays to pack heads into one tile and to split the keys."""
    scores = problem.scores
    leading, (queries, keys) = scores.shape[:-2], problem.expected_lengths
    if problem.dropout_p:
        return False
    if problem.ragged and problem.ragged.splits > 1:
        return True
    if keys < 16 * queries:
        return False
    if queries < _MIN_QUERIES:
        return True
    return (
        not scores.variant.masking and 2 * math.prod(leading) * ceil_div(queries, 128) <= scores.device.multiprocessors
    )


def _forward_takes(problem: Problem, kernel: str) -> bool:
    """Whether the ordinary forward can read the call's keys and values. The kernel for decoding reads any."""
    is_paged = problem.has("page_table")
    if problem.key.dtype != problem.dtype:
        return False
    if kernel == "hopper":  # TMA's boxes must fill whole swizzle patterns
        return not is_paged or (problem.key.shape[-2] % 8 == 0 and not problem.has("cache_leftpad"))
    is_plain = _NARROW_HEADS.holds(problem) and problem.key.has_plain_rows and problem.value.has_plain_rows
    return is_plain and not (is_paged or problem.dtype == FP8 or problem.has("qv") or problem.has("cache_batch_idx"))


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
    if found.decode is None:
        return _unless_slower(found, "forward", problem)
    if found.kernel == "hopper" and tuning.decode_rows(problem) > _MAX_HOPPER_DECODE_ROWS:
        return _plan_on("triton", problem)
    return found


def plan_backward(task: BackwardProblem, kernel: str | None = None) -> Plan | Refusal:
    """Like `plan`."""
    if not _NARROW_HEADS.holds(task.forward):  # whatever kernel took the forward
        return Plan("reference")
    found = plan(task.forward, kernel or "hopper")
    if isinstance(found, Refusal) or found.kernel != "hopper":
        return plan(task.forward, kernel)
    found = found._replace(hopper_passes=tuning.hopper_backward(task))
    return (
        found if kernel else _unless_slower(found, "deterministic" if task.deterministic else "backward", task.forward)
    )


def plan_after(task: Problem | BackwardProblem, failed: str) -> Plan:
    """For the next kernel in order of preference that takes the task."""
    names = list(REQUIREMENTS)
    later = names[names.index(failed) + 1 :]
    plans = (plan(task, name) if isinstance(task, Problem) else plan_backward(task, name) for name in later)
    return next(found for found in plans if isinstance(found, Plan))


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
