"""The ring's arithmetic on every kernel, with simulated ranks. test_distributed.py has real ones."""

import functools
import itertools
import random
from unittest import mock

import pytest
import torch

from compiled_attn import flash
from compiled_attn.distributed.blocks import Blocks
from compiled_attn.distributed.chunks import Chunk
from compiled_attn.distributed.documents import read_documents, without_padding
from compiled_attn.distributed.route import route_of
from compiled_attn.distributed.sums import add_results, rows_of
from compiled_attn.ops import core
from compiled_attn.ops.public import composite
from tests.interfaces.simulated_ring import SimulatedRing
from tests.support import NEG_INF, Backend, assert_matches, eager_attention, outputs_and_gradients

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
                None if x[0] is None else sum(x).view(shape) for x, shape in zip(grads[3:7], ctx.shapes, strict=True)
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
        for step in range(4):
            (block,) = Blocks(place, inputs, None).at(step, inputs.key, inputs.value)
            assert block.queries.length * block.keys.length == 16 * 16 // (2 if step else 1)


def test_every_band_survives_the_joining_of_blocks():
    inputs = CPU.qkv(12, 18, lead=(1, 1), dim=4)
    for left, right, align in itertools.product(range(0, 18, 2), (0, 1, 4, 7, None), ("top_left", "bottom_right")):
        options = {"window_left": left, "window_right": right, "align": align}
        torch.testing.assert_close(*(outputs_and_gradients(f, inputs, options) for f in (through_ring(3), oracle)))


@pytest.mark.parametrize(
    ("options", "sent_rows"),
    [
        ({"balanced": False, "window_left": 5}, [[5], [5], [5], [0]]),
        ({"window_left": 5}, [[5, 5, 5], [10, 0, 5], [10, 5, 0], [5, 5, 5]]),
        ({"balanced": False, "cu_seqlens": torch.tensor([0, 13, 20, 32, 40])}, [[3], [0], [0], [0]]),
    ],
)
def test_keys_go_only_as_far_as_they_are_seen(options, sent_rows):
    ring = SimulatedRing(4, *CPU.qkv(64), is_causal=True, **options)
    ring.forward()
    assert [place.sent_rows for place in ring.places] == sent_rows


def mask_of(starts, length):
    documents = torch.searchsorted(starts, torch.arange(length), right=True)
    return (documents[:, None] == documents) & (documents > 0) & (documents < len(starts))


@pytest.fixture
def packs_wherever_it_can(monkeypatch):
    monkeypatch.setattr("compiled_attn.distributed.documents._gains_from_packing", lambda *_: True)


@pytest.mark.usefixtures("packs_wherever_it_can")
@pytest.mark.parametrize("is_known_to_the_host", [True, False])
@pytest.mark.parametrize(
    "backend", ["reference-cpu-float32", pytest.param("hopper-cuda-bfloat16", marks=pytest.mark.gpu)], indirect=True
)
def test_random_documents(backend, is_known_to_the_host, monkeypatch):
    if not is_known_to_the_host:
        monkeypatch.setattr(
            "compiled_attn.distributed.blocks.route_of", lambda place, inputs, _: route_of(place, inputs, None)
        )
    draw, length = random.Random(0), 96 if backend.device == "cpu" else 960
    for batch in [1, 1, 2] * 10:
        starts = torch.tensor(sorted(draw.choices(range(0, length + 1, 3), k=draw.randint(1, 7))))
        options = draw.choice([{}, {"is_causal": True}, {"window_left": 20, "window_right": 3}])
        attend = through_ring(draw.choice([1, 3, 4]), balanced=draw.random() < 0.5, cu_seqlens=starts)
        inputs = backend.qkv(length, lead=(batch, 2), key_lead=(batch, 1))
        masked = functools.partial(oracle, attn_mask=backend.put(mask_of(starts, length)))
        assert_matches(attend, masked, *inputs, **options)


def forward_calls(batch, unit=1, **settings):
    """The documents end inside chunks 2 and 6, which ranks 2 and 1 hold."""
    inputs, starts = torch.randn(3, batch, 1, 64 * unit, 16, **settings), torch.tensor([0, 21, 50, 64]) * unit
    ring = SimulatedRing(4, *inputs, cu_seqlens=starts, is_causal=True)
    with mock.patch.object(core, "attend", wraps=core.attend) as attend:
        ring.forward()
    assert attend.call_count > 8
    return [call.args[0] for call in attend.call_args_list]


@pytest.mark.usefixtures("packs_wherever_it_can")
def test_only_a_block_with_several_documents_has_a_mask():
    labels = sorted(call.tensors[-1].tolist() for call in forward_calls(batch=2) if call.tile_map is not None)
    assert labels == [[0] * 8 + [21] * 2 + [50] * 6, [0] * 5 + [21] * 11]


@pytest.mark.usefixtures("packs_wherever_it_can")
def test_in_a_batch_of_one_a_ranks_own_documents_are_packed_instead():
    calls = forward_calls(batch=1)
    starts = sorted(call.sequences.queries.starts.tolist() for call in calls if call.sequences)
    assert starts == [[0, 5, 16], [0, 8, 10, 16]] and all(call.tile_map is None for call in calls)


@pytest.mark.parametrize(
    ("device", "dtype", "unit", "is_packed"),
    [
        ("cpu", torch.bfloat16, 64, False),
        pytest.param("cuda", torch.bfloat16, 64, True, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, 8, False, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.float64, 64, False, marks=pytest.mark.gpu),
    ],
)
def test_documents_are_not_packed_where_padding_them_would_take_much_memory(device, dtype, unit, is_packed):
    assert any(call.sequences for call in forward_calls(1, unit, device=device, dtype=dtype)) == is_packed


@pytest.mark.usefixtures("packs_wherever_it_can")
def test_documents_without_heads():
    x = torch.ones(1, 0, 16, 4)
    assert through_ring(2, cu_seqlens=torch.tensor([0, 3, 16]))(x, x, x).shape == x.shape


@pytest.mark.usefixtures("packs_wherever_it_can")
@pytest.mark.parametrize("heads_inner", [False, True])
def test_documents_with_sinks_and_padding_at_both_ends(backend, heads_inner):
    unit = 20 if backend.device == "cuda" else 1
    starts = torch.tensor([3, 9, 9, 30, 41, 70]) * unit
    inputs = backend.qkv(80 * unit, lead=(1, 2), key_lead=(1, 1))
    if heads_inner:
        inputs = [x.detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_() for x in inputs]
    masked = functools.partial(oracle, attn_mask=backend.put(mask_of(starts, 80 * unit)))
    assert_matches(through_ring(2, cu_seqlens=starts), masked, *inputs, is_causal=True, sinks=backend.randn(2))


@pytest.mark.parametrize("width", [5, 72])
def test_results_merge_into_a_slice_and_keep_their_sums_beside_a_fill(backend, width):
    """Rows have no key on one side, on the other or on both; only fills; and a log-sum too large for `exp`."""
    outs, (maxima, log_sums) = backend.randn(2, 3, 21, width, grad=False), torch.randn(2, 2, 3, 21).double()
    log_sums[0, :, 1], log_sums[1, :, 2], log_sums[..., 3] = NEG_INF, NEG_INF, NEG_INF
    maxima[..., 4], log_sums[..., 5] = -1e9, log_sums[..., 5] + 200
    maxima, log_sums = (backend.put(x, dtype=torch.float32) for x in (maxima, log_sums))
    lses = maxima.double() + log_sums
    expected = (lses.softmax(0).nan_to_num()[..., None] * outs).sum(0).to(outs.dtype), lses.logsumexp(0)
    for wanted, before in zip(expected, (outs, lses), strict=True):
        wanted[:, 0], wanted[:, 20] = before[0, :, 0], before[0, :, 20]
    outs[lses == NEG_INF] = torch.nan
    add_results(*(rows_of(part, Chunk(1, 19, 0)) for part in zip(outs, maxima, log_sums, strict=True)))
    torch.testing.assert_close(outs[0], expected[0])
    torch.testing.assert_close(maxima[0].double() + log_sums[0], expected[1], rtol=0, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"cu_seqlens": torch.tensor([0, 5, 20, 27, 40, 60, 64])}])
def test_a_rank_adds_other_ranks_terms_into_the_results_of_its_first_call(options):
    ring, addresses = SimulatedRing(2, *CPU.qkv(64), is_causal=True, **options), {}

    def noting(op):
        def call(*args):
            results = op(*args)
            addresses.update({x.data_ptr(): x for x in results[:3]})
            return results

        return call

    with mock.patch.multiple(core, attend=noting(core.attend), attention_backward=noting(core.attention_backward)):
        outs = ring.forward()
        totals = [*outs, *itertools.chain(*ring.backward(outs)[:3])]
    assert len(totals) == 8 and all(x.data_ptr() in addresses for x in totals)


def test_calls_share_a_route_only_if_their_documents_and_windows_are_the_same():
    def route(starts, **options):
        ring = SimulatedRing(4, *torch.zeros(3, 1, 64, 8), cu_seqlens=torch.tensor(starts), **options)
        return route_of(ring.places[0], ring.inputs[0], ring.starts[0])

    first = route([0, 20, 64], window_left=3)
    assert route([0, 20, 64], window_left=3) is first
    assert route([0, 21, 64], window_left=3) is not first
    assert route([0, 20, 64], window_left=4) is not first


@pytest.mark.gpu
def test_falling_starts_on_a_gpu_give_nan_and_then_raise(default_settings):
    x, starts = torch.ones(2, 32, 16, device="cuda"), torch.tensor([0, 20, 10, 32], device="cuda")
    labels = read_documents(starts, composite.read(x, x, x), ranks=1).labels
    assert without_padding(x, labels).isnan().all()
    with pytest.raises(ValueError, match="cu_seqlens must stay within the whole sequence"):
        flash(x, x, x)


def test_one_rank_is_flash():
    inputs = CPU.qkv(20)
    torch.testing.assert_close(through_ring(1)(*inputs, is_causal=True), flash(*inputs, is_causal=True))
