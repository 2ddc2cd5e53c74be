"""FP8 queries, keys and values."""

import pytest
import torch

from compiled_attn import flash_kvcache, flash_varlen
from tests.ops.ragged import FP8, eager_decode, eager_varlen, ints, paged, stale, starts
from tests.support import Backend

# Rounding to e4m3 changes a weight by up to 2^-4, and by 2.7% as a root mean square. Only Hopper's forward does that.
FP8_ERROR, BFLOAT16_ERROR = 0.03, 2**-8


@pytest.fixture(
    params=[
        "reference-cpu-float32",
        "triton-cpu-float32",
        "ampere-cpu-float32",
        "hopper-cpu-float32",
        *(pytest.param(f"{kernel}-cuda-float32", marks=pytest.mark.gpu) for kernel in ("triton", "hopper", "ampere")),
    ]
)
def backend(request):
    if "cuda" in request.param and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU that converts FP8")
    with Backend.named(request.param).forced() as chosen:
        yield chosen


def quantised(backend, *shape):
    return (backend.randn(*shape, grad=False) * 40).to(FP8)


def descales(backend, batch, heads):
    return {f"{name}_descale": backend.put(torch.rand(batch, heads) / 40 + 0.01) for name in "qkv"}


def assert_near(backend, results, exact):
    (out, lse), (exact_out, exact_lse) = results, exact
    assert out.dtype == torch.bfloat16
    allowed = FP8_ERROR if backend.kernel == "hopper" else 2 * BFLOAT16_ERROR if out.is_cpu else BFLOAT16_ERROR
    errors, sizes = ((x.double()).norm(dim=-1) for x in (out - exact_out, exact_out))
    assert errors.norm() <= allowed * sizes.norm()
    assert (errors <= 3 * allowed * sizes).all()
    torch.testing.assert_close(lse.double(), exact_lse, atol=0.01, rtol=1e-3)


def check_packed(backend, lengths, dim, value_dim, **options):
    q, k, v = (
        quantised(backend, sum(lengths) + 1, heads, width) for heads, width in ((4, dim), (2, dim), (2, value_dim))
    )
    scales, cu_seqlens = descales(backend, len(lengths), 2), starts(lengths, backend.device)
    by_row = [x.repeat_interleave(cu_seqlens.diff(), 0)[..., None] for x in scales.values()]
    wide = [
        x[:-1].double() * scale.repeat_interleave(x.shape[1] // 2, 1)
        for x, scale in zip((q, k, v), by_row, strict=True)
    ]
    out, lse = flash_varlen(q, k, v, cu_seqlens, cu_seqlens, return_lse=True, **scales, **options)
    assert not out[-1].any()
    assert_near(backend, (out[:-1], lse[:, :-1]), eager_varlen(*wide, cu_seqlens, cu_seqlens, **options))


def test_packed(backend):
    check_packed(backend, (70, 3), 64, 32, is_causal=True, softcap=9.0, sinks=backend.randn(4, grad=False))


@pytest.mark.parametrize("queries", [1, 30])
def test_paged(backend, queries):
    (q, k, v), lengths = (quantised(backend, 2, 2, rows, 64) for rows in (queries, 144, 144)), (131, 40)
    scales, (*caches, table) = descales(backend, 2, 2), paged([stale(k, lengths), stale(v, lengths)], 16)
    results = flash_kvcache(q, *caches, ints(backend, lengths), page_table=table, return_lse=True, **scales)
    wide = (x.double() * scale[..., None, None] for x, scale in zip((q, k, v), scales.values(), strict=True))
    assert_near(backend, results, eager_decode(*wide, lengths))


@pytest.mark.parametrize("queries", [1, 70])
def test_pages_behind_a_window_may_hold_anything(backend, queries):
    (q, k, v), lengths = (quantised(backend, 2, 2, rows, 64) for rows in (queries, 400, 400)), (397, 290)
    firsts, options = [length - queries - 21 for length in lengths], {"is_causal": True, "window_left": 21}
    scales, (*caches, table) = descales(backend, 2, 2), paged([stale(x, lengths, firsts) for x in (k, v)], 16)
    for row, first in zip(table, firsts, strict=True):
        row[: first // 16] = -1
    results = flash_kvcache(q, *caches, ints(backend, lengths), page_table=table, return_lse=True, **scales, **options)
    wide = (x.double() * scale[..., None, None] for x, scale in zip((q, k, v), scales.values(), strict=True))
    assert_near(backend, results, eager_decode(*wide, lengths, **options))


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("last", [-1, 2])
def test_scores_that_rise_from_far_below_zero(backend, last, dim):
    """Past 64 columns, Hopper compares them as integers once negative ones no longer matter."""
    q, k, v = (backend.randn(rows, 1, dim, grad=False) for rows in (70, 640, 640))
    rising = backend.put(torch.linspace(-4, last, 640))[:, None, None]
    q, k, v = (x.to(FP8) for x in (q / 8 + 1, k + rising, v))
    tables = starts([70], backend.device), starts([640], backend.device)
    exact = eager_varlen(q.double(), k.double(), v.double(), *tables)
    assert_near(backend, flash_varlen(q, k, v, *tables, return_lse=True), exact)


def test_there_is_no_backward():
    x, cu_seqlens = torch.ones(4, 1, 16).to(FP8).requires_grad_(), starts([4], "cpu")
    with pytest.raises(NotImplementedError, match="no backward"):
        flash_varlen(x, x, x, cu_seqlens, cu_seqlens).sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "value_dim"), [(16, 16), (96, 96), (128, 128), (192, 128), (256, 256), (64, 208)])
def test_head_dims_on_hopper(dim, value_dim):
    with Backend.named("hopper-cuda-float32").forced() as hopper:
        check_packed(hopper, (3000, 1, 0, 129, 2500, 4000), dim, value_dim, is_causal=True)


@pytest.mark.gpu
def test_late_keys_of_a_long_row_still_count():
    q, k = torch.zeros(4096, 8, 128, device="cuda").to(FP8), torch.zeros(65536, 1, 128, device="cuda").to(FP8)
    out = flash_varlen(q, k, torch.full_like(k, 1.125), starts([4096], "cuda"), starts([65536], "cuda"))
    torch.testing.assert_close(out, torch.full_like(out, 1.125))


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [128, 256])
def test_tiles_without_keys_between_others(dim):
    x = torch.ones(40 * 600, 8, dim, device="cuda").to(FP8)
    cu_seqlens, used = starts([600] * 40, "cuda"), torch.tensor([0, 150] * 20, device="cuda")
    out = flash_varlen(x, x, x, cu_seqlens, cu_seqlens, seqused_k=used).view(20, 2, 600, 8, dim)
    assert (out[:, 0] == 0).all() and (out[:, 1] == 1).all()
