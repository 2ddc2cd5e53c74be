"""Operands that are written to: unseen before the attention, or between its forward and its backward."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import compiled_attn
from tests.lowering.graphs import Fused, assert_as_eager, copying_as_on_a_gpu
from tests.support import eager_attention

pytestmark = pytest.mark.usefixtures("default_settings")

S = 40
MODIFIED = "modified by an inplace operation"


def attend(q, k, v, addend):
    return (q @ k.mT / 4 + addend).softmax(-1) @ v


def distances():
    return torch.arange(S)[:, None] - torch.arange(S)


def gradients_after_a_refill(function, contents, refill=torch.Tensor.copy_):
    """Of two forwards that read one buffer, which is refilled after each."""
    torch.manual_seed(0)
    qkv, buffer, loss = [torch.randn(2, 2, S, 16, requires_grad=True) for _ in range(3)], contents[0].clone(), 0
    for content in contents[1:]:
        loss = loss + function(*qkv, buffer).square().sum()
        refill(buffer, content)
    return torch.autograd.grad(loss, qkv)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True)


SMALL = {
    "padding": (lambda x: x[:, None, None], lambda: torch.randn(3, 2, S)),
    "expanded padding": (lambda x: x[:, None, None].expand(2, 2, S, S), lambda: torch.randn(3, 2, S)),
    "lengths": (
        lambda x: torch.where(torch.arange(S) < x[:, None, None, None], 0, -1e9),
        lambda: torch.tensor([[10, 20], [30, 5], [1, 2]]),
    ),
    "slopes": (lambda x: -x[:, None, None] * distances().abs(), lambda: torch.rand(3, 2)),
    "table": (lambda x: x[distances() + S], lambda: torch.randn(3, 2 * S)),
    "documents": (lambda x: torch.where(x[:, None] == x, 0, -math.inf), lambda: torch.randint(3, (3, S))),
}


@pytest.mark.parametrize("name", SMALL)
def test_a_small_operand_may_be_refilled_before_the_backward(name):
    addend, make = SMALL[name]

    def function(q, k, v, operand):
        return attend(q, k, v, addend(operand))

    contents = make()
    got, sources = run_and_get_code(gradients_after_a_refill, compiled(function), contents)
    assert "attention_forward" in sources[0]
    torch.testing.assert_close(got, gradients_after_a_refill(function, contents), atol=1e-4, rtol=1e-4)


DENSE = {
    "written out": lambda q, k, v, x: attend(q, k, v, x),
    "a view": lambda q, k, v, x: attend(q, k, v, x[None, None]),
    "checkpointed": lambda q, k, v, x: checkpoint(attend, q, k, v, x[None], use_reentrant=False),
    "flash's bias": lambda q, k, v, x: compiled_attn.flash(q, k, v, bias=x),
    "flash's slopes": lambda q, k, v, x: compiled_attn.flash(q, k, v, alibi_slopes=x[0, :2]),
    "flash's sinks": lambda q, k, v, x: compiled_attn.flash(q, k, v, sinks=x[0, :2]),
    "flash's padding": lambda q, k, v, x: compiled_attn.flash(q, k, v, x[:2, None, None]),
    "flash's mask, cloned": lambda q, k, v, x: compiled_attn.flash(q, k, v, x.clone()[None].split(S, -1)[0]),
}


@pytest.mark.parametrize("name", ["written out", "a view"])
@pytest.mark.parametrize(
    "refill", [torch.Tensor.copy_, lambda x, new: np.copyto(x.numpy(), new)], ids=["torch", "NumPy"]
)
def test_on_a_cpu_a_dense_one_may_be_refilled_too(name, refill):
    contents, fused = torch.randn(3, S, S), Fused(DENSE[name])
    got, want = (gradients_after_a_refill(function, contents, refill) for function in (fused, DENSE[name]))
    assert fused.is_fused
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", DENSE)
def test_any_other_refill_is_autograds_error(name):
    with copying_as_on_a_gpu(), pytest.raises(RuntimeError, match=MODIFIED):
        gradients_after_a_refill(compiled(DENSE[name]), torch.rand(3, S, S))


@pytest.mark.parametrize("name", [name for name in DENSE if name.startswith("flash") and "cloned" not in name])
def test_and_so_it_is_without_compiling(name):
    with pytest.raises(RuntimeError, match=MODIFIED):
        gradients_after_a_refill(DENSE[name], torch.rand(3, S, S))


@pytest.mark.parametrize("prepare", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_refilled_boundaries_of_packed_sequences_are_autograds_error(prepare):
    def function(q, k, v, starts):
        return compiled_attn.flash_varlen(*(x[0].transpose(0, 1) for x in (q, k, v)), starts[1:], starts[1:])

    contents = torch.tensor([[7, 0, 10, S], [7, 0, 30, S], [7, 0, 5, S]], dtype=torch.int32)
    with pytest.raises(RuntimeError, match=MODIFIED):
        gradients_after_a_refill(prepare(function), contents)


def test_a_mask_that_the_graph_refills_after_flash():
    def refilling(attention):
        def function(q, k, v, mask):
            out = attention(q, k, v, mask[None])
            mask.mul_(-2)
            return out

        return function

    contents = torch.randn(3, S, S)
    want = gradients_after_a_refill(refilling(lambda *args: eager_attention(*args)[0]), contents)
    try:
        got = gradients_after_a_refill(compiled(refilling(compiled_attn.flash)), contents)
    except RuntimeError as error:
        assert MODIFIED in str(error)
    else:
        torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


def test_a_dense_mask_from_inference_mode_serves_in_training():
    with torch.inference_mode():
        mask = torch.randn(24, 24)

    def function(q, k, v, *_):
        return attend(q, k, v, mask[None])

    assert_as_eager(compiled(function), function)


def test_inference_copies_nothing():
    fused = Fused(lambda q, padding: attend(q, q, q, padding))
    fused(torch.randn(2, S, 16), torch.randn(S))
    assert fused.is_fused and not fused.calls("snapshot")


def through_numpy(mask):
    mask.numpy()[np.arange(24)[:, None] < np.arange(24)] = -np.inf


def through_a_numpy_view(mask):
    view = mask.numpy().T
    view[3:] -= 5


WRITES = {
    "numpy": through_numpy,
    "numpy view": through_a_numpy_view,
    "numpy out": lambda mask: np.add(mask.numpy(), np.arange(24, dtype=np.float32), out=mask.numpy()),
    "data": lambda mask: mask.data[:, 3:].fill_(-2),
    "out": lambda mask: torch.add(mask, torch.arange(24), out=mask),
    "foreach": lambda mask: torch._foreach_add_([mask[0, 3:], mask[1:, 1]], 3.0),
    "inplace argument": lambda mask: F.threshold(mask[:, :5], 1, -4, True),
    "initialiser": lambda mask: torch.nn.init.constant_(mask[:, :5], -3),
    "running mean": lambda mask: F.batch_norm(torch.arange(48.0).view(2, 24), mask[0], torch.ones(24), training=True),
    "inside vmap": lambda mask: torch.vmap(lambda row: row.add_(torch.arange(24)))(mask),
    "diagonal": lambda mask: mask.diagonal().fill_(-math.inf),
}


@pytest.mark.parametrize("name", WRITES)
def test_every_write_to_a_mask_counts(name):
    def function(q, k, v, *_):
        mask = torch.zeros(24, 24)
        WRITES[name](mask)
        return attend(q, k, v, mask)

    fused = Fused(function)
    assert_as_eager(fused, function)
    assert fused.is_fused, fused.reports


ADDED_IN_PLACE = {
    "to a bias": lambda q, k, v, bias: attend(q, k, v, bias.clone().baddbmm_(q, v.mT)),
    "to the queries": lambda q, k, v, bias: attend(q.clone().baddbmm_(bias, v, alpha=0.1), k, v, bias),
    "to the scores": lambda q, k, v, bias: (q @ k.mT).baddbmm_(q, v.mT).softmax(-1) @ v,
}


@pytest.mark.parametrize("name", ADDED_IN_PLACE)
def test_a_product_that_is_added_in_place_counts(name):
    def function(q, k, v, bias, keep):
        return ADDED_IN_PLACE[name](q[0], k[0], v[0], bias)

    fused = Fused(function)
    assert_as_eager(fused, function)
    assert fused.is_fused or name == "to the scores", fused.reports


def test_padding_by_a_symbolic_size_is_no_write():
    def function(q, k, v, bias, keep):
        return attend(q, k, v, bias), F.pad(bias, (0, bias.shape[-1] % 5))

    fused = Fused(function, dynamic=True)
    with copying_as_on_a_gpu():
        assert_as_eager(fused, function)
    assert fused.is_fused and not fused.calls("snapshot")


def test_a_mask_made_in_numpy():
    def function(q, k, v, *_):
        mask = np.zeros((24, 24), np.float32)
        mask[np.arange(24)[:, None] < np.arange(24)] = -np.inf
        return attend(q, k, v, torch.from_numpy(mask))

    assert_as_eager(compiled(function), function)
