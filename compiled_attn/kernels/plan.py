"""The list of back ends, and the choice among them and torch's own attention."""

from __future__ import annotations

import math

from compiled_attn.kernels.backend import Backend, GpuBackend, Task, forward_of
from compiled_attn.kernels.cuda.hopper.backend import HopperBackend
from compiled_attn.kernels.decoding import MIN_QUERIES
from compiled_attn.kernels.reference.backend import ReferenceBackend
from compiled_attn.kernels.triton.backend import TritonBackend
from compiled_attn.problem.records import Problem
from compiled_attn.variant.expression import KEY, QUERY

# From the most particular to the most general.
BACKENDS: dict[str, Backend] = {each.name: each for each in (HopperBackend(), TritonBackend(), ReferenceBackend())}

# On a CPU, the reference kernel gains only by skipping tiles, or by not storing very many scores.
_MIN_CPU_SCORES_IF_SKIPPING, _MIN_CPU_SCORES = 2**23, 2**26


def plan(task: Task, forced: str | None = None) -> Backend:
    return candidates(task, forced)[0]


def candidates(task: Task, forced: str | None = None) -> list[Backend]:
    """The back ends that take the task, the fastest first. A forced one that cannot raises, with its reason."""
    problem = forward_of(task)
    sizes = *problem.scores.shape, problem.query.shape[-2], *problem.value.shape[-2:]
    if any(size == 0 for size in sizes):  # no kernel has anything to launch
        return [backend for backend in BACKENDS.values() if not isinstance(backend, GpuBackend)]

    def runs(backend: Backend) -> bool:
        return task is problem or backend.differentiates(problem)

    if forced is not None and runs(backend := BACKENDS[forced]):
        if reason := backend.refusal(problem):
            raise RuntimeError(f"use_kernel({forced!r}): {reason}")
        return [backend]
    able = [backend for backend in BACKENDS.values() if runs(backend) and not backend.refusal(problem)]
    return sorted(able, key=lambda backend: -backend.expected_speed(task))


def why_no_gpu_kernel(problem: Problem) -> str | None:
    """The most general back end is asked first, since a particular one may look at strides, and so add a guard."""
    backends = [backend for backend in reversed(BACKENDS.values()) if isinstance(backend, GpuBackend)]
    return backends[0].refusal(problem) if all(backend.refusal(problem) for backend in backends) else None


def why_eager_wins(problem: Problem) -> str | None:
    """The reason to expect unfused attention to be faster, if there is one."""
    scores = problem.scores
    if scores.shape[-2] < MIN_QUERIES:
        return f"there are fewer than {MIN_QUERIES} queries"
    if scores.device.type == "cpu":
        skips_tiles = scores.variant.limits or {QUERY, KEY} <= scores.variant.mask_sources
        needed = _MIN_CPU_SCORES_IF_SKIPPING if skips_tiles else _MIN_CPU_SCORES
        return f"on a CPU, fewer than {needed:,} scores are faster stored" if math.prod(scores.shape) < needed else None
    return why_no_gpu_kernel(problem)


def why_sdpa_wins(problem: Problem, has_mask: bool) -> str | None:
    """Likewise for torch's fused kernels. They visit every tile of a dense mask, which is where ours gain."""
    reasons = {name: backend.refusal(problem) for name, backend in BACKENDS.items() if backend.outruns_sdpa}
    if all(reasons.values()):
        return (
            f"SDPA is replaced only on the {' or '.join(reasons)} kernel, and {'; '.join(map(str, reasons.values()))}"
        )
    return why_eager_wins(problem) if has_mask else "without a mask, SDPA is about as fast"
