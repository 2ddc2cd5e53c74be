"""Compiled appends to caches that are views of one tensor."""

import itertools
import random

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import compiled_attn
from compiled_attn.lowering.aliasing.overlap import may_overlap
from tests.support import eager_attention

pytestmark = pytest.mark.usefixtures("default_settings")

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SLOTS = 72
# The pool's shape, and a layer's two caches in it.
POOLS = {
    "unpacked": ((3, 2, 2, 2, SLOTS, 16), lambda pool, layer: tuple(pool[layer])),
    "keys before values": ((2, 3, 2, 2, SLOTS, 16), lambda pool, layer: (pool[0, layer], pool[1, layer])),
    "interleaved": ((3, 2, SLOTS, 2, 2, 16), lambda pool, layer: pool[layer].transpose(1, 3).unbind(2)),
    "halves of a row": ((3, 2, 2, SLOTS, 32), lambda pool, layer: pool[layer].chunk(2, -1)),
}


def step(query, key_cache, value_cache, key, value, lengths):
    return compiled_attn.flash_kvcache(query, key_cache, value_cache, lengths, key=key, value=value, is_causal=True)


def assert_appends(run, name, layers, device="cpu"):
    """`run` takes the pool and a layer, and then the rest of `step`'s arguments."""
    shape, caches_of = POOLS[name]
    pool, lengths = torch.randn(shape, device=device), torch.tensor([40, 40], dtype=torch.int32, device=device)
    want = pool.clone()
    for layer in layers:
        query, key, value = (torch.randn(2, 2, 1, 16, device=device) for _ in range(3))
        keys, values = caches_of(want, layer)
        keys[:, :, 40:41], values[:, :, 40:41] = key, value
        with torch.no_grad():
            out = run(pool, layer, query, key, value, lengths)
        assert torch.equal(pool, want)
        torch.testing.assert_close(out, eager_attention(query, keys[:, :, :41], values[:, :, :41])[0])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", POOLS)
def test_views_as_arguments(name, dynamic, device):
    compiled, sources = torch.compile(step, fullgraph=True, dynamic=dynamic), []

    def run(pool, layer, query, *rest):
        call = compiled, query, *POOLS[name][1](pool, layer), *rest
        if sources:
            return compiled(*call[1:])
        out, sources[:] = run_and_get_code(*call)
        return out

    assert_appends(run, name, [1, 0, 2], device)
    assert "async_compile.cpp" not in sources[0] and "async_compile.triton" not in sources[0], "a cache is copied"


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", POOLS)
def test_views_that_the_graph_takes(name, dynamic):
    def run(pool, layer, query, *rest):
        return step(query, *POOLS[name][1](pool, layer), *rest)

    assert_appends(torch.compile(run, fullgraph=True, dynamic=dynamic), name, [1, 0, 2])


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_views_of_an_argument_that_is_a_view(backend):
    compiled = torch.compile(lambda pair, query, *rest: step(query, *pair, *rest), fullgraph=True, backend=backend)
    assert_appends(lambda pool, layer, *args: compiled(pool[layer], *args), "unpacked", [1, 0, 2])


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_other_back_ends(backend):
    compiled = torch.compile(step, fullgraph=True, backend=backend)
    assert_appends(lambda pool, layer, query, *rest: compiled(query, *pool[layer], *rest), "unpacked", [1, 0, 2])


def test_a_graph_that_also_reads_the_pool():
    compiled = torch.compile(lambda pool, *args: (step(*args), pool.sum(0)), fullgraph=True)

    def run(pool, layer, query, *rest):
        out, total = compiled(pool, query, *pool[layer], *rest)
        torch.testing.assert_close(total, pool.sum(0))
        return out

    assert_appends(run, "unpacked", [1, 0, 2])


def test_overlap_is_exact_for_slices():
    generator, numbers = random.Random(0), torch.arange(4 * 6 * 8).view(4, 6, 8)

    def view():
        starts = [generator.randrange(size) for size in numbers.shape]
        return numbers[tuple(slice(x, x + generator.randint(1, 5), generator.randint(1, 3)) for x in starts)]

    for first, second in itertools.combinations([view() for _ in range(40)], 2):
        assert may_overlap(first, second) == bool(torch.isin(first.flatten(), second.flatten().contiguous()).any())
