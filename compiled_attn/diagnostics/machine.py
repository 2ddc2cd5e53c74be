"""What the report and the benchmark both ask about this machine: its packages, its device and its back ends."""

from __future__ import annotations

import importlib.metadata
import platform

import torch

from compiled_attn.adoption.distributions import StandIn
from compiled_attn.kernels.backend import Backend
from compiled_attn.kernels.plan import BACKENDS, defaults_on
from compiled_attn.problem.call import Call
from compiled_attn.problem.device import describe_device
from compiled_attn.problem.pose import problem_of
from compiled_attn.problem.records import Problem
from compiled_attn.variant.expression import SCORE
from compiled_attn.variant.variant import Variant

SMALL_SHAPE = (2, 2, 200, 64)


def installed_version(package: str) -> str:
    """Of the real package, even after `install()`."""
    found = importlib.metadata.distributions(name=package)
    return next((each.version for each in found if not isinstance(each, StandIn)), "not installed")


def device_name(device: torch.device) -> str:
    if device.type != "cuda":
        return f"{platform.machine()} CPU"
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return f"{torch.cuda.get_device_name(device)} ({describe_device(device).arch}), {toolkit}"


def plain_problem(dtype: torch.dtype, device: torch.device) -> Problem:
    tensor = torch.empty(SMALL_SHAPE, dtype=dtype, device=device)
    return problem_of(Call(tensor, tensor, tensor, variant=Variant.of(SCORE).text))


def defaults_first(device: torch.device) -> dict[str, Backend]:
    """After a kernel has crashed a GPU, every later one fails too."""
    return {each.name: each for each in defaults_on(describe_device(device))} | BACKENDS
