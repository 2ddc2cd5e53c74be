"""Calls of torch's attention before and after `install()`, which lasts for the process. A test runs this file."""

import sys

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import compiled_attn
from tests.support import outputs_and_gradients

DEVICE = sys.argv[1]
DTYPE, TOLERANCE = (torch.bfloat16, 0.04) if DEVICE == "cuda" else (torch.float32, 1e-4)
LENGTH = 200


def randn(*shape):
    return torch.randn(shape, device=DEVICE, dtype=DTYPE, requires_grad=True)


def run(function, *args):
    """Its results, and whether our forward ran."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results = outputs_and_gradients(function, args, {})
    return results, any(event.name == "compiled_attn::attention_forward" for event in profile.events())


def inside(context, function=sdpa):
    def call(*args):
        with context():
            return function(*args)

    return call


def with_a_refilled_mask(*args):
    out = sdpa(*args, mask := keep.clone())
    mask.fill_(True)
    return out


def jagged(*args):
    offsets = torch.tensor([0, 50, LENGTH], device=DEVICE)
    nested = (torch.nested.nested_tensor_from_jagged(x[0].transpose(0, 1).contiguous(), offsets) for x in args)
    return sdpa(*(x.transpose(1, 2) for x in nested)).values()


torch.manual_seed(0)
inputs = [randn(2, LENGTH, 4, 64).transpose(1, 2) for _ in range(3)]
keep = torch.rand(2, 1, LENGTH, LENGTH, device=DEVICE) > 0.5
bias = randn(4, LENGTH, LENGTH).detach()
module = torch.nn.MultiheadAttention(64, 1, batch_first=True, device=DEVICE, dtype=DTYPE)
# And whether each is ours to take. None leaves it open.
CALLS = {
    "plain": (sdpa, True),
    "causal": (lambda q, k, v: sdpa(q[:, :, 50:], k, v, is_causal=True, scale=0.1), True),
    "masked": (lambda q, k, v: sdpa(q, k, v, keep), True),
    "a refilled mask": (with_a_refilled_mask, True),
    "expanded queries": (lambda q, k, v: sdpa(q[:, :1].expand(-1, 4, -1, -1), k, v), False),
    "biased": (lambda q, k, v: sdpa(q, k, v, bias[None]), True),
    "grouped": (lambda q, k, v: sdpa(q, k[:, :2], v[:, :2], enable_gqa=True), True),
    "inference mode": (inside(torch.inference_mode), True),
    "checkpointed": (lambda *args: checkpoint(sdpa, *args, use_reentrant=False), True),
    "preferred backends": (inside(lambda: sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])), True),
    "one backend": (inside(lambda: sdpa_kernel(SDPBackend.MATH)), False),
    "disabled": (inside(compiled_attn.disable), False),
    "a CausalBias": (lambda q, k, v: sdpa(q[:, :, 50:], k, v, causal_lower_right(LENGTH - 50, LENGTH)), None),
    "a module": (lambda q, k, v: module(q[:, 0], k[:, 0], v[:, 0], need_weights=False)[0], None),
    "contiguous": (lambda *args: sdpa(*(x.contiguous() for x in args), keep), None),
    "jagged": (jagged, None),
    "vmap": (torch.vmap(sdpa), False),
    "compiled without the pass": (torch.compile(lambda *args: sdpa(*args), backend="aot_eager"), False),
}
before = {name: run(call, *inputs) for name, (call, _) in CALLS.items()}
compiled_attn.install()
torch.compiler.reset()
for name, (call, is_ours) in CALLS.items():
    (want, was_ours), (got, ran_ours) = before[name], run(call, *inputs)
    assert not was_ours and is_ours in (None, ran_ours), name
    torch.testing.assert_close(got, want, atol=TOLERANCE, rtol=TOLERANCE, msg=lambda text: f"{name}: {text}")  # noqa: B023
    assert got["output 0"].stride() == want["output 0"].stride(), name

query, key, value = inputs
for wrong in ((query, key[:, :2], value[:, :2]), (query, key, value.double()), (query, key, value, keep[..., 1:])):
    with pytest.raises(RuntimeError):
        sdpa(*wrong)

# Packed, the batch is two sequences.
starts = torch.tensor([0, LENGTH, 2 * LENGTH], dtype=torch.int32, device=DEVICE)


def packed(*args):
    rows = (x.transpose(1, 2).flatten(0, 1) for x in args)
    out, lse = varlen_attn(*rows, starts, starts, LENGTH, LENGTH, window_size=(20, 0), return_aux=AuxRequest(lse=True))
    assert lse.shape == (4, 2 * LENGTH)
    return out.unflatten(0, (2, LENGTH)).transpose(1, 2)


window = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=DEVICE).tril().triu(-20)
(got, ran_ours), (want, _) = (
    run(packed, *inputs),
    run(inside(compiled_attn.disable, lambda *x: sdpa(*x, window)), *inputs),
)
assert ran_ours
torch.testing.assert_close(got, want, atol=TOLERANCE, rtol=TOLERANCE)
