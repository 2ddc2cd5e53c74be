"""The Hopper back end. Its kernels are imported on first use, since they need NVRTC and Triton."""

from __future__ import annotations

import math

from compiled_attn.kernels.backend import (
    MAX_GPU_HEAD_DIM,
    MAX_NARROW_HEAD_DIM,
    GpuBackend,
    Requirement,
    Task,
    heads_fit,
)
from compiled_attn.kernels.cuda.hopper import tuning
from compiled_attn.kernels.cuda.hopper.config import ARCHITECTURE
from compiled_attn.kernels.cuda.requirements import COMMON_REQUIREMENTS, DECODE_ROWS, working_nvrtc
from compiled_attn.kernels.decoding import decode_rows, has_few_queries
from compiled_attn.kernels.workload import has_few_keys, has_many_tiny_sequences
from compiled_attn.problem.records import BackwardProblem, Problem
from compiled_attn.runtime.launch import Program


def _tma_reads(problem: Problem) -> bool:
    """Its boxes must fill swizzle patterns, and it converts nothing. The kernel for decoding takes the other caches."""
    cache = problem.sequences.cache
    has_aligned_pages = cache.pages is None or (problem.key.shape[-2] % 8 == 0 and cache.left_padding is None)
    return problem.key.dtype == problem.dtype and has_aligned_pages


def _decodes(problem: Problem) -> bool:
    return has_few_queries(problem) or not _tma_reads(problem)


def _leaves_blocks_idle(problem: Problem) -> bool:
    """In a backward with few keys, each key head is one block's work."""
    return has_few_keys(problem) and math.prod(problem.key.shape[:-2]) < 0.75 * problem.scores.device.multiprocessors


class HopperBackend(GpuBackend):
    name = "hopper"
    outruns_sdpa = True
    requirements = (
        Requirement("a Hopper GPU (sm90)", lambda p: p.scores.device.arch == "sm90"),
        *COMMON_REQUIREMENTS,
        Requirement(
            f"head dims up to {MAX_GPU_HEAD_DIM}, or up to {MAX_NARROW_HEAD_DIM} in eight bits or in unaligned pages",
            lambda p: heads_fit(p) and (p.width <= MAX_NARROW_HEAD_DIM or _tma_reads(p)),
        ),
        working_nvrtc(lambda device: ARCHITECTURE),
    )

    def expected_speed(self, task: Task) -> float:
        if isinstance(task, BackwardProblem):
            return 0.5 if _leaves_blocks_idle(task.forward) or has_many_tiny_sequences(task.forward) else 1
        if _decodes(task):
            return 0.5 if decode_rows(task) > DECODE_ROWS or task.width > MAX_NARROW_HEAD_DIM else 1
        return 0.5 if has_many_tiny_sequences(task) else 1

    def describe_forward(self, problem: Problem) -> Program:
        from compiled_attn.kernels.cuda.decode import decode
        from compiled_attn.kernels.cuda.hopper import describe

        if _decodes(problem) and problem.width <= MAX_NARROW_HEAD_DIM:
            return decode(problem, ARCHITECTURE)
        return describe.forward(problem, tuning.forward_tiles(problem))

    def describe_backward(self, task: BackwardProblem) -> Program:
        from compiled_attn.kernels.cuda.hopper import describe

        return describe.backward(task, tuning.backward_passes(task))
