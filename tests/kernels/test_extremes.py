"""Scores far outside the usual range, and gradients that cancel."""

import functools

import pytest
import torch

from compiled_attn import flash, flash_varlen
from tests.interfaces.test_ring import through_ring
from tests.ops.ragged import eager_varlen, starts
from tests.support import (
    assert_flash_matches,
    assert_matches,
    only_output,
    outputs_and_gradients,
    widened,
)

pytestmark = pytest.mark.usefixtures("default_settings")

ON_GPU = [
    pytest.param(name, marks=pytest.mark.gpu)
    for name in (
        "triton-cuda-bfloat16",
        "triton-cuda-float32",
        "hopper-cuda-bfloat16",
        "hopper-cuda-float16",
        "ampere-cuda-bfloat16",
    )
]
IN_16_BITS = ["reference-cpu-bfloat16", "triton-cpu-float16", *(x for x in ON_GPU if "32" not in x.values[0])]


LARGE_OPTIONS = {
    "plain": lambda b, keys: {},
    "causal": lambda b, keys: {"is_causal": True, "align": "bottom_right"},
    "fill": lambda b, keys: {"attn_mask": b.put(torch.where(torch.arange(keys) < keys - 9, 0, -torch.inf))},
    "mask": lambda b, keys: {"attn_mask": b.put(torch.arange(keys) < keys - 9)},
    "bias": lambda b, keys: {"bias": b.randn(keys, grad=False)},
    "negative scale": lambda b, keys: {"scale": -0.11},
}


@pytest.mark.parametrize("name", LARGE_OPTIONS)
@pytest.mark.parametrize(("size", "queries", "dim"), [(3e4, 300, 64), (1e3, 300, 128), (3e4, 3, 128), (3e4, 150, 256)])
@pytest.mark.parametrize("backend", ["reference-cpu-float32", *ON_GPU], indirect=True)
def test_huge_logits_give_one_hot_rows(backend, size, queries, dim, name):
    query, key = (backend.put((torch.randn(1, 2, rows, dim) * size).clamp(-6e4, 6e4)) for rows in (queries, 300))
    query[:, :, 1::3] /= size**2  # ordinary rows among the others
    inputs, options = (query, key, backend.randn(1, 2, 300, dim)), LARGE_OPTIONS[name](backend, 300)
    got = outputs_and_gradients(flash, inputs, options)
    want = outputs_and_gradients(functools.partial(only_output, **options), [*map(widened, inputs)], {})
    tolerance = max(4 * torch.finfo(backend.dtype).eps, 1e-4)
    torch.testing.assert_close(got, want, check_dtype=False, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("backend", ON_GPU, indirect=True)
def test_one_huge_row_late_in_one_head(backend, is_packed):
    query, key, value = torch.randn(3, 1700, 2, 64).clamp(-3, 3)
    query[1600, 1] *= 2e4
    key[1000, 1] = 2 * query[1600, 1].sign()  # a score near 3e5
    inputs, bounds = [backend.put(x, grad=True) for x in (query, key, value)], starts([300, 1400], backend.device)

    def attend(attention, packed):
        if is_packed:
            return lambda *args: packed(*args, bounds, bounds)
        return lambda *args: attention(*(x.transpose(0, 1) for x in args))

    got = outputs_and_gradients(attend(flash, flash_varlen), inputs, {})
    want = outputs_and_gradients(attend(only_output, lambda *x: eager_varlen(*x)[0]), [*map(widened, inputs)], {})
    tolerance = max(4 * torch.finfo(backend.dtype).eps, 1e-4)
    for name in ("output 0", "gradient of argument 2"):
        torch.testing.assert_close(got[name], want[name], check_dtype=False, atol=tolerance, rtol=tolerance)


def test_a_large_bias_is_no_mask(backend):
    """Gaussian attention: the bias alone would hide the last keys, and the products make up for it."""
    points = torch.zeros(96, 16).index_copy(1, torch.tensor([0]), torch.arange(160.0, 256)[:, None])
    query, value = backend.put(points), backend.randn(96, 16)
    for dtype in {torch.float32, torch.float16 if backend.dtype == torch.float16 else torch.float32}:
        bias = backend.put(-points.square().sum(-1), dtype=dtype)
        for options in ({"attn_mask": bias}, {"bias": bias}):
            got = outputs_and_gradients(flash, (query, query, value), options | {"scale": 2.0})
            exact = {name: widened(x) for name, x in options.items()} | {"scale": 2.0}
            want = outputs_and_gradients(only_output, [*map(widened, (query, query, value))], exact)
            torch.testing.assert_close(got, want, check_dtype=False, atol=0.04, rtol=0.02)


@pytest.mark.parametrize("fill", [-65504.0, -1e5])
@pytest.mark.parametrize("softcap", [None, 1e6])
def test_a_product_beats_a_near_fill_in_tiles_of_its_own(backend, fill, softcap):
    query, key, value = (backend.put(torch.zeros(rows, 16), grad=True) for rows in (20, 600, 600))
    with torch.no_grad():
        query[:, 0], key[-1, 0], value[-1] = 512, 256, 1
    mask = backend.put(
        torch.where(torch.arange(600) < 100, 0, fill), dtype=torch.float16 if fill > -1e5 else torch.float32
    )
    out = flash(query, key, value, mask, scale=1.0, softcap=softcap)
    assert (out == 1).all()
    torch.testing.assert_close(torch.autograd.grad(out.sum(), value)[0][-1], torch.full_like(value[-1], 20))


SUMMED = {
    "slopes": lambda b, length: {"alibi_slopes": b.put(0.25 ** torch.arange(1, 5), True, torch.float32)},
    "slopes and sinks": lambda b, length: {"sinks": b.randn(4), "is_causal": True} | SUMMED["slopes"](b, length),
    "a bias for each row": lambda b, length: {"bias": b.randn(4, length, 1, dtype=torch.float32), "sinks": b.randn(4)},
}


def values_with_a_mean(backend):
    """Those make the output's rounding large beside the differences between a row's dO·v."""
    query, key, value = backend.qkv(length := 1024 if backend.device == "cuda" else 128, lead=(1, 4))
    return [query, key, (value.detach() + 4).requires_grad_()], length


def only_options(attend, *inputs):
    return lambda query, **options: attend(query, *(x.detach().to(query.dtype) for x in inputs), **options)


@pytest.mark.parametrize("name", SUMMED)
@pytest.mark.parametrize("backend", IN_16_BITS, indirect=True)
def test_gradients_that_are_summed_along_the_keys(backend, name):
    (query, *others), length = values_with_a_mean(backend)
    oracle = only_options(only_output, *others)
    for attend in (flash, through_ring(2)):
        assert_matches(only_options(attend, *others), oracle, query.detach(), **SUMMED[name](backend, length))


@pytest.mark.parametrize("backend", IN_16_BITS, indirect=True)
def test_slopes_beside_a_gradient_of_the_log_sum_exp(backend):
    inputs, length = values_with_a_mean(backend)
    assert_flash_matches(*(x.detach() for x in inputs), **SUMMED["slopes"](backend, length))


@pytest.mark.parametrize("hint", [None, 20])
@pytest.mark.parametrize("backend", IN_16_BITS, indirect=True)
def test_slopes_of_packed_sequences(backend, hint):
    inputs, length = values_with_a_mean(backend)
    packed, cu_seqlens = [x.detach()[0].transpose(0, 1) for x in inputs], starts([30, length - 30], backend.device)
    attend = functools.partial(flash_varlen, return_lse=True, max_seqlen_q=hint, max_seqlen_k=hint)
    assert_matches(attend, eager_varlen, *packed, cu_seqlens, cu_seqlens, **SUMMED["slopes"](backend, length))
