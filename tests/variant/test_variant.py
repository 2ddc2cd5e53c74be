"""Variants: their text, their bands and masks, and each primitive with its derivative in every spelling."""

import pytest
import torch
import torch.nn.functional as F

from compiled_attn.ops import core
from compiled_attn.ops.core import signature
from compiled_attn.problem.call import Call
from compiled_attn.variant.band import Band, evaluate_band
from compiled_attn.variant.expression import HEAD, HIDDEN, KEY, QUERY, SCORE, constant, load, scalar, walk
from compiled_attn.variant.primitives import PRIMITIVES, Kind
from compiled_attn.variant.variant import Variant
from tests.support import NEG_INF, assert_matches

BIAS, WIDTH = load(0, Kind.FLOAT, (QUERY, KEY)), scalar(0, Kind.INT)
DISTANCE = QUERY - KEY


def attend(score, query, key, value, *tensors, ints=(7,), result=0):
    variant, shape = Variant.of(score), (*query.shape[:-1], key.shape[-2])
    tile_map = variant.masking and core.tile_map(
        *signature.in_slots([x.detach() for x in tensors]), ints, [], shape, query.device, variant.text
    )
    inputs = Call(query, key, value, None, None, tile_map, tensors, ints, [], 0.125, 0.0, False, variant.text)
    return core.attention_forward(*signature.flatten(inputs))[result]


# A variant, and the same function of (scores, bias, head, i, j) written in PyTorch.
FORMULAS = {
    "arithmetic": (
        -(SCORE * BIAS) / (BIAS.apply("abs") + 2.0) - SCORE.apply("minimum", BIAS) + SCORE.apply("maximum", 0.5),
        lambda s, b, h, i, j: -(s * b) / (b.abs() + 2) - torch.minimum(s, b) + s.clamp(min=0.5),
    ),
    "functions": (
        (SCORE.apply("exp") + 1.0).apply("log") + (BIAS * BIAS + 1.0).apply("sqrt") * SCORE.apply("tanh"),
        lambda s, b, h, i, j: (s.exp() + 1).log() + (b * b + 1).sqrt() * s.tanh(),
    ),
    "small arguments": (
        ((SCORE * 1e-4).apply("expm1") + (BIAS * 1e-4).apply("log1p")) * 1e4
        + (BIAS.apply("expm1") + 1.0).apply("log1p"),
        lambda s, b, h, i, j: (
            ((s.double() * 1e-4).expm1() + (b.double() * 1e-4).log1p()).mul(1e4).to(s) + b.exp().log1p()
        ),
    ),
    "waves": (
        SCORE.apply("sin") + BIAS.apply("cos") * SCORE.apply("sigmoid") + (KEY * 999).to(Kind.FLOAT).apply("sin"),
        lambda s, b, h, i, j: s.sin() + b.cos() * s.sigmoid() + (j * 999).double().sin().to(s),
    ),
    "integers": (
        SCORE
        + BIAS * ((DISTANCE // WIDTH) % -3 + (-DISTANCE).apply("maximum", HEAD).apply("minimum", 2)).to(Kind.FLOAT),
        lambda s, b, h, i, j: s + b * ((i - j) // 7 % -3 + torch.maximum(j - i, h).clamp(max=2)),
    ),
    "blocks": (
        SCORE + BIAS * (QUERY // 16 - KEY // 32).to(Kind.FLOAT),
        lambda s, b, h, i, j: s + b * (i // 16 - j // 32),
    ),
    "wide integers": (
        SCORE + BIAS * ((QUERY * 2**31 + KEY * (2**33 + 1)) % 5).to(Kind.FLOAT) * 0.25,
        lambda s, b, h, i, j: s + b * ((i * 2**31 + j * (2**33 + 1)) % 5) * 0.25,
    ),
    "logic": (
        (((KEY < QUERY) & ~(KEY % 3).apply("eq", 1)) | (DISTANCE.apply("abs") <= HEAD)).where(SCORE + BIAS, HIDDEN),
        lambda s, b, h, i, j: torch.where(((j < i) & (j % 3 != 1)) | ((i - j).abs() <= h), s + b, NEG_INF),
    ),
    "identities": (
        SCORE.apply("exact_max").apply("add_half", BIAS.apply("mask")),
        lambda s, b, h, i, j: s + b,
    ),
    "a branch that overflows where it is not taken": (
        (BIAS > 0.0).where(SCORE.apply("erf"), ((SCORE + BIAS * 200.0).apply("exp") + 1.0).apply("log")),
        lambda s, b, h, i, j: torch.where(b > 0, s.erf(), F.softplus(s + b * 200)),
    ),
}


def test_a_mask_that_also_guards_a_division_still_guards_its_derivative(backend):
    keep, divisor = load(0, Kind.BOOL, (KEY,)), load(1, Kind.FLOAT, (KEY,))
    score = keep.where(SCORE / keep.where(divisor, 1.0), HIDDEN)

    def eager(query, key, value, keep, divisor):
        return (query @ key.mT / 8 / divisor.where(keep, 1)).masked_fill(~keep, NEG_INF).softmax(-1) @ value

    mask = backend.put(torch.arange(40) < 20)
    assert_matches(lambda *args: attend(score, *args), eager, *backend.qkv(40), mask, backend.put(2.0 * mask))


GATHERS = {
    "distance": ((HEAD, DISTANCE + 90), lambda h, i, j: (h, i - j + 90)),
    "groups of keys": ((HEAD // 2, KEY // WIDTH), lambda h, i, j: (h // 2, j // 7)),
    "groups of queries": ((QUERY % 2, QUERY // WIDTH), lambda h, i, j: (i % 2, i // 7)),
    "guarded by the band": (
        (HEAD, (KEY <= QUERY).where(DISTANCE, 0)),
        lambda h, i, j: (h, (i - j).clamp(min=0)),
    ),
}


@pytest.mark.interpreted_once
@pytest.mark.parametrize("name", GATHERS)
def test_a_table_gets_its_gradient(backend, name):
    indices, in_torch = GATHERS[name]
    score = (KEY <= QUERY).where(SCORE * load(0, Kind.FLOAT, indices), HIDDEN)
    h, i, j = torch.meshgrid(*(torch.arange(size, device=backend.device) for size in (2, 70, 90)), indexing="ij")

    def oracle(query, key, value, table):
        return (query @ key.mT / 8 * table[in_torch(h, i, j)]).masked_fill(j > i, NEG_INF).softmax(-1) @ value

    assert_matches(lambda *args: attend(score, *args), oracle, *backend.qkv(70, 90, (3, 2)), backend.randn(2, 160))


@pytest.mark.parametrize("queries", [3, 200])
def test_the_exact_maximum(backend, queries):
    query, key, value = (x.detach() for x in backend.qkv(queries, 700, (2,)))
    maxima = attend(SCORE.apply("exact_max"), query, key, value, result=1)
    torch.testing.assert_close(maxima, (query.double() @ key.double().mT / 8).amax(-1).float(), atol=1e-4, rtol=1e-4)


def test_the_formulas_use_every_primitive():
    assert {node.op for score, _ in FORMULAS.values() for node in walk(score)} >= PRIMITIVES.keys()


@pytest.mark.parametrize("name", FORMULAS)
def test_formula(backend, name):
    score, formula = FORMULAS[name]
    h, i, j = (torch.arange(size, device=backend.device) for size in (2, 40, 50))

    def oracle(query, key, value, bias):
        return formula(query @ key.mT * 0.125, bias, h[:, None, None], i[:, None], j).softmax(-1) @ value

    assert_matches(lambda *args: attend(score, *args), oracle, *backend.qkv(40, 50, (2,)), backend.randn(40, 50))


@pytest.mark.parametrize("visible", [KEY <= QUERY - 256, KEY >= QUERY + 256, (KEY < QUERY) & (KEY > QUERY)])
def test_an_empty_band_hides_every_key(backend, visible):
    inputs = backend.qkv(200, lead=(1,))
    out = attend(visible.where(SCORE, HIDDEN), *inputs)
    assert not any(x.any() for x in (out, *torch.autograd.grad(out.sum(), inputs)))


@pytest.mark.parametrize("name", FORMULAS)
def test_text_gives_the_variant_back(name):
    score, _ = FORMULAS[name]
    text = Variant.of(score).text
    assert Variant.parse(text).score is score
    assert not set(text) & set("\"'\\\n")


def test_the_text_format():
    """Exported programs hold these strings."""
    assert Variant.of((KEY <= QUERY).where(SCORE, HIDDEN)).text == "v1 j i le:0,1 score constant:float:-inf where:2,3,4"
    assert Variant.parse("v1 score i j load:float:0:1,2 add:0,3").score is SCORE + BIAS


@pytest.mark.parametrize(
    ("visible", "band"),
    [
        (KEY <= QUERY, Band(-100, 0)),
        (~(KEY > QUERY + 2), Band(-100, 2)),
        ((DISTANCE < WIDTH) & (DISTANCE >= 0), Band(-6, 0)),
        (DISTANCE.apply("abs") <= 3, Band(-3, 3)),
        ((KEY <= QUERY).to(Kind.FLOAT).apply("eq", 1.0), Band(-100, 0)),
    ],
)
def test_bands_need_no_tile_map(visible, band):
    variant = Variant.of(SCORE + visible.where(0.0, HIDDEN))
    assert (evaluate_band(variant.limits, [7], 100, 100), variant.masking, variant.mixed_score) == (band, None, SCORE)


@pytest.mark.parametrize(
    "score",
    [
        (KEY <= QUERY).where(SCORE, -1e9),
        (KEY <= QUERY * 2).where(SCORE, HIDDEN),
        ((KEY <= QUERY) | (KEY < 4)).where(SCORE, HIDDEN),
        (KEY <= QUERY).where(SCORE, HIDDEN).apply("tanh"),
    ],
)
def test_what_is_no_band(score):
    assert Variant.of(score).limits == ()


def test_a_mild_fill_is_no_mask():
    assert Variant.of(SCORE + (KEY <= QUERY).where(0.0, constant(-1e4, Kind.FLOAT))).masking is None
