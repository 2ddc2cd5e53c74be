"""The list of back ends, and the choice among them."""

from __future__ import annotations

from compiled_attn.kernels.backend import ALIGNED_ROWS, Backend, GpuBackend, Task, forward_of
from compiled_attn.kernels.cuda.ampere.backend import AmpereBackend
from compiled_attn.kernels.cuda.hopper.backend import HopperBackend
from compiled_attn.kernels.reference.backend import ReferenceBackend
from compiled_attn.kernels.triton.backend import TritonBackend
from compiled_attn.kernels.vendor.backend import TorchBackend
from compiled_attn.problem.device import Device
from compiled_attn.problem.records import Problem

# From the most particular to the most general.
BACKENDS: dict[str, Backend] = {
    each.name: each for each in (HopperBackend(), AmpereBackend(), TorchBackend(), TritonBackend(), ReferenceBackend())
}


def defaults_on(device: Device) -> list[Backend]:
    return [backend for backend in BACKENDS.values() if backend.is_default_on(device)]


def plan(task: Task, forced: str | None = None) -> Backend:
    return candidates(task, forced)[0]


def candidates(task: Task, forced: str | None = None) -> list[Backend]:
    """The back ends that take the task, the fastest first. A forced one that cannot raises, with its reason."""
    problem = forward_of(task)
    sizes = *problem.scores.shape, problem.query.shape[-2], *problem.value.shape[-2:]
    if any(size == 0 for size in sizes):  # no kernel has anything to launch
        return [BACKENDS[ReferenceBackend.name]]

    def runs(backend: Backend) -> bool:
        return isinstance(task, Problem) or backend.differentiates(task)

    if forced is not None and runs(backend := BACKENDS[forced]):
        if reason := backend.refusal(problem):
            raise RuntimeError(f"use_kernel({forced!r}): {reason}")
        return [backend]
    if problem.is_batch_invariant:
        return [_invariant_backend(problem)]
    able = [backend for backend in defaults_on(problem.scores.device) if runs(backend) and not backend.refusal(problem)]
    return sorted(able, key=lambda backend: -backend.expected_speed(task))


def _invariant_backend(problem: Problem) -> Backend:
    """The choice must not follow sizes or strides, and no other back end may stand in."""
    backends = defaults_on(problem.scores.device)
    able = (each for each in backends if not each.refusal(problem, apart_from=ALIGNED_ROWS))
    backend = max(able, key=lambda each: each.expected_speed(problem), default=backends[-1])
    if reason := backend.refusal(problem):
        raise RuntimeError(f"for batch_invariant() or num_splits=1, {reason}")
    return backend


def why_no_gpu_kernel(problem: Problem) -> str | None:
    """The most general back end is asked first, since a particular one may look at strides, and so add a guard."""
    backends = [backend for backend in reversed(defaults_on(problem.scores.device)) if isinstance(backend, GpuBackend)]
    return backends[0].refusal(problem) if all(backend.refusal(problem) for backend in backends) else None
