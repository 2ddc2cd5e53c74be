"""`python -m compiled_attn` alone: versions, the device, the kernels that will run and a self-test."""

from __future__ import annotations

import functools
import os
import platform
import traceback
from collections.abc import Callable

import torch
from torch import Tensor

import compiled_attn
from compiled_attn.adoption.distributions import FLASH_ATTN_2, FLASH_ATTN_3
from compiled_attn.diagnostics.accuracy import check_accuracy
from compiled_attn.diagnostics.machine import SMALL_SHAPE, defaults_first, device_name, installed_version, plain_problem
from compiled_attn.kernels.plan import plan
from compiled_attn.runtime.cache import cache_directory

_PACKAGES = ("compiled-attn", "torch", "triton", "cuda-bindings", "transformers")


def report() -> int:
    """Gives the exit status."""
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    _show("Python", f"{platform.python_version()} on {platform.platform()}")
    for package in _PACKAGES:
        _show(package, installed_version(package))
    for stand_in in (FLASH_ATTN_2, FLASH_ATTN_3):
        ours = f"after install(), compiled_attn's own kernels stand in for it, as version {stand_in.version}"
        _show(stand_in.name, f"{installed_version(stand_in.name)}; {ours}")
    _show("device", device_name(device))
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


def _show(name: str, value: object) -> None:
    print(f"{name:15} {value}", flush=True)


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
    visible = torch.ones(SMALL_SHAPE[-2], SMALL_SHAPE[-2], dtype=torch.bool, device=device).tril()
    inputs = torch.randn(3, *SMALL_SHAPE, dtype=dtype, device=device).unbind()
    return check_accuracy(functools.partial(compiled_attn.flash, is_causal=True), inputs, visible)


def _recognise(dtype: torch.dtype, device: torch.device) -> str:
    (site,) = compiled_attn.explain(_attention, *torch.randn(3, 8, 1024, 64, dtype=dtype, device=device))
    if not site.fused:
        raise AssertionError(site.reason)
    return f"{site.score} where {site.mask}"
