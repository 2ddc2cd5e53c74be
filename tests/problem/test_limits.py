"""Sizes at and past the limits, and what many calls leave behind."""

import gc
import random

import pytest
import torch

from compiled_attn import flash, flash_kvcache, flash_varlen
from compiled_attn.kernels.cuda.compiler import compile_cuda
from compiled_attn.kernels.cuda.kernel import CudaKernel
from compiled_attn.kernels.plan import plan
from compiled_attn.kernels.triton_common.compiler import compile_cubin
from compiled_attn.problem.layout import Layout
from compiled_attn.runtime.launch import Launch
from compiled_attn.runtime.launcher import Launchers
from compiled_attn.variant.bounds import MAX_SIZE
from tests.kernels.compile_for_gpu import backward_of, problem_for
from tests.support import Backend, assert_as_accurate, eager_attention, evaluations


def test_a_length_past_the_limit_is_refused_at_once():
    short, long = torch.ones(1, 1, 1, 8), torch.ones(8).expand(1, 1, MAX_SIZE, 8)
    one, all_rows = torch.tensor([0, 1]), torch.tensor([0, MAX_SIZE])
    for call in (
        lambda: flash(long, short, short),
        lambda: flash(short, long, long),
        lambda: flash_kvcache(short, long, long, None),
        lambda: flash_varlen(short[0], *[long[0].transpose(0, 1)] * 2, one, all_rows),
    ):
        with pytest.raises(ValueError, match=str(MAX_SIZE)):
            call()


@pytest.mark.parametrize(("dtype", "dim"), [(torch.bfloat16, 520), (torch.float32, 264)])
def test_heads_too_wide_for_the_gpu_kernels_go_to_the_reference(dtype, dim):
    assert plan(problem_for("causal", "sm90", dtype, [dim])).name == "reference"


def programs_for(case, arch, length):
    problem = problem_for(case, arch, torch.bfloat16, [128], length)
    task = backward_of(problem)
    return plan(problem).describe(problem), plan(task).describe(task)


@pytest.mark.parametrize("arch", ["sm90", "sm80"])
@pytest.mark.parametrize("case", ["causal", "causal+mask"])
def test_new_lengths_soon_need_no_new_kernel(case, arch):
    def kernels(lengths):
        return {
            launch.kernel if isinstance(launch.kernel, CudaKernel) else launch.kernel.job(launch.args, program.device)
            for length in lengths
            for program in programs_for(case, arch, length)
            for launch in program.steps
            if isinstance(launch, Launch)
        }

    first = kernels([1, *(2**power + odd for power in range(1, 15) for odd in (0, 1, 2 ** (power - 1)))])
    assert len(first) < 40 and kernels(random.Random(0).sample(range(1, 20000), 60)) <= first


@pytest.mark.parametrize("arch", ["sm90", "sm80"])
def test_buffers_are_linear_in_length(arch):
    def size(length):
        layouts = [layout for program in programs_for("causal", arch, length) for layout in program.buffers.values()]
        return sum(Layout.empty(layout, "meta").nbytes for layout in layouts)

    assert size(2**20) <= 16 * size(2**16)


@pytest.mark.gpu
def test_a_million_tokens():
    """The first rows depend on the first keys alone, and the last keys on the last rows."""
    length, rows = 2**20, 128
    inputs = [torch.randn(1, 1, length, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(flash(*inputs, is_causal=True), inputs, inputs[0])
    assert torch.cuda.max_memory_allocated() - before < 8 * inputs[0].nbytes

    def ours(*inputs):
        out = flash(*inputs, is_causal=True)
        return out[..., :rows, :], out[..., -rows:, :]

    def oracle(query, key, value):
        first = eager_attention(*(x[..., :rows, :] for x in (query, key, value)), is_causal=True)[0]
        return first, eager_attention(query[..., -rows:, :], key, value, is_causal=True, align="bottom_right")[0]

    assert_as_accurate(*evaluations(ours, oracle, *inputs), torch.bfloat16)


@pytest.mark.gpu
def test_ten_thousand_lengths_grow_neither_memory_nor_the_kernels():
    whole, lengths = Backend("", "cuda", torch.bfloat16).qkv(10_000, lead=(1, 2)), list(range(1, 10_001))
    random.Random(0).shuffle(lengths)

    def usage_after(lengths):
        with torch.autograd.set_multithreading_enabled(False):  # or its thread may still hold the last gradients
            for length in lengths:
                torch.autograd.grad(flash(*(x[..., :length, :] for x in whole), is_causal=True).sum(), whole)
        kernels = compile_cuda.cache_info().currsize + compile_cubin.cache_info().currsize
        gc.collect()
        return kernels, torch.cuda.memory_allocated(), len(gc.get_objects())

    Launchers.forget()
    early = usage_after([1, 2, 20, 40, 200, 600, 2000, 10_000, *lengths[:3000]])
    later = usage_after(lengths[3000:])
    assert later[:2] == early[:2] and later[2] - early[2] < len(lengths) // 2
