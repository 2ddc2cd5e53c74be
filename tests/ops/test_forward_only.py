"""Calls that have no backward raise when one reaches them, and run in training code while none does."""

import pytest
import torch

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


@pytest.mark.parametrize(("compiles_append", "compiles_read"), [(True, True), (True, False), (False, True)])
def test_keys_that_another_graph_appended(compiles_append, compiles_read):
    """The reading call cannot be linked to them, so it raises itself. Other layers' caches stay free."""

    def append(x, *cache):
        return compiled_attn.flash_kvcache(rows(ONES), *cache, LENGTHS, key=rows(2 * x), value=rows(ONES))

    def read(*cache):
        return compiled_attn.flash_kvcache(rows(ONES), *cache, LENGTHS + 1)

    torch.compiler.reset()
    append, read = torch.compile(append, disable=not compiles_append), torch.compile(read, disable=not compiles_read)
    layer, other_layer = torch.stack([caches(), caches()])
    read(*layer)
    append(torch.rand(16, requires_grad=True), *layer)
    with pytest.raises(NotImplementedError, match=NO_BACKWARD):
        read(*layer)
    assert read(*other_layer).isfinite().all()
    with torch.no_grad():
        assert read(*layer).isfinite().all()


def test_a_detached_result_leaves_other_gradients_alone():
    x, (keys, values) = torch.rand(16, requires_grad=True), caches()
    out = compiled_attn.flash_kvcache(rows(x), keys, values, LENGTHS)
    (out.detach() * x).sum().backward()
    want = eager_attention(rows(x), keys[:, :, :20], values[:, :, :20])[0]
    torch.testing.assert_close(x.grad, want.sum((0, 1, 2)))
