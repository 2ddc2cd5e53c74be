"""Softmaxes that are written out or have a sink, and near misses."""

import pytest
import torch
import torch.nn.functional as F

from tests.lowering.graphs import Fused, assert_as_eager, assert_fuses
from tests.support import NEG_INF


def normalised_by(softmax):
    return lambda q, k, v, bias, keep: softmax((q @ k.mT + bias).masked_fill(~keep, NEG_INF)) @ v


def shifted(s, dim=-1):
    return s - s.amax(dim, keepdim=True)


def over_sum(e, dim=-1):
    return e / e.sum(dim, keepdim=True)


def in_place(s):
    s -= s.detach().amax(-1, keepdim=True)
    s.exp_()
    return over_sum(s)


def divided_late(finish):
    def attention(q, k, v, bias, keep):
        e = shifted(q @ k.mT + bias).exp()
        return finish(e @ v, e.sum(-1, keepdim=True))

    return attention


def with_sink(attend, pick=lambda bias: bias[:, :1, :1]):
    def attention(q, k, v, bias, keep):
        scores = (q @ k.mT).masked_fill(~keep, NEG_INF)
        return attend(scores, pick(bias).expand(*scores.shape[:-1], 1)) @ v

    return attention


def sink_last(s, sink):
    return torch.cat([s, sink], -1).softmax(-1)[..., :-1]


def sink_with_a_maximum(s, sink):
    joined = torch.cat([s, sink], dim=3)
    return F.softmax(joined - joined.max(dim=-1, keepdim=True).values, dim=-1, dtype=joined.dtype)[..., :-1]


def maximum_returned(q, k, v, *_):
    highest = (scores := q @ k.mT).amax(-1, keepdim=True)
    return (scores - highest).softmax(-1) @ v, highest


def argmax_returned(q, k, v, *_):
    highest, where = (scores := q @ k.mT).max(-1, keepdim=True)
    return (scores - highest).softmax(-1) @ v, where.float()


def summed_without_gradients(s):
    e = shifted(s).exp()
    with torch.no_grad():
        total = e.sum(-1, keepdim=True)
    return e / total


FUSED = {
    "exp and sum": normalised_by(lambda s: over_sum(s.exp())),
    "amax": normalised_by(lambda s: over_sum(shifted(s).exp())),
    "detached max": normalised_by(lambda s: over_sum(torch.exp(s - s.max(-1)[0].detach()[..., None]))),
    "max before softmax": normalised_by(lambda s: (s - torch.max(s, dim=-1, keepdim=True).values).softmax(-1)),
    "reciprocal": normalised_by(lambda s: (e := shifted(s).exp()) * (1 / e.sum(3).unsqueeze(3))),
    "logsumexp": normalised_by(lambda s: (s - s.logsumexp(-1, keepdim=True)).exp()),
    "log_softmax": normalised_by(lambda s: F.log_softmax(s, -1).exp()),
    "in place": normalised_by(in_place),
    "transposed": lambda q, k, v, *_: over_sum(shifted(k @ q.mT, -2).exp(), -2).mT @ v,
    "divided late": divided_late(lambda out, total: out / total),
    "divided after a view": divided_late(lambda out, total: out.transpose(1, 2) / total.transpose(1, 2)),
    "sink last": with_sink(sink_last),
    "sink first": with_sink(lambda s, sink: torch.cat((sink, s), -1).softmax(-1)[:, :, :, 1:]),
    "sink with a maximum": with_sink(sink_with_a_maximum),
    "one sink for all": with_sink(sink_last, lambda bias: bias[0, 0, 0]),
    "sink of zero": with_sink(lambda s, sink: sink_last(s, torch.zeros_like(s[..., :1]))),
}

LEFT = {
    "epsilon": normalised_by(lambda s: (e := shifted(s).exp()) / (e.sum(-1, keepdim=True) + 0.1)),
    "sum over queries": lambda q, k, v, *_: over_sum((q @ k.mT).exp(), -2) @ v,
    "sum of another row": normalised_by(lambda s: (e := shifted(s).exp()) / e.sum(-1, keepdim=True).mT),
    "maximum over queries": lambda q, k, v, *_: shifted(q @ k.mT, -2).softmax(-1) @ v,
    "maximum of another row": lambda q, k, v, *_: ((s := q @ k.mT) - s.amax(-1)[..., None, :]).softmax(-1) @ v,
    "detached sum": normalised_by(lambda s: (e := shifted(s).exp()) / e.sum(-1, keepdim=True).detach()),
    "detached logsumexp": normalised_by(lambda s: (s - s.logsumexp(-1, keepdim=True).detach()).exp()),
    "summed without gradients": normalised_by(summed_without_gradients),
    "sum over exponentials": lambda q, k, v, *_: ((e := (q @ k.mT / 9).exp()).sum(-1, keepdim=True) / e) @ v,
    "multiplied late": divided_late(lambda out, total: out * total),
    "divided late by another head": divided_late(lambda out, total: out / total[:, :1]),
    "sum returned": divided_late(lambda out, total: (out / total, total)),
    "maximum returned": maximum_returned,
    "argmax returned": argmax_returned,
    "sink per query": with_sink(sink_last, lambda bias: bias[:, :, :1]),
    "another column dropped": with_sink(lambda s, sink: torch.cat([s, sink], -1).softmax(-1)[..., 1:]),
}


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("dynamic", [False, True])
def test_fuses(name, dynamic):
    fused = assert_fuses(FUSED[name], dynamic)
    assert not fused.calls("exp")


@pytest.mark.parametrize("name", LEFT)
def test_leaves(name):
    fused = Fused(LEFT[name])
    assert_as_eager(fused, LEFT[name])
    assert not fused.calls("attention_forward")
