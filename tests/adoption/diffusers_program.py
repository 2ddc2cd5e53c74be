"""A program that asks diffusers for flash-attn. Its argument is the device. It does not import compiled_attn."""

import copy
import sys
from unittest import mock

import diffusers
import torch
from diffusers.models import attention_dispatch

DEVICE = sys.argv[1]
DTYPE = torch.float32 if DEVICE == "cpu" else torch.bfloat16


def step(model, has_backward):
    torch.manual_seed(1)
    image, text, pooled = (torch.randn(2, *x).to(DEVICE, DTYPE).to(model.dtype) for x in ((16, 4), (5, 8), (8,)))
    places = torch.arange(63.0, device=DEVICE).view(21, 3)
    with torch.set_grad_enabled(has_backward):
        out = model(image, text, pooled, torch.ones(2, device=DEVICE), places[:16], places[16:]).sample.double()
    grads = torch.autograd.grad(out.sin().sum(), list(model.parameters())) if has_backward else ()
    return out.detach(), *([torch.cat([x.flatten() for x in grads]).double()] if grads else ())


def assert_as_accurate(got, native, exact):
    for ours, theirs, truth in zip(got, native, exact, strict=False):
        assert (ours - truth).norm() <= 2 * (theirs - truth).norm() + 1e-5 * truth.norm()


torch.manual_seed(0)
sizes = {"attention_head_dim": 32, "num_attention_heads": 2, "joint_attention_dim": 8, "pooled_projection_dim": 8}
model = diffusers.FluxTransformer2DModel(
    in_channels=4, num_layers=1, num_single_layers=1, axes_dims_rope=(8, 12, 12), **sizes
).to(DEVICE, DTYPE)
native, exact = step(model, True), step(copy.deepcopy(model).float(), True)
if DEVICE == "cpu":  # diffusers wraps FlashAttention-3 in an op for GPUs alone, which has no backward
    attention_dispatch._wrapped_flash_attn_3.register_kernel("cpu", attention_dispatch._wrapped_flash_attn_3._init_fn)
ours = sys.modules["compiled_attn.flash_attn"]
for backend in ("flash", "flash_varlen", "_flash_3", "_flash_varlen_3"):
    model.set_attention_backend(backend)
    name = "flash" if backend == "flash" else "flash_varlen"
    with mock.patch.object(ours, name, wraps=getattr(ours, name)) as spy:
        assert_as_accurate(step(model, backend != "_flash_3"), native, exact)
    assert spy.call_count == 2
    print("passed", backend)


class ContextParallel(torch.autograd.Function):
    """One rank's part, which goes through flash-attn's private functions."""

    forward = staticmethod(attention_dispatch._flash_attention_forward_op)
    backward = staticmethod(attention_dispatch._flash_attention_backward_op)


def results(attend, inputs):
    inputs = inputs.detach().requires_grad_()
    out = attend(*inputs)
    return out.double(), torch.autograd.grad(out.sin().sum(), inputs)[0].double()


def written_out(q, k, v):
    return torch.einsum("bhij,bjhd->bihd", (torch.einsum("bihd,bjhd->bhij", q, k) / 32**0.5).softmax(-1), v)


x = torch.randn(3, 2, 21, 2, 32).to(DEVICE, DTYPE)
assert_as_accurate(results(ContextParallel.apply, x), results(written_out, x), results(written_out, x.double()))
print("passed the private functions")
