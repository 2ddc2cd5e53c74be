"""The graphs that the pass leaves. After an intended change, EXPECTTEST_ACCEPT=1 updates them."""

import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from tests.lowering.graphs import Fused, copying_as_on_a_gpu
from tests.support import NEG_INF


@copying_as_on_a_gpu()
def rewritten(function, *args):
    fused = Fused(function)
    fused(*args)
    return fused.code


def qkv(*lead):
    return [torch.randn(*lead, 32, 16, requires_grad=True) for _ in range(3)]


def test_a_causal_mask_is_never_stored():
    def attention(q, k, v):
        i = torch.arange(32)
        return (q @ k.mT / 4).masked_fill(i > i[:, None], NEG_INF).softmax(-1) @ v

    assert_expected_inline(
        rewritten(attention, *qkv(2, 3)),
        """\
t0 = attention_forward(q, k, v, 0.25, 0.0, False, where(le(j, i), score, -inf))
t1 = getitem(t0, 0)
t2 = clone(t1)""",
    )


def test_repeated_heads_and_transposes_are_never_copied():
    def attention(q, k, v):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        k, v = (x[:, :, None].expand(2, 2, 3, 32, 16).reshape(2, 6, 32, 16) for x in (k, v))
        weights = F.dropout((q @ k.mT).softmax(-1, dtype=torch.float32), 0.1)
        return (weights @ v).transpose(1, 2).reshape(2, 32, 96)

    inputs = (torch.randn(2, 32, heads, 16) for heads in (6, 2, 2))
    assert_expected_inline(
        rewritten(attention, *inputs),
        """\
t0 = permute(q, [0, 2, 1, 3])
t1 = permute(k, [0, 2, 1, 3])
t2 = permute(v, [0, 2, 1, 3])
t3 = randint(9223372036854775807)
t4 = attention_forward(t0, t1, t2, t3, 1.0, 0.1, True, score)
t5 = getitem(t4, 0)
t6 = permute(t5, [0, 2, 1, 3])
t7 = clone(t6)
t8 = reshape(t7, [2, 32, 96])""",
    )


def test_layers_share_a_tile_map_and_a_packed_bias():
    def attention(q, k, v, table, padding):
        keep = torch.ones(32, 32).tril().bool() & padding[:, None, None]
        bias = table.permute(2, 0, 1) + torch.where(keep, 0.0, -1e9)
        for _ in range(2):
            q = (q @ k.mT + bias).softmax(-1) @ v
        return q

    inputs = *qkv(2, 3), torch.randn(32, 32, 3, requires_grad=True), torch.ones(2, 32, dtype=torch.bool)
    assert_expected_inline(
        rewritten(attention, *inputs),
        """\
t0 = getitem(padding, [slice(None, None, None), None, None])
t1 = permute(table, [2, 0, 1])
t2 = reshape(t1, [1, 3, 32, 32])
t3 = contiguous(t2)
t4 = snapshot(t0)
t5 = detach(t3)
t6 = detach(t4)
t7 = tile_map(t5, t6, [2, 3, 32, 32], cpu, add(score, add(tensor0[0, head, i, j], where(and(le(j, i), tensor1[batch, 0, 0, j]), 0.0, -1000000000.0))))
t8 = attention_forward(q, k, v, t7, t3, t4, 1.0, 0.0, False, add(score, add(tensor0[0, head, i, j], where(and(le(j, i), tensor1[batch, 0, 0, j]), 0.0, -1000000000.0))))
t9 = getitem(t8, 0)
t10 = clone(t9)
t11 = attention_forward(t10, k, v, t7, t3, t4, 1.0, 0.0, False, add(score, add(tensor0[0, head, i, j], where(and(le(j, i), tensor1[batch, 0, 0, j]), 0.0, -1000000000.0))))
t12 = getitem(t11, 0)
t13 = clone(t12)""",
    )


def test_batch_and_heads_folded_for_bmm():
    def attention(q, k, v, alibi, mask):
        scores = alibi.baddbmm(q.flatten(0, 1), k.flatten(0, 1).mT, alpha=0.25).view(2, 3, 32, 32)
        return torch.bmm((scores + mask).softmax(-1).view(6, 32, 32), v.flatten(0, 1))

    inputs = *qkv(2, 3), torch.randn(6, 1, 32), torch.zeros(2, 1, 32, 32)
    assert_expected_inline(
        rewritten(attention, *inputs),
        """\
t0 = snapshot(alibi)
t1 = reshape(t0, [2, 3, 1, 32])
t2 = detach(t1)
t3 = detach(mask)
t4 = tile_map(t2, t3, [2, 3, 32, 32], cpu, add(add(score, tensor0[batch, head, 0, j]), mask(tensor1[batch, 0, i, j])))
t5 = attention_forward(q, k, v, t4, t1, mask, 0.25, 0.0, False, add(add(score, tensor0[batch, head, 0, j]), mask(tensor1[batch, 0, i, j])))
t6 = getitem(t5, 0)
t7 = clone(t6)
t8 = reshape(t7, [6, 32, 16])""",
    )


def test_an_operand_that_is_overwritten_is_copied_first():
    def attention(q, k, v):
        scores = q @ k.mT
        k.zero_()
        return scores.softmax(-1) @ v

    assert_expected_inline(
        rewritten(attention, *(x.detach() for x in qkv(2))),
        """\
t0 = snapshot(k)
t1 = zero_(k)
t2 = attention_forward(q, t0, v, 1.0, 0.0, False, score)
t3 = getitem(t2, 0)
t4 = clone(t3)""",
    )
