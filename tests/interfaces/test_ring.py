"""The ring's arithmetic on every kernel, with simulated ranks. test_distributed.py has real ones."""

import itertools

import pytest
import torch

from compiled_attn import flash
from compiled_attn.distributed.blocks import Blocks
from tests.interfaces.simulated_ring import SimulatedRing
from tests.support import Backend, assert_matches, eager_attention, outputs_and_gradients

pytestmark = pytest.mark.interpreted_once

CPU = Backend("reference", "cpu", torch.float32)
LEARNED = ("sinks", "attn_mask", "bias", "alibi_slopes")  # in the order of the ring's gradients


def through_ring(ranks, **settings):
    class Attend(torch.autograd.Function):
        @staticmethod
        def forward(ctx, options, query, key, value, *learned):
            ctx.ring = SimulatedRing(ranks, query, key, value, **settings, **options)
            ctx.shapes = [x if x is None else x.shape for x in learned]
            return ctx.ring.gather(ctx.ring.forward())

        @staticmethod
        def backward(ctx, grad):
            grads = ctx.ring.backward(ctx.ring.shard(grad))
            sums = [
                None if x[0] is None else sum(x).view(shape) for x, shape in zip(grads[3:], ctx.shapes, strict=True)
            ]
            return None, *map(ctx.ring.gather, grads[:3]), *sums

    def attend(*inputs, **options):
        return Attend.apply(options, *inputs, *map(options.get, LEARNED))

    return attend


def oracle(*inputs, **options):
    return eager_attention(*inputs, **options)[0]


@pytest.mark.parametrize("is_causal", [False, True])
def test_on_every_kernel(backend, is_causal):
    ranks, length = (8, 16 * 150) if backend.device == "cuda" else (2, 4 * 20)
    inputs = backend.qkv(length, lead=(1, 2), key_lead=(1, 1))
    assert_matches(through_ring(ranks), oracle, *inputs, is_causal=is_causal, sinks=backend.randn(2))


OPTIONS = {
    "window": lambda b: {"window_left": 13, "window_right": 4, "softcap": 3.0},
    "chunks": lambda b: {"chunk_size": 11, "is_causal": True, "align": "bottom_right"},
    "alibi": lambda b: {"alibi_slopes": b.put(torch.rand(4) / 8, grad=True), "is_causal": True},
    "bias": lambda b: {"bias": b.randn(4, 48, 96), "attn_mask": b.put(torch.rand(2, 1, 1, 96) > 0.7)},
    "no key": lambda b: {"attn_mask": b.put(torch.arange(48)[:, None] % 3 > 0), "sinks": b.randn(4)},
}


@pytest.mark.parametrize("balanced", [True, False])
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize(
    "backend", ["reference-cpu-float32", pytest.param("hopper-cuda-bfloat16", marks=pytest.mark.gpu)], indirect=True
)
def test_options_see_whole_positions(backend, name, balanced):
    inputs = backend.qkv(48, 96, lead=(2, 4), key_lead=(2, 2))
    assert_matches(through_ring(6, balanced=balanced), oracle, *inputs, **OPTIONS[name](backend))


def test_queries_before_the_first_key():
    assert_matches(through_ring(2), oracle, *CPU.qkv(32, 8), is_causal=True, align="bottom_right")


def test_a_row_that_is_all_fill_has_eagers_gradients():
    mask = torch.zeros(24, 24).masked_fill(torch.arange(24)[:, None] < 9, -1e9)
    inputs, options = CPU.qkv(24), {"attn_mask": mask, "is_causal": True}
    torch.testing.assert_close(*(outputs_and_gradients(f, inputs, options) for f in (through_ring(3), oracle)))


def test_dropout_draws_anew_in_each_block_and_alike_in_the_backward():
    q, k = torch.zeros(2, 1, 1, 64, 8)
    value = torch.eye(64)[None, None].requires_grad_()
    weights = through_ring(2)(q, k, value, dropout_p=0.5, window_left=64, alibi_slopes=torch.zeros(1))[0, 0]
    blocks = weights.detach().view(4, 16, 4, 16).transpose(1, 2).flatten(0, 1)
    assert len(blocks.unique(dim=0)) == 16 and (weights == 0).float().mean() == pytest.approx(0.5, abs=0.05)
    grad = torch.randn(64, 64)
    torch.testing.assert_close(torch.autograd.grad(weights, value, grad)[0][0, 0], weights.T @ grad)


def test_a_causal_mask_leaves_every_rank_and_step_the_same_work():
    ring = SimulatedRing(4, *CPU.qkv(64), is_causal=True)
    for place, inputs in zip(ring.places, ring.inputs, strict=True):
        for source in range(4):
            (block,) = Blocks(place, inputs).against(source, inputs.key, inputs.value)
            assert block.queries.length * block.keys.length == 16 * 16 // (1 if source == place.rank else 2)


def test_every_band_survives_the_joining_of_blocks():
    inputs = [x.detach() for x in CPU.qkv(12, 18, lead=(1, 1), dim=4)]
    for left, right, align in itertools.product(range(0, 18, 2), (0, 1, 4, 7, None), ("top_left", "bottom_right")):
        options = {"window_left": left, "window_right": right, "align": align}
        ring = SimulatedRing(3, *inputs, **options)
        torch.testing.assert_close(ring.gather(ring.forward()), oracle(*inputs, **options))


def test_one_rank_is_flash():
    inputs = CPU.qkv(20)
    torch.testing.assert_close(through_ring(1)(*inputs, is_causal=True), flash(*inputs, is_causal=True))
