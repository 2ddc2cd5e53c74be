"""`flash_kvcache`: reading caches of every kind."""

import functools

import pytest
import torch

from compiled_attn import flash_kvcache
from compiled_attn.flash_attn import get_scheduler_metadata
from tests.ops.ragged import FP8, eager_decode, eager_varlen, ints, paged, stale, starts
from tests.support import Backend, assert_as_accurate, assert_flash_matches, widened

pytestmark = pytest.mark.interpreted_once

attend = functools.partial(flash_kvcache, return_lse=True)
LENGTHS, CAPACITY = (131, 0, 13), 144


def inputs(backend, queries=1, heads=(4, 2), dims=(64, 64), batch=3, capacity=CAPACITY):
    shapes = (heads[0], queries, dims[0]), (heads[1], capacity, dims[0]), (heads[1], capacity, dims[1])
    return [backend.randn(batch, *shape, grad=False) for shape in shapes]


def assert_decodes(results, q, k, v, *args, **options):
    eager = eager_decode(q, k, v, *args, **options)
    exact = eager_decode(*map(widened, (q, k, v)), *args, **{name: widened(x) for name, x in options.items()})
    assert_as_accurate(*(dict(enumerate(each)) for each in (results, eager, exact)), q.dtype)


OPTIONS = {
    "plain": lambda b: {},
    "window and sinks": lambda b: {"is_causal": True, "window_left": 40, "sinks": b.randn(4, grad=False)},
    "softcap and slopes": lambda b: {"softcap": 2.0, "alibi_slopes": b.put(torch.rand(3, 4) / 8, dtype=torch.float32)},
    "chunks": lambda b: {"is_causal": True, "chunk_size": 50},
    "mask and bias": lambda b: {
        "attn_mask": b.put(torch.rand(3, 1, 3, CAPACITY) > 0.3),
        "bias": b.randn(4, 1, CAPACITY, grad=False),
    },
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(backend, name):
    (q, k, v), options = inputs(backend, 3), OPTIONS[name](backend)
    results = attend(q, stale(k, LENGTHS), stale(v, LENGTHS), ints(backend, LENGTHS), num_splits=2, **options)
    assert_decodes(results, q, k, v, LENGTHS, **options)


@pytest.mark.parametrize(("queries", "page_size"), [(1, 1), (2, 3), (1, 16), (70, 4), (70, 16), (70, 72), (70, None)])
def test_pages_with_stale_slots(backend, queries, page_size):
    q, k, v = inputs(backend, queries, (2, 1))
    *caches, table = stale(k, LENGTHS), stale(v, LENGTHS), None
    if page_size:
        *caches, table = paged(caches, page_size)
    results = attend(q, *caches, ints(backend, LENGTHS), page_table=table, is_causal=True)
    assert_decodes(results, q, k, v, LENGTHS, is_causal=True)


@pytest.mark.parametrize("lead", [(4,), (3, 4), (1, 3, 4), (2, 3, 4), (3, 1, 4)], ids=str)
def test_few_queries_of_any_rank_find_their_own_keys(backend, lead):
    assert_flash_matches(*(x.detach() for x in backend.qkv(2, 40, lead, (*lead[:-1], 2))))


def test_stale_slots_leave_ones(backend):
    q, k, v = inputs(backend, batch=1, capacity=16)
    *caches, table = paged([stale(k, [13]), stale(torch.ones_like(v), [13])], 4)
    torch.testing.assert_close(flash_kvcache(q, *caches, 13, page_table=table), torch.ones_like(q))


@pytest.mark.parametrize("splits", [0, 1, 2, 64])
def test_empty_splits_leave_ones(backend, splits):
    q, k, v = inputs(backend, heads=(1, 1), batch=2, capacity=4104)
    out = flash_kvcache(q, k, stale(torch.ones_like(v), [1, 4097]), ints(backend, [1, 4097]), num_splits=splits)
    torch.testing.assert_close(out, torch.ones_like(q))


@pytest.mark.parametrize("queries", [2, 40])
@pytest.mark.parametrize("page_size", [None, 8])
def test_cache_rows_and_left_padding(backend, queries, page_size):
    (q, k, v), skips, rows = inputs(backend, queries, (2, 2)), (37, 0, 12), [2, 0, 1]
    *caches, table = *(stale(x, LENGTHS, skips)[[1, 2, 0, 0]] for x in (k, v)), None
    if page_size:
        *caches, table = paged(caches, page_size)
    tables = {"cache_batch_idx": ints(backend, rows), "cache_leftpad": ints(backend, skips), "page_table": table}
    options = {"window_left": 70, "chunk_size": 80}
    assert_decodes(attend(q, *caches, ints(backend, LENGTHS), **tables, **options), q, k, v, LENGTHS, skips, **options)


@pytest.mark.parametrize(
    ("counts", "hints"),
    [
        ((1, 0, 2), {"max_seqlen_q": 2}),
        ((70, 1, 5), {}),
        ((30, 1, 5), {"num_splits": 2}),
        ((30, 1, 2), {"max_seqlen_q": 1}),
        ((30, 1, 2), {"max_seqlen_q": 2, "num_splits": 3}),
    ],
    ids=str,
)
def test_packed_queries(backend, counts, hints):
    _, k, v = inputs(backend)
    q, cu_seqlens_q = backend.randn(sum(counts) + 2, 4, 64, grad=False), starts(counts, backend.device)
    *caches, table = paged([stale(k, LENGTHS), stale(v, LENGTHS)], 16)
    lengths = ints(backend, LENGTHS)
    results = attend(q, *caches, lengths, page_table=table, cu_seqlens_q=cu_seqlens_q, is_causal=True, **hints)
    tensors = q, *(x.transpose(1, 2).flatten(0, 1) for x in (k, v))
    tables = cu_seqlens_q, starts([CAPACITY] * 3, backend.device), None, lengths
    oracles = (
        eager_varlen(*x, *tables, is_causal=True, align="bottom_right") for x in (tensors, map(widened, tensors))
    )
    assert_as_accurate(*(dict(enumerate(each)) for each in (results, *oracles)), q.dtype)


@pytest.mark.parametrize("metadata_lengths", [None, (1100, 3, 600), (0, 0, 0), (1, 5000, 1)], ids=str)
def test_parts_follow_the_lengths_and_metadata_never_changes_the_result(backend, metadata_lengths, monkeypatch):
    from compiled_attn.kernels import dispatch
    from compiled_attn.runtime.launcher import Launchers

    describe = dispatch.describe_device
    monkeypatch.setattr(dispatch, "describe_device", lambda d: describe(d)._replace(multiprocessors=4))
    Launchers.forget()
    (q, k, v), lengths = inputs(backend, heads=(2, 1), capacity=1104), (1100, 3, 600)
    metadata = metadata_lengths and get_scheduler_metadata(3, 1, 1104, 2, 1, 64, ints(backend, metadata_lengths))
    assert_decodes(attend(q, k, v, ints(backend, lengths), scheduler_metadata=metadata), q, k, v, lengths)
    Launchers.forget()


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [2, 31, 32, 33, 300])
@pytest.mark.parametrize("window", [None, 800])
def test_hopper_shares_out_few_sequences_and_many(batch, window):
    lengths = [4000, *torch.randint(300, (batch - 2,)).tolist(), 2500]
    with Backend.named("hopper-cuda-bfloat16").forced() as hopper:
        q, k, v = inputs(hopper, heads=(2, 1), batch=batch, capacity=4000)
        results = attend(q, stale(k, lengths), stale(v, lengths), ints(hopper, lengths), window_left=window)
    assert_decodes(results, q, k, v, lengths, window_left=window)


def test_a_row_of_fills_averages_across_splits(backend):
    q, k, v = inputs(backend)
    mask = backend.put(torch.full((CAPACITY,), torch.finfo(backend.dtype).min))
    out = flash_kvcache(q, k, v, 131, attn_mask=mask, num_splits=2)
    mean = v[:, :, :131].double().mean(2, keepdim=True).repeat_interleave(2, 1)
    torch.testing.assert_close(out, mean.to(out.dtype))


def test_flash_decodes_too(backend):
    q, k, v = backend.qkv(2, 800, (2, 1, 4), (2, 1, 1))
    assert_flash_matches(q, k, v, backend.put(torch.rand(2, 1, 1, 1, 800) > 0.5), sinks=backend.randn(4))


def test_any_strides(backend):
    if backend.is_cuda_kernel:
        pytest.skip("leaves these to Triton")
    q, k, v = inputs(backend, 20, (2, 2), (24, 40))
    results = attend(q, k.mT.contiguous().mT, torch.stack([v, v], -1)[..., 0], ints(backend, LENGTHS))
    assert_decodes(results, q, k, v, LENGTHS)


@pytest.mark.parametrize(("queries", "heads"), [(1, 16), (3, 24)])
def test_latent_attention(backend, queries, heads):
    if backend.kernel == "ampere":
        pytest.skip("leaves this to Triton")
    q, k, v = inputs(backend, queries, (heads, 1), (64, 512))
    qv = backend.randn(3, heads, queries, 512, grad=False)
    *caches, table = paged([stale(k, LENGTHS), stale(v, LENGTHS)], 16)
    results = attend(q, *caches, ints(backend, LENGTHS), page_table=table, qv=qv, is_causal=True)
    assert_decodes(results, q, k, v, LENGTHS, qv=qv, is_causal=True)


@pytest.mark.parametrize("dtype", [FP8, torch.int8], ids=str)
@pytest.mark.parametrize(("queries", "size"), [(1, 1), (20, 1), (1, 2**20)])
def test_eight_bit_caches(backend, dtype, queries, size):
    """Beside the same values in the queries' dtype, since the cache's own rounding is no error of the kernel's."""
    if size > 1 and backend.dtype == torch.float16:
        pytest.skip("float16 has no such queries")
    q, k, v = inputs(backend, queries)
    caches = [(x.float() * 30).clamp(-127, 127).to(dtype) for x in (k, v)]
    descales = [backend.put(2.0 ** torch.randint(-6, -4, (3, 2)) / by, dtype=torch.float32) for by in (size, 1)]
    k, v = ((x.float() * descale[..., None, None]).to(q.dtype) for x, descale in zip(caches, descales, strict=True))
    *caches, table = paged([stale(x, LENGTHS) for x in caches], 16)
    tables = {"page_table": table, "k_descale": descales[0], "v_descale": descales[1]}
    assert_decodes(attend(q * size, *caches, ints(backend, LENGTHS), **tables), q * size, k, v, LENGTHS)


@pytest.mark.parametrize("transposed", [False, True])
def test_out(backend, transposed):
    q, k, v = inputs(backend, 2)
    out = torch.full_like(q.transpose(1, 2).contiguous().transpose(1, 2) if transposed else q, torch.nan)
    assert flash_kvcache(q, k, v, 100, out=out) is out
    assert torch.equal(out, flash_kvcache(q, k, v, 100))


@pytest.mark.parametrize("options", [{"window_left": 21, "is_causal": True}, {"chunk_size": 45}], ids=str)
@pytest.mark.parametrize(("queries", "page_size"), [(1, None), (2, 1), (3, 16), (70, None), (70, 16), (70, 4)])
def test_what_no_query_sees_may_hold_anything(backend, queries, page_size, options, default_settings):
    (q, k, v), lengths = inputs(backend, queries, (2, 1), capacity=400), (397, 71, 290)
    firsts = [length - queries for length in lengths]
    firsts = [max(first - 21, 0) if "window_left" in options else first // 45 * 45 for first in firsts]
    *caches, table = stale(k, lengths, firsts), stale(v, lengths, firsts), None
    if page_size:
        *caches, table = paged(caches, page_size)
        for row, first in zip(table, firsts, strict=True):
            row[: first // page_size] = -1
    assert_decodes(attend(q, *caches, ints(backend, lengths), page_table=table, **options), q, k, v, lengths, **options)


def test_an_int8_cache_needs_descales(default_settings):
    q, cache, descale = torch.ones(1, 1, 1, 16), torch.zeros(1, 1, 8, 16, dtype=torch.int8), torch.ones(1, 1)
    for given, missing in (({}, "k_descale"), ({"k_descale": descale}, "v_descale")):
        with pytest.raises(ValueError, match=f"needs {missing}"):
            flash_kvcache(q, cache, cache, 0, key=q, value=q, **given)
    assert not cache.any()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("dims", [(16, 48), (80, 96), (112, 160), (176, 208), (240, 144)], ids=str)
def test_hopper_reads_every_column_of_rows_that_are_not_whole_lines(dtype, dims):
    with Backend.named("hopper-cuda-bfloat16").forced() as hopper:
        q, k, v = inputs(hopper, dims=dims)
        k, v = k.round(), v.round()
        ones = torch.ones(3, 2, device="cuda") if dtype == torch.int8 else None
        results = attend(q, k.to(dtype), v.to(dtype), ints(hopper, LENGTHS), k_descale=ones, v_descale=ones)
    assert_decodes(results, q, k, v, LENGTHS)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["hopper-cuda-float16", "hopper-cuda-bfloat16"])
@pytest.mark.parametrize(
    ("queries", "heads", "dims"),
    [
        (1, (32, 8), (128, 128)),
        (5, (6, 2), (72, 40)),
        (1, (16, 1), (256, 256)),
        (9, (7, 1), (192, 128)),
        (600, (8, 2), (128, 128)),
    ],
    ids=str,
)
def test_long_caches_on_hopper(name, queries, heads, dims):
    lengths = (9000, 700, 1, 4096, 0, 8191)
    with Backend.named(name).forced() as hopper:
        q, k, v = inputs(hopper, queries, heads, dims, len(lengths), 9216)
        *caches, table = paged([stale(k, lengths), stale(v, lengths)], 256)
        results = attend(q, *caches, ints(hopper, lengths), page_table=table, is_causal=True)
        assert_decodes(results, q, k, v, lengths, is_causal=True)
