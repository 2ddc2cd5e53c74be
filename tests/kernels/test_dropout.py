"""Dropout's mask is one function of the seed and the position, in every kernel and in both directions."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import compiled_attn
from compiled_attn import flash
from tests.support import Backend, assert_matches, eager_attention

P = 0.25


def reference_mask(lead, queries, keys, device, seed=7):
    """With the identity for values, the output shows which weights were kept."""
    query, key = torch.zeros(*lead, queries, 1, device=device), torch.zeros(*lead, keys, 1, device=device)
    torch.manual_seed(seed)
    with compiled_attn.use_kernel("reference"):
        return flash(query, key, torch.eye(keys, device=device), dropout_p=P) != 0


@pytest.mark.parametrize("options", [{}, {"is_causal": True, "softcap": 3.0}])
def test_every_kernel_draws_the_same_mask_forward_and_backward(backend, options):
    keep = reference_mask((2, 2), 150, 270, backend.device)

    def dropped(query, key, value, bias):
        torch.manual_seed(7)
        return compiled_attn.flash_with_lse(query, key, value, dropout_p=P, bias=bias, **options)

    def oracle(query, key, value, bias):
        return eager_attention(query, key, value, bias=bias, dropout_scale=keep.to(query) / (1 - P), **options)

    assert_matches(dropped, oracle, *backend.qkv(150, 270, key_lead=(2, 1)), backend.randn(150, 270))


def test_draws_are_independent():
    keep = reference_mask((2, 2), 256, 256, "cpu").float()
    assert keep.mean().item() == pytest.approx(1 - P, abs=0.004)
    noise = (keep - keep.mean()) / keep.std()
    for dim, shift in [(0, 1), (1, 1), *((dim, shift) for dim in (2, 3) for shift in (1, 2, 8, 9, 16))]:
        assert abs((noise * noise.roll(shift, dim)).mean()) < 0.012, (dim, shift)


def test_follows_the_manual_seed():
    first, again, other = (reference_mask((1,), 32, 32, "cpu", seed) for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_a_probability_of_zero_draws_nothing():
    inputs, state = torch.ones(3, 1, 4, 8), torch.get_rng_state()
    flash(*inputs, dropout_p=0.0)
    assert torch.equal(state, torch.get_rng_state())


def test_a_probability_of_one_gives_zeros(backend):
    inputs = backend.qkv(20)
    out = flash(*inputs, dropout_p=1.0)
    assert not any(x.any() for x in (out, *torch.autograd.grad(out.sum(), inputs)))


def assert_backward_has_the_mask(out, value):
    """The output is linear in the values, so sum(dO * out) is sum(dV * v), but only under the same mask."""
    grad = out.detach().clone()
    (grad_value,) = torch.autograd.grad(out, value, grad)
    assert (grad_value.double() * value).sum().item() == pytest.approx(grad.double().square().sum().item(), rel=0.01)


def test_checkpointing_replays_the_mask(backend):
    query, key, value = backend.qkv(64)
    assert_backward_has_the_mask(checkpoint(flash, query, key, value, None, 0.5, use_reentrant=False), value)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["triton-cuda-bfloat16", "hopper-cuda-bfloat16", "ampere-cuda-bfloat16"])
def test_the_counter_does_not_wrap_between_heads(name):
    with Backend.named(name).forced() as backend:
        query, key, value = (x.detach().repeat(2, 1, 1).requires_grad_() for x in backend.qkv(65536, lead=(1,)))
        out = flash(query, key, value, dropout_p=0.5)
    assert (out[0] != out[1]).any(-1).all()
    assert_backward_has_the_mask(out, value)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["triton-cuda-bfloat16", "hopper-cuda-bfloat16", "ampere-cuda-bfloat16"])
def test_cuda_graphs_draw_a_new_mask_at_each_replay(name):
    torch.compiler.reset()
    compiled = torch.compile(lambda q, k, v: flash(q, k, v, dropout_p=0.5, is_causal=True), mode="reduce-overhead")
    outputs = []
    with Backend.named(name).forced() as backend:
        query, key, value = backend.qkv(256)
        for _ in range(7):
            torch.compiler.cudagraph_mark_step_begin()
            out = compiled(query, key, value)
            outputs.append(out.detach().float().flatten())
            assert_backward_has_the_mask(out, value)
    assert len(torch.stack(outputs).unique(dim=0)) == len(outputs)
