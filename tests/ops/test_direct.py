"""The direct path gives what the op would, and leaves to the op whatever it cannot do itself."""

import inspect

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from compiled_attn import flash, flash_kvcache, flash_varlen, flash_with_lse
from compiled_attn.ops import core
from compiled_attn.ops.core.signature import flatten
from compiled_attn.ops.public import composite, ragged_composite
from compiled_attn.problem.call import Call
from compiled_attn.variant.expression import SCORE
from compiled_attn.variant.variant import Variant
from tests.ops.ragged import ints
from tests.support import count_fused, outputs_and_gradients

pytestmark = pytest.mark.interpreted_once


class Watching(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.ours = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.ours += [str(func)] * str(func).startswith("compiled_attn")
        return func(*args, **(kwargs or {}))


def dense(backend, n):
    options = {"bias": backend.randn(n, n), "alibi_slopes": backend.randn(2), "sinks": backend.randn(2)}
    mask = backend.put(torch.rand(n, n) > 0.3)
    return flash_with_lse, backend.qkv(n, lead=(1, 2)), {"attn_mask": mask, "dropout_p": 0.2, **options}


def packed(backend, n):
    starts = torch.tensor([0, 3, n], device=backend.device)
    inputs = *(backend.randn(n, 2, 64) for _ in range(3)), starts, starts
    return flash_varlen, inputs, {"attn_mask": backend.put(torch.rand(n - 1, n - 1) > 0.3), "return_lse": True}


def cached(backend, n):
    query, key, value = (backend.randn(2, 2, 1, 64, grad=False) for _ in range(3))
    caches = (backend.randn(2, 2, n, 64, grad=False) for _ in range(2))
    return flash_kvcache, (query, *caches, ints(backend, [n - 1, 2])), {"key": key, "value": value}


def test_a_packed_result_has_the_ops_strides(backend):
    function, args, _ = packed(backend, 20)
    with torch.no_grad():
        with Watching():
            expected = function(*args)
        torch.testing.assert_close(function(*args), expected, check_stride=True)


@pytest.mark.parametrize("make", [dense, packed, cached])
@pytest.mark.parametrize("is_training", [False, True])
def test_it_gives_what_the_op_does(backend, make, is_training):
    for length in (17, 20, 35):
        function, args, options = make(backend, length)

        def results(function=function, args=args, options=options):
            torch.manual_seed(1)
            if is_training and function is not flash_kvcache:
                return outputs_and_gradients(function, args, options)
            with torch.no_grad():
                return function(*args, **options)

        with Watching() as watching:
            expected = results()
        assert len(watching.ours) == 1
        torch.testing.assert_close(results(), expected)


@pytest.mark.parametrize(
    ("function", "read", "module"),
    [
        (flash, composite.read, composite),
        (flash_with_lse, composite.read, composite),
        (flash_varlen, ragged_composite.read_varlen, ragged_composite),
        (flash_kvcache, ragged_composite.read_kvcache, ragged_composite),
    ],
)
def test_a_function_its_schema_and_its_reader_agree(monkeypatch, function, read, module):
    """The direct path hands every argument on by its position."""
    declared = getattr(torch.ops.compiled_attn, function.__name__).default._schema.arguments
    defaults = [(x.name, x.default_value if x.has_default_value() else inspect.Parameter.empty) for x in declared]
    assert [(x.name, x.default) for x in inspect.signature(read).parameters.values()] == defaults
    given = {name: torch.empty(0) for name, _ in defaults}
    monkeypatch.setattr(module, function.__name__, lambda *args: args)
    assert list(map(id, function(**given))) == list(map(id, given.values()))


def test_a_repeated_call_is_still_wary_of_other_kinds_of_tensor(backend):
    query, key, value = (x.detach() for x in backend.qkv(20, lead=(1, 2)))
    out = flash(query, key, value)
    torch.testing.assert_close(flash(query, key, torch._neg_view(value)), -out)
    zeros = torch._efficientzerotensor(value.shape, dtype=value.dtype, device=value.device)
    assert not flash(query, key, zeros).any()
    torch.testing.assert_close(flash(query, key, value, scale=np.float64(0.125), window_left=np.int64(99)), out)
    with pytest.raises(RuntimeError, match="window_left"):
        flash(query, key, value, window_left=2.5)
    with pytest.raises(RuntimeError, match="attn_mask"):
        flash(query, key, value, "mask")


def test_expanded_slopes_get_a_gradient_for_each_element(backend):
    inputs, slopes = backend.qkv(20, lead=(2, 2)), backend.put(torch.tensor([0.1, 0.2]), True, torch.float32)
    grads = [
        torch.autograd.grad(flash(*inputs, alibi_slopes=given).square().sum(), given)[0]
        for given in (slopes.expand(2, 2), slopes.repeat(2, 1))
    ]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("overlapped", ["query", "values"])
def test_out_may_overlap_an_input(backend, overlapped):
    rows, keys, values = (backend.randn(3, 2, length, 64, grad=False) for length in (1, 40, 40))
    query, keys, out = rows[:2], keys[:2], rows[1:] if overlapped == "query" else values.view(-1, 2, 1, 64)[40:42]
    expected = flash_kvcache(query, keys, values[:2], 40)
    assert flash_kvcache(query, keys, values[:2], 40, out=out) is out and torch.equal(out, expected)


def test_it_shows_once_in_a_profile(backend):
    query, key, value = backend.qkv(20, lead=(1, 2))
    assert [count_fused(lambda x=x: flash(x, key.detach(), value.detach())) for x in (query, query.detach())] == [1, 1]


def test_a_checkpoint_may_recompute_it_under_a_mode(backend):
    inputs, mask = backend.qkv(20, lead=(1, 2)), backend.put(torch.rand(20, 20) > 0.3)
    out = checkpoint(flash, *inputs, mask, use_reentrant=False)
    with FlopCounterMode(display=False) as counter:
        grads = torch.autograd.grad(out, inputs, out)
    assert counter.get_total_flops() > 0
    torch.testing.assert_close(grads, torch.autograd.grad(flash(*inputs, mask), inputs, out))


def test_compiled_autograd_takes_its_backward(backend):
    inputs = backend.qkv(20, lead=(1, 2))
    expected = torch.autograd.grad(flash(*inputs).sum(), inputs)
    loss = flash(*inputs).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        torch.testing.assert_close(torch.autograd.grad(loss, inputs), expected)


def test_the_bare_op_never_drops_a_tangent():
    x, tangent = torch.randn(2, 1, 5, 8, dtype=torch.float64)

    def bare(x):
        return core.attention_forward.op(*flatten(Call(x, x, x, variant=Variant.of(SCORE).text)))[0]

    expected = torch.func.jvp(lambda x: (x @ x.mT).softmax(-1) @ x, (x,), (tangent,))
    torch.testing.assert_close(torch.func.jvp(bare, (x,), (tangent,)), expected)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match=r"use torch\.func\.jvp"):
        bare(forward_ad.make_dual(x, tangent))
