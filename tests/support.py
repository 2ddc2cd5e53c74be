"""The oracle, which is attention written out in plain PyTorch, and the rule by which results are judged."""

import contextlib
import math
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import compiled_attn
from compiled_attn.kernels.cuda.ampere import tuning as ampere_tuning
from compiled_attn.runtime.launcher import Launchers

ROOT = Path(__file__).parent.parent
NEG_INF = float("-inf")


class Backend(NamedTuple):
    kernel: str
    device: str
    dtype: torch.dtype
    is_small: bool = False  # whether Ampere's tiles are those for the smaller shared memory

    @classmethod
    def named(cls, name):
        kernel, device, dtype = name.removesuffix("-small").split("-")
        return cls(kernel, device, getattr(torch, dtype), name.endswith("-small"))

    @property
    def is_cuda_kernel(self):
        return self.kernel in ("hopper", "ampere")

    @property
    def is_emulated(self):
        return self.is_cuda_kernel and self.device == "cpu"

    @contextlib.contextmanager
    def forced(self):
        if self.kernel != "reference" and self.device == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
            pytest.skip("Triton is not interpreting")
        if self.kernel == "hopper" and not self.is_emulated and torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("needs a Hopper GPU")
        with contextlib.ExitStack() as stack:
            if self.is_emulated:
                stack.enter_context(pytest.importorskip("tests.emulator").emulated(self.kernel))
            if self.is_small or self.is_emulated:
                room = ampere_tuning.SMALL if self.is_small else ampere_tuning.LARGE
                stack.enter_context(mock.patch.object(ampere_tuning, "shared_memory_of", lambda _: room))
                Launchers.forget()
                stack.callback(Launchers.forget)
            stack.enter_context(compiled_attn.use_kernel(self.kernel))
            yield self

    def put(self, tensor, grad=False, dtype=None):
        dtype = dtype or (self.dtype if tensor.is_floating_point() else tensor.dtype)
        return tensor.to(self.device, dtype, copy=True).requires_grad_(grad)

    def randn(self, *shape, grad=True, dtype=None):
        return self.put(torch.randn(shape), grad, dtype)

    def qkv(self, queries, keys=None, lead=(2, 2), key_lead=None, dim=64, value_dim=None):
        keys, key_lead = queries if keys is None else keys, key_lead or lead
        shapes = (*lead, queries, dim), (*key_lead, keys, dim), (*key_lead, keys, value_dim or dim)
        return [self.randn(*shape) for shape in shapes]


def eager_attention(
    query, key, value, attn_mask=None, is_causal=False, scale=None, bias=None, softcap=None, alibi_slopes=None,
    sinks=None, window_left=None, window_right=None, chunk_size=None, align="top_left", dropout_scale=None,
):  # fmt: skip
    """(out, lse) in the inputs' precision. `dropout_scale` multiplies the weights."""
    if key.ndim > 2 and query.ndim > 2 and 1 < key.shape[-3] < query.shape[-3]:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    queries, keys = query.shape[-2], key.shape[-2]
    i = torch.arange(queries, device=query.device)[:, None] + (keys - queries if align == "bottom_right" else 0)
    j = torch.arange(keys, device=query.device)
    scores = query @ key.mT * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[..., None, None] * (i - j).abs()
    if bias is not None:
        scores = scores + bias
    visible = torch.ones(queries, keys, dtype=torch.bool, device=query.device)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        visible = visible & attn_mask
    elif attn_mask is not None:
        scores = scores + attn_mask
    if is_causal:
        visible = visible & (j <= i)
    if window_left is not None:
        visible = visible & (i - j <= window_left)
    if window_right is not None:
        visible = visible & (j - i <= window_right)
    if chunk_size is not None:
        visible = visible & (i // chunk_size == j // chunk_size)
    scores = scores.masked_fill(~visible, NEG_INF)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    is_empty = (scores == NEG_INF).all(-1, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    weights = scores.softmax(-1).masked_fill(is_empty, 0)[..., :keys]
    if dropout_scale is not None:
        weights = weights * dropout_scale
    return weights.to(value.dtype) @ value, scores.logsumexp(-1).masked_fill(is_empty[..., 0], NEG_INF)


def only_output(*args, **options):
    return eager_attention(*args, **options)[0]


def outputs_and_gradients(function, args, kwargs):
    """By name. The incoming gradients are the same numbers in every dtype."""
    outputs = function(*args, **kwargs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    results = {f"output {index}": output.detach() for index, output in enumerate(outputs)}
    named = {f"argument {index}": arg for index, arg in enumerate(args)} | kwargs
    leaves = {name: x for name, x in named.items() if isinstance(x, torch.Tensor) and x.requires_grad}
    if leaves and (live := [output for output in outputs if output.requires_grad]):
        random = torch.Generator().manual_seed(1)
        seeds = [(torch.randn(x.shape, generator=random) * 16).round().div(16).to(x) for x in live]
        grads = torch.autograd.grad(live, list(leaves.values()), seeds, allow_unused=True, materialize_grads=True)
        results |= {f"gradient of {name}": grad for name, grad in zip(leaves, grads, strict=True)}
    return results


def widened(value):
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.detach().double().requires_grad_(value.requires_grad)
    return value


def worst_error(got, exact):
    difference = torch.where(got == exact, 0, got.double() - exact).abs().nan_to_num(math.inf, math.inf)
    return difference.max().item() if difference.numel() else 0.0


def rounding_floor(dtype):
    """One rounding in 16 bits. In float32 it is 32, as sums of hundreds run in another order."""
    return torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 32)


def assert_as_accurate(got, eager, exact, dtype):
    """Each worst error is at most twice eager's, plus a rounding floor relative to the largest value."""
    floor = rounding_floor(dtype)
    assert got.keys() == exact.keys()
    for name, truth in exact.items():
        assert got[name].shape == truth.shape, name
        largest = worst_error(truth.nan_to_num(0, 0, 0), torch.zeros_like(truth))
        error, allowed = worst_error(got[name], truth), 2 * worst_error(eager[name], truth) + floor * largest
        assert math.isfinite(allowed), f"{name}: eager itself is not finite"
        assert error <= allowed, f"{name} is off by {error:.3g}; {allowed:.3g} is allowed"


def evaluations(function, oracle, *args, **kwargs):
    """Outputs and gradients of `function`, of `oracle`, and of that in float64."""
    exact = outputs_and_gradients(oracle, [*map(widened, args)], {name: widened(x) for name, x in kwargs.items()})
    return *(outputs_and_gradients(f, args, kwargs) for f in (function, oracle)), exact


def assert_matches(function, oracle, *args, **kwargs):
    assert_as_accurate(*evaluations(function, oracle, *args, **kwargs), args[0].dtype)


def assert_flash_matches(*args, **options):
    assert_matches(compiled_attn.flash_with_lse, eager_attention, *args, **options)


def run_python(*args, **environment):
    """Runs Python in a new process, without the tests' settings, and returns what it printed."""
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("COMPILED_ATTN", "TRITON_I"))
    }
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    result = subprocess.run(
        [sys.executable, *map(str, args)],
        env=inherited | {"PYTHONPATH": path} | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def count_fused(function):
    """How many times calling `function` runs our forward op."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return sum(event.name == "compiled_attn::attention_forward" for event in profile.events())
