"""When a kernel does not compile, the next one runs."""

from unittest import mock

import pytest
import torch

from compiled_attn import flash, flash_kvcache, use_kernel
from compiled_attn.kernels import dispatch
from compiled_attn.kernels.cuda.kernel import CudaKernel
from compiled_attn.kernels.steps import run
from compiled_attn.kernels.triton_common.kernel import TritonKernel
from compiled_attn.problem.device import Device
from compiled_attn.runtime import fallback
from compiled_attn.runtime.launcher import Launchers
from tests.ops.ragged import ints
from tests.support import Backend, assert_flash_matches


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(fallback, "_warned_about", set())
    Launchers.forget()
    yield
    Launchers.forget()


def refuse(*args):
    raise fallback.CompileError("no such chip")


def test_a_failure_is_compiled_once():
    compiler = mock.Mock(side_effect=OSError("no such chip"))
    compile_kernel = fallback.compiled_once(compiler)
    for _ in range(2):
        with pytest.raises(fallback.CompileError, match="no such chip"):
            compile_kernel("job")
    assert compiler.call_count == 1


def test_the_reference_follows_triton(monkeypatch):
    for module in (dispatch, run):
        monkeypatch.setattr(module, "describe_device", lambda _: Device("cuda", -1, "sm110", 20, 232448, 1 << 20))
    monkeypatch.setattr(TritonKernel, "bind", refuse)
    inputs, cache = Backend("", "cpu", torch.float32).qkv(40), torch.zeros(2, 2, 8, 64)
    new = inputs[0].detach()[:, :, :1]
    with pytest.warns(UserWarning, match="slower reference kernel, since the triton .* no such chip") as caught:
        assert_flash_matches(*inputs, torch.rand(40, 40) > 0.5)
        torch.testing.assert_close(flash_kvcache(new, cache, cache, 0, key=new, value=new), new)
    assert len(caught) == 1
    with use_kernel("triton"), pytest.raises(RuntimeError, match="no such chip"):
        flash(*inputs)


@pytest.mark.gpu
def test_triton_follows_hopper(monkeypatch):
    with Backend.named("hopper-cuda-bfloat16").forced() as hopper:
        monkeypatch.setattr(CudaKernel, "bind", refuse)
    with pytest.warns(UserWarning, match="slower triton kernel, since the hopper") as caught:
        assert_flash_matches(*hopper.qkv(200), is_causal=True)
        query, cache = hopper.randn(2, 2, 1, 64, grad=False), hopper.put(torch.ones(2, 2, 300, 64))
        torch.testing.assert_close(flash_kvcache(query, cache, cache, ints(hopper, [9, 300])), cache[:, :, :1])
    assert sum("compiled_attn" in str(each.message) for each in caught) == 1
