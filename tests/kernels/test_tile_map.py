"""Which blocks the tile map hides, and that the kernels then leave them alone."""

import pytest
import torch
import torch.nn.functional as F

from compiled_attn import flash, use_kernel
from compiled_attn.ops import core
from compiled_attn.ops.core import signature
from compiled_attn.problem.tile_map import BLOCK, CLEAR, HIDDEN, MIXED
from compiled_attn.runtime.launcher import Launchers
from compiled_attn.variant import expression
from compiled_attn.variant.expression import HEAD, KEY, QUERY, SCORE, TRUE, load
from compiled_attn.variant.primitives import Kind
from compiled_attn.variant.variant import Variant
from tests.support import NEG_INF
from tests.variant.test_intervals import by_block

MASK, BIAS = (load(slot, Kind.FLOAT, (QUERY, KEY)) for slot in range(2))
CAUSAL = torch.ones(160, 160, dtype=torch.bool).tril()


def picture(backend, score, *tensors):
    """A word per row of blocks: `.` hidden, `o` clear, `x` mixed."""
    tensors = signature.in_slots([backend.put(x, dtype=torch.float32) for x in tensors])
    states = core.tile_map(*tensors, [], [], (3, 160, 160), torch.device(backend.device), Variant.of(score).text)
    assert states.shape == (1, 1, 1, 3, 3)
    return " ".join("".join({HIDDEN: ".", CLEAR: "o", MIXED: "x"}[x] for x in row) for row in states[0, 0, 0].tolist())


def additive(keep, fill):
    return torch.zeros(keep.shape).masked_fill(~keep, fill)


def test_index_arithmetic(backend):
    same_chunk = (QUERY // 64).apply("eq", KEY // 64) | (KEY < 4)
    assert picture(backend, same_chunk.where(SCORE, expression.HIDDEN)) == "o.. xo. x.o"


@pytest.mark.parametrize(("fill", "want"), [(NEG_INF, "x.. ox. oox"), (-1e9, "x.. ox. oox"), (-1e4, "xxx oxx oox")])
def test_only_a_deep_fill_hides(backend, fill, want):
    assert picture(backend, SCORE + MASK.apply("mask"), additive(CAUSAL, fill)) == want


@pytest.mark.parametrize(("fill", "want"), [(NEG_INF, "x.. xx. xox"), (-1e9, "xxx xx. xox")])
def test_a_finite_fill_hides_nothing_from_a_row_that_keeps_no_key(backend, fill, want):
    assert picture(backend, SCORE + MASK.apply("mask"), additive(CAUSAL & (torch.arange(160) >= 3), fill)) == want


def test_a_bias_can_make_a_fill_the_best_of_its_row(backend):
    bias = torch.zeros(160, 160)
    bias[80, :81] = NEG_INF
    assert picture(backend, SCORE + BIAS + MASK.apply("mask"), additive(CAUSAL, -1e9), bias) == "x.. oxx oox"


def test_a_scattered_fill_beside_a_bias_hides_nothing(backend):
    keep = (torch.arange(160) % 5 > 0) | (torch.arange(160) < 64)
    mask = additive(keep.expand(160, 160), -1e9)
    assert picture(backend, SCORE + BIAS + MASK.apply("mask"), mask, torch.randn(160, 160)) == "oxx oxx oxx"


@pytest.mark.parametrize(("padding", "want"), [([5, 159], "xox xox xox"), (range(80, 160), "ox. ox. ox.")])
@pytest.mark.parametrize("programs", [1, 8])
def test_a_fill_for_keys_beside_a_bias(backend, padding, want, programs, monkeypatch):
    monkeypatch.setattr("compiled_attn.kernels.steps.tile_map._PROGRAMS_PER_MULTIPROCESSOR", programs)
    Launchers.forget()
    mask, by_key = torch.zeros(160), load(0, Kind.FLOAT, (KEY,))
    mask[list(padding)] = -1e9
    assert picture(backend, SCORE + BIAS + by_key.apply("mask"), mask, torch.randn(160, 160)) == want


@pytest.mark.parametrize(("queries", "keys"), [(270, 1072), (20, 80)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_boolean_mask_read_in_words(backend, queries, keys, is_causal):
    mask = (torch.rand(2, 5, 17) < 0.5).repeat_interleave(BLOCK, 1).repeat_interleave(BLOCK, 2)[:, :queries, :keys]
    mask = mask ^ (torch.rand(mask.shape) < 1e-4)
    shown = load(0, Kind.BOOL, (HEAD, QUERY, KEY)) & ((KEY <= QUERY) if is_causal else TRUE)
    text = Variant.of(shown.where(SCORE, expression.HIDDEN)).text
    states = core.tile_map(
        *signature.in_slots([backend.put(mask)]), [], [], mask.shape, torch.device(backend.device), text
    )
    visible = (mask.tril() if is_causal else mask).float()
    shows_any, hides_any = (F.max_pool2d(x, BLOCK, ceil_mode=True).byte() for x in (visible, 1 - visible))
    want, got = shows_any * CLEAR | hides_any * HIDDEN, states[0, 0, :, : shows_any.shape[1]].cpu()
    if is_causal:  # a block that the band cuts may pass for mixed
        assert (got | want == got).diagonal(0, 1, 2).all()
        got.diagonal(0, 1, 2).copy_(want.diagonal(0, 1, 2))
    assert torch.equal(got, want)


LENGTH = 4500  # which takes more than one program of `triton_tile_bounds` each way
DOCUMENT_OF_QUERY, DOCUMENT_OF_KEY = (load(0, Kind.INT, (axis,)) for axis in (QUERY, KEY))
SAME_DOCUMENT = DOCUMENT_OF_QUERY.apply("eq", DOCUMENT_OF_KEY)
SPARSE = {
    "documents": (SAME_DOCUMENT & (KEY <= QUERY)).where(SCORE, NEG_INF),
    "filled documents": SAME_DOCUMENT.where(SCORE, -1e9),
    "two masks": SCORE + SAME_DOCUMENT.where(0.0, NEG_INF) + (KEY < 4000).where(0.0, -1e9),
    "blocks": load(1, Kind.BOOL, (QUERY // 128, KEY // 128)).where(SCORE, NEG_INF),
    "neighbours": (((QUERY // 512 - KEY // 512).apply("abs") <= 1) & (QUERY % 512 <= KEY % 512)).where(SCORE, NEG_INF),
}


@pytest.mark.parametrize("name", SPARSE)
def test_a_sparse_mask_gives_the_map_of_looking_at_every_score(backend, name):
    tensors = torch.arange(LENGTH) // 900 << 40, torch.rand(36, 36) < 0.1
    variant, shape = Variant.of(SPARSE[name]), (1, LENGTH, LENGTH)

    def states(device):
        slots = signature.in_slots([x.to(device) for x in tensors])
        return core.tile_map(*slots, [], [], shape, torch.device(device), variant.text).cpu()

    with use_kernel("reference"):
        want = states("cpu")
    assert torch.equal(states(backend.device), want)


@pytest.mark.parametrize("name", SPARSE)
def test_intervals_leave_few_blocks_open(name):
    pytest.importorskip("triton")
    from compiled_attn.kernels.steps.tile_bounds import OPEN, state_from_intervals

    tensors = torch.arange(2**16) // 900 << 40, torch.rand(512, 512) < 0.1
    states = by_block(state_from_intervals(Variant.of(SPARSE[name]).masking), tensors, 2**16, BLOCK)
    assert (states == OPEN.value).sum() <= 5 * len(states)


@pytest.mark.parametrize("fill", [None, NEG_INF, "min"])
def test_hidden_tiles_are_not_read(backend, fill):
    """A weight of 0 times a value of NaN would show."""
    query, key, value = backend.qkv(20, 1024, lead=(1,))
    value.detach()[:, 640:] = torch.nan
    keep = torch.arange(1024) < 300
    mask = keep if fill is None else additive(keep, torch.finfo(backend.dtype).min if fill == "min" else fill)
    out = flash(query, key, value, backend.put(mask))
    assert all(x.isfinite().all() for x in (out, *torch.autograd.grad(out.sum(), (query, key, value))))
