"""Scores far outside the usual range, and gradients that cancel."""

import functools

import pytest
import torch
from ragged import eager_varlen, starts
from support import assert_flash_matches, assert_matches, eager_attention, outputs_and_gradients, widened
from test_ring import through_ring

from compiled_attn import flash, flash_varlen

ON_GPU = [
    pytest.param(name, marks=pytest.mark.gpu)
    for name in ("triton-cuda-bfloat16", "triton-cuda-float32", "hopper-cuda-bfloat16", "hopper-cuda-float16")
]
IN_16_BITS = ["reference-cpu-bfloat16", "triton-cpu-float16", *(x for x in ON_GPU if "32" not in x.values[0])]

LARGE_OPTIONS = {
    "plain": lambda b, keys: {},
    "causal": lambda b, keys: {"is_causal": True, "align": "bottom_right"},
    "fill": lambda b, keys: {"attn_mask": b.put(torch.where(torch.arange(keys) < keys - 9, 0, -torch.inf))},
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
    want = outputs_and_gradients(lambda *x: eager_attention(*x, **options)[0], [*map(widened, inputs)], {})
    tolerance = max(4 * torch.finfo(backend.dtype).eps, 1e-4)
    torch.testing.assert_close(got, want, check_dtype=False, atol=tolerance, rtol=tolerance)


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
    oracle = only_options(lambda *args, **options: eager_attention(*args, **options)[0], *others)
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
