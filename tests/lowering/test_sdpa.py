"""Calls of SDPA, and `nn.MultiheadAttention`."""

import pytest
import torch
from expecttest import assert_expected_inline
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

from compiled_attn.lowering import fuse
from compiled_attn.problem.device import Device
from compiled_attn.variant.variant import Variant
from tests.lowering.graphs import D, Fused, H, S, assert_as_eager, assert_fuses, inputs
from tests.support import NEG_INF


def window(q, k, v, bias, keep):
    i = torch.arange(q.shape[-2])
    return sdpa(q, k, v, (i <= i[:, None]) & (i[:, None] - i < 5) & keep[:, :, :1])


def repeated_heads(q, k, v, bias, keep):
    k, v = (x[:, :2, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
    return sdpa(q, k, v, attn_mask=keep).transpose(1, 2).flatten(2)


def with_autocast(q, k, v, bias, keep):
    with torch.autocast("cpu", torch.bfloat16):
        return sdpa(q, k, v, torch.where(keep & keep.mT, bias.round(), torch.finfo().min))


CALLS = {
    "plain": lambda q, k, v, *_: sdpa(q, k, v),
    "causal with fewer queries": lambda q, k, v, *_: sdpa(q[:, :, 5:], k, v[..., :4], is_causal=True, scale=-0.3),
    "empty rows": lambda q, k, v, bias, keep: sdpa(q, k, v, keep & keep.mT),
    "additive": lambda q, k, v, bias, keep: sdpa(q, k, v, torch.where(keep, bias, NEG_INF)),
    "three dimensions": lambda q, k, v, bias, keep: sdpa(q[0], k[0], v[0], bias),
    "two dimensions": lambda q, k, v, bias, keep: sdpa(q[0, 0], k[0, 0], v[0, 0], keep[0, 0]),
    "broadcast": lambda q, k, v, bias, keep: sdpa(q[:1], k[:, :1], v[0], bias[0]),
    "window": window,
    "repeated heads": repeated_heads,
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_fuses(name, dynamic):
    assert_fuses(CALLS[name], dynamic)


def test_grouped_heads():
    def attention(q, k, v, bias, keep):
        return sdpa(q, k[:, :2], v[:, :1], keep, enable_gqa=True)

    fused = Fused(attention)
    assert_as_eager(fused, attention)
    assert fused.is_fused


def test_a_mask_is_lifted():
    fused = Fused(window)
    fused(*inputs())
    assert_expected_inline(
        fused.variants, """where(and(and(le(j, i), lt(sub(i, j), 5)), tensor0[batch, 0, 0, j]), score, -inf)"""
    )


def test_autocast_turns_the_lowest_float32_into_an_infinity():
    fused = Fused(with_autocast)
    assert_as_eager(fused, with_autocast, tolerance=0.05)
    assert fused.is_fused


NARROWED_MASKS = {
    "stored": lambda bias, hidden: torch.cat([hidden * torch.finfo().min]),
    "scaled": lambda bias, hidden: torch.cat([hidden.float()]) * torch.finfo().min,
    "selected": lambda bias, hidden: bias.masked_fill(hidden, torch.finfo().min),
    "added": lambda bias, hidden: bias + torch.cat([hidden * torch.finfo().min]),
    "inside a stored bias": lambda bias, hidden: torch.cat([bias + hidden * torch.finfo().min]),
    "masked afterwards": lambda bias, hidden: (
        torch.cat([hidden * torch.finfo().min]).bfloat16().masked_fill(bias > 1, NEG_INF)
    ),
    "added in place": lambda bias, hidden: bias[None].bfloat16().add_(torch.cat([hidden[:1] * torch.finfo().min])),
}


@pytest.mark.parametrize("name", NARROWED_MASKS)
def test_and_so_does_a_cast_of_the_mask(name):
    def attention(q, k, v, bias, keep):
        mask = NARROWED_MASKS[name](bias, ~(keep & keep[..., 1:2]))
        return sdpa(*(x.bfloat16() for x in (q, k, v, mask)))

    fused = Fused(attention)
    assert_as_eager(fused, attention, tolerance=0.05)
    assert fused.is_fused


@pytest.mark.parametrize("overflow", [lambda x: x * -1e9, lambda x: torch.cat([x * -65504]) + torch.cat([x * -65504])])
def test_and_so_does_arithmetic_in_float16(overflow):
    def attention(q, k, v, bias, keep):
        return sdpa(q.half(), k.half(), v.half(), overflow(torch.cat([(~(keep & keep[..., 1:2])).half()])))

    fused = Fused(attention)
    assert_as_eager(fused, attention, tolerance=0.01)
    assert fused.is_fused


def test_a_narrowed_bias_keeps_its_band_and_needs_no_tile_map():
    def attention(q, k, v, bias, keep):
        mask = bias.bfloat16().masked_fill(torch.ones(S, S, dtype=torch.bool).triu(1), NEG_INF)
        return sdpa(q.bfloat16(), k.bfloat16(), v.bfloat16(), mask)

    fused = Fused(attention)
    assert_as_eager(fused, attention, tolerance=0.05)
    (call,) = fused.calls("attention_forward")
    assert Variant.parse(call.args[-1]).limits and not fused.calls("tile_map")


def test_a_float16_fill_does_not_swallow_the_score():
    q, k, v, *_ = inputs(dtype=torch.float16)
    fill = torch.full((S, S), torch.finfo(torch.float16).min, dtype=torch.float16)
    torch.testing.assert_close(Fused(lambda: sdpa(q, k, v, fill))(), sdpa(q, k, v, fill), atol=0.01, rtol=0.01)


def test_dropout_keeps_its_rate():
    fused = Fused(lambda q, k, *_: sdpa(q, k, torch.eye(S), dropout_p=0.25))
    assert (fused(*inputs()) == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert fused.is_fused


def test_a_chosen_backend_is_respected():
    def attention(q, k, v, *_):
        with sdpa_kernel(SDPBackend.MATH):
            q = sdpa(q, k, v)
        return sdpa(q, k, v)

    fused = Fused(attention)
    assert_as_eager(fused, attention)
    assert [report.fused for report in fused.reports] == [False, True]
    fused = Fused(CALLS["plain"])
    with sdpa_kernel(SDPBackend.MATH):
        fused(*inputs())
    assert "sdpa_kernel" in fused.reports[0].reason


def test_a_list_of_backends_is_only_a_preference():
    preferred = [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]

    def attention(q, k, v, *_):
        with sdpa_kernel(preferred, set_priority=True):
            return sdpa(q, k, v)

    assert_fuses(attention)
    with sdpa_kernel(preferred):
        assert_fuses(CALLS["plain"])


@pytest.mark.parametrize(
    ("arch", "shape", "keys", "has_mask", "reason"),
    [
        ("sm90", (12, 12, 1024), 1024, False, None),
        ("sm90", (1, 12, 1024), 1024, True, None),
        ("sm90", (1, 12, 1024), 1024, False, "below 8 GFLOP"),
        ("sm90", (16, 16, 4096), 77, False, "fewer than 192"),
        ("sm90", (8192, 4, 49), 49, True, "fewer than 128"),
        ("sm80", (12, 12, 1024), 1024, True, "only on the hopper kernel"),
        ("", (12, 12, 1024), 1024, True, "only on the hopper kernel"),
    ],
)
def test_by_default_it_is_taken_where_a_gain_is_expected(monkeypatch, arch, shape, keys, has_mask, reason):
    monkeypatch.delenv("COMPILED_ATTN_FUSE")
    monkeypatch.setattr(fuse, "describe_device", lambda _: Device("cuda" if arch else "cpu", 0, arch))
    query, key = (torch.empty(*shape[:2], length, 64, dtype=torch.bfloat16) for length in (shape[2], keys))
    mask = torch.ones(shape[2], keys, dtype=torch.bool) if has_mask else None
    weight = query.new_empty(64, 64)
    fused = Fused(lambda: sdpa(query @ weight, key, key, mask))
    fused.backend = lambda module, _: lambda *args: [None]
    fused()
    assert fused.is_fused if reason is None else reason in fused.reports[0].reason


@pytest.mark.parametrize("arch", ["sm80", "sm100", "gfx942"])
@pytest.mark.parametrize(
    ("queries", "behind", "ahead", "taken_on"),
    [
        (1024, 200, 0, "all"),
        (1024, 100, 100, "all"),
        (1024, 1024, 0, "sm80"),
        (1024, 300, 0, "sm80"),
        (1024, 700, 700, "none"),
        (256, 0, 700, "none"),
    ],
)
def test_other_chips_take_only_masks_that_hide_many_tiles(monkeypatch, arch, queries, behind, ahead, taken_on):
    monkeypatch.delenv("COMPILED_ATTN_FUSE")
    monkeypatch.setattr(fuse, "describe_device", lambda _: Device("cuda", 0, arch))
    query, key = (torch.empty(12, 12, length, 64, dtype=torch.bfloat16) for length in (queries, 1024))
    weight = query.new_empty(64, 64)

    def attention():
        distance = torch.arange(1024) - torch.arange(queries)[:, None]
        return sdpa(query @ weight, key, key, (distance >= -behind) & (distance <= ahead))

    fused = Fused(attention)
    fused.backend = lambda module, _: lambda *args: [None]
    fused()
    assert (
        fused.is_fused
        if taken_on in ("all", arch)
        else "nor does its mask hide enough tiles" in fused.reports[0].reason
    )


def through_module(returns_weights=False, **options):
    module = torch.nn.MultiheadAttention(D, H // 2, batch_first=True)

    def attention(q, k, v, bias, keep):
        masks = {"key_padding_mask": torch.where(keep[:, 0, 0], 0.0, NEG_INF), "attn_mask": bias[0]}
        out, weights = module(q[:, 0], k[:, 0], v[:, 0], **masks, **options)
        return (out, weights) if returns_weights else out

    return attention


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_multihead_attention(need_weights, dynamic):
    attention = through_module(need_weights=need_weights)
    fused = Fused(attention, dynamic)
    assert_as_eager(fused, attention)
    assert fused.is_fused, fused.reports
    with torch.compiler.set_stance("fail_on_recompile" if dynamic else "default"):
        assert_as_eager(fused, attention, lambda: inputs(17))


def test_a_module_whose_weights_are_used_stays_whole():
    attention = through_module(returns_weights=True)
    fused = Fused(attention)
    assert_as_eager(fused, attention)
    assert fused.calls("multi_head_attention_forward")
    assert not fused.calls("softmax")


def test_a_transformer_under_autocast():
    model = torch.nn.Transformer(D, 2, 1, 1, 16, dropout=0.0, batch_first=True)

    def attention(q, k, v, bias, keep):
        with torch.autocast("cpu", torch.bfloat16):
            future = torch.ones(S, S).triu(1) > 0
            return model(q[:, 0], k[:, 0], src_key_padding_mask=~keep[:, 0, 0], tgt_mask=future, tgt_is_causal=True)

    fused = Fused(attention)
    assert_as_eager(fused, attention, tolerance=0.1)
    assert [report.fused for report in fused.reports] == [True] * 3, fused.reports
