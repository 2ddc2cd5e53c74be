"""`compiled_attn.flash_attn`: its layouts, defaults and results."""

import functools

import numpy
import pytest
import torch

from compiled_attn import flash_attn as fa
from tests.ops.ragged import FP8, eager_decode, eager_varlen, paged, rotated, starts
from tests.support import Backend, assert_matches, eager_attention, outputs_and_gradients

THEIRS = {"causal": True, "window_size": (9, -1), "softcap": 4.0, "softmax_scale": 0.3}
OURS = {"is_causal": True, "window_left": 9, "softcap": 4.0, "scale": 0.3, "align": "bottom_right"}


@pytest.fixture(params=["-cpu-float32", pytest.param("-cuda-bfloat16", marks=pytest.mark.gpu)])
def backend(request):
    return Backend.named(request.param)


pytestmark = pytest.mark.usefixtures("default_settings")


def oracle(q, k, v, **options):
    out, lse = eager_attention(*(x.transpose(1, 2) for x in (q, k, v)), **OURS | options)
    return out.transpose(1, 2), lse


def qkv(backend, queries=20, keys=33):
    return backend.randn(2, queries, 4, 32), backend.randn(2, keys, 2, 32), backend.randn(2, keys, 2, 32)


@pytest.mark.parametrize(
    "more", [{}, {"deterministic": True}, {"num_splits": 3, "sm_margin": 2, "pack_gqa": True}], ids=str
)
def test_func(backend, more):
    slopes = backend.put(torch.rand(2, 4) / 4, dtype=torch.float32)
    function = functools.partial(fa.flash_attn_func, **THEIRS, **more, attention_chunk=16)
    assert_matches(function, lambda *x, **y: oracle(*x, **y, chunk_size=16)[0], *qkv(backend), alibi_slopes=slopes)
    assert function(*qkv(backend)).is_contiguous()


def test_arguments_by_position_and_a_window_in_a_tensor(backend):
    inputs = qkv(backend)
    out = fa.flash_attn_func(*inputs, 0.0, 0.3, True, torch.tensor([9, 5]), 4.0, None, False, False)
    assert torch.equal(out, fa.flash_attn_func(*inputs, **THEIRS))


def test_packed_forms(backend):
    x, cu_seqlens = backend.randn(2, 20, 3, 4, 32), starts([20, 20], backend.device)
    flat, lengths = x.flatten(0, 1), (cu_seqlens, cu_seqlens, 20, torch.tensor(20))
    expected = fa.flash_attn_func(*x.unbind(2), **THEIRS)
    for out in (
        fa.flash_attn_qkvpacked_func(x, **THEIRS),
        fa.flash_attn_kvpacked_func(x[:, :, 0], x[:, :, 1:], **THEIRS),
        fa.flash_attn_varlen_qkvpacked_func(flat, cu_seqlens, 20, **THEIRS),
        fa.flash_attn_varlen_kvpacked_func(flat[:, 0], flat[:, 1:], *lengths, **THEIRS),
    ):
        torch.testing.assert_close(out.view_as(expected), expected)


def test_varlen_with_and_without_pages(backend):
    q, k, v = (x.flatten(0, 1) for x in qkv(backend, 20, 32))
    cu_seqlens = starts([31, 9], backend.device), starts([32, 32], backend.device)
    function = functools.partial(fa.flash_attn_varlen_func, max_seqlen_q=31, max_seqlen_k=32, **THEIRS)
    assert_matches(function, lambda *x: eager_varlen(*x, **OURS)[0], q, k, v, *cu_seqlens)
    *caches, table = paged([x.detach().unflatten(0, (2, 32)).transpose(1, 2) for x in (k, v)], 16)
    out = function(q, *(x.transpose(1, 2) for x in caches), *cu_seqlens, block_table=table)
    torch.testing.assert_close(out, function(q, k, v, *cu_seqlens))


def test_probabilities_explain_the_output(backend):
    (q, k, v), dropout_p = qkv(backend, 40), 0.3
    out, lse, signed = fa.flash_attn_func(q, k, v, dropout_p, **THEIRS, return_attn_probs=True)
    wide, close = [x.float() for x in (q, k, v)], {"atol": 4 * torch.finfo(q.dtype).eps + 1e-5, "rtol": 0}
    expected = oracle(*wide, dropout_scale=(signed > 0) / (1 - dropout_p))
    torch.testing.assert_close((out.float(), lse), expected, **close)
    torch.testing.assert_close(signed.float().abs().sum(-1), lse.isfinite().float(), **close)
    assert abs((signed < 0).sum() / (signed != 0).sum() - dropout_p) < 0.05


@pytest.mark.parametrize("causal", [False, True])
def test_kvcache_turns_queries_by_position_only_under_a_mask(causal):
    (q, k, v), caches = torch.randn(3, 2, 3, 2, 32), torch.randn(2, 2, 16, 2, 32)
    (cos, sin), lengths = torch.randn(2, 16, 8), torch.tensor([4, 13], dtype=torch.int32)
    metadata = fa.get_scheduler_metadata(2, 3, 16, 2, 2, 32, lengths, max_seqlen_k_new=3)
    assert metadata.tolist() == [0, 0, 2**16 // 24]
    options = {"causal": causal, "return_softmax_lse": True, "scheduler_metadata": metadata}
    out, lse = fa.flash_attn_with_kvcache(q, *caches, k, v, cos, sin, lengths, **options)
    assert torch.equal(caches[1, 1, 13:], v[1])
    turned = rotated(q.transpose(1, 2), cos, sin, lengths[:, None] + torch.arange(3) * causal, True).float()
    expected = eager_decode(turned, *caches.transpose(2, 3), (7, 16), is_causal=causal)
    torch.testing.assert_close((out.transpose(1, 2), lse), expected)


def test_descales_count_only_beside_eight_bits():
    (q, k, v), twos = torch.randn(3, 2, 9, 2, 16).to(FP8), torch.full((2, 2), 2.0)
    wide = [x.float() for x in (q, k, v)]
    assert torch.equal(fa.flash_attn_func(*wide, v_descale=twos), fa.flash_attn_func(*wide))
    torch.testing.assert_close(fa.flash_attn_func(q, k, v, v_descale=twos), 2 * fa.flash_attn_func(*wide).bfloat16())


def test_no_probabilities_without_dropout(backend):
    q, k, v = (x.detach() for x in qkv(backend, 20, 32))
    expected_out, expected_lse = oracle(*(x.float() for x in (q, k, v)))
    close, lengths = (
        {"atol": 4 * torch.finfo(q.dtype).eps + 1e-5, "rtol": 0},
        [starts([n, n], q.device) for n in (20, 32)],
    )
    out, lse, nothing = fa.flash_attn_func(q, k, v, **THEIRS, return_attn_probs=True)
    torch.testing.assert_close((out.float(), lse), (expected_out, expected_lse), **close)
    assert nothing.shape == (0,)
    table = torch.tensor([[0], [1]], dtype=torch.int32, device=q.device)
    for keys, options in (([x.flatten(0, 1) for x in (k, v)], {}), ((k, v), {"block_table": table})):
        out, lse, nothing = fa.flash_attn_varlen_func(
            q.flatten(0, 1), *keys, *lengths, 20, 32, **THEIRS, **options, return_attn_probs=True
        )
        expected = expected_out.flatten(0, 1), expected_lse.transpose(0, 1).flatten(1)
        torch.testing.assert_close((out.float(), lse), expected, **close)
        assert nothing.shape == (0,)


X, FLAT = torch.linspace(-1, 1, 2 * 4 * 3 * 32).cos().view(2, 4, 3, 2, 16), starts([4, 4], "cpu")
Q, LENGTHS, ANGLES = X[:, :, 0], torch.tensor([1, 1], dtype=torch.int32), torch.ones(4, 8)
# Each function with its required arguments, made of `X`.
CALLS = {
    "func": lambda x: (fa.flash_attn_func, *x.unbind(2)),
    "qkvpacked": lambda x: (fa.flash_attn_qkvpacked_func, x),
    "kvpacked": lambda x: (fa.flash_attn_kvpacked_func, x[:, :, 0], x[:, :, 1:]),
    "varlen": lambda x: (fa.flash_attn_varlen_func, *x.flatten(0, 1).unbind(1), FLAT, FLAT, 4, 4),
    "varlen qkvpacked": lambda x: (fa.flash_attn_varlen_qkvpacked_func, x.flatten(0, 1), FLAT, 4),
    "varlen kvpacked": lambda x: (
        fa.flash_attn_varlen_kvpacked_func,
        x.flatten(0, 1)[:, 0],
        x.flatten(0, 1)[:, 1:],
        FLAT,
        FLAT,
        4,
        4,
    ),
    "kvcache": lambda x: (fa.flash_attn_with_kvcache, *x.unbind(2)),
}
WITH_DROPOUT = [name for name in CALLS if name != "kvcache"]


@pytest.mark.parametrize("name", WITH_DROPOUT)
def test_the_order_of_flash_attention_3_is_refused(name):
    call = functools.partial(*CALLS[name](X))
    for args in ((0.25, True), (0.0, False), (None, True), (1.0,), (0.25, numpy.True_), (None, None, 0.25), (LENGTHS,)):
        with pytest.raises(TypeError, match="suggests FlashAttention-3's"):
            call(*args)
    with pytest.raises(TypeError, match="in the place of dropout_p"):
        call(0.25, causal=True, num_splits=2)


@pytest.mark.parametrize("name", WITH_DROPOUT)
def test_the_order_of_flash_attn_2_is_taken(name):
    call = functools.partial(*CALLS[name](X))
    for args in ((0.25,), (0.25, None, True), (0, 1, 1), (0.0, 0.5, False, [1, 1], 0.0, None, True, False)):
        names = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
        torch.manual_seed(0)
        out = call(*args)
        torch.manual_seed(0)
        assert torch.equal(out, call(**dict(zip(names.split(), args, strict=False)), num_splits=1))


@pytest.mark.parametrize(
    ("args", "keywords"),
    [
        ((None, None, Q), {}),
        ((Q[:, :1], Q[:, :1], None, ANGLES, ANGLES, LENGTHS), {}),
        ((*[None] * 5, 3), {}),
        ((*[None] * 5, LENGTHS), {"page_table": LENGTHS[:, None]}),
        ((*[None] * 5, LENGTHS, None, LENGTHS), {}),
        ((*[None] * 5, LENGTHS, None, None, LENGTHS[:, None]), {}),
    ],
    ids=["qv", "angles", "one length", "lengths and a keyword", "left padding", "pages"],
)
def test_the_order_of_flash_attention_3_is_refused_for_a_cache(args, keywords):
    with pytest.raises(TypeError, match="suggests FlashAttention-3's"):
        fa.flash_attn_with_kvcache(*X.clone().unbind(2), *args, **keywords)


def test_a_cache_in_the_order_of_flash_attn_2():
    (q, k, v), rows = X.unbind(2), torch.tensor([1, 0], dtype=torch.int32)
    out = fa.flash_attn_with_kvcache(q, k, v, None, None, None, None, 3, rows, None, None, 0.3, True, (9, -1), 4.0)
    torch.testing.assert_close(out, oracle(q, k[rows, :3], v[rows, :3])[0])


def test_arguments_for_appending_are_ignored_without_keys():
    q, k, v = X.clone().unbind(2)
    unused = {"cu_seqlens_k_new": FLAT, "rotary_seqlens": LENGTHS}
    torch.testing.assert_close(fa.flash_attn_with_kvcache(q, k, v, **THEIRS, **unused), oracle(q, k, v)[0])
    out = fa.flash_attn_with_kvcache(q, k.clone(), v.clone(), q, q, cache_seqlens=0, rotary_seqlens=LENGTHS, **THEIRS)
    torch.testing.assert_close(out, oracle(q, q, q)[0])
    with pytest.raises(ValueError, match="value is for appending"):  # or those values would be lost
        fa.flash_attn_with_kvcache(q, k, v, v=q)
    with pytest.raises(ValueError, match="rotary_cos is for appending"):
        fa.flash_attn_with_kvcache(q, k, v, rotary_cos=ANGLES, rotary_sin=ANGLES)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_autocast_changes_nothing(name, is_compiled):
    torch.compiler.reset()
    function, *args = CALLS[name](X.half())
    expected = function(*args)
    with torch.autocast("cpu", torch.bfloat16):
        out = (torch.compile(function, backend="aot_eager", fullgraph=True) if is_compiled else function)(*args)
    torch.testing.assert_close(out, expected, atol=0, rtol=0)


@pytest.mark.parametrize("name", CALLS)
def test_results_are_contiguous(name):
    function, *args = CALLS[name](X.permute(2, 3, 0, 1, 4).contiguous().permute(2, 3, 0, 1, 4))
    out, (same, lse, *_) = (
        function(*args),
        function(*args, **{"return_softmax_lse" if name == "kvcache" else "return_attn_probs": True}),
    )
    assert out.is_contiguous() and same.is_contiguous() and lse.is_contiguous()
    torch.testing.assert_close((out, same), (functools.partial(*CALLS[name](X))(),) * 2)


@pytest.mark.parametrize("dynamic", [False, True])
def test_everything_compiles_whole(dynamic):
    def everything(x, cache, cu_seqlens):
        (q, k, v), lengths = x.unbind(2), cu_seqlens.diff()
        return (
            fa.flash_attn_qkvpacked_func(x, **THEIRS),
            fa.flash_attn_func(q, k, v, 0.0, q.shape[-1] ** -0.5, True),
            *fa.flash_attn_varlen_qkvpacked_func(x.flatten(0, 1), cu_seqlens, 9, return_attn_probs=True),
            fa.flash_attn_with_kvcache(q, *cache, k, v, cache_seqlens=lengths, out=torch.empty_like(q), **THEIRS),
            fa.flash_attn_with_kvcache(q, *cache, cache_seqlens=7),
        )

    inputs = torch.randn(2, 6, 3, 2, 16), torch.randn(2, 2, 16, 2, 16), starts([9, 3], "cpu")
    torch.testing.assert_close(
        torch.compile(everything, fullgraph=True, backend="aot_eager", dynamic=dynamic)(*inputs), everything(*inputs)
    )


@pytest.mark.gpu
def test_deterministic_gradients_are_bit_equal():
    inputs = qkv(Backend.named("-cuda-bfloat16"), 2000, 3000)
    first, *others = (outputs_and_gradients(fa.flash_attn_func, inputs, {"deterministic": True}) for _ in range(10))
    assert all(torch.equal(first[name], other[name]) for other in others for name in first)


def test_a_step_without_sequences():
    q, cache, lengths = torch.ones(0, 1, 2, 16), torch.ones(3, 8, 2, 16), torch.zeros(0, dtype=torch.int32)
    metadata = fa.get_scheduler_metadata(0, 1, 8, 2, 2, 16, lengths)
    out = fa.flash_attn_with_kvcache(q, cache, cache, q, q, cache_seqlens=lengths, scheduler_metadata=metadata)
    assert out.shape == q.shape


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("heads", [(1, 2, 2), (4, 1, 2), (4, 2, 1), (1, 1, 2)], ids=str)
def test_a_lone_head_is_not_broadcast(heads, deterministic):
    with pytest.raises(ValueError, match="k and v must have one number of heads, which divides q's"):
        fa.flash_attn_func(*(torch.ones(2, 3, count, 16) for count in heads), deterministic=deterministic)


@pytest.mark.parametrize("name", WITH_DROPOUT)
def test_slopes_that_require_a_gradient_get_one(name):
    x, slopes = X.clone().requires_grad_(), torch.ones(2, requires_grad=True)
    functools.partial(*CALLS[name](x))(alibi_slopes=slopes).sum().backward()
    assert slopes.grad.abs().min() > 0


@pytest.mark.parametrize("option", ["num_splits", "attention_chunk"])
@pytest.mark.parametrize("name", ["func", "varlen", "kvcache"])
def test_a_negative_count_means_what_zero_does(name, option):
    call = functools.partial(*CALLS[name](X))
    assert torch.equal(call(**{option: -1}), call(**{option: 0}))
