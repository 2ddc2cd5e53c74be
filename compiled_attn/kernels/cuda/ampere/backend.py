"""The Ampere back end. Its kernels are imported on first use, since they need NVRTC and Triton."""

from __future__ import annotations

from compiled_attn.kernels.backend import MAX_NARROW_HEAD_DIM, GpuBackend, Requirement, Task, forward_of
from compiled_attn.kernels.cuda.ampere import tuning
from compiled_attn.kernels.cuda.ampere.config import architecture_of
from compiled_attn.kernels.cuda.requirements import COMMON_REQUIREMENTS, DECODE_ROWS, working_nvrtc
from compiled_attn.kernels.decoding import decode_rows, has_few_queries
from compiled_attn.kernels.triton_common.support import CONVERTS_FP8
from compiled_attn.kernels.workload import has_many_tiny_sequences
from compiled_attn.problem.device import Device
from compiled_attn.problem.records import BackwardProblem, Problem
from compiled_attn.runtime.launch import Program


def _decodes(problem: Problem) -> bool:
    """Only that kernel reads eight bits, since cp.async converts nothing."""
    return (has_few_queries(problem) and not problem.is_batch_invariant) or problem.key.dtype.itemsize == 1


class AmpereBackend(GpuBackend):
    name = "ampere"
    surely_gains_within = 2 / 3  # which a causal mask keeps to
    requirements = (
        Requirement("an NVIDIA GPU from Ampere (sm80) on", lambda p: p.scores.device.is_nvidia_from(80)),
        *COMMON_REQUIREMENTS,
        CONVERTS_FP8,
        Requirement("a call without qv", lambda p: p.sequences.qv is None),
        Requirement(
            "16-bit keys for batch invariance", lambda p: p.key.dtype.itemsize == 2 or not p.is_batch_invariant
        ),
        Requirement(f"head dims up to {MAX_NARROW_HEAD_DIM}", lambda p: p.width <= MAX_NARROW_HEAD_DIM),
        working_nvrtc(architecture_of),
    )

    def is_default_on(self, device: Device) -> bool:
        return device.arch in ("sm80", "sm86", "sm89", "sm120")

    def expected_speed(self, task: Task) -> float:
        if forward_of(task).is_batch_invariant:
            return 0.9
        if isinstance(task, Problem) and _decodes(task):
            return 0.5 if decode_rows(task) > DECODE_ROWS else 0.9
        return 0.5 if has_many_tiny_sequences(forward_of(task)) else 0.9

    def describe_forward(self, problem: Problem) -> Program:
        from compiled_attn.kernels.cuda.ampere import describe
        from compiled_attn.kernels.cuda.decode import decode

        if _decodes(problem):
            return decode(problem, architecture_of(problem.scores.device))
        return describe.forward(problem, tuning.forward_tiles(problem))

    def describe_backward(self, task: BackwardProblem) -> Program:
        from compiled_attn.kernels.cuda.ampere import describe

        return describe.backward(task, tuning.backward_passes(task))
