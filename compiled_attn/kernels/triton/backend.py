"""The Triton back end. Its kernels are imported on first use, since Triton may be missing."""

from __future__ import annotations

import os

import torch

from compiled_attn.kernels.backend import (
    MAX_GPU_HEAD_DIM,
    NARROW_HEADS,
    GpuBackend,
    Requirement,
    Task,
    forward_of,
)
from compiled_attn.kernels.decoding import has_few_queries
from compiled_attn.kernels.triton import tuning
from compiled_attn.problem.device import Device, is_installed
from compiled_attn.problem.layout import FP8
from compiled_attn.problem.records import BackwardProblem, Problem
from compiled_attn.runtime.launch import Program

_MAX_LATENT_DIM = 512


def runs_triton(device: Device) -> bool:
    is_nvidia = device.is_nvidia and int(device.arch[2:]) >= 80
    is_interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    return (is_nvidia or device.arch.startswith("gfx") or is_interpreted) and is_installed("triton")


HAS_TRITON = Requirement("Triton and a GPU that it supports", lambda p: runs_triton(p.scores.device))


def converts_fp8(device: Device) -> bool:
    return not device.is_nvidia or int(device.arch[2:]) >= 89


def _has_room_for_qv(problem: Problem) -> bool:
    device = problem.scores.device
    is_large = problem.has("qv") and problem.dtype == torch.float32 and problem.value_dim > MAX_GPU_HEAD_DIM
    return not (is_large and device.is_nvidia) or device.shared_memory >= 128 << 10


def _is_latent(problem: Problem) -> bool:
    is_offered = problem.ragged is not None and not problem.dropout_p
    return is_offered and problem.head_dim <= MAX_GPU_HEAD_DIM and problem.value_dim <= _MAX_LATENT_DIM


def _forward_reads(problem: Problem) -> bool:
    """Whether the ordinary forward can read the call's keys and values. The kernel for decoding reads any."""
    is_cached = problem.has("page_table") or problem.has("cache_batch_idx")
    if is_cached or problem.has("qv") or problem.key.dtype != problem.dtype or problem.dtype == FP8:
        return False
    return NARROW_HEADS.holds(problem) and problem.key.has_plain_rows and problem.value.has_plain_rows


class TritonBackend(GpuBackend):
    name = "triton"
    requirements = (
        HAS_TRITON,
        # The interpreter's bfloat16 products are wrong.
        Requirement("a GPU for bfloat16", lambda p: p.dtype != torch.bfloat16 or p.scores.device.type != "cpu"),
        Requirement("float16, bfloat16 or float32", lambda p: p.dtype != torch.float64),
        Requirement("sm89 or later for FP8", lambda p: p.key.dtype != FP8 or converts_fp8(p.scores.device)),
        Requirement(
            f"head dims up to {MAX_GPU_HEAD_DIM}, or {_MAX_LATENT_DIM} for packed or cached values without dropout",
            lambda p: NARROW_HEADS.holds(p) or _is_latent(p),
        ),
        Requirement(f"128 KiB of shared memory for a float32 qv wider than {MAX_GPU_HEAD_DIM}", _has_room_for_qv),
    )

    def expected_speed(self, task: Task) -> float:
        is_interpreted = forward_of(task).scores.device.type == "cpu"
        return 0 if is_interpreted else 0.6

    def describe_forward(self, problem: Problem) -> Program:
        from compiled_attn.kernels.triton import describe, describe_serving

        if has_few_queries(problem) or not _forward_reads(problem):
            return describe_serving.decode(problem, tuning.decode_tiles(problem))
        return describe.forward(problem, tuning.config_for(problem).forward)

    def describe_backward(self, task: BackwardProblem) -> Program:
        from compiled_attn.kernels.triton import describe

        return describe.backward(task, tuning.config_for(task.forward))
