"""The Triton back end. Its kernels are imported on first use, since Triton may be missing."""

from __future__ import annotations

import torch

from compiled_attn.kernels.backend import (
    MAX_GPU_HEAD_DIM,
    MAX_NARROW_HEAD_DIM,
    GpuBackend,
    Requirement,
    Task,
    forward_of,
    heads_fit,
)
from compiled_attn.kernels.decoding import has_few_queries
from compiled_attn.kernels.triton_common import tuning
from compiled_attn.kernels.triton_common.support import CONVERTS_FP8, HAS_TRITON
from compiled_attn.kernels.workload import has_few_keys, has_many_tiny_sequences
from compiled_attn.problem.layout import FP8
from compiled_attn.problem.records import BackwardProblem, Problem
from compiled_attn.runtime.launch import Program


def _has_room_for_qv(problem: Problem) -> bool:
    device = problem.scores.device
    is_large = problem.sequences.qv and problem.dtype == torch.float32 and problem.value_dim > MAX_NARROW_HEAD_DIM
    return not (is_large and device.is_nvidia) or device.shared_memory >= 128 << 10


def _is_latent(problem: Problem) -> bool:
    is_offered = problem.is_ragged and not problem.call.dropout_p
    return is_offered and problem.head_dim <= MAX_NARROW_HEAD_DIM and problem.value_dim <= MAX_GPU_HEAD_DIM


def _forward_reads(problem: Problem) -> bool:
    """Whether the ordinary forward can read the call's keys and values. The kernel for decoding reads any."""
    cache = problem.sequences.cache
    if cache.pages or cache.rows or problem.sequences.qv or problem.key.dtype != problem.dtype or problem.dtype == FP8:
        return False
    return heads_fit(problem) and problem.key.has_plain_rows and problem.value.has_plain_rows


def _suits_tiny_kernels(problem: Problem) -> bool:
    """Other tiny sequences take the ordinary kernels, with small tiles."""
    return (
        has_many_tiny_sequences(problem) and has_few_keys(problem) and problem.group_size == 1 and problem.width <= 64
    )


class TritonBackend(GpuBackend):
    name = "triton"
    surely_gains_within = 1 / 3
    requirements = (
        HAS_TRITON,
        # The interpreter's bfloat16 products are wrong.
        Requirement("a GPU for bfloat16", lambda p: p.dtype != torch.bfloat16 or p.scores.device.type != "cpu"),
        Requirement("float16, bfloat16 or float32", lambda p: p.dtype != torch.float64),
        CONVERTS_FP8,
        Requirement(
            f"head dims up to {MAX_GPU_HEAD_DIM} in 16 bits, and otherwise up to {MAX_NARROW_HEAD_DIM}, except for "
            "packed or cached values without dropout",
            lambda p: heads_fit(p) or _is_latent(p),
        ),
        Requirement(f"128 KiB of shared memory for a float32 qv wider than {MAX_NARROW_HEAD_DIM}", _has_room_for_qv),
    )

    def expected_speed(self, task: Task) -> float:
        is_interpreted = forward_of(task).scores.device.type == "cpu"
        return 0 if is_interpreted else 0.6

    def describe_forward(self, problem: Problem) -> Program:
        from compiled_attn.kernels.triton import describe

        if problem.is_batch_invariant:
            return describe.decode(problem)
        if _suits_tiny_kernels(problem):
            return describe.tiny_forward(problem, tuning.tiny_tiles(problem))
        if has_few_queries(problem) or not _forward_reads(problem):
            return describe.decode(problem)
        return describe.forward(problem, tuning.config_for(problem).forward)

    def describe_backward(self, task: BackwardProblem) -> Program:
        from compiled_attn.kernels.triton import describe

        if _suits_tiny_kernels(task.forward):
            return describe.tiny_backward(task, tuning.tiny_tiles(task.forward))
        if has_few_keys(task.forward):
            return describe.single_pass(task, tuning.single_pass_tiles(task.forward))
        return describe.backward(task, tuning.config_for(task.forward))
