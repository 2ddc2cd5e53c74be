"""`python -m compiled_attn` alone: versions, the device, the kernels that will run and a self-test."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import platform
import traceback
from collections.abc import Callable

import torch
from torch import Tensor

import compiled_attn
from compiled_attn.adoption.distributions import FLASH_ATTN_2, FLASH_ATTN_3, StandIn
from compiled_attn.diagnostics.accuracy import check_accuracy
from compiled_attn.kernels.backend import Backend
from compiled_attn.kernels.plan import BACKENDS, defaults_on, plan
from compiled_attn.problem.call import Call
from compiled_attn.problem.device import describe_device
from compiled_attn.problem.pose import problem_of
from compiled_attn.problem.records import Problem
from compiled_attn.runtime.cache import cache_directory
from compiled_attn.variant.expression import SCORE
from compiled_attn.variant.variant import Variant

_PACKAGES = ("compiled-attn", "torch", "triton", "cuda-bindings", "transformers")
_SHAPE = (2, 2, 200, 64)


def report() -> int:
    """Gives the exit status."""
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    _show("Python", f"{platform.python_version()} on {platform.platform()}")
    for package in _PACKAGES:
        _show(package, _version(package))
    for stand_in in (FLASH_ATTN_2, FLASH_ATTN_3):
        ours = f"after install(), compiled_attn's own kernels stand in for it, as version {stand_in.version}"
        _show(stand_in.name, f"{_version(stand_in.name)}; {ours}")
    _show("device", _describe(device))
    _show("cache", cache_directory())
    for name in sorted(name for name in os.environ if name.startswith("COMPILED_ATTN_")):
        _show(name, os.environ[name])

    print()
    for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
        _show(str(dtype), f"runs on {plan(plain_problem(dtype, device)).name}")

    print()
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    passes = [_check("fusion", lambda: _recognise(dtype, device))]
    for kernel, backend in defaults_first(device).items():
        if reason := backend.refusal(plain_problem(dtype, device)):
            _show(kernel, f"not tested: {reason}")
            continue
        with compiled_attn.use_kernel(kernel):  # type: ignore[arg-type]
            passes.append(_check(kernel, lambda: _compare_with_float64(dtype, device)))
    return int(not all(passes))


def defaults_first(device: torch.device) -> dict[str, Backend]:
    """After a kernel has crashed a GPU, every later one fails too."""
    return {each.name: each for each in defaults_on(describe_device(device))} | BACKENDS


def describe_machine(device: torch.device) -> str:
    return ", ".join([_describe(device), *(f"{package} {_version(package)}" for package in _PACKAGES[:3])])


def _show(name: str, value: object) -> None:
    print(f"{name:15} {value}", flush=True)


def _version(package: str) -> str:
    found = importlib.metadata.distributions(name=package)
    return next((each.version for each in found if not isinstance(each, StandIn)), "not installed")


def _describe(device: torch.device) -> str:
    if device.type != "cuda":
        return f"{platform.machine()} CPU"
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return f"{torch.cuda.get_device_name(device)} ({describe_device(device).arch}), {toolkit}"


def plain_problem(dtype: torch.dtype, device: torch.device) -> Problem:
    tensor = torch.empty(_SHAPE, dtype=dtype, device=device)
    return problem_of(Call(tensor, tensor, tensor, variant=Variant.of(SCORE).text))


def _check(name: str, test: Callable[[], str]) -> bool:
    try:
        _show(name, f"ok: {test()}")
    except Exception:
        _show(name, f"FAILED\n{traceback.format_exc()}")
        return False
    return True


def _attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    i = torch.arange(query.shape[-2], device=query.device)
    return (query @ key.mT / 8).masked_fill(i[:, None] < i, -torch.inf).softmax(-1) @ value


def _compare_with_float64(dtype: torch.dtype, device: torch.device) -> str:
    visible = torch.ones(_SHAPE[-2], _SHAPE[-2], dtype=torch.bool, device=device).tril()
    inputs = torch.randn(3, *_SHAPE, dtype=dtype, device=device).unbind()
    return check_accuracy(functools.partial(compiled_attn.flash, is_causal=True), inputs, visible)


def _recognise(dtype: torch.dtype, device: torch.device) -> str:
    (site,) = compiled_attn.explain(_attention, *torch.randn(3, 8, 1024, 64, dtype=dtype, device=device))
    if not site.fused:
        raise AssertionError(site.reason)
    return f"{site.score} where {site.mask}"
