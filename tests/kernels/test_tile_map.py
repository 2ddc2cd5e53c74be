"""Which blocks the tile map hides, and that the kernels then leave them alone."""

import pytest
import torch
import torch.nn.functional as F

from compiled_attn import flash
from compiled_attn.ops import core
from compiled_attn.ops.core import signature
from compiled_attn.problem.tile_map import CLEAR, HIDDEN, MIXED
from compiled_attn.runtime.launcher import Launchers
from compiled_attn.variant import expression
from compiled_attn.variant.expression import HEAD, KEY, QUERY, SCORE, TRUE, load
from compiled_attn.variant.primitives import Kind
from compiled_attn.variant.variant import Variant
from tests.support import NEG_INF

MASK, BIAS = (load(slot, Kind.FLOAT, (QUERY, KEY)) for slot in range(2))
CAUSAL = torch.ones(40, 40, dtype=torch.bool).tril()


def picture(backend, score, *tensors):
    """A word per row of blocks: `.` hidden, `o` clear, `x` mixed."""
    tensors = signature.in_slots([backend.put(x, dtype=torch.float32) for x in tensors])
    states = core.tile_map(*tensors, [], [], (3, 40, 40), torch.device(backend.device), Variant.of(score).text)
    assert states.shape == (1, 1, 1, 3, 3)
    return " ".join("".join({HIDDEN: ".", CLEAR: "o", MIXED: "x"}[x] for x in row) for row in states[0, 0, 0].tolist())


def additive(keep, fill):
    return torch.zeros(keep.shape).masked_fill(~keep, fill)


def test_index_arithmetic(backend):
    same_chunk = (QUERY // 16).apply("eq", KEY // 16) | (KEY < 4)
    assert picture(backend, same_chunk.where(SCORE, expression.HIDDEN)) == "o.. xo. x.o"


@pytest.mark.parametrize(("fill", "want"), [(NEG_INF, "x.. ox. oox"), (-1e9, "x.. ox. oox"), (-1e4, "xxx oxx oox")])
def test_only_a_deep_fill_hides(backend, fill, want):
    assert picture(backend, SCORE + MASK.apply("mask"), additive(CAUSAL, fill)) == want


@pytest.mark.parametrize(("fill", "want"), [(NEG_INF, "x.. xx. xox"), (-1e9, "xxx xx. xox")])
def test_a_finite_fill_hides_nothing_from_a_row_that_keeps_no_key(backend, fill, want):
    assert picture(backend, SCORE + MASK.apply("mask"), additive(CAUSAL & (torch.arange(40) >= 3), fill)) == want


def test_a_bias_can_make_a_fill_the_best_of_its_row(backend):
    bias = torch.zeros(40, 40)
    bias[20, :21] = NEG_INF
    assert picture(backend, SCORE + BIAS + MASK.apply("mask"), additive(CAUSAL, -1e9), bias) == "x.. oxx oox"


def test_a_scattered_fill_beside_a_bias_hides_nothing(backend):
    keep = (torch.arange(40) % 5 > 0) | (torch.arange(40) < 16)
    mask = additive(keep.expand(40, 40), -1e9)
    assert picture(backend, SCORE + BIAS + MASK.apply("mask"), mask, torch.randn(40, 40)) == "oxx oxx oxx"


@pytest.mark.parametrize(("padding", "want"), [([5, 39], "xox xox xox"), (range(20, 40), "ox. ox. ox.")])
@pytest.mark.parametrize("programs", [1, 16])
def test_a_fill_for_keys_beside_a_bias(backend, padding, want, programs, monkeypatch):
    monkeypatch.setattr("compiled_attn.kernels.steps.tile_map._PROGRAMS_PER_MULTIPROCESSOR", programs)
    Launchers.forget()
    mask, by_key = torch.zeros(40), load(0, Kind.FLOAT, (KEY,))
    mask[list(padding)] = -1e9
    assert picture(backend, SCORE + BIAS + by_key.apply("mask"), mask, torch.randn(40, 40)) == want


@pytest.mark.parametrize(("queries", "keys"), [(70, 1072), (64, 64)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_boolean_mask_read_in_words(backend, queries, keys, is_causal):
    mask = (torch.rand(2, 5, keys // 16) < 0.5).repeat_interleave(16, 1).repeat_interleave(16, 2)[:, :queries]
    mask ^= torch.rand(mask.shape) < 0.002
    shown = load(0, Kind.BOOL, (HEAD, QUERY, KEY)) & ((KEY <= QUERY) if is_causal else TRUE)
    text = Variant.of(shown.where(SCORE, expression.HIDDEN)).text
    states = core.tile_map(
        *signature.in_slots([backend.put(mask)]), [], [], mask.shape, torch.device(backend.device), text
    )
    visible = (mask.tril() if is_causal else mask).float()
    shows_any, hides_any = (F.max_pool2d(x, 16, ceil_mode=True).byte() for x in (visible, 1 - visible))
    want, got = shows_any * CLEAR | hides_any * HIDDEN, states[0, 0].cpu()
    if is_causal:  # a block that the band cuts may pass for mixed
        assert (got | want == got).diagonal(0, 1, 2).all()
        got.diagonal(0, 1, 2).copy_(want.diagonal(0, 1, 2))
    assert torch.equal(got, want)


@pytest.mark.parametrize("fill", [None, NEG_INF, "min"])
def test_hidden_tiles_are_not_read(backend, fill):
    """A weight of 0 times a value of NaN would show."""
    query, key, value = backend.qkv(20, 1024, lead=(1,))
    value.detach()[:, 640:] = torch.nan
    keep = torch.arange(1024) < 300
    mask = keep if fill is None else additive(keep, torch.finfo(backend.dtype).min if fill == "min" else fill)
    out = flash(query, key, value, backend.put(mask))
    assert all(x.isfinite().all() for x in (out, *torch.autograd.grad(out.sum(), (query, key, value))))
