"""What stands in for flash-attn's other modules, and for FlashAttention-3, called without `install()`."""

import functools
import inspect

import pytest
import torch
from torch.testing import assert_close

import compiled_attn
from compiled_attn import flash_attn as fa
from compiled_attn.flash_attn import extension, padding, version2, version3
from tests.interfaces import test_flash_attn
from tests.interfaces.test_flash_attn import OURS, THEIRS, oracle, qkv
from tests.ops.ragged import eager_decode, eager_varlen, rotated, starts
from tests.support import assert_as_accurate, assert_matches, evaluations, rounding_floor

pytestmark = pytest.mark.usefixtures("default_settings")
SCORING = 0.3, True, 9, -1, 4.0  # `THEIRS`, as the private functions take it
backend = test_flash_attn.backend


def test_the_order_of_version_3():
    def names(function):
        return " ".join(x.name for x in inspect.signature(function).parameters.values() if x.kind is not x.KEYWORD_ONLY)

    descales, scores = "q_descale k_descale v_descale", "window_size attention_chunk softcap"
    options = f"softmax_scale causal qv {descales} {scores} num_splits pack_gqa deterministic sm_margin"
    lengths = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q seqused_k"
    assert names(version3.flash_attn_func) == f"q k v {options} return_attn_probs"
    assert names(version3.flash_attn_varlen_func) == f"q k v {lengths} {options} return_attn_probs"
    assert names(version3.flash_attn_with_kvcache) == (
        "q k_cache v_cache k v qv rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad page_table "
        f"cu_seqlens_q cu_seqlens_k_new max_seqlen_q rotary_seqlens {descales} softmax_scale causal {scores} "
        "rotary_interleaved scheduler_metadata num_splits pack_gqa sm_margin return_softmax_lse"
    )


def test_version_3_by_position(backend):
    options = 0.3, True, None, None, None, None, (9, -1), 16, 4.0, 1, None, False, 0, True
    chunked = functools.partial(oracle, chunk_size=16)
    assert_matches(lambda *x: version3.flash_attn_func(*x, *options), chunked, *qkv(backend))
    side_by_side = torch.cat(qkv(backend, 33), 2).detach().requires_grad_()
    packed = functools.partial(version3.flash_attn_qkvpacked_func, **THEIRS, num_heads_q=4)
    assert_matches(packed, lambda x: oracle(*x.split([4, 2, 2], 2))[0], side_by_side)


def test_version_3_with_lengths_of_a_padded_batch(backend):
    used = [torch.tensor(x, dtype=torch.int32, device=backend.device) for x in ([20, 7], [30, 12])]
    cumulative = starts([20, 20], backend.device), starts([33, 33], backend.device)

    def expected(*inputs):
        out, lse = eager_varlen(*(x.flatten(0, 1) for x in inputs), *cumulative, *used, **OURS)
        return out.unflatten(0, (2, 20)), lse.unflatten(1, (2, 20)).transpose(0, 1)

    function = functools.partial(version3.flash_attn_varlen_func, **THEIRS, return_attn_probs=True)
    assert_matches(lambda *x: function(*x, None, None, 20, 33, *used), expected, *qkv(backend))


def test_version_3_with_a_cache(backend):
    q, *caches = (x.detach() for x in qkv(backend, 2))
    new, lengths = backend.randn(2, 2, 2, 2, 32, grad=False), torch.tensor([5, 30], dtype=torch.int32, device=q.device)
    expected = fa.flash_attn_with_kvcache(
        q, *(x.clone() for x in caches), *new, cache_seqlens=lengths, return_softmax_lse=True, **THEIRS
    )
    public = version3.flash_attn_with_kvcache(
        q, *caches, *new, None, None, None, lengths, return_softmax_lse=True, **THEIRS
    )
    scoring = {"softmax_scale": 0.3, "causal": True, "window_size_left": 9, "softcap": 4.0}
    private = version3._flash_attn_forward(q, *caches, *new, seqused_k=lengths, **scoring)
    assert len(public) == len(private) == 4 and torch.equal(caches[1][0, 5:7], new[1, 0])
    assert_close(public[:2], expected)
    assert_close(private[:2], expected)


@pytest.mark.parametrize("module", [version2, version3], ids=["2", "3"])
def test_sinks(backend, module):
    sinks = backend.randn(4)
    function = functools.partial(module.flash_attn_func, **THEIRS)
    assert_matches(function, lambda *x, s_aux: oracle(*x, sinks=s_aux)[0], *qkv(backend), s_aux=sinks)


class Ring(torch.autograd.Function):
    """Two blocks of keys, as ring attention drives the private functions. In the second, rows 0 to 2 see no key."""

    BLOCKS = (slice(16), False), (slice(16, None), True)

    @staticmethod
    def forward(ctx, version, q, k, v):
        parts = [
            version2._wrapped_flash_attn_forward(q, k[:, x], v[:, x], 0.0, 0.3, causal, -1, -1, 0.0, None, False)
            if version == 2
            else version3._flash_attn_forward(q, k[:, x], v[:, x], softmax_scale=0.3, causal=causal)
            for x, causal in Ring.BLOCKS
        ]
        outs, lses = torch.stack([x[0].transpose(1, 2) for x in parts]), torch.stack([x[1] for x in parts])
        out, lse = compiled_attn.merge(outs, lses)
        ctx.version = version
        ctx.save_for_backward(q, k, v, out := out.transpose(1, 2), lse)
        return out

    @staticmethod
    def backward(ctx, dout):
        q, k, v, out, lse = ctx.saved_tensors
        dq, dk, dv = q.new_empty(2, *q.shape), torch.empty_like(k), torch.empty_like(v)
        for of_q, (x, causal) in zip(dq, Ring.BLOCKS, strict=True):
            given, buffers = (dout, q, k[:, x], v[:, x], out, lse), (of_q, dk[:, x], dv[:, x])
            if ctx.version == 2:
                version2._wrapped_flash_attn_backward(*given, *buffers, 0.0, 0.3, causal, -1, -1, 0.0, None, False)
            else:
                version3._flash_attn_backward(*given, *[None] * 6, *buffers, 0.3, causal)
        return None, dq.sum(0), dk, dv


@pytest.mark.parametrize("version", [2, 3])
def test_the_private_functions_make_a_ring(backend, version):
    def expected(q, k, v):
        i, j = (torch.arange(x.shape[1], device=q.device) for x in (q, k))
        visible = (j < 16) | (j <= i[:, None] + 13)
        return oracle(q, k, v, attn_mask=visible, is_causal=False, window_left=None, softcap=None)[0]

    assert_matches(functools.partial(Ring.apply, version), expected, *qkv(backend))


def packed_step(dout, q, k, v, cumulative, dropout_p):
    options = *cumulative, 30, 50, dropout_p, *SCORING, None
    out, lse, _, rng_state = version2._flash_attn_varlen_forward(q, k, v, *options)
    grads = [torch.empty_like(x) for x in (q, k, v)]
    delta = version2._flash_attn_varlen_backward(dout, q, k, v, out, lse, *grads, *options, True, rng_state)
    return out, *grads, delta


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_private_functions_share_their_dropout(backend, is_compiled):
    inputs = [x.flatten(0, 1) for x in qkv(backend)]
    cumulative, dout = (starts([30, 10], backend.device), starts([16, 50], backend.device)), backend.randn(40, 4, 32)
    step = torch.compile(packed_step, backend="aot_eager", fullgraph=True) if is_compiled else packed_step
    torch.manual_seed(1)
    got = step(dout.detach(), *(x.detach() for x in inputs), cumulative, 0.25)
    torch.manual_seed(1)
    out = fa.flash_attn_varlen_func(*inputs, *cumulative, 30, 50, 0.25, **THEIRS, deterministic=True)
    expected = out, *torch.autograd.grad(out, inputs, dout), (out.float() * dout).sum(-1).T
    for ours, theirs in zip(got, expected, strict=True):  # they round the log-sum-exp at different points
        assert (ours - theirs).abs().max() <= rounding_floor(backend.dtype) * theirs.abs().max()


def test_the_extension_with_left_padding_and_pages(backend):
    q, k, v = (x.detach().flatten(0, 1) for x in qkv(backend))
    query_starts, key_starts = starts([30, 10], q.device), starts([33, 33], q.device)
    used, skipped, pages = (torch.tensor(x, dtype=torch.int32, device=q.device) for x in ([31, 20], [4, 9], [[0], [1]]))

    def ours(q, k, v, skipped=None, pages=None):
        k, v = (x if pages is None else x.unflatten(0, (2, 33)) for x in (k, v))
        tables, out = (query_starts, key_starts, used, skipped, pages), torch.empty_like(q)
        extension.varlen_fwd(q, k, v, out, *tables, None, 30, 33, 0.0, 0.3, False, *SCORING[1:], False, None)
        return out

    def expected(q, k, v, skipped=0, pages=None):
        first_keys = torch.cat([key_starts[:2] + skipped, key_starts[2:]])
        return eager_varlen(q, k, v, query_starts, first_keys, None, used - skipped, **OURS)[0]

    assert_as_accurate(*evaluations(ours, expected, q, k, v, skipped=skipped), q.dtype)
    assert_as_accurate(*evaluations(ours, expected, q, k, v, pages=pages), q.dtype)


def test_what_the_private_backward_refuses():
    x, lse = torch.ones(1, 4, 2, 8), torch.ones(1, 2, 4)
    with pytest.raises(ValueError, match="needs the rng_state"):
        version2._flash_attn_backward(x, x, x, x, x, lse, x, x, x, 0.5, *SCORING, None, False)
    with pytest.raises(ValueError, match=r"softmax_lse must have shape \(1, 2, 4\)"):
        version2._flash_attn_backward(x, x, x, x, x, lse.mT, x, x, x, 0.0, *SCORING, None, False)


def test_unpadding():
    x, mask = torch.randn(2, 4, 3, requires_grad=True), torch.tensor([[0, 1, 1, 0], [1, 1, 1, 0]])
    tokens, indices, cumulative, longest, used = padding.unpad_input(x, mask, torch.tensor([[0, 0, 0, 1], [0] * 4]))
    assert (indices.tolist(), cumulative.tolist(), longest, used.tolist()) == ([1, 2, 3, 4, 5, 6], [0, 3, 6], 3, [2, 3])
    assert cumulative.dtype == used.dtype == torch.int32 and torch.equal(tokens, x.flatten(0, 1)[1:7])
    again = padding.pad_input(*padding.unpad_input(x, mask)[:2], 2, 4)
    assert torch.equal(again, x * mask[..., None])
    assert torch.equal(torch.autograd.grad(again.sum(), x)[0], mask[..., None].expand_as(x).float())
    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    _, indices, cumulative, longest = padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), cumulative.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)
    with pytest.raises(ValueError, match=r"mask must have shape \(2, 4\)"):
        padding.unpad_input(x, mask[:, :3])


@pytest.mark.parametrize("module", [version2, version3], ids=["2", "3"])
def test_lengths_that_are_read_inside_a_graph(backend, module):
    def attend(x, mask):
        tokens, indices, _, longest, used = padding.unpad_input(x, mask)
        y, rows = padding.pad_input(tokens, indices, 2, 20).flatten(0, 1), torch.arange(3, device=x.device).int() * 20
        out = module.flash_attn_varlen_func(
            y, y, y, rows, rows, longest, longest, seqused_q=used, seqused_k=used, **THEIRS
        )
        return out.view(x.shape)

    def expected(x, mask):
        return oracle(x, x, x, attn_mask=mask[:, None, None])[0] * mask[..., None, None]

    mask = torch.arange(20, device=backend.device) < torch.tensor([[20], [7]], device=backend.device)
    torch.compiler.reset()
    assert_matches(torch.compile(attend, backend="aot_eager", fullgraph=True), expected, qkv(backend)[0], mask)


@pytest.mark.parametrize("module", [version2, version3], ids=["2", "3"])
def test_a_padded_batch_in_one_graph(backend, module):
    def attend(x, mask):
        tokens, indices, cumulative, longest, _ = padding.unpad_input(x, mask)
        out = module.flash_attn_varlen_func(tokens, tokens, tokens, cumulative, cumulative, longest, longest, **THEIRS)
        return padding.pad_input(out, indices, *mask.shape)

    def expected(x, mask):
        return oracle(x, x, x, attn_mask=mask[:, None, None])[0] * mask[..., None, None]

    mask = torch.arange(20, device=backend.device) < torch.tensor([[20], [7]], device=backend.device)
    torch.compiler.reset()
    assert_matches(torch.compile(attend, backend="aot_eager", fullgraph=True), expected, qkv(backend)[0], mask)


@pytest.mark.parametrize("is_paged", [False, True])
@pytest.mark.parametrize(
    ("module", "window", "is_local"),
    [
        (fa, (15, -1), True),
        (fa, (-1, 15), True),
        (fa, (16, 16), False),
        (version3, (14, -1), True),
        (version3, (-1, 1), True),
        (version3, (15, 2), False),
    ],
)
def test_a_window_that_counts_as_none_gives_all_queries_the_same_angles(module, window, is_local, is_paged):
    (q, k, v), caches, (cos, sin) = torch.randn(3, 1, 3, 2, 16), torch.randn(2, 1, 16, 2, 16), torch.randn(2, 16, 8)
    options = {"rotary_cos": cos, "rotary_sin": sin, "cache_seqlens": 4, "window_size": window}
    options["page_table"] = torch.tensor([[0, 1]], dtype=torch.int32) if is_paged else None
    out = module.flash_attn_with_kvcache(q, *caches.view(2, 1 + is_paged, -1, 2, 16), k, v, **options)
    turned = rotated(q.transpose(1, 2), cos, sin, 4 + torch.arange(3)[None] * is_local, True).float()
    expected, _ = eager_decode(turned, *caches.transpose(2, 3), (7,), window_right=1 if window[1] == 1 else None)
    assert_close(out.transpose(1, 2), expected)
