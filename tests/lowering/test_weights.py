"""What happens between the softmax and the values, sums of products, and further results."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.lowering.graphs import Fused, H, S, assert_as_eager, assert_fuses, inputs
from tests.support import NEG_INF

LOWEST = torch.finfo().min


def weights(q, k):
    return (q @ k.mT / 3).softmax(-1)


def with_empty_rows(keep):
    return keep & keep.mT


def masked_twice(fill):
    def attention(q, k, v, bias, keep):
        hidden = ~with_empty_rows(keep)
        return (q @ k.mT).masked_fill(hidden, fill).softmax(-1).masked_fill(hidden, 0) @ v

    return attention


def gated_in_place(q, k, v, bias, keep):
    p = weights(q, k).clone()
    p *= bias[:, :1]
    return p @ v


def grouped(q, k, v, bias, keep):
    k, v = (x[:, :2].repeat_interleave(2, 1) for x in (k, v))
    return (weights(q, k) * bias[:, :1]) @ v


def flattened(q, k, v, bias, keep):
    p = weights(q, k).flatten(0, 1) * v.flatten(0, 1)[:, :, :1]
    return torch.bmm(p, v.flatten(0, 1))


def padded_on_the_left(q, k, v, bias, keep):
    i = torch.arange(q.shape[2])
    future = i > i[:, None]
    return (q @ k.mT).masked_fill(i < 5, -1e9).masked_fill(future, -1e9).softmax(-1).masked_fill(future, 0) @ v


def padding_subtracted(q, k, v, bias, keep):
    i = torch.arange(q.shape[2])
    future, scores = i > i[:, None], q @ k.mT - 1e12 * (1 - (keep & (i > 4)).float())
    return scores.masked_fill(future, -1e12).softmax(-1).masked_fill(future, 0) @ v


def pairs_of_heads(q, k, v, bias, keep):
    torch._dynamo.mark_static(q, 1)
    p = (torch.nan_to_num(q @ k.mT) + bias).softmax(-1).unflatten(1, (-1, 2))
    return ((p[:, :, 0] - bias[0, 0, 0] * p[:, :, 1]) @ v[:, :2]).transpose(1, 2).flatten(2)


def one_of_a_pair_masked(which):
    def attention(q, k, v, bias, keep):
        torch._dynamo.mark_static(q, 1)
        is_padding = ~keep[..., 1:2]
        p = (q @ k.mT).masked_fill(is_padding, -1e9).softmax(-1).unflatten(1, (-1, 2))
        pair = [p[:, :, 0], p[:, :, 1]]
        pair[which] = pair[which].masked_fill(is_padding, 0)
        return (pair[0] - 0.5 * pair[1]) @ v[:, :2]

    return attention


def unused_weights(q, k, v, bias, keep):
    p = weights(q, k)
    _ = p.mean(1)[:, None].expand(-1, 4, -1, -1)
    return p @ v


# And how many forwards each takes.
CHANGES = {
    "the same mask": (masked_twice(LOWEST), 1),
    "the same mask, with a mild fill": (masked_twice(-5.0), 2),
    "the same mask, beside another fill": (padded_on_the_left, 2),
    "the same mask, beside a fill that is subtracted": (padding_subtracted, 2),
    "a mask of floats": (lambda q, k, v, bias, keep: (weights(q, k) * keep.float()) @ v, 2),
    "differential, from one softmax": (pairs_of_heads, 1),
    "a query mask on the first of a pair": (one_of_a_pair_masked(0), 1),
    "a query mask on the second of a pair": (one_of_a_pair_masked(1), 1),
    "another mask": (lambda q, k, v, bias, keep: torch.where(with_empty_rows(keep), weights(q, k), 0) @ v, 2),
    "a mask as a factor": (lambda q, k, v, bias, keep: (keep * weights(q, k)) @ v, 2),
    "an expanded key mask": (
        lambda q, k, v, bias, keep: weights(q, k).masked_fill(keep[:, :, :1].expand(-1, H, q.shape[2], -1), 0) @ v,
        1,
    ),
    "a query mask": (lambda q, k, v, bias, keep: weights(q, k).masked_fill(keep[..., 1:2], 0) @ v, 1),
    "gates for keys, queries and heads": (
        lambda q, k, v, bias, keep: (weights(q, k) * bias[0, 0] / bias[..., :1].exp() * bias[:, :1, :1] * 2) @ v,
        1,
    ),
    "in place": (gated_in_place, 1),
    "a gate for each of the heads that share values": (grouped, 1),
    "after a reshape": (flattened, 1),
    "differential": (lambda q, k, v, bias, keep: (weights(q, k) - bias[:, :1, :1] * weights(k, v)) @ v, 2),
    "three softmaxes": (
        lambda q, k, v, bias, keep: (-weights(q, k) + torch.sub(weights(v, k), weights(k, q), alpha=0.5)) / 3 @ v,
        3,
    ),
    "unused weights": (unused_weights, 1),
}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_changed_weights(name, dynamic):
    attention, forwards = CHANGES[name]
    fused = assert_fuses(attention, dynamic)
    assert len(fused.calls("attention_forward")) == forwards
    assert all(report.fused for report in fused.reports)


def test_the_output_of_a_selected_head_has_a_storage_of_its_own():
    assert_fuses(lambda q, k, v, *_: (weights(q, k)[:, 1] @ v[:, 0]).as_strided((3, 3), (1, 2), 0) * 2)


@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_a_head_that_is_selected_by_data_is_left_alone():
    def attention(q, k, v, bias, keep):
        return weights(q, k).select(1, keep[0, 0, 0, :3].sum().item()) @ v[:, 0]

    fused = Fused(attention)
    assert_as_eager(fused, attention)
    assert "varies" in fused.reports[0].reason


def cleared_of_nan(q, k, v, bias, keep):
    bias = bias.where(with_empty_rows(keep), NEG_INF).masked_fill(bias > 3, math.inf)
    return (q @ k.mT + bias).softmax(-1).nan_to_num() @ v


@pytest.mark.parametrize("attention", [masked_twice(NEG_INF), cleared_of_nan])
def test_rows_that_eager_clears_of_nan(attention):
    """Eager's gradients stay NaN there."""
    fused = Fused(attention)
    assert_as_eager(fused, attention, lambda: [x.detach() for x in inputs()])
    assert fused.is_fused


def test_a_gated_value_does_not_overflow_float16():
    q, k, v = torch.randn(3, 2, S, 8, dtype=torch.float16)
    gate = torch.full((S,), 3000.0, dtype=torch.float16)

    def attention():
        return (weights(q / 8, k) * gate) @ (v * 16)

    fused = Fused(attention)
    torch.testing.assert_close(fused() / 3000, attention() / 3000, atol=0.05, rtol=0.01)
    assert fused.calls("attention_forward")


def infinite_for_padding(q, k, v, bias, keep):
    is_padding = ~keep[:, :, :1]
    p = (q @ k.mT / 3).masked_fill(is_padding, NEG_INF).softmax(-1)
    return (p * (~is_padding).to(p.dtype).reciprocal()).masked_fill(is_padding, 0) @ v


def divided_by_the_count(q, k, v, bias, keep):
    keep = keep & keep[..., 1:2]
    return (weights(q, k) / keep.sum(-1, keepdim=True)).where(keep, 0) @ v


@pytest.mark.parametrize(
    ("attention", "dtype", "is_fused"),
    [
        (infinite_for_padding, torch.float32, True),
        (infinite_for_padding, torch.float16, True),
        (divided_by_the_count, torch.float32, False),
    ],
)
def test_a_mask_clears_an_infinite_factor(attention, dtype, is_fused):
    fused, tolerance = Fused(attention), 2e-5 if dtype == torch.float32 else 5e-3
    assert_as_eager(fused, attention, lambda: [x.detach() for x in inputs(dtype=dtype)], tolerance)
    assert bool(fused.calls("attention_forward")) == is_fused


def test_softmaxes_that_are_added_before_dropout_drop_the_same_weights():
    fused = Fused(lambda q, k, v, *_: F.dropout(weights(q, k) + weights(k, q), 0.25) @ torch.eye(S))
    assert (fused(*inputs()) == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert fused.is_fused


def test_and_so_they_do_if_a_statistic_makes_the_second_run_first():
    def attention(q, k, v, *_):
        values, first, scores = torch.eye(S), weights(q, k), k @ q.mT / 3
        penalty = scores.logsumexp(-1).square()
        return F.dropout(first + scores.softmax(-1), 0.25) @ values, penalty

    fused = Fused(attention)
    assert (fused(*inputs())[0] == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert len(fused.calls("attention_forward")) == 2


SUMS = {
    "equal weights": lambda q, k, v, bias: (q @ k.mT + v[..., :4] @ k[:, :1, :, 4:].mT) / 3,
    "other weights": lambda q, k, v, bias: q @ k.mT / 3 + bias - (v / 2) @ q.mT * 0.25,
    "three": lambda q, k, v, bias: (q @ k.mT + k @ v.mT + torch.einsum("hid,hjd->hij", v[0], q[0])).tanh(),
}


@pytest.mark.parametrize("name", SUMS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_sum_of_products_is_one_product(name, dynamic):
    fused = assert_fuses(lambda q, k, v, bias, keep: SUMS[name](q, k, v, bias).softmax(-1) @ v, dynamic)
    assert not fused.calls("matmul") and not fused.calls("einsum")


def test_a_product_that_is_no_summand_is_stored():
    fused = assert_fuses(lambda q, k, v, *_: (q @ k.mT + (k @ v.mT).tanh()).softmax(-1) @ v)
    assert len(fused.calls("matmul")) == 1 and fused.reports[0].stored


def reference_implementation(scores, v):
    lse = scores.logsumexp(-1, keepdim=True)
    return (scores - lse).exp() @ v, lse.squeeze(-1)


def logged_early(scores, v):
    with torch.no_grad():
        largest = scores.max().float() + 1
    return scores.softmax(-1) @ v, largest


def subtracted_and_returned(scores, v):
    largest = scores.detach().max(-1, keepdim=True).values
    return (scores - largest).softmax(-1) @ v, largest


STATISTICS = {
    "log-sum-exp": lambda scores, v: (scores.softmax(-1) @ v, scores.logsumexp(-1)),
    "z-loss": lambda scores, v: (scores.softmax(-1) @ v, scores.logsumexp((-1, 0), keepdim=True).square()),
    "a step of the softmax": reference_implementation,
    "detached afterwards": lambda scores, v: (scores.softmax(-1) @ v, scores.amax(-1).detach()),
    "for each head": lambda scores, v: (scores.softmax(-1) @ v, scores.detach().amax((0, 2, 3))),
    "used before the output": logged_early,
    "subtracted and returned": subtracted_and_returned,
}


@pytest.mark.parametrize("name", STATISTICS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_statistic_of_the_scores(name, dynamic):
    def attention(q, k, v, bias, keep):
        return STATISTICS[name]((q @ k.mT + bias).masked_fill(~keep, NEG_INF), v)

    fused = Fused(attention, dynamic)
    assert_as_eager(fused, attention)
    assert fused.calls("attention_forward") and not fused.calls("matmul"), fused.reports


@pytest.mark.parametrize(
    ("second_half", "obstacle"),
    [
        (lambda s, v, bias: (s.softmax(-1) @ v, s.amax(-1)), "amax"),  # it needs a gradient
        (lambda s, v, bias: (s.softmax(-1) @ v, s.logsumexp(-2)), "logsumexp"),
        (lambda s, v, bias: (s.softmax(-1) @ (v * s.detach().amax()),), "mul"),
        (lambda s, v, bias: ((s.softmax(-1) + bias) @ v,), "add"),
        (lambda s, v, bias: ((s.softmax(-1) + (2 * s).softmax(-1)).nan_to_num() @ v,), "nan_to_num"),
        (lambda s, v, bias: ((s.softmax(-1) / bias[0, 0].exp()) @ v,), "truediv"),
        (lambda s, v, bias: (torch.bernoulli(p := s.softmax(-1)), p @ v)[1:], "bernoulli"),
        (lambda s, v, bias: ((s.softmax(-1) * bias) @ v,), "mul"),
        (lambda s, v, bias: (s.softmax(-1).masked_fill(bias > 0, 0.5) @ v,), "masked_fill"),
        (lambda s, v, bias: ((bias[0, 0] / s.softmax(-1).clamp(min=0.1)) @ v,), "clamp"),
        (lambda s, v, bias: (s.softmax(-1).to(torch.float8_e4m3fn).float() @ v,), "to"),
        (lambda s, v, bias: ((s - s.amax(-1, True)).to(torch.float8_e5m2).float().softmax(-1) @ v,), "to"),
        (lambda s, v, bias: (s.cumsum(-1).softmax(-1) @ v,), "cumsum"),
        (lambda s, v, bias: ((p := s.softmax(-1)) @ v, p), "return"),
    ],
)
def test_what_is_left_alone_names_its_obstacle(second_half, obstacle):
    def attention(q, k, v, bias, keep):
        return second_half(q @ k.mT, v, bias)

    fused = Fused(attention)
    assert_as_eager(fused, attention)
    report = fused.reports[0]
    assert not fused.calls("attention_forward") and report.advice and report.obstacle.startswith(f"`{obstacle}`")


@pytest.mark.parametrize(
    "function",
    [
        lambda s: F.leaky_relu(F.softplus(s * 40) / 40 - 1, 0.2, inplace=True),
        lambda s: F.softplus(s * 9).log() / 9 + (s * 1e-5).expm1() * 1e5,
        lambda s: F.gelu(s) + F.gelu(s, approximate="tanh") - F.silu(s),
        lambda s: F.logsigmoid(s) + F.elu(s) * F.hardswish(s) / 4,
        lambda s: torch.lerp(s, 2**s / 9, 0.1) + (s * s + 1) ** -1.5 + (s / 4).cosh().log2() * s.sign(),
    ],
)
def test_functions_that_torch_decomposes(function):
    assert_fuses(lambda q, k, v, *_: function(q @ k.mT / 3).softmax(-1) @ v)


KINKED = "relu6 hardtanh hardsigmoid hardswish leaky_relu elu selu celu softshrink hardshrink softsign logsigmoid"
KINKED_TOO = [
    lambda s: s.clamp(-1, 3) + s.clamp_min(0) - s.clamp_max(0.5),
    lambda s: (s / 4 + 0.25).logit(0.25),
    lambda s: s.xlogy(s * s + 2) / 9,  # or the largest score would take all the weight
    lambda s: torch.special.xlog1py(s, s * s + 1) / 9,
]


@pytest.mark.parametrize("function", [*(getattr(F, name) for name in KINKED.split()), *KINKED_TOO])
def test_the_gradient_at_a_kink_is_eagers(function):
    """Keys of zeros leave each score at its bias."""
    kinks = torch.tensor([0, 1, -1, 3, -3, 6, 0.5, -0.5]).repeat(S // 8)

    def attention(q, k, v, *_):
        return function(q @ (k - k.detach()).mT + kinks).softmax(-1) @ v

    assert_fuses(attention)
