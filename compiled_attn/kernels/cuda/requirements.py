"""What every CUDA back end needs. This file imports neither NVRTC nor Triton, since they may be missing."""

from __future__ import annotations

from collections.abc import Callable

from compiled_attn.kernels.backend import ALIGNED_ROWS, Requirement
from compiled_attn.kernels.triton_common.support import HAS_TRITON
from compiled_attn.problem.device import Device, is_installed
from compiled_attn.problem.records import Problem

# The kernel for decoding reads the keys again for every so many rows.
DECODE_ROWS = 16

COMMON_REQUIREMENTS = (
    Requirement("the cuda-bindings package", lambda p: is_installed("cuda.bindings")),
    HAS_TRITON,
    Requirement("float16, bfloat16 or FP8", lambda p: p.dtype.itemsize <= 2),
    Requirement(
        "head dims that are multiples of 8, or of 16 in eight bits",
        lambda p: p.head_dim * p.key.dtype.itemsize % 16 == p.value_dim * p.key.dtype.itemsize % 16 == 0,
    ),
    ALIGNED_ROWS,
)


def working_nvrtc(architecture_of: Callable[[Device], str]) -> Requirement:
    """It compiles, and may warn, so it goes last."""

    def holds(problem: Problem) -> bool:
        from compiled_attn.kernels.cuda.compiler import has_nvrtc

        return has_nvrtc(architecture_of(problem.scores.device))

    return Requirement("a working NVRTC", holds)
