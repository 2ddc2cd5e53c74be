"""Attentions in one graph that share something, or of which one reads what another computes."""

import pytest
import torch
import torch.nn.functional as F

from tests.lowering.graphs import Fused, assert_as_eager
from tests.support import NEG_INF


def masked_in_place(q, k, keep):
    scores = q @ k.mT
    scores.masked_fill_(~keep, NEG_INF)
    return scores


def through_landmarks(q, k, v, bias, keep):
    outer = (q @ k.mT).softmax(-1)
    inner = masked_in_place(k, v, keep).softmax(-1)
    return outer @ (inner.flatten(0, 1) @ v.flatten(0, 1)).view_as(v)


def through_dropped_landmarks(q, k, v, bias, keep):
    return (q @ k.mT).softmax(-1) @ (F.dropout((k @ v.mT).softmax(-1), 1.0) @ v).contiguous()


def weights_as_values(q, k, v, bias, keep):
    return ((q @ k.mT).softmax(-1) @ masked_in_place(v, k, keep).softmax(-1).mT).transpose(1, 2)


def gated_by_the_later_term(q, k, v, bias, keep):
    first, scores = (k @ v.mT).softmax(-1), masked_in_place(q, k, keep)
    log_sum = scores.logsumexp(-1, keepdim=True)
    return (first + scores.softmax(-1)) * log_sum @ v, log_sum


@pytest.mark.parametrize(
    ("attention", "forwards"),
    [(through_landmarks, 2), (through_dropped_landmarks, 2), (weights_as_values, 1), (gated_by_the_later_term, 0)],
)
def test_what_another_site_reads_is_kept(attention, forwards):
    fused = Fused(attention)
    assert_as_eager(fused, attention, tolerance=1e-4)
    assert len(fused.calls("attention_forward")) == forwards


def test_a_softmax_that_is_a_factor_is_no_term_of_a_sum():
    """With one query, it is a factor for each key."""

    def attention(q, k, v, *_):
        first, second, gate = ((q[:, :, :1] @ keys.mT).softmax(-1) for keys in (k, v, q))
        return (first + second) * gate @ v

    assert_as_eager(Fused(attention), attention)


def test_a_student_does_not_save_its_teachers_tile_map():
    def in_blocks(q, k, v):
        block = torch.arange(q.shape[2]) // 4
        return (q @ k.mT).masked_fill(block != block[:, None], NEG_INF).softmax(-1) @ v

    def attention(q, k, v, *_):
        with torch.inference_mode():
            target = in_blocks(k, q, v)
        return in_blocks(q, k, v) - target.clone()

    fused = Fused(attention)
    assert_as_eager(fused, attention)
    assert fused.is_fused
