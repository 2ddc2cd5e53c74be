"""`explain`, and how variants read."""

import logging
import re

import torch
from expecttest import assert_expected_inline

import compiled_attn
from compiled_attn.variant.expression import KEY, QUERY, SCORE
from compiled_attn.variant.readable import readable
from tests.lowering.graphs import inputs
from tests.support import NEG_INF


class Capped(torch.nn.Module):
    def forward(self, q, k, v, bias, keep):
        i = torch.arange(q.shape[-2])
        scores = (q @ k.mT / 4).tanh() * 3 + bias
        return scores.masked_fill((i > i[:, None]) | ~keep, NEG_INF).softmax(-1) @ v


class Gated(torch.nn.Module):
    def forward(self, q, k, v, bias, keep):
        return ((q @ k.mT).softmax(-1) * bias) @ v


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList([Capped(), Gated()])

    def forward(self, q, k, v, bias, keep):
        for layer in self.layers:
            q = layer(q, k, v, bias, keep)
        return q


def test_the_table(caplog):
    with caplog.at_level(logging.INFO, "compiled_attn"):
        report = compiled_attn.explain(Model(), *inputs())
    assert_expected_inline(
        re.sub(r"(?<=py:)\d+", "NN", str(report)),
        """\
Source              Module    Outcome           Details
test_explain.py:NN  layers.0  fused, reference  tanh(dot(q, k) * 0.25) * 3 + bias[head, i, j] where j <= i and keep[batch, i, j]; stored: keep, bias; copied: keep, bias
test_explain.py:NN  layers.1  not fused         the weights are changed before they meet the values: `mul` at test_explain.py:NN; multiply them only by masks, and by factors that are the same for all queries or for all keys
1 of 2 fused""",
    )
    assert report[0].source == f"{__file__}:{Capped.forward.__code__.co_firstlineno + 3}"
    assert caplog.messages == list(map(str, report))


def test_an_addend_that_may_be_a_mask_reads_as_a_sum():
    def attention(q, bias):
        return (q @ q.mT + bias).softmax(-1) @ q

    (site,) = compiled_attn.explain(attention, torch.randn(2, 2, 20, 8), torch.randn(20, 20))
    assert (site.score, site.mask) == ("dot(q, k) + bias[i, j]", None)


def test_parts_that_are_compiled_already_and_graph_breaks():
    layer = torch.compile(Capped())

    def model(q, *rest, model):
        q = layer(q, *rest)
        torch._dynamo.graph_break()
        return model(q, *rest)

    assert [site.fused for site in compiled_attn.explain(model, *inputs(), model=Gated())] == [True, False]


def test_a_graph_break_inside_the_attention():
    def attention(q, k, v, *_):
        scores = q @ k.mT
        torch._dynamo.graph_break()
        weights = scores.softmax(-1)
        torch._dynamo.graph_break()
        return weights @ v

    (site,) = compiled_attn.explain(attention, *inputs())
    assert site.advice == "keep graph breaks out of the attention"


def test_scores_from_another_graph():
    (site,) = compiled_attn.explain(lambda scores, v: scores.softmax(-1) @ v, *torch.randn(2, 24, 24))
    assert site.reason == "the scores are computed outside this graph"


def test_it_says_when_the_pass_is_off():
    def attention(q, k, v, *_):
        return (q @ k.mT).softmax(-1) @ v

    assert str(compiled_attn.explain(attention, *inputs())).endswith("1 of 1 fused")
    with compiled_attn.disable():
        assert "It is off now" in str(compiled_attn.explain(attention, *inputs()))


def test_a_model_without_attention():
    report = compiled_attn.explain(lambda x: x.exp().sum(), torch.ones(3, 3))
    message = "No attention to fuse was found. Calls of compiled_attn's own functions are not listed."
    assert (len(report), str(report)) == (0, message)


def test_parentheses_and_long_expressions():
    assert (
        readable(QUERY - (KEY - 1) * (KEY // (QUERY * 2)) - (KEY + 1), {}) == "i - (j - 1) * (j // (i * 2)) - (j + 1)"
    )
    score = SCORE
    for _ in range(60):
        score = score * score
    assert len(readable(score, {})) <= 400
