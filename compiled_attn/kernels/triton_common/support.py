"""Where Triton runs. This file does not import it, since it may be missing."""

from __future__ import annotations

import os

from compiled_attn.kernels.backend import Requirement
from compiled_attn.problem.device import Device, is_installed
from compiled_attn.problem.layout import FP8


def runs_triton(device: Device) -> bool:
    is_interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    return (device.is_nvidia_from(80) or device.arch.startswith("gfx") or is_interpreted) and is_installed("triton")


HAS_TRITON = Requirement("Triton and a GPU that it supports", lambda p: runs_triton(p.scores.device))


def converts_fp8(device: Device) -> bool:
    return not device.is_nvidia or device.is_nvidia_from(89)


CONVERTS_FP8 = Requirement("sm89 or later for FP8", lambda p: p.key.dtype != FP8 or converts_fp8(p.scores.device))
