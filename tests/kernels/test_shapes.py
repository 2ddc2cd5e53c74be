"""Shapes that get kernels or tiles of their own: few keys, many tiny sequences, and the widest heads."""

import pytest
import torch

from compiled_attn.kernels import dispatch
from compiled_attn.kernels.plan import plan
from tests.kernels.compile_for_gpu import backward_of, problem_for
from tests.support import Backend, assert_flash_matches

TRITON = ["triton-cpu-float16", pytest.param("triton-cuda-bfloat16", marks=pytest.mark.gpu)]
OPTIONS = {
    "plain": lambda b, heads, queries, keys: {},
    "bias": lambda b, heads, queries, keys: {"bias": b.randn(heads, queries, keys), "is_causal": True},
    "everything": lambda b, heads, queries, keys: {
        "attn_mask": b.put(torch.rand(queries, keys) < 0.8),
        "softcap": 5.0,
        "sinks": b.randn(heads, dtype=torch.float32),
        "alibi_slopes": b.put(torch.rand(heads) / 50, grad=True, dtype=torch.float32),
    },
}


def assert_matches(backend_name, name, queries, keys, lead, key_lead=None, dims=(64, 64)):
    with Backend.named(backend_name).forced() as backend:
        inputs = backend.qkv(queries, keys, lead, key_lead, *dims)
        assert_flash_matches(*inputs, **OPTIONS[name](backend, lead[-1], queries, keys))


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("backend_name", TRITON)
def test_many_queries_on_few_keys(backend_name, name, monkeypatch):
    """With so many multiprocessors, programs share out the queries."""
    describe = dispatch.describe_device
    monkeypatch.setattr(dispatch, "describe_device", lambda device: describe(device)._replace(multiprocessors=6))
    assert_matches(backend_name, name, 600, 45, (1, 4), (1, 2), (40, 64))


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "dim"), [("plain", 64), ("bias", 40), ("everything", 128)])
def test_hopper_stores_the_gradient_of_queries_that_see_one_tile_of_keys(name, dim):
    assert_matches("hopper-cuda-bfloat16", name, 1100, 77, (3, 4), (3, 2), (dim, dim))


@pytest.mark.gpu
def test_few_queries_on_many_keys():
    assert_matches("hopper-cuda-bfloat16", "plain", 24, 3000, (2, 4))


@pytest.mark.parametrize(
    ("length", "name", "key_heads"), [(9, "everything", 4), (20, "plain", 4), (49, "bias", 4), (20, "bias", 2)]
)
@pytest.mark.parametrize("backend_name", TRITON)
def test_many_tiny_sequences(backend_name, length, name, key_heads, monkeypatch):
    """Each program takes several."""
    monkeypatch.setattr("compiled_attn.kernels.triton.describe._TINY_WARPS_PER_MULTIPROCESSOR", 8)
    batch = 3 if "cpu" in backend_name else 700
    assert_matches(backend_name, name, length, length + 3, (batch, 4), (batch, key_heads), (32, 32))


@pytest.mark.parametrize(("dims", "name"), [((512, 512), "bias"), ((264, 64), "everything"), ((40, 328), "plain")])
@pytest.mark.parametrize("backend_name", [*TRITON, pytest.param("hopper-cuda-bfloat16", marks=pytest.mark.gpu)])
def test_the_widest_heads(backend_name, dims, name):
    queries, keys, heads = (40, 50, 2) if "cpu" in backend_name else (300, 400, 24)
    assert_matches(backend_name, name, queries, keys, (2, heads), (2, heads // 2), dims)


@pytest.mark.parametrize(("length", "dim", "kernel"), [(128, 64, "triton"), (129, 64, "hopper"), (128, 128, "hopper")])
def test_few_keys_take_the_single_pass_on_hopper(length, dim, kernel):
    assert plan(backward_of(problem_for("plain", "sm90", torch.bfloat16, [dim], length))).name == kernel
