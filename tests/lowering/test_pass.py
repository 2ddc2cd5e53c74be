"""The pass never changes a result: attention that it must fuse, and near misses that it must leave."""

import functools
import logging
import math

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from compiled_attn.lowering import fuse
from compiled_attn.lowering.rewrite import results
from compiled_attn.problem.device import Device
from tests.lowering.graphs import B, D, Fused, H, S, assert_as_eager, assert_fuses, inputs
from tests.support import NEG_INF


def attend(scores, v):
    return scores.softmax(-1) @ v


def distance(q):
    positions = torch.arange(q.shape[-2])
    return positions[:, None] - positions


def modified(change):
    return lambda q, k, v, bias, keep: attend(change(q @ k.mT, bias, keep), v)


def in_place(q, k, v, bias, keep):
    scores = q @ k.mT
    scores.div_(3)
    scores += bias
    scores.masked_fill_(~keep, NEG_INF)
    return attend(scores, v).mul_(2)


def mask_written_through_a_view(q, k, v, bias, keep):
    mask = torch.zeros(q.shape[-2], q.shape[-2])
    mask[:, 3:7] = NEG_INF
    return attend(q @ k.mT + mask, v)


def mask_changed_between_layers(q, k, v, bias, keep):
    first = attend((q @ k.mT).masked_fill(~keep, NEG_INF), v)
    keep[..., 1:9] = False
    return attend((first @ k.mT).masked_fill(~keep, NEG_INF), v)


def mask_changed_before_the_softmax(q, k, v, bias, keep):
    mask = torch.where(keep, 0.0, -3.0).cumsum(-1)
    scores = q @ k.mT + mask
    F.relu(mask, True)
    return attend(scores, v), mask


def output_written_through_a_view(q, k, v, bias, keep):
    out = attend(q @ k.mT, v)
    out.flatten(2).mul_(2)
    return out


def bias_made_without_gradients(q, k, v, bias, keep):
    with torch.no_grad():
        doubled = bias * 2
    return attend(q @ k.mT + doubled + bias.detach() * bias, v)


def windows_folded_into_the_batch(q, k, v, bias, keep):
    scores = (q @ k.mT).unflatten(1, (2, 2)) + bias[:2]
    return attend(scores.flatten(1, 2), v)


def grouped_by_broadcasting(q, k, v, bias, keep):
    return attend(q.unflatten(1, (2, 2)) @ k[:, :2, None].mT, v[:, :2, None]).flatten(1, 2)


def transposed_scores(q, k, v, bias, keep):
    return (v.mT @ (k @ q.mT + bias).softmax(-2)).mT


def with_autocast(q, k, v, bias, keep):
    with torch.autocast("cpu", torch.bfloat16):
        return attend(q.round() @ k.round().mT / 8 + bias, v)


FUSED = {
    "scaled by the head dim": modified(lambda s, b, m: s / math.sqrt(D)),
    "scaled by the length": modified(lambda s, b, m: s * (3 / s.shape[-1])),
    "learned scale": modified(lambda s, b, m: s * b[:, :1, :1].exp()),
    "softcap": modified(lambda s, b, m: torch.where(m, (s / 2).tanh() * 2, NEG_INF)),
    "leaky": modified(lambda s, b, m: torch.where(s > 0, s, 0.1 * s).clamp(-0.5, 2) + b.relu().square()),
    "finite fill in empty rows": modified(lambda s, b, m: s + (1.0 - (m & (distance(s) > 2)).float()) * -1e9),
    "replacing fill in empty rows": modified(lambda s, b, m: s.masked_fill(distance(s) < 5, -1e30)),
    "float triangle": modified(lambda s, b, m: s.masked_fill(s.new_ones(s.shape[2:]).tril() == 0, NEG_INF)),
    "strided window": modified(lambda s, b, m: s.masked_fill((distance(s) % 3 != 0) | (distance(s) // 8 > 1), NEG_INF)),
    "alibi": modified(lambda s, b, m: s - 2.0 ** -torch.arange(H).view(H, 1, 1) * distance(s).abs()),
    "relative table": modified(lambda s, b, m: s + b[0, 0][distance(s)]),
    "constant relative table": modified(lambda s, b, m: s + b[0, 0].detach()[distance(s)]),
    "bias used both ways round": modified(lambda s, b, m: s + b - 2 * b.mT),
    "reshaped bias subtracted": modified(lambda s, b, m: s - b.flatten(1).view(H, 32, -1).mT.reshape(b.shape)),
    "bias from a product": modified(lambda s, b, m: b @ b.mT / 9 + s),
    "slice of a larger mask": modified(
        lambda s, b, m: s + torch.arange(4096.0).view(64, 64).sin()[3 : 3 + s.shape[-1], -s.shape[-1] :]
    ),
    "documents from their lengths": modified(
        lambda s, b, m: s + torch.repeat_interleave(torch.full((3,), S // 3), output_size=S)
    ),
    "as many documents as keys": modified(
        lambda s, b, m: s + torch.repeat_interleave(torch.arange(S) % 3, output_size=S) / 8
    ),
    "eight-bit overflow": modified(lambda s, b, m: s + (distance(s).to(torch.int8) * 20 > 0)),
    "comparison of rounded floats": modified(lambda s, b, m: s + ((distance(s) + 1000).bfloat16() > 1001)),
    "more operands than slots": modified(lambda s, b, m: s + sum(b.roll(n, -1) for n in range(9))),
    "einsum": lambda q, k, v, *_: torch.einsum("bijh,bhjd->bihd", torch.einsum("bhid,bhjd->bijh", q, k).softmax(2), v),
    "matrices": lambda q, k, v, *_: attend(q[0, 0].mm(k[0, 0].T), v[0, 0]),
    "shared keys": lambda q, k, v, *_: attend(q @ k[0, 0].T, v[:1, :1]),
    "interleaved heads": lambda q, k, v, *_: attend(q @ k[:, :2].repeat_interleave(2, 1).mT, v),
    "tiled heads": lambda q, k, v, *_: attend(q @ k[:, :2].repeat(1, 2, 1, 1).mT, v[:, :2].repeat(1, 2, 1, 1)),
    "idle dropout": lambda q, k, v, *_: F.dropout((q @ k.mT).softmax(-1), 0.5, training=False) @ v,
    "checkpointed": lambda q, k, v, *_: checkpoint(lambda x: attend(x @ k.mT, v), q, use_reentrant=False),
    **{
        function.__name__: function
        for function in (
            *(in_place, mask_written_through_a_view, mask_changed_between_layers, mask_changed_before_the_softmax),
            output_written_through_a_view,
            *(bias_made_without_gradients, windows_folded_into_the_batch, grouped_by_broadcasting, transposed_scores),
        )
    },
}


def weights_returned(q, k, v, *_):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def scores_written_through_a_view(q, k, v, *_):
    scores = q @ k.mT
    scores[..., 3] = NEG_INF
    return attend(scores, v)


def scores_added_to_an_input(q, k, v, bias, keep):
    total = (bias * 1).expand(B, -1, -1, -1).cumsum(0)
    total += q @ k.mT
    return attend(total, v), total


def weights_made_without_gradients(q, k, v, *_):
    with torch.no_grad():
        weights = (q @ k.mT).softmax(-1)
    return weights @ v


def transposed_in_place(q, k, v, *_):
    return attend((q @ k.mT).transpose_(-1, -2), v)


# Each with part of the reason that is logged.
LEFT = {
    "softmax over queries": (lambda q, k, v, *_: (q @ k.mT).softmax(-2) @ v, "another axis"),
    "gated weights": (lambda q, k, v, b, m: ((q @ k.mT).softmax(-1) * b) @ v, "changed before"),
    "symmetrised scores": (modified(lambda s, b, m: s + s.mT), "mixed with others"),
    "normalised scores": (modified(lambda s, b, m: s / s.std(-1, keepdim=True)), "used elsewhere"),
    "double softmax": (lambda q, k, v, *_: (q @ k.mT).double().softmax(-1).float() @ v, "float64"),
    "under vmap": (lambda q, k, v, *_: torch.vmap(lambda q, k, v: attend(q @ k.mT, v))(q, k, v), "function transform"),
    "weights returned": (weights_returned, "more than one product"),
    "scores written through a view": (scores_written_through_a_view, "no chain"),
    "scores added to an input": (scores_added_to_an_input, "used elsewhere"),
    "weights made without gradients": (weights_made_without_gradients, "gradients are switched"),
    "transposed in place": (transposed_in_place, "changed in place"),
}


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("dynamic", [False, True])
def test_fuses(name, dynamic):
    assert_fuses(FUSED[name], dynamic)


@pytest.mark.parametrize("name", LEFT)
def test_leaves(name, caplog):
    function, reason = LEFT[name]
    fused = Fused(function)
    with caplog.at_level(logging.INFO, "compiled_attn"):
        assert_as_eager(fused, function)
    assert not fused.calls("attention_forward")
    assert reason in caplog.text


@pytest.mark.parametrize(
    "name", ["scaled by the length", "finite fill in empty rows", "alibi", "slice of a larger mask"]
)
def test_one_graph_serves_every_length(name):
    fused = Fused(FUSED[name], dynamic=True)
    assert_as_eager(fused, FUSED[name])
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in (11, 37):
            assert_as_eager(fused, FUSED[name], lambda length=length: inputs(length))


def test_autocast_decides_the_dtype():
    fused = Fused(with_autocast)
    assert_as_eager(fused, with_autocast, tolerance=0.03)
    assert fused.is_fused


def test_widened_inputs_keep_the_precision_that_was_asked_for():
    def attention(q, k, v, *_):
        return attend(q.float() @ k.float().mT, v.float())

    args = inputs(dtype=torch.bfloat16)
    torch.testing.assert_close(Fused(attention)(*args), attention(*args))


def test_a_float16_fill_swallows_the_terms_after_it():
    def attention(q, k, v, bias, keep):
        return attend(q @ k.mT / 8 + torch.where(distance(q) > 3, 0.0, -65504.0).half() + bias, v)

    args = inputs(dtype=torch.float16)
    torch.testing.assert_close(Fused(attention)(*args)[:, :, 0], args[2].mean(-2), atol=1e-3, rtol=1e-3)


def test_dropout_keeps_its_rate():
    def attention(q, k):
        weights = F.dropout((q @ k.mT).softmax(-1), 0.25)
        return (weights @ torch.eye(q.shape[-2])).view(weights.shape)

    q, k, *_ = inputs()
    fused = Fused(attention, dynamic=True)
    out = fused(q, k)
    torch.testing.assert_close(out, (q @ k.mT).softmax(-1) * (out != 0) / 0.75)
    assert (out == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert fused.calls("attention_forward")
    assert not fused.calls("dropout")


@pytest.mark.parametrize(
    ("queries", "keys", "is_causal", "is_fused"),
    [(32, 32, True, False), (1, 2**22, True, False), (2048, 2048, True, True), (2048, 2048, False, False)],
)
def test_by_default_only_what_gains_is_fused(monkeypatch, queries, keys, is_causal, is_fused):
    def attention(q, k):
        scores = q @ k.mT
        return attend(scores + torch.full((queries, keys), NEG_INF).triu(1) if is_causal else scores, k)

    monkeypatch.delenv("COMPILED_ATTN_FUSE")
    fused = Fused(attention, backend="eager")
    fused(torch.ones(4, queries, 2), torch.ones(4, keys, 2))
    assert fused.is_fused == is_fused


def repeated(step, count, x):
    return functools.reduce(lambda x, _: step(x), range(count), x)


def doubled(x):
    return repeated(lambda x: x + x, 30, x)


def report_on(change=lambda s: s, queries=(2, 24, 8), keys=None, dtype=torch.float32):
    """What the pass says of fake tensors, which may be huge. A site that it leaves must be just as it was."""
    with FakeTensorMode():
        q, k = (torch.empty(shape, dtype=dtype) for shape in (queries, keys or queries))
        graph = make_fx(lambda q, k: attend(change(q @ k.mT), k), pre_dispatch=True)(q, k).graph
    before = str(graph)
    (report,) = fuse.fuse_attention(graph)
    assert report.fused or str(graph) == before
    return report


def with_many_masks(s):
    for n in range(3, 31):
        keep = functools.reduce(lambda x, m: x * (100 * n + m) % (n + m), range(6), torch.arange(24))
        s = s.masked_fill(keep > torch.arange(24)[:, None], -1e9)
    return s


def with_a_large_derivative(s):
    """The sum has 382 nodes, and its derivative over 512."""
    terms = [(s * (n + 2)).sin().tanh().sigmoid() for n in range(64)]
    while len(terms) > 1:
        terms = [a + b for a, b in zip(terms[::2], terms[1::2], strict=True)]
    return terms[0]


PAST_A_LIMIT = {
    "six dimensions": ({"queries": (2, 2, 2, 2, 24, 8)}, "2 to 5 dimensions"),
    "queries": ({"queries": (2**28, 8), "keys": (24, 8)}, "not below 268,435,456"),
    "keys": ({"keys": (2, 2**28, 8)}, "not below 268,435,456"),
    "batch": ({"queries": (2**28, 1, 24, 8)}, "not below 268,435,456"),
    "tensors": ({"change": lambda s: repeated(lambda x: x + torch.rand(24, 24), 9, s)}, "more than 8 tensors"),
    "nodes": ({"change": with_many_masks}, "more than 8 tensors"),  # if each mask is stored instead
    "nodes of the derivative": ({"change": with_a_large_derivative}, "too many steps"),
    "long chain": ({"change": lambda s: repeated(torch.sin, 40, s)}, "no chain of fewer than 32"),
    "long chain beside a short one": ({"change": lambda s: s + repeated(torch.sin, 200, s)}, "too many steps"),
    "doubling": ({"change": doubled}, "too many steps"),
    "float16 terms": (
        {"change": lambda s: repeated(lambda x: x + x, 9, s) + torch.rand(24).half(), "dtype": torch.float16},
        "too many steps",
    ),
}
# What is too much to follow is stored.
COSTLY_TO_FOLLOW = {
    "doubled bias": lambda s: s + doubled(torch.rand(24, 24)),
    "doubled mask": lambda s: s.masked_fill(repeated(lambda x: x | x, 30, torch.rand(24, 24) > 0.5), NEG_INF),
    "overlapping slices": lambda s: s + repeated(lambda x: x[1:-1] + x[2:], 16, torch.rand(56, 24)),
    "table of many dimensions": lambda s: s + torch.rand([2] * 40)[(distance(s) % 2,) * 40],
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_leaves_what_is_past_a_limit(name):
    options, reason = PAST_A_LIMIT[name]
    assert reason in report_on(**options).reason


@pytest.mark.parametrize("name", COSTLY_TO_FOLLOW)
def test_an_operand_is_followed_only_so_far(name):
    assert report_on(COSTLY_TO_FOLLOW[name]).fused


def test_a_long_chain_of_views():
    assert not report_on(lambda s: repeated(lambda x: x.mT, 400, s)).fused


@pytest.mark.parametrize(("head_dim", "is_fused"), [(256, True), (264, False)])
def test_wide_heads_on_a_gpu(monkeypatch, head_dim, is_fused):
    monkeypatch.delenv("COMPILED_ATTN_FUSE")
    monkeypatch.setattr(fuse, "describe_device", lambda _: Device("cuda", 0, "sm80", 108, 166912, 40 << 20))
    report = report_on(queries=(2, 24, head_dim), dtype=torch.float16)
    assert report.fused if is_fused else "head dims over 256" in report.reason


def test_a_dynamic_integer_of_any_size():
    def attention(q, k, v, window):
        return attend((q @ k.mT).masked_fill(distance(q) > window, NEG_INF), v)

    args = *inputs()[:3], 2**31 - 1
    fused = Fused(attention, dynamic=True, backend="eager")
    torch.testing.assert_close(fused(*args), attention(*args))
    assert fused.is_fused


def test_a_run_time_integer_wraps_beside_eight_bits():
    def attention(q, k, v, levels, limit):
        return attend((q @ k.mT).masked_fill(levels[:, None].maximum(levels) < limit, -3), v)

    fused, args = Fused(attention, dynamic=True), (*inputs()[:3], torch.randint(200, (S,), dtype=torch.uint8))
    for limit in (100, 300):
        torch.testing.assert_close(fused(*args, limit), attention(*args, limit))
    assert fused.is_fused


DEPENDS_ON_DATA = {
    "a layer": lambda q, k, v, bias, keep: attend(q @ k.mT + bias[keep[0, 0, 0, :3].sum().item()], v),
    "a length": lambda q, k, v, bias, keep: attend(q @ k[:, :, : (n := keep[0, 0, 0].sum().item())].mT, v[:, :, :n]),
    "some keys": lambda q, k, v, bias, keep: attend(q @ (kept := k[:, :, keep[0, 0, 0]]).mT, kept),
}


@pytest.mark.parametrize("name", DEPENDS_ON_DATA)
@torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True)
def test_an_operand_that_is_cut_out_by_data(name):
    assert_fuses(DEPENDS_ON_DATA[name])


def test_an_internal_error_leaves_the_graph_as_it_was(monkeypatch):
    def two_layers(q, k, v, bias, keep):
        return FUSED["softcap"](FUSED["softcap"](q, k, v, bias, keep), k, v, bias, keep)

    outcomes = iter([results.output, lambda *_: 1 / 0])
    # The first site is prepared in full, and the second fails halfway.
    monkeypatch.setattr(results, "output", lambda *args: next(outcomes)(*args))
    monkeypatch.delenv("COMPILED_ATTN_CHECK")
    fused = Fused(two_layers)
    with pytest.warns(UserWarning, match="left a graph unfused .*ZeroDivisionError"):
        assert_as_eager(fused, two_layers)
    assert not fused.calls("attention_forward") + fused.calls("tile_map")
