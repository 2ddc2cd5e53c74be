"""Biases that are looked up in a small table, whose gradient the pass spreads over copies of it."""

import pytest
import torch
import torch.nn.functional as F

from compiled_attn.lowering.fuse import fuse_attention
from tests.lowering.graphs import Fused, assert_as_eager
from tests.support import assert_matches

HEADS, ENTRIES = 3, 4


def inputs(length=48, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    shapes = [(2, HEADS, length, 16)] * 3 + [(ENTRIES, HEADS)]
    i = torch.arange(length, device=device)
    floats = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]
    return [*floats, (i - i[:, None]).abs().clamp(max=ENTRIES - 1)]


def attention_with(bias):
    def attention(q, k, v, table, buckets):
        for _ in range(2):
            scores = q @ k.mT / 4
            q = (scores + bias(table, buckets)).softmax(-1) @ v
        return q

    return attention


def embedded(table, buckets, **options):
    return F.embedding(buckets, table, **options).permute(2, 0, 1)


def changed_in_place(table, buckets):
    bias = F.embedding(buckets, table)
    bias[:, 0] += 1
    bias *= 2
    return bias.permute(2, 0, 1)


def scaled_in_place(table, buckets):
    return table[buckets].mul_(2).permute(2, 0, 1)


SPREAD = {
    "embedding": embedded,
    "int32": lambda table, buckets: embedded(table, buckets.int()),
    "rows": lambda table, buckets: table[buckets].permute(2, 0, 1),
    "columns": lambda table, buckets: table.T.contiguous()[:, buckets],
    "negative": lambda table, buckets: table[buckets - 2].permute(2, 0, 1),
    "flat": lambda table, buckets: table[buckets.flatten()].view(*buckets.shape, HEADS).permute(2, 0, 1),
    "arithmetic": lambda table, buckets: 16 * embedded(table, buckets).sigmoid()[None],
    "in place": scaled_in_place,
}
LEFT_ALONE = {
    "padding": lambda table, buckets: embedded(table, buckets, padding_idx=1),
    "frozen": lambda table, buckets: embedded(table.detach(), buckets),
    "few reads": lambda table, buckets: embedded(table, buckets[:1]),
    "large table": lambda table, buckets: embedded(table.repeat(100, 1), buckets),
    "two indices": lambda table, buckets: table[buckets, buckets % HEADS],
    "partly overwritten": changed_in_place,
}


@pytest.mark.parametrize("name", [*SPREAD, *LEFT_ALONE])
def test_results_and_gradients_stay(name):
    function = attention_with((SPREAD | LEFT_ALONE)[name])
    fused = Fused(function)
    assert_as_eager(fused, function, inputs, tolerance=1e-4)
    assert fused.is_fused
    assert len(fused.calls("repeat_interleave")) == 2 * (name in SPREAD)


def test_a_bias_that_layers_share_is_looked_up_once_for_any_length():
    def function(q, k, v, table, buckets):
        bias = embedded(table, buckets)
        return attention_with(lambda *_: bias)(q, k, v, table, buckets)

    fused = Fused(function, dynamic=None)
    for length in (40, 50, 300):
        assert_as_eager(fused, function, lambda length=length: inputs(length), tolerance=1e-3)
    assert len(fused.graphs) == len(fused.calls("embedding")) == len(fused.calls("repeat_interleave")) == 2


@pytest.mark.parametrize("index", [-1, ENTRIES])
def test_an_index_out_of_range_still_raises(index):
    *floats, buckets = inputs()
    buckets[5, 7] = index
    with pytest.raises(IndexError):
        Fused(attention_with(embedded))(*floats, buckets)


def test_inference_and_export_keep_the_plain_lookup():
    class Model(torch.nn.Module):
        forward = staticmethod(attention_with(embedded))

    with torch.no_grad():
        (fused := Fused(Model()))(*inputs())
    graph = torch.export.export(Model(), tuple(inputs())).graph
    assert all(report.fused for report in fuse_attention(graph))
    assert fused.is_fused and "repeat_interleave" not in fused.code + str(graph)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_inductor_is_as_accurate_as_eager(device):
    function = attention_with(embedded)
    assert_matches(torch.compile(function), function, *inputs(300, device, torch.bfloat16))
