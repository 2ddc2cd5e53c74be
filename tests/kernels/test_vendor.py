"""The `torch` back end. On a CPU it runs torch's kernel for CPUs."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from compiled_attn import flash
from compiled_attn.kernels.plan import plan
from compiled_attn.kernels.vendor.attention import _kernel_for
from compiled_attn.torch_internals import attention
from tests.kernels.compile_for_gpu import problem_for
from tests.support import Backend, assert_flash_matches, assert_matches, only_output

ON_GPU = [pytest.param(("cuda", x), marks=pytest.mark.gpu) for x in ("CUDNN_ATTENTION", "FLASH_ATTENTION")]


@pytest.fixture(params=[("cpu", "FLASH_ATTENTION"), *ON_GPU], ids="-".join)
def backend(request):
    device, preferred = request.param
    order = [getattr(SDPBackend, preferred), SDPBackend.MATH]
    with Backend.named(f"torch-{device}-float16").forced() as chosen, sdpa_kernel(order, set_priority=True):
        yield chosen


@pytest.mark.parametrize(
    ("queries", "lead", "key_lead", "options"),
    [
        (70, (2, 4), (2, 2), {"scale": 0.3}),
        (90, (2, 4), (1, 4), {"is_causal": True}),
        (90, (3,), (1,), {"is_causal": True, "window_left": 89}),
        (1, (1, 2), (1, 2), {"is_causal": True, "align": "bottom_right"}),
    ],
    ids=str,
)
def test_plain_and_causal(backend, queries, lead, key_lead, options):
    assert_matches(flash, only_output, *backend.qkv(queries, 90, lead, key_lead), **options)


def test_each_layout_of_the_incoming_gradient(backend):
    inputs, grad = backend.qkv(90), backend.randn(2, 1, 90, 64, grad=False).expand(-1, 2, -1, -1)
    out, layouts = flash(*inputs), (grad.contiguous(), grad, grad.transpose(1, 2).contiguous().transpose(1, 2))
    first, *others = (torch.autograd.grad(out, inputs, each, retain_graph=True) for each in layouts)
    for other in others:
        torch.testing.assert_close(other, first)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("preferred", "kernel"),
    [("CUDNN_ATTENTION", attention.CUDNN), ("FLASH_ATTENTION", attention.FLASH)],
    ids=["cudnn", "flash"],
)
def test_it_follows_sdpas_preference(preferred, kernel):
    with sdpa_kernel([getattr(SDPBackend, preferred), SDPBackend.MATH], set_priority=True):
        assert _kernel_for(Backend.named("torch-cuda-float16").qkv(90), False) is kernel


def test_another_kernel_takes_the_gradient_of_the_log_sum_exp(backend):
    assert_flash_matches(*backend.qkv(70), is_causal=True)


@pytest.mark.parametrize("heads_inner", [False, True])
def test_results_are_laid_out_as_the_ops_promise(backend, heads_inner):
    inputs = [x.detach().transpose(1, 2).contiguous().transpose(1, 2) if heads_inner else x for x in backend.qkv(40)]
    out = flash(*(x.requires_grad_() for x in inputs))
    assert {x.stride() for x in (out, *torch.autograd.grad(out, inputs, out))} == {inputs[0].stride()}


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True},
        {"window_left": 30},
        {"window_right": 5},
        {"softcap": 5.0},
        {"dropout_p": 0.1},
        {"scale": -1.0},
    ],
    ids=str,
)
def test_anything_else_is_refused(backend, options):
    with pytest.raises(RuntimeError, match="the torch kernel needs plain or square causal attention"):
        flash(*backend.qkv(40, 50), **options)


@pytest.mark.parametrize("kernel", [attention.FLASH, attention.CUDNN], ids=["flash", "cudnn"])
def test_the_calls_for_gpus_fit_torchs_schemas(kernel):
    inputs = [torch.empty(2, 4, length, 64, dtype=torch.float16, device="meta") for length in (30, 50, 50)]
    out, lse = kernel.forward(inputs, False, 0.1)
    grads = kernel.backward([out, *inputs, out], lse.view(2, 4, 30), False, 0.1)
    assert [x.shape for x in grads] == [x.shape for x in inputs]


@pytest.mark.parametrize(
    ("arch", "case", "kernel"),
    [
        *((arch, "causal", "torch") for arch in ("sm100", "gfx942")),
        *((arch, "causal", "ampere") for arch in ("sm80", "sm86", "sm89", "sm120")),
        ("sm100", "causal+mask", "triton"),
        ("sm100", "causal+invariant", "triton"),
        ("sm90", "causal", "hopper"),
    ],
)
def test_it_is_the_default_only_where_we_have_no_cuda_kernel(arch, case, kernel):
    assert plan(problem_for(case, arch, torch.bfloat16, [128])).name == kernel
