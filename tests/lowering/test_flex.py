"""FlexAttention. torch has no backward for it on a CPU, so the oracle applies the same functions to whole tensors."""

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

import compiled_attn
from compiled_attn.lowering import fuse
from compiled_attn.problem.device import Device
from tests.lowering.flex_variants import VARIANTS, Sizes, in_plain_torch
from tests.lowering.graphs import Fused
from tests.support import assert_matches, outputs_and_gradients

SIZES = Sizes(batch=2, heads=4, length=144)


@pytest.fixture(autouse=True)
def allowed_on_a_cpu(monkeypatch):
    """torch refuses gradients and maxima there before the pass has its turn."""
    module = torch.nn.attention.flex_attention
    monkeypatch.setattr(module, "_validate_device", lambda *_: None)
    theirs = module._apply_kernel_options
    monkeypatch.setattr(
        module, "_apply_kernel_options", lambda q, k, v, *rest: theirs(*[torch.empty(0, device="meta")] * 3, *rest)
    )


def inputs(heads=4, key_batch=2, length=SIZES.length):
    shapes = (2, 4, length, 16), *[(key_batch, heads, length, 16)] * 2
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def blocks_of(mask_mod, size=32, length=SIZES.length, device="cpu", batch=2, heads=4):
    return mask_mod and create_block_mask(mask_mod, batch, heads, length, length, device, BLOCK_SIZE=size)


def assert_fused_as(attention, oracle, *args, dynamic=False):
    fused = Fused(attention, dynamic)
    got, want = outputs_and_gradients(fused, args, {}), outputs_and_gradients(oracle, args, {})
    torch.testing.assert_close(got, want, atol=5e-5, rtol=5e-5)
    assert fused.is_fused and not fused.calls("flex_attention"), fused.reports
    return fused


@pytest.mark.parametrize("name", VARIANTS)
def test_variant(name):
    score_mod, mask_mod, learned = VARIANTS[name](SIZES)
    blocks = blocks_of(mask_mod, 64)
    fused = assert_fused_as(
        lambda q, k, v, *_: flex_attention(q, k, v, score_mod, blocks),
        lambda q, k, v, *_: in_plain_torch(q, k, v, score_mod, mask_mod)[0],
        *inputs(),
        *learned,
    )
    assert not fused.calls("tile_map") or name == "mask in the score"


@pytest.mark.gpu
@pytest.mark.parametrize("name", VARIANTS)
def test_variant_on_a_gpu(name):
    sizes = Sizes(2, 4, 576, "cuda")
    score_mod, mask_mod, learned = VARIANTS[name](sizes)
    blocks = blocks_of(mask_mod, 128, sizes.length, "cuda")
    torch.compiler.reset()
    attention = torch.compile(lambda q, k, v: flex_attention(q, k, v, score_mod, blocks))
    qkv = [torch.randn(2, 4, 576, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True) for _ in range(3)]

    def results(attend):
        out = attend(*qkv)
        return out, *torch.autograd.grad(out, (*qkv, *learned), qkv[0].detach().to(out))

    exact = results(lambda *args: in_plain_torch(*(x.double() for x in args), score_mod, mask_mod)[0])
    eager = results(lambda *args: in_plain_torch(*args, score_mod, mask_mod)[0])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ours = results(attention)
    assert "compiled_attn::attention_backward" in {event.name for event in profile.events()}
    for got, theirs, want in zip(ours, eager, exact, strict=True):
        floor = torch.finfo(torch.bfloat16).eps * want.abs().max()
        assert (got - want).abs().max() <= 2 * (theirs - want).abs().max() + floor


def causal(b, h, i, j):
    return j <= i


@pytest.mark.parametrize("size", [16, 24, (64, 32), 256])
def test_grouped_heads_shared_keys_and_any_blocks(size):
    blocks = blocks_of(causal, size, heads=None)
    assert_fused_as(
        lambda *args: flex_attention(*args, block_mask=blocks, enable_gqa=True, scale=0.3),
        lambda *args: in_plain_torch(*args, None, causal, scale=0.3)[0],
        *inputs(heads=2, key_batch=1),
    )


@pytest.mark.parametrize("mask_mod", [None, causal])
def test_the_blocks_are_binding(backend, mask_mod):
    """Rows of blocks: one partial; one full above the diagonal; none; one of each."""
    lists = ([1, 0, 0, 1], [[0], [0], [0], [3]], [0, 1, 0, 1], [[0], [3], [0], [1]])
    counts, indices, full_counts, full_indices = (backend.put(torch.tensor([[x]], dtype=torch.int32)) for x in lists)
    indices, full_indices = (x.expand(-1, -1, -1, 4).contiguous() for x in (indices, full_indices))
    blocks = BlockMask.from_kv_blocks(counts, indices, full_counts, full_indices, 32, mask_mod)
    keep = torch.zeros(4, 32, 4, 32, dtype=torch.bool, device=backend.device)
    keep[0, :, 0] = keep[3, :, 3] = torch.ones(32, 32).tril(0 if mask_mod else 32) > 0
    keep[1, :, 3] = keep[3, :, 1] = True
    assert_matches(
        Fused(lambda *args: flex_attention(*args, block_mask=blocks)),
        lambda *args: in_plain_torch(*args, None, lambda b, h, i, j: keep.view(128, 128)[i, j])[0],
        *backend.qkv(128, lead=(1, 2)),
    )


def test_the_log_sum_exp_and_the_largest_scores():
    def without_first_rows(b, h, i, j):
        return j < i - 3

    def oracle(*args):
        out, scores = in_plain_torch(*args, lambda s, *_: s * 3, without_first_rows)
        lse = scores[:, :, 4:].logsumexp(-1)
        return out, lse, scores.detach().amax(-1), torch.full((2, 4, 4), -torch.inf)

    def attention(*args):
        out, aux = flex_attention(*args, lambda s, *_: s * 3, blocks, return_aux=AuxRequest(lse=True, max_scores=True))
        return out, aux.lse[:, :, 4:], aux.max_scores.detach(), aux.lse[:, :, :4].detach()

    blocks = blocks_of(without_first_rows)
    assert_fused_as(attention, oracle, *inputs())


def test_dynamic_shapes():
    table = torch.randn(4, 400, requires_grad=True)

    def mod(length):
        return lambda s, b, h, i, j: s + table[h, i - j + length]

    def oracle(q, k, v, _, blocks):
        return in_plain_torch(q, k, v, mod(q.shape[2]), causal)[0]

    fused = Fused(lambda q, k, v, _, blocks: flex_attention(q, k, v, mod(q.shape[2]), blocks), dynamic=True)
    for length in (144, 100):
        args, options = (*inputs(length=length), table), {"blocks": blocks_of(causal, length=length)}
        got, want = (outputs_and_gradients(function, args, options) for function in (fused, oracle))
        torch.testing.assert_close(got, want, atol=5e-5, rtol=5e-5)
    assert [report.fused for report in fused.reports] == [True]


def test_int32_wraps():
    ids = torch.randint(1 << 30, (SIZES.length,), dtype=torch.int32)

    def mask_mod(b, h, i, j):
        return (ids[i] * 31 + (ids[j] >> 2)) % 7 < 4

    blocks = blocks_of(mask_mod)
    assert_fused_as(
        lambda *args: flex_attention(*args, block_mask=blocks),
        lambda *args: in_plain_torch(*args, None, mask_mod)[0],
        *inputs(),
    )


def test_ways_to_index():
    table, order = torch.randn(2, 4, 3, SIZES.length), torch.randperm(SIZES.length)

    def score_mod(s, b, h, i, j):
        return s + table[b][h][2][j] + table[1, :, -1][h, order[i]] * (table[b] * 2)[h][0, -j]

    bias = table[:, :, 2, None] + table[1, :, -1, order, None] * 2 * table[:, :, 0, None, -torch.arange(SIZES.length)]
    assert_fused_as(
        lambda *args: flex_attention(*args, score_mod),
        lambda *args: in_plain_torch(*args, lambda s, *_: s + bias, None)[0],
        *inputs(),
    )


def test_scores_are_not_rounded_to_the_dtype_that_they_are_traced_in():
    def score_mod(s, b, h, i, j):
        return torch.where(s > 0.1001, s, 1.001) + (i - j) * 0.001

    fused = Fused(lambda *args: flex_attention(*args, score_mod))
    fused(*(x.detach().bfloat16() for x in inputs()))
    assert "0.1001" in fused.reports[0].score and "1.001" in fused.reports[0].score


def test_layers_share_the_tile_map():
    blocks = blocks_of(causal, 64)
    fused = Fused(lambda q, k, v: flex_attention(flex_attention(q, k, v, block_mask=blocks), k, v, block_mask=blocks))
    fused(*inputs())
    assert [len(fused.calls(name)) for name in ("block_states", "tile_map_of_blocks", "attention_forward")] == [1, 1, 2]


SHORT = torch.randn(9)


@pytest.mark.parametrize(
    ("options", "reason", "obstacle"),
    [
        ({"score_mod": lambda s, b, h, i, j: s.floor()}, "not pointwise", "`floor` at "),
        ({"score_mod": lambda s, b, h, i, j: s + SHORT[(i - j) % 12]}, "outside its table", None),
        ({"score_mod": lambda s, b, h, i, j: s + (j / 41 >= i // 41)}, "how floats are rounded", "`truediv` at "),
        ({"kernel_options": {"BACKEND": "TRITON"}}, "a backend was chosen", None),
    ],
)
def test_what_stays_with_torch(options, reason, obstacle):
    blocks = blocks_of(causal)
    fused = Fused(lambda *args: flex_attention(*args, block_mask=blocks, **options))
    fused.backend = lambda module, _: lambda *args: [None]
    fused(*(x.detach() for x in inputs()))
    (report,) = fused.reports
    assert reason in report.reason and (obstacle is None or report.obstacle.startswith(obstacle + __file__))
    assert fused.calls("flex_attention")


@pytest.mark.parametrize(
    ("window", "is_training", "is_fused"), [(4096, True, True), (256, True, False), (1024, False, True)]
)
def test_alone_in_a_graph_it_needs_enough_visible_blocks(monkeypatch, window, is_training, is_fused):
    monkeypatch.delenv("COMPILED_ATTN_FUSE")
    monkeypatch.setattr(fuse, "describe_device", lambda _: Device("cuda", 0, "sm90", 132))
    blocks = blocks_of(lambda b, h, i, j: (j <= i) & (i - j < window), 128, 4096, batch=None, heads=None)
    x = torch.empty(4, 16, 4096, 64, dtype=torch.bfloat16, requires_grad=is_training)
    fused = Fused(lambda: flex_attention(x, x, x, block_mask=blocks))
    fused.backend = lambda module, _: lambda *args: [None]
    fused()
    assert fused.reports[0].fused == is_fused, fused.reports


def test_explain_names_the_users_line():
    blocks = blocks_of(causal)

    def attention(*args):
        return flex_attention(*args, block_mask=blocks)

    (site,) = compiled_attn.explain(attention, *inputs())
    assert site.fused and site.source == f"{__file__}:{attention.__code__.co_firstlineno + 1}"
    assert "j <= i" in site.mask
