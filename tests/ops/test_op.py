"""The op as a citizen of torch: registration, errors, autocast, export, and the choice of kernel."""

import io

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.utils._python_dispatch import TorchDispatchMode

import compiled_attn
from compiled_attn import flash
from compiled_attn.kernels.reference import attention as reference
from compiled_attn.ops.snapshot import snapshot
from tests.ops.ragged import ints
from tests.support import Backend, count_fused, run_python

CPU = Backend("reference", "cpu", torch.float32)


class OurCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "compiled_attn":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("op", ["flash", "flash_with_lse"])
def test_opcheck(backend, op):
    query, key, _ = backend.qkv(20, 129, lead=(1, 2))
    value = backend.randn(1, 129, 2, 64).transpose(1, 2)
    options = {"bias": backend.randn(20, 129), "sinks": backend.randn(2), "window_left": 9}
    results = torch.library.opcheck(
        getattr(torch.ops.compiled_attn, op).default, (query, key, value, backend.put(torch.rand(129) > 0.2)), options
    )
    assert set(results.values()) == {"SUCCESS"}


def dense_step(backend):
    inputs = [backend.randn(1, 40, 2, 64).transpose(1, 2) for _ in range(3)]
    flash(*inputs, backend.put(torch.rand(40) > 0.2), 0.1, bias=backend.randn(40, 40).mT).sum().backward()


def packed_step(backend):
    inputs, starts = [backend.randn(30, 2, 64) for _ in range(3)], ints(backend, [0, 10, 30])
    compiled_attn.flash_varlen(
        *inputs, starts, starts, attn_mask=backend.put(torch.rand(20, 20) > 0.2)
    ).sum().backward()


def serving_step(backend):
    new, keys, values = (backend.randn(1, 2, length, 64, grad=False) for length in (1, 9, 9))
    out, lse = compiled_attn.flash_kvcache(new, keys, values, 3, key=new, value=new, return_lse=True)
    compiled_attn.merge(snapshot(out[None]), lse[None])


TRAINING_OPS = ["tile_map", "attention_forward", "attention_backward"]


@pytest.mark.interpreted_once
@pytest.mark.parametrize(
    ("step", "ops"),
    [
        (dense_step, TRAINING_OPS),
        (packed_step, TRAINING_OPS),
        (serving_step, ["cache_append", "attention_forward", "snapshot", "merge"]),
    ],
)
def test_opcheck_of_the_custom_ops(backend, step, ops):
    with OurCalls() as recorded:
        step(backend)
    assert [func._opname for func, _ in recorded.calls] == ops
    for func, args in recorded.calls:
        # The backward op's own derivatives are plain PyTorch, and tested in test_transforms.py.
        keeps = func._opname != "attention_backward"
        args = [
            x.detach().requires_grad_(keeps and x.requires_grad) if isinstance(x, torch.Tensor) else x for x in args
        ]
        assert set(torch.library.opcheck(func, tuple(args)).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"query": torch.ones(8)}, ValueError, r"query must have shape \(..., length, head dim\), got \(8,\)"),
        ({"query": torch.ones(4, 5, 8).long()}, TypeError, "query must be float16, .* got torch.int64"),
        (
            {"key": torch.ones(4, 6, 8).half()},
            TypeError,
            "key must have query's dtype, torch.float32, got torch.float16",
        ),
        ({"key": torch.ones(4, 6, 7)}, ValueError, r"key must have query's head dim, 8, got shape \(4, 6, 7\)"),
        ({"value": torch.ones(4, 7, 8)}, ValueError, "value must have key's length, 6"),
        ({"value": torch.ones(3, 6, 8)}, ValueError, "must broadcast"),
        (dict.fromkeys(("key", "value"), torch.ones(3, 6, 8)), ValueError, "heads must divide query's, 4, got 3"),
        ({"bias": torch.ones(5, 6, device="meta")}, ValueError, "bias must be on query's device, cpu, got meta"),
        ({"attn_mask": torch.ones(6, 5)}, ValueError, r"attn_mask must broadcast to \(4, 5, 6\), got shape \(6, 5\)"),
        ({"attn_mask": torch.ones(5, 6).long()}, TypeError, "attn_mask must be boolean or floating"),
        ({"bias": torch.ones(5, 6).bool()}, TypeError, "bias must be floating, got torch.bool"),
        ({"alibi_slopes": torch.ones(3)}, ValueError, r"alibi_slopes must broadcast to \(4,\)"),
        ({"sinks": torch.ones(1)}, ValueError, r"sinks must have shape \(4,\)"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p must be between 0 and 1, got 1.5"),
        ({"scale": torch.nan}, ValueError, "scale must be finite"),
        ({"scale": torch.nn.Parameter(torch.tensor(0.5))}, TypeError, "scale must be a number, .* multiply the query"),
        ({"softcap": torch.tensor(5.0, requires_grad=True)}, TypeError, "softcap must be a number"),
        ({"softcap": 0.0}, ValueError, "softcap must be positive"),
        ({"window_left": -1}, ValueError, "window_left must be at least 0, or None for no limit, got -1"),
        ({"chunk_size": 0}, ValueError, "chunk_size must be at least 1"),
        ({"align": "left"}, ValueError, "align must be 'top_left' or 'bottom_right', got 'left'"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=message):
        flash(**{"query": torch.ones(4, 5, 8), "key": torch.ones(4, 6, 8), "value": torch.ones(4, 6, 8)} | changes)


@pytest.mark.parametrize(
    ("position", "replacement", "message"),
    [
        (5, None, "tile_map"),
        (5, torch.ones(1, 1, 1, 1, 1, dtype=torch.uint8), "tile_map"),
        (4, None, "seed"),
        (3, torch.ones(1), "sinks"),
        (6, torch.ones(39, dtype=torch.bool), "tensor0"),
        (6, torch.ones(40), "tensor0"),
        (-1, "v2 score", "upgrade"),
    ],
)
def test_the_core_op_checks_what_a_kernel_would_read(position, replacement, message):
    with OurCalls() as recorded:
        flash(*CPU.qkv(40), torch.rand(40) > 0.2, 0.1)
    func, args = recorded.calls[-1]
    args = list(args)
    args[position] = replacement
    with pytest.raises(ValueError, match=message):
        func(*args)


def test_a_scale_in_a_tensor_is_read_unless_it_has_a_derivative():
    inputs, scale = CPU.qkv(5), torch.nn.Parameter(torch.tensor(0.5))

    def attend(scale):
        return flash(*inputs, scale=scale)

    with torch.no_grad():
        assert torch.equal(attend(scale), attend(0.5))
    compiled = torch.compile(attend, backend="aot_eager")
    for number in (0.5, 0.25):
        assert torch.equal(compiled(torch.tensor(number)), attend(number))
    with pytest.raises(TypeError, match="scale must be a number"):
        torch.func.jvp(attend, (scale.detach(),), (torch.ones(()),))


def test_autocast_narrows_the_inputs_and_not_the_bias():
    inputs, bias = CPU.qkv(20), 1000 + torch.randn(20, 20)
    with torch.autocast("cpu", torch.bfloat16):
        out = flash(*inputs, bias=bias)
    assert torch.equal(out, flash(*(x.bfloat16() for x in inputs), bias=bias))


def test_autocast_is_followed_on_any_device(monkeypatch):
    """torch's quick test for autocast on any device overlooks MPS."""
    monkeypatch.setattr(torch._C, "_is_any_autocast_enabled", lambda: False)
    with torch.autocast("cpu", torch.bfloat16):
        assert flash(*CPU.qkv(20)).dtype == torch.bfloat16


def test_changing_a_mask_before_the_backward_raises():
    mask = torch.rand(20, 20) > 0.5
    out = flash(*CPU.qkv(20), mask)
    mask.fill_(True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_lazily_negated_input_is_not_read_as_stored():
    query, key, value = torch.randn(3, 2, 20, 8)
    with Backend.named("triton-cpu-float32").forced():
        negated = compiled_attn.flash(query, key, torch._neg_view(value))
        torch.testing.assert_close(negated, -compiled_attn.flash(query, key, value))


def test_an_exported_program_survives_saving():
    class Attention(torch.nn.Module):
        def forward(self, x):
            return flash(x, x, x, is_causal=True, chunk_size=16, softcap=4.0)

    length = torch.export.Dim("length", max=4096)
    program = torch.export.export(Attention(), (torch.randn(2, 40, 8),), dynamic_shapes=({1: length},))
    x = torch.randn(2, 55, 8)
    for stored in (program, program.run_decompositions()):
        torch.export.save(stored, file := io.BytesIO())
        assert torch.equal(torch.export.load(file).module()(x), Attention()(x))


def test_use_kernel_says_why_it_cannot():
    with compiled_attn.use_kernel("hopper"), pytest.raises(RuntimeError, match=r"needs a Hopper GPU \(sm90\); got"):
        flash(*CPU.qkv(8))
    with pytest.raises(
        ValueError, match="name must be one of 'hopper', 'ampere', 'torch', 'triton', 'reference', got 'fast'"
    ):
        compiled_attn.use_kernel("fast").__enter__()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_backward_follows_its_forward(monkeypatch, compiled):
    """The forced kernel is never the device's default, so only a remembered choice can pass."""
    backend = Backend.named("reference-cuda-float32" if torch.cuda.is_available() else "triton-cpu-float32")
    calls, backward = [], reference.backward
    monkeypatch.setattr(reference, "backward", lambda *args: calls.append(args) or backward(*args))
    torch.compiler.reset()
    with backend.forced():
        out = (torch.compile(flash, backend="aot_eager") if compiled else flash)(*backend.qkv(17 + compiled, 5))
    out.sum().backward()
    assert bool(calls) == (backend.kernel == "reference")


def test_works_without_triton_and_leaves_cuda_alone():
    script = """
import sys
sys.modules["triton"] = None
import torch, compiled_attn
print(compiled_attn.flash(*torch.ones(3, 1, 2, 4)).sum().item(), torch.cuda.is_initialized())
"""
    assert run_python("-c", script) == "8.0 False\n"


def test_inductor_skips_the_dispatcher_and_still_shows_in_a_profile():

    q, compiled = torch.randn(2, 2, 40, 16), torch.compile(lambda q: compiled_attn.flash(q, q, q, q[..., :1] > 0))
    out, (code,) = run_and_get_code(compiled, q)
    assert code.count(".default.directly(") == 2
    assert count_fused(lambda: compiled(q)) == 1
    torch.testing.assert_close(out, compiled_attn.flash(q, q, q, q[..., :1] > 0))
