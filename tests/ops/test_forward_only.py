"""Calls that have no backward raise when one reaches them, and run in training code while none does."""

import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import compiled_attn
from tests.support import eager_attention

pytestmark = pytest.mark.usefixtures("default_settings")

NO_BACKWARD = "has no backward"
LENGTHS, STARTS = torch.tensor([20, 20]), torch.tensor([0, 3, 4])


def caches():
    return torch.randn(2, 2, 2, 32, 16)


def rows(x):
    return x.expand(2, 2, 1, 16)


def packed(x):
    return x.expand(4, 2, 16)


def fp8(x):
    return packed(x).to(torch.float8_e4m3fn)


ONES = torch.ones(16)
# Each takes 16 numbers that need a gradient.
CALLS = {
    "query": lambda x: compiled_attn.flash_kvcache(rows(x), *caches(), LENGTHS),
    "log-sum-exp": lambda x: compiled_attn.flash_kvcache(rows(x), *caches(), LENGTHS, return_lse=True)[1],
    "new key": lambda x: compiled_attn.flash_kvcache(rows(ONES), *caches(), LENGTHS, key=rows(x), value=rows(ONES)),
    "cache": lambda x: compiled_attn.flash_kvcache(rows(ONES), *(caches() * x), LENGTHS),
    "sinks": lambda x: compiled_attn.flash_kvcache(rows(ONES), *caches(), LENGTHS, sinks=x[:2]),
    "result buffer": lambda x: compiled_attn.flash_kvcache(rows(x), *caches(), LENGTHS, out=torch.empty(2, 2, 1, 16)),
    "fp8": lambda x: compiled_attn.flash_varlen(fp8(x), fp8(ONES), fp8(ONES), STARTS, STARTS),
    "descale": lambda x: compiled_attn.flash_varlen(*[fp8(ONES)] * 3, STARTS, STARTS, v_descale=x[:4].view(2, 2)),
    "qv": lambda x: compiled_attn.flash_varlen(*[packed(ONES)] * 3, STARTS, STARTS, qv=packed(x)),
}


@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
@pytest.mark.parametrize("name", CALLS)
def test_a_backward_raises(name, backend):
    def loss(x):
        return CALLS[name](x).sum() + x.sum()

    torch.compiler.reset()
    result = (torch.compile(loss, backend=backend) if backend else loss)(torch.rand(16, requires_grad=True))
    assert result.isfinite()
    with pytest.raises(NotImplementedError, match=NO_BACKWARD):
        result.backward()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_keys_that_an_earlier_call_appended(is_compiled):
    def loss(x, key_cache, value_cache):
        compiled_attn.flash_kvcache(rows(ONES), key_cache, value_cache, LENGTHS, key=rows(2 * x), value=rows(ONES))
        return compiled_attn.flash_kvcache(rows(ONES), key_cache, value_cache, LENGTHS + 1).sum() + x.sum()

    torch.compiler.reset()
    x = torch.rand(16, requires_grad=True)
    result = (torch.compile(loss) if is_compiled else loss)(x, *caches())
    with pytest.raises(NotImplementedError, match=NO_BACKWARD):
        torch.autograd.grad(result, x)


def append(x, *cache):
    return compiled_attn.flash_kvcache(rows(ONES), *cache, LENGTHS, key=rows(2 * x), value=rows(ONES))


def read(query, *cache):
    return compiled_attn.flash_kvcache(rows(query), *cache, LENGTHS + 1)


def append_another(y, *cache):
    return compiled_attn.flash_kvcache(rows(y), *cache, LENGTHS + 1, key=rows(y), value=rows(y))


def read_into(y, *cache):
    return y.add_(read(y, *cache).sum((0, 1, 2)))


def read_in_a_checkpoint(y, *cache):
    return checkpoint(read, y, *cache, use_reentrant=False)


def compiled(function, is_compiled=True):
    return torch.compile(function, backend="aot_eager", fullgraph=True) if is_compiled else function


@pytest.mark.parametrize("compiles_append", [False, True])
@pytest.mark.parametrize("compiles_read", [False, True])
@pytest.mark.parametrize("later", [read, append_another, read_into, read_in_a_checkpoint])
def test_keys_that_another_graph_appended(later, compiles_append, compiles_read):
    """The loss also depends on `x` directly, so autograd would find a gradient without the cache's share."""
    torch.compiler.reset()
    x, y = (torch.rand(16, requires_grad=True).exp() for _ in range(2))
    cache, later = caches().unbind(), compiled(later, compiles_read)
    compiled(append, compiles_append)(x, *cache)
    for _ in range(2):
        loss = later(y.clone(), *cache).sum() + x.sum()
        with pytest.raises(NotImplementedError, match=NO_BACKWARD):
            torch.autograd.grad(loss, x)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_steps_with_gradients_on_run_on_a_gpu_until_one_is_asked_for(mode):
    def two_steps(x, *cache):
        for length in (lengths, lengths + 1):
            out = compiled_attn.flash_kvcache(rows(x), *cache, length, key=rows(x), value=rows(x))
        return out

    lengths, cache = LENGTHS.cuda(), caches().cuda().unbind()
    x, y = (torch.rand(16, device="cuda", requires_grad=True) for _ in range(2))
    step = torch.compile(two_steps, mode=mode)
    for given in (x, y, y, y):
        torch.compiler.cudagraph_mark_step_begin()
        expected = two_steps(given.detach(), *(each.clone() for each in cache))
        torch.testing.assert_close(out := step(given, *cache), expected)
    with pytest.raises(NotImplementedError, match=NO_BACKWARD):
        torch.autograd.grad(out.sum() + x.sum(), x)


def test_keys_in_a_cache_that_a_graph_made():
    def prefill(x):
        append(x, *(cache := torch.zeros(2, 2, 2, 32, 16).unbind()))
        return cache

    x, y = (torch.rand(16, requires_grad=True) for _ in range(2))
    loss = torch.compile(read)(y, *torch.compile(prefill)(x)).sum() + x.sum()
    with pytest.raises(NotImplementedError, match=NO_BACKWARD):
        torch.autograd.grad(loss, x)


@pytest.mark.parametrize("compiles_append", [False, True])
def test_a_graph_without_a_backward_refuses_keys_that_need_one(compiles_append):
    """Other layers' caches stay free."""
    torch.compiler.reset()
    layer, other_layer = torch.stack([caches(), caches()])
    compiled_read = torch.compile(read)
    compiled_read(ONES, *layer)
    compiled(append, compiles_append)(torch.rand(16, requires_grad=True), *layer)
    with pytest.raises(NotImplementedError, match=NO_BACKWARD):
        compiled_read(ONES, *layer)
    assert read(ONES, *layer).requires_grad and not read(ONES, *other_layer).requires_grad
    assert compiled_read(ONES, *other_layer).isfinite().all()
    with torch.no_grad():
        assert compiled_read(ONES, *layer).isfinite().all()


def test_a_graph_that_detaches_the_result_trains_beside_such_keys():
    def loss(y, *cache):
        return (read(y, *cache).detach() * y).sum()

    (x, y), cache = (torch.rand(16, requires_grad=True) for _ in range(2)), caches().unbind()
    append(x, *cache)
    compiled(loss)(y, *cache).backward()
    torch.testing.assert_close(y.grad, read(y, *cache).sum((0, 1, 2)))
    assert x.grad is None


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_history_of_a_cache_goes_with_it(is_compiled):
    torch.compiler.reset()
    step, cache = compiled(append_another, is_compiled), caches().unbind()
    for _ in range(3):
        step(x := torch.rand(16, requires_grad=True), *cache)
    appended = weakref.ref(x)
    del x, cache
    gc.collect()
    assert appended() is None


def test_a_detached_result_leaves_other_gradients_alone():
    x, (keys, values) = torch.rand(16, requires_grad=True), caches()
    out = compiled_attn.flash_kvcache(rows(x), keys, values, LENGTHS)
    (out.detach() * x).sum().backward()
    want = eager_attention(rows(x), keys[:, :, :20], values[:, :, :20])[0]
    torch.testing.assert_close(x.grad, want.sum((0, 1, 2)))
