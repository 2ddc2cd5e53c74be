"""`flash_varlen`, and nested tensors."""

import functools

import pytest
import torch

import compiled_attn
from compiled_attn import flash_varlen
from compiled_attn.ops import core
from compiled_attn.problem.call import Call, Packed, Sequences
from compiled_attn.variant.expression import KEY, QUERY, SCORE, load
from compiled_attn.variant.primitives import Kind
from compiled_attn.variant.variant import TENSOR_SLOTS, Variant
from tests.ops.ragged import eager_varlen, ints, starts
from tests.support import NEG_INF, Backend, assert_matches, outputs_and_gradients, run_python

pytestmark = pytest.mark.interpreted_once

attend = functools.partial(flash_varlen, return_lse=True)
QUERIES, KEYS = (70, 1, 140), (33, 130, 140)


def packed(backend, queries=QUERIES, keys=KEYS, heads=(2, 1), dims=(64, 64), spare=0):
    shapes = (sum(queries), heads[0], dims[0]), (sum(keys), heads[1], dims[0]), (sum(keys), heads[1], dims[1])
    tensors = (backend.randn(rows + spare, *rest) for rows, *rest in shapes)
    return *tensors, starts(queries, backend.device), starts(keys, backend.device)


OPTIONS = {
    "plain": lambda b: {},
    "causal": lambda b: {"is_causal": True},
    "window at the end": lambda b: {"window_left": 20, "window_right": 3, "align": "bottom_right"},
    "chunks": lambda b: {"chunk_size": 48, "align": "bottom_right"},
    "softcap, slopes and sinks": lambda b: {
        "softcap": 3.0,
        "alibi_slopes": b.put(torch.rand(3, 2) / 8, True, torch.float32),
        "sinks": b.randn(2),
        "is_causal": True,
        "align": "bottom_right",
    },
    "bias and mask": lambda b: {"bias": b.randn(2, 140, 140), "attn_mask": b.put(torch.rand(3, 1, 1, 140) > 0.3)},
    "used lengths": lambda b: {"seqused_q": ints(b, [64, 0, 139]), "seqused_k": ints(b, [30, 9, 128])},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(backend, name):
    assert_matches(attend, eager_varlen, *packed(backend), **OPTIONS[name](backend))


def documents_and_window(backend):
    i = torch.arange(140)
    return backend.put(
        torch.stack([i // 70 == i[:, None] // 70, (i - i[:, None]).abs() < 20, i <= i[:, None] // 2])[:, None]
    )


MASKS = {
    "boolean": lambda b: {"attn_mask": documents_and_window(b)},
    "shared": lambda b: {"attn_mask": documents_and_window(b)[0], "is_causal": True, "align": "bottom_right"},
    "chunks": lambda b: {"attn_mask": documents_and_window(b), "chunk_size": 48, "align": "bottom_right"},
    "learned bias": lambda b: {"attn_mask": documents_and_window(b), "bias": b.randn(2, 140, 140)},
    "used lengths": lambda b: {"attn_mask": documents_and_window(b), **OPTIONS["used lengths"](b)},
}


@pytest.mark.parametrize("name", MASKS)
def test_masks_with_hidden_tiles(backend, name):
    assert_matches(attend, eager_varlen, *packed(backend), **MASKS[name](backend))


@pytest.mark.parametrize("hides", [False, -6e4, torch.finfo(torch.float32).min])
def test_hidden_tiles_are_not_visited(backend, hides):
    """A NaN among their values would otherwise reach every row, since a weight of 0 does not hide it."""
    query, key, value, *tables = packed(backend, (40, 70), (512, 512))
    value.data.view(2, 512, -1)[:, 256:] = torch.nan
    shown = (torch.arange(512) < 100).expand(70, -1)
    mask = (
        shown if hides is False else torch.where(shown, 0, hides).to(torch.float16 if hides == -6e4 else torch.float32)
    )
    got = flash_varlen(query, key, value, *tables, attn_mask=mask.contiguous().to(backend.device), max_seqlen_k=512)
    if backend.kernel == "reference" and (backend.device != "cpu" or hides == -6e4):
        pytest.skip("it reads the map only on a CPU, and takes near fills for biases")
    torch.testing.assert_close(
        got, flash_varlen(query, key, value, *tables, seqused_k=ints(backend, [100, 100])), atol=0.02, rtol=0
    )


def test_a_kept_key_past_the_sequence_does_not_hide_its_fills(backend):
    """Each row then has only fills, which eager weighs alike."""
    query, key, value, *tables = packed(backend, (20, 20), (256, 512))
    mask = torch.where(torch.arange(512) < 300, torch.finfo(torch.float32).min, 0).expand(20, -1).contiguous()
    got = flash_varlen(query, key, value, *tables, attn_mask=mask.to(backend.device))
    torch.testing.assert_close(got[:20], value[:256].mean(0).expand(20, 2, -1), atol=0.01, rtol=0)


def test_eight_operands(backend):
    query, key, value, query_starts, key_starts = packed(backend)
    biases = [backend.randn(140, 140) for _ in range(TENSOR_SLOTS)]
    variant = Variant.of(sum((load(slot, Kind.FLOAT, [QUERY, KEY]) for slot in range(TENSOR_SLOTS)), SCORE))

    def ours(query, key, value, *biases):
        inputs = (x.transpose(0, 1)[None] for x in (query, key, value))
        sequences = Sequences(Packed(query_starts), Packed(key_starts))
        call = Call(*inputs, tensors=biases, ints=[0], scale=0.125, variant=variant.text, sequences=sequences)
        return core.attend(call)[0][0].transpose(0, 1)

    def eager(query, key, value, *biases):
        return eager_varlen(query, key, value, query_starts, key_starts, bias=sum(biases))[0]

    assert_matches(ours, eager, query, key, value, *biases)


def test_unused_rows_are_not_read_and_give_zeros(backend):
    *tensors, cu_seqlens, _ = packed(backend, (3, 5), (3, 5), spare=2)
    for tensor in tensors:
        tensor.data[8:] = torch.nan
    assert_matches(attend, eager_varlen, *tensors, cu_seqlens, cu_seqlens)
    for name, result in outputs_and_gradients(flash_varlen, (*tensors, cu_seqlens, cu_seqlens), {}).items():
        assert not result[8:].any(), name


def test_rows_before_the_first_sequence(backend):
    *tensors, cu_seqlens, _ = packed(backend, (3, 5), (3, 5), spare=200)
    assert_matches(attend, eager_varlen, *tensors, cu_seqlens + 190, cu_seqlens + 1)


def test_empty_sequences(backend):
    inputs = packed(backend, (0, 3, 2), (4, 5, 0))
    assert_matches(attend, eager_varlen, *inputs)
    out, grad_query, grad_key, grad_value = outputs_and_gradients(flash_varlen, inputs, {}).values()
    assert not any(x.any() for x in (grad_key[:4], grad_value[:4], out[3:], grad_query[3:]))


@pytest.mark.parametrize(
    ("queries", "keys", "spare"), [((), (), 0), ((), (), 3), ((0, 0), (2, 1), 0), ((2, 1), (0, 0), 0)]
)
def test_nothing_to_attend(backend, queries, keys, spare):
    results = outputs_and_gradients(attend, packed(backend, queries, keys, spare=spare), {})
    assert (results.pop("output 1") == NEG_INF).all()
    assert not any(x.any() for x in results.values())


def test_a_nan_stays_in_its_sequence(backend):
    inputs = packed(backend, (20, 9, 30), (20, 9, 30))
    clean = outputs_and_gradients(flash_varlen, inputs, {})
    for tensor in inputs[:3]:
        tensor.data[20:29] = torch.nan
    for name, result in outputs_and_gradients(flash_varlen, inputs, {}).items():
        assert torch.equal(result[:20], clean[name][:20]) and torch.equal(result[29:], clean[name][29:]), name


def test_dropout_draws_what_a_batch_would(backend):
    q, k, v, *cu_seqlens = packed(backend, (40, 40), (72, 72))

    def as_batch(*args, **options):
        batched = (x.unflatten(0, (2, -1)).transpose(1, 2) for x in args[:3])
        return compiled_attn.flash(*batched, **options).transpose(1, 2).flatten(0, 1)

    results = []
    for function in (flash_varlen, as_batch):
        torch.manual_seed(0)
        results.append(outputs_and_gradients(function, (q, k, v, *cu_seqlens), {"dropout_p": 0.5}))
    for name, want in results[1].items():
        assert (results[0][name].float() - want).norm() < 0.01 * want.float().norm(), name


@pytest.mark.parametrize("splits", [0, 3])
def test_few_queries_decode_and_still_have_a_backward(backend, splits):
    hinted = functools.partial(attend, max_seqlen_q=3, num_splits=splits)
    assert_matches(
        hinted, eager_varlen, *packed(backend, (1, 3, 0), (90, 70, 5), spare=1), is_causal=True, align="bottom_right"
    )


@pytest.mark.parametrize("hints", [(0, 0), (2, 90), (140, 9), (3, 10**10)], ids=str)
@pytest.mark.parametrize("splits", [0, 2])
def test_lengths_are_only_hints(backend, hints, splits, default_settings):
    hinted = functools.partial(attend, max_seqlen_q=hints[0], max_seqlen_k=hints[1], num_splits=splits)
    assert_matches(hinted, eager_varlen, *packed(backend, (37, 2, 3), (50, 70, 5), spare=1), is_causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("dims", [(32, 32), (64, 64), (80, 80), (128, 128), (192, 128), (256, 256)], ids=str)
def test_very_unequal_lengths_on_hopper(dims, deterministic):
    lengths = (2500, 1, 0, 127, 128, 129, 7, 1500, 33)
    with Backend.named("hopper-cuda-bfloat16").forced() as hopper:
        inputs = packed(hopper, lengths, lengths[::-1], (12, 3), dims, spare=300)
        function = functools.partial(attend, deterministic=deterministic, sm_margin=8)
        assert_matches(function, eager_varlen, *inputs, is_causal=True, align="bottom_right")


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[384] * 40, [700, 90, 0, 300] * 8, [1000]], ids=len)
def test_hopper_takes_every_tile_in_any_order(lengths):
    with Backend.named("hopper-cuda-bfloat16").forced() as hopper:
        assert_matches(attend, eager_varlen, *packed(hopper, lengths, lengths, (6, 3), (64, 64)), is_causal=True)


CPU = Backend.named("reference-cpu-float32")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"cu_seqlens_k": torch.tensor([0, 303])}, ValueError, r"cu_seqlens_k must have shape \(4,\), got \(2,\)"),
        ({"cu_seqlens_q": torch.zeros(4)}, TypeError, "cu_seqlens_q must be torch.int32 or torch.int64"),
        ({"cu_seqlens_q": torch.tensor([0, 80, 70, 211])}, ValueError, r"length in cu_seqlens_q .* got -10 at \[1\]"),
        ({"cu_seqlens_k": torch.tensor([0, 1, 2, 304])}, ValueError, r"end in cu_seqlens_k .* 303 .* 304 at \[2\]"),
        ({"seqused_q": torch.tensor([1, 2, 3])}, ValueError, r"seqused_q must be between 0 and 1 .* got 2 at \[1\]"),
        ({"bias": torch.zeros(139)}, ValueError, r"between 0 and 139 \(the size of attn_mask or bias"),
        ({"query": torch.zeros(1, 211, 2, 64)}, ValueError, r"query must have shape \(tokens, heads, dim\)"),
        ({"key": torch.zeros(303, 1, 32)}, ValueError, "key must have query's head dim, 64, got 32"),
        ({"attn_mask": torch.ones(303)}, ValueError, "attn_mask .* spans all packed rows"),
        ({"bias": torch.ones(2, 211, 1)}, ValueError, "bias .* spans all packed rows"),
        ({"key": torch.zeros(303, 1, 64).half()}, TypeError, "key must be torch.float32"),
        ({"k_descale": torch.ones(3, 1)}, TypeError, "k_descale is for an 8-bit key"),
        ({"num_splits": -1}, ValueError, "num_splits must be at least 0"),
    ],
    ids=lambda x: next(iter(x)) if isinstance(x, dict) else "",
)
def test_bad_input(change, error, message):
    names = "query", "key", "value", "cu_seqlens_q", "cu_seqlens_k"
    with pytest.raises(error, match=message):
        flash_varlen(**dict(zip(names, packed(CPU), strict=True)) | change)


def test_a_bias_as_large_as_the_packed_rows_needs_their_number_as_a_hint():
    inputs, bias = packed(CPU), torch.randn(211, 303)
    expected, hints = flash_varlen(*inputs, bias=bias[:140, :140]), {"max_seqlen_q": 211, "max_seqlen_k": 303}
    torch.testing.assert_close(flash_varlen(*inputs, bias=bias, **hints), expected)
    torch.testing.assert_close(flash_varlen(*inputs, bias=bias.expand(3, 1, -1, -1)), expected)
    torch.testing.assert_close(flash_varlen(*inputs, bias=bias[:140]), expected)
    with pytest.raises(ValueError, match=r"bias .* spans all packed rows"):
        torch.compile(flash_varlen, backend="eager", dynamic=True)(*inputs, bias=bias)


def test_a_sequence_beside_empty_ones_needs_no_hint():
    inputs, bias = packed(CPU, (0, 70, 0), (0, 33, 0)), torch.randn(70, 33)
    torch.testing.assert_close(flash_varlen(*inputs, bias=bias), eager_varlen(*inputs, bias=bias)[0])


def test_a_mask_over_the_packed_queries_of_a_cache_is_refused():
    query, cache, mask = torch.ones(2, 1, 8), torch.ones(2, 1, 5, 8), torch.ones(2, 5)
    with pytest.raises(ValueError, match=r"attn_mask of shape \(2, 5\) spans all packed rows"):
        compiled_attn.flash_kvcache(query, cache, cache, 5, cu_seqlens_q=torch.arange(3), attn_mask=mask)


def test_opcheck():
    torch.library.opcheck(torch.ops.compiled_attn.flash_varlen.default, packed(CPU), {"is_causal": True})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_one_graph_serves_any_lengths(device):
    backend = Backend("", device, torch.bfloat16)
    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for lengths in ((10, 20, 30), (58, 1, 1), (0, 45, 5)):
            inputs = packed(backend, lengths, lengths, spare=60 - sum(lengths))
            assert_matches(compiled, eager_varlen, *inputs, is_causal=True)


@pytest.mark.parametrize("compiles", [False, True])
def test_nested_tensors(compiles):
    def through_nested(q, k, v, cu_seqlens_q, cu_seqlens_k, **options):
        pairs = (q, cu_seqlens_q), (k, cu_seqlens_k), (v, cu_seqlens_k)
        inputs = [torch.nested.nested_tensor_from_jagged(*pair).transpose(1, 2) for pair in pairs]
        out, lse = function(*inputs, **options)
        assert out.shape == inputs[0].shape
        return out.transpose(1, 2).values(), lse.transpose(1, 2).values().mT

    function = compiled_attn.flash_with_lse
    function = torch.compile(function, backend="aot_eager", fullgraph=True) if compiles else function
    assert_matches(through_nested, eager_varlen, *packed(CPU), is_causal=True, softcap=5.0)


@pytest.mark.gpu
@pytest.mark.parametrize("page_size", [None, 64])
def test_nothing_need_be_mapped_before_a_tensor(page_size):
    """Rows that lie 4 MiB apart put the start of Hopper's tensor maps far outside any allocation."""
    with Backend.named("hopper-cuda-bfloat16").forced() as hopper:
        x = torch.empty(640, 2**21, dtype=hopper.dtype, device="cuda")[:, :256].unflatten(1, (2, 128)).normal_()
        cu_seqlens = starts((1, 257, 0, 382), "cuda")
        if page_size is None:
            x = x.detach().requires_grad_()
            for deterministic in (False, True):
                function = functools.partial(attend, deterministic=deterministic, sm_margin=130)
                assert_matches(function, eager_varlen, x, x, x, cu_seqlens, cu_seqlens, is_causal=True)
        else:
            pages, table = x.unflatten(0, (-1, page_size)).transpose(1, 2), ints(hopper, [range(10)])
            out = compiled_attn.flash_kvcache(x.transpose(0, 1)[None], pages, pages, 130, page_table=table)
            expected = compiled_attn.flash(*(y.transpose(0, 1)[None].contiguous() for y in (x, x[:130], x[:130])))
            torch.testing.assert_close(out, expected)


@pytest.mark.gpu
def test_a_tensor_that_is_longer_than_its_address():
    """Expandable segments start at low addresses."""
    script = """if True:
        import torch, compiled_attn
        x = torch.empty(700_000, 3, 32, 128, device="cuda", dtype=torch.bfloat16)
        rows, starts = x[:300].normal_(), torch.tensor([0, 300], device="cuda")
        query = x[:300, 0].clone()
        out = compiled_attn.flash_varlen(query, x[:, 1], x[:, 2], starts, starts)
        torch.testing.assert_close(out.transpose(0, 1), compiled_attn.flash(*rows.permute(1, 2, 0, 3)))
    """
    run_python("-c", script, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_narrows_qv_too(dtype):
    x, qv, bounds = torch.randn(6, 2, 16, dtype=dtype), torch.randn(6, 2, 16), torch.tensor([0, 2, 6])
    with torch.autocast("cpu", torch.bfloat16):
        out = flash_varlen(x, x, x, bounds, bounds, qv=qv)
    assert torch.equal(out, flash_varlen(*[x.bfloat16()] * 3, bounds, bounds, qv=qv.bfloat16()))
