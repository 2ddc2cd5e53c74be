"""Attention inside a compiled `torch.func.jvp` is fused, and has eager's tangents and gradients."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.lowering.graphs import Fused, assert_as_eager, inputs
from tests.lowering.test_pass import FUSED


def pushed(function):
    def with_tangents(q, k, v, bias, keep):
        primals = q, k, v, bias
        tangents = tuple(x.detach().flip(-1) for x in primals)
        out, tangent = torch.func.jvp(lambda *duals: function(*duals, keep), primals, tangents)
        return out, tangent.detach()

    return with_tangents


def with_statistics(q, k, v, bias, keep):
    scores = q @ k.mT + bias
    return scores.softmax(-1) @ v * scores.logsumexp(-1, True) + scores.detach().logsumexp(-1, True)


def under_no_grad(q, k, v, bias, keep):
    with torch.no_grad():
        return (q @ k.mT + bias.detach()).softmax(-1) @ v


def sdpa(q, k, v, bias, keep):
    with sdpa_kernel(SDPBackend.MATH):  # no other has a forward mode
        return F.scaled_dot_product_attention(q, k, v, bias.where(keep, -torch.inf))


SPELLINGS = (
    *("learned scale", "softcap", "alibi", "relative table", "constant relative table", "in_place"),
    *("bias_made_without_gradients", "finite fill in empty rows", "transposed_scores"),
)


@pytest.mark.parametrize("function", [*map(FUSED.get, SPELLINGS), with_statistics, under_no_grad, sdpa])
def test_fuses(function):
    fused = Fused(pushed(function))
    assert_as_eager(fused, pushed(function))
    assert fused.is_fused, fused.reports


def test_a_tangent_that_is_written_into_another_tensor_is_kept():
    def function(q, k, v, bias, keep):
        addend = torch.zeros(bias.shape)
        addend[..., :5] = bias[..., :5]
        return (q @ k.mT + addend).softmax(-1) @ v

    assert_as_eager(Fused(pushed(function)), pushed(function))


def test_a_statistic_without_a_gradient_keeps_its_tangent():
    def function(q, k, v, *_):
        scores = q @ k.mT
        with torch.no_grad():
            log_sum = scores.logsumexp(-1, True)
        return scores.softmax(-1) @ v * log_sum

    assert_as_eager(Fused(pushed(function)), pushed(function))


def test_no_error_is_logged(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("torch._subclasses.fake_tensor"), "handlers", [caplog.handler])
    Fused(pushed(with_statistics))(*inputs())
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


def test_bare_duals_are_left_alone():
    def function(q, k, v, *_):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual((forward_ad.make_dual(q, v) @ k.mT).softmax(-1) @ v).tangent.detach()

    fused = Fused(function)
    assert_as_eager(fused, function)
    assert "torch.func.jvp" in str(fused.reports[0])
