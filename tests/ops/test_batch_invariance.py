"""Under `batch_invariant()`, one sequence's rows have the same bits however they reach a kernel."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
import torch.nn.functional as F

from compiled_attn import batch_invariant, flash, flash_kvcache, flash_varlen, use_kernel
from tests.ops.ragged import FP8, ints, paged, stale, starts
from tests.support import Backend, assert_flash_matches

ON_A_GPU = (
    "hopper-cuda-bfloat16",
    "hopper-cuda-float16",
    "ampere-cuda-bfloat16",
    "triton-cuda-bfloat16",
    "reference-cuda-float32",
)
ON_A_CPU = "reference-cpu-float32", "triton-cpu-float32", "hopper-cpu-float16", "ampere-cpu-float16"
HEADS, KEY_HEADS = 4, 2


@pytest.fixture(params=[*ON_A_CPU, *(pytest.param(name, marks=pytest.mark.gpu) for name in ON_A_GPU)])
def backend(request, monkeypatch):
    # Triton's interpreter would call BLAS, whose order of summing depends on the row, as a GPU's does not.
    monkeypatch.setattr(numpy, "matmul", lambda a, b, dtype: (a[..., None] * b).sum(-2, dtype))
    with Backend.named(request.param).forced() as chosen, batch_invariant():
        yield chosen


class Prompt:
    """One sequence, beside neighbours with other lengths and far larger scores."""

    def __init__(self, backend, dims=(64, 64), stored=None, **options):
        self.backend, self.options = backend, {"is_causal": True, **options}
        self.length, self.capacity = (1400, 2400) if backend.device == "cuda" else (270, 288)
        shapes = (HEADS, dims[0]), (KEY_HEADS, dims[0]), (KEY_HEADS, dims[1])
        self.query, self.key, self.value = (
            backend.randn(2, heads, self.capacity, dim, grad=False) for heads, dim in shapes
        )
        self.query[0] *= 40
        self.query[1, :, ::7] *= 8
        if stored:
            self.key, self.value = self.key.to(stored), self.value.to(stored)

    def inputs(self, batch):
        return [x[batch, :, : self.length] for x in (self.query, self.key, self.value)]

    def from_cache(self, first, end, page_size=None, neighbours=0):
        """The rows from `first` to `end`, in a step in which the neighbour has so many queries."""
        lengths = [self.capacity if neighbours else 0, end]
        *caches, table = stale(self.key, lengths), stale(self.value, lengths), None
        if page_size:
            *caches, table = paged(caches, page_size)
        query = torch.cat([self.query[0, :, :neighbours], self.query[1, :, first:end]], 1).transpose(0, 1)
        tables = {"page_table": table, "cu_seqlens_q": starts([neighbours, end - first], self.backend.device)}
        options = self.options | {"qv": query.repeat(1, 1, 8)} if "qv" in self.options else self.options
        out = flash_kvcache(query, *caches, ints(self.backend, lengths), **tables, **options)
        return out[neighbours:].transpose(0, 1)

    def assert_served_as(self, whole, page_sizes=(None, 1, 16)):
        ends = 0, 37, 38, self.length - 129, self.length - 2, self.length - 1, self.length
        for (first, end), page_size in zip(itertools.pairwise(ends), itertools.cycle(page_sizes)):
            assert torch.equal(self.from_cache(first, end, page_size, neighbours=end % 5 * 9), whole[:, first:end]), (
                first,
                end,
            )


@pytest.mark.parametrize("options", [{}, {"window_left": 140, "softcap": 5.0}], ids=["causal", "window and softcap"])
def test_a_row_has_the_same_bits_everywhere(backend, options):
    prompt = Prompt(backend, sinks=backend.randn(HEADS, grad=False), **options)
    alone = flash(*prompt.inputs(1), **prompt.options)
    assert torch.equal(flash(*prompt.inputs(slice(None)), **prompt.options)[1], alone)

    packed = [x.transpose(1, 2).flatten(0, 1)[prompt.length - 50 :] for x in prompt.inputs(slice(None))]
    cu_seqlens = starts([50, prompt.length], backend.device)
    assert torch.equal(flash_varlen(*packed, cu_seqlens, cu_seqlens, **prompt.options)[50:].transpose(0, 1), alone)

    prompt.assert_served_as(alone)
    last = prompt.query[1:, :, prompt.length - 1 : prompt.length], prompt.key[1:], prompt.value[1:]
    assert torch.equal(flash_kvcache(*last, prompt.length, **prompt.options | {"is_causal": False})[0], alone[:, -1:])


def test_padding_that_a_mask_hides_changes_nothing(backend):
    query, key, value = (x.detach() for x in backend.qkv(40, 300, (1, 1)))
    alone = flash(query, key[..., :150, :], value[..., :150, :])
    assert torch.equal(flash(query, key, value, backend.put(torch.arange(300) < 150)), alone)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kind", [{"dims": (128, 128)}, {"dims": (256, 256)}, {"stored": FP8}, {"dims": (64, 512), "qv": True}], ids=str
)
def test_other_caches_on_the_default_kernel(kind):
    with batch_invariant():
        prompt = Prompt(Backend.named("hopper-cuda-bfloat16"), **kind)
        prompt.assert_served_as(prompt.from_cache(0, prompt.length))


def test_results_and_gradients_are_right(backend):
    mask = backend.put(torch.rand(70, 300) > 0.2)
    assert_flash_matches(*backend.qkv(70, 300, (1, 2), (1, 1)), attn_mask=mask, window_left=200, align="bottom_right")


def test_every_way_to_ask_for_it(monkeypatch):
    prompt = Prompt(Backend.named("reference-cpu-float32"))
    inputs = prompt.inputs(slice(1, 2))
    compiled = torch.compile(lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True), fullgraph=True)
    monkeypatch.delenv("COMPILED_ATTN_FUSE")
    with batch_invariant():
        invariant = flash(*inputs)
        assert torch.equal(compiled(*inputs), invariant)
    assert not torch.equal(flash(*inputs), invariant)
    assert torch.equal(flash_kvcache(*inputs, prompt.length, num_splits=1), invariant)
    monkeypatch.setenv("COMPILED_ATTN_BATCH_INVARIANT", "1")
    assert torch.equal(flash(*inputs), invariant)


class WithABlock(torch.nn.Module):
    def forward(self, x):
        with batch_invariant():
            return flash(x, x, x)


def test_a_block_holds_for_all_threads_until_the_last_one_ends():
    x, first, second = torch.randn(2, 2, 200, 64), batch_invariant(), batch_invariant()
    ordinary, invariant = flash(x, x, x), WithABlock()(x)
    assert not torch.equal(ordinary, invariant)
    with ThreadPoolExecutor(1) as pool:
        with first:
            assert torch.equal(pool.submit(flash, x, x, x).result(), invariant)
            pool.submit(second.__enter__).result()
        later = flash(x, x, x)
        pool.submit(second.__exit__, None, None, None).result()
    assert torch.equal(later, invariant) and torch.equal(flash(x, x, x), ordinary)


def test_a_block_inside_a_model_is_kept_or_refused():
    model, x = WithABlock(), torch.randn(2, 2, 200, 64)
    assert torch.equal(torch.compile(model, backend="aot_eager")(x), model(x))
    with pytest.raises(RuntimeError, match="put the block around compiling and running it"):
        torch.export.export(model, (x,))


def test_what_cannot_keep_the_promise_is_refused():
    x = torch.randn(1, 2, 32, 64, dtype=torch.bfloat16)
    with batch_invariant():
        with pytest.raises(ValueError, match="dropout_p must be 0 under batch_invariant"):
            flash(x, x, x, dropout_p=0.1)
        with use_kernel("torch"), pytest.raises(RuntimeError, match="need not be batch-invariant"):
            flash(x, x, x)
