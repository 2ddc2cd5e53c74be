"""A variant's integers: indices past a table, and numbers beyond 32 bits."""

import math

import pytest
import torch

from compiled_attn import merge
from compiled_attn.ops import core
from compiled_attn.ops.core.signature import flatten
from compiled_attn.problem.call import Call, Masks
from compiled_attn.problem.device import Device
from compiled_attn.problem.indices import index_check
from compiled_attn.problem.layout import Layout
from compiled_attn.problem.pose import make_scores
from compiled_attn.variant.expression import HEAD, HIDDEN, KEY, QUERY, SCORE, load, scalar
from compiled_attn.variant.primitives import Kind
from compiled_attn.variant.variant import Variant
from tests.lowering.graphs import Fused
from tests.ops.ragged import unchecked
from tests.support import assert_matches, eager_attention

NUMBER, DISTANCE = scalar(0, Kind.INT), QUERY - KEY


def attend(score, query, key, value, tensors=(), ints=()):
    inputs = Call(query, key, value, None, None, None, tensors, ints, [], 0.125, 0.0, False, Variant.of(score).text)
    return core.attention_forward(*flatten(core.with_tile_map(inputs)))[0]


def clamped(index, low, high):
    index = (index < low).where(low, index)
    return (index > high).where(high, index)


@pytest.mark.parametrize(
    ("index", "size", "is_known"),
    [
        (DISTANCE + 39, 79, True),
        (DISTANCE + 39, 78, False),
        (DISTANCE + 38, 79, False),
        ((DISTANCE < 0).where(DISTANCE + 40, DISTANCE), 40, True),
        ((DISTANCE < 0).where(DISTANCE + 39, DISTANCE), 39, False),
        (clamped(DISTANCE, -3, 4) + 3, 8, True),
        (clamped(DISTANCE, -3, 4) + 3, 7, False),
        ((QUERY // 8 - KEY // 8 + 4) * 15 + QUERY % 8 - KEY % 8 + 7, 135, True),
        (KEY + NUMBER, 45, True),
        (KEY + NUMBER, 44, False),
    ],
)
def test_most_indices_need_no_look(index, size, is_known):
    text = Variant.of(SCORE + load(0, Kind.FLOAT, [index])).text
    masks = Masks([Layout.packed(torch.float32, [size])], (5,), (), (2, 40, 40), None, text)
    assert (index_check(make_scores(masks, Device("cpu"))) is None) == is_known


@pytest.mark.parametrize("queries", [2, 40])
@pytest.mark.parametrize(
    ("index", "faulty"),
    [
        (KEY - QUERY, lambda head, i: i > 0),
        (KEY + HEAD * 11, lambda head, i: head == 1),
        (QUERY * 49 - QUERY * 49 + KEY, None),
    ],
    ids=["by query", "by head", "none"],
)
def test_an_index_past_a_table(backend, index, faulty, queries):
    inputs, table = [x.detach() for x in backend.qkv(queries, 40)], backend.randn(50, grad=False)
    score, device = SCORE + load(0, Kind.FLOAT, [index]), backend.device
    if faulty is None:
        with unchecked():
            assert attend(score, *inputs, [table]).isfinite().all()
    else:
        with pytest.raises(IndexError, match="within its bounds"):
            attend(score, *inputs, [table])
        with unchecked():
            out = attend(score, *inputs, [table]).cpu()
        is_faulty = faulty(torch.arange(2)[:, None, None], torch.arange(queries)[:, None])
        assert torch.equal(out.isnan(), is_faulty.expand_as(out))
        with pytest.raises(IndexError, match="An earlier call"):
            merge(torch.ones(2, 1, 8, device=device), torch.ones(2, 1, device=device))
    assert merge(torch.ones(2, 1, 8, device=device), torch.ones(2, 1, device=device))[0].sum() == 8


VISIBLE = {
    "a band": lambda i, j, number: i - j <= number,
    "chunks": lambda i, j, number: (i - 20) // number <= (j - 20) // number,
    "a remainder": lambda i, j, number: (number + i) % 7 <= j % 7,
    "a comparison": lambda i, j, number: (number + j * 0 < 2**30) | (j <= i),
}


@pytest.mark.interpreted_once
@pytest.mark.parametrize("name", VISIBLE)
def test_a_run_time_integer_of_any_size(backend, name):
    i, score = torch.arange(40, device=backend.device), VISIBLE[name](QUERY, KEY, NUMBER).where(SCORE, HIDDEN)
    for number in (5, 2**28, 10**9, 2**32 + 3, -(2**40), 2**62):
        mask = VISIBLE[name](i[:, None], i, number)
        assert_matches(
            lambda *inputs, number=number: attend(score, *inputs, ints=[number]),
            lambda *inputs, mask=mask: eager_attention(*inputs, mask)[0],
            *backend.qkv(40, lead=(1,)),
        )


def test_a_large_integer_after_a_small_one_without_a_tile_map():
    def attention(q, k, v, reach):
        distance = (i := torch.arange(40))[:, None] - i
        return (q @ k.mT / 8 - distance.abs().clamp(max=reach) / 4).softmax(-1) @ v

    inputs, fused = torch.randn(3, 2, 2, 40, 8), Fused(attention, dynamic=True)
    for reach in (4, 10**9, 2**40, 8):
        torch.testing.assert_close(fused(*inputs, reach), attention(*inputs, reach), atol=1e-4, rtol=0)
    assert fused.is_fused


def relative(q, k, v, table, window):
    distance = (i := torch.arange(40, device=q.device))[:, None] - i
    return (q @ k.mT / 8 + table[distance + 15]).masked_fill(distance > window, -math.inf).softmax(-1) @ v


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_fused_program_takes_any_window_and_refuses_a_short_table(device, default_settings):
    inputs, table, fused = (
        torch.randn(3, 2, 2, 40, 64, device=device),
        torch.randn(55, device=device),
        Fused(relative, None),
    )
    for window in (4, 8, 10**9, 2**40):  # negative indices count from the end, as in eager
        torch.testing.assert_close(fused(*inputs, table, window), relative(*inputs, table, window), atol=1e-4, rtol=0)
    assert fused.is_fused
    with pytest.raises(IndexError, match="within its bounds"):
        assert fused(*inputs, table[:54], 4).isnan().any()  # on a GPU, the next call raises
        fused(*inputs, table, 4)
