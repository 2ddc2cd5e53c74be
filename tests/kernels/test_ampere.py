"""The Ampere kernels: every row of their tables, compiled for each chip and run in the emulator."""

import re
from unittest import mock

import pytest
import torch

from compiled_attn.kernels.cuda.ampere import kernels, tuned, tuning
from compiled_attn.kernels.cuda.ampere.config import AmperePass, AmpereTiles
from compiled_attn.kernels.cuda.compiler import compile_cuda
from compiled_attn.kernels.plan import plan
from tests import emulator
from tests.kernels.compile_for_gpu import SHARED_MEMORY, backward_of, problem_for
from tests.support import NEG_INF, Backend, assert_flash_matches

# One for each workload of the tables.
CASES = {"plain": "causal", "masked": "packed+mask", "heavy": "bias+dropout"}


@pytest.fixture
def emulated():
    with Backend.named("ampere-cpu-float16").forced() as backend:
        yield backend


def using(tiles, passes):
    return mock.patch.multiple(tuning, forward_tiles=lambda _: tiles, backward_passes=lambda _: passes)


def distinct(*tables):
    """Each choice once, with the widest heads that it is for."""
    rows = sorted(((width, choice) for table in tables for (_, width, _), choice in table.items()), key=lambda x: x[0])
    return [(width, choice) for choice, width in {choice: width for width, choice in rows}.items()]


@pytest.mark.parametrize(("dim", "tiles"), distinct(tuned.FORWARD), ids=str)
def test_each_forward(emulated, dim, tiles):
    inputs = [x.detach() for x in emulated.qkv(140, 340, (1, 2), (1, 1), dim, dim - 24)]
    with using(tiles, None):
        assert_flash_matches(*inputs, is_causal=True, align="bottom_right")


@pytest.mark.parametrize(("dim", "passes"), distinct(tuned.BACKWARD, tuned.DETERMINISTIC), ids=str)
def test_each_backward(emulated, dim, passes):
    with using(AmpereTiles(64, 32, 4), passes):
        assert_flash_matches(*emulated.qkv(260, 140, (1, 2), (1, 1), dim), is_causal=True)


@pytest.mark.parametrize(
    "config", [AmperePass("qkv", 256, 32, 32, 8, 2), AmperePass("qkv", 128, 64, 32, 8, 2, shares_rows=True)], ids=str
)
def test_two_strips_in_the_backward_and_heads_that_fill_no_slab(emulated, config):
    with using(AmpereTiles(256, 64, 8), (config,)):
        assert_flash_matches(*emulated.qkv(270, 300, (1, 1), dim=40, value_dim=72), window_left=200)


@pytest.mark.parametrize(("dim", "value_dim"), [(24, 64), (72, 40), (64, 104)])
def test_held_columns_that_end_before_at_and_after_a_head(emulated, dim, value_dim):
    passes = (AmperePass(name, 64, 32, 32, 4, held_columns=64) for name in ("kv", "q"))
    with using(AmpereTiles(128, 32, 4, held_columns=64), tuple(passes)):
        assert_flash_matches(*emulated.qkv(150, 70, (1, 1), dim=dim, value_dim=value_dim), is_causal=True)


@pytest.mark.parametrize("levels", [(0, 5, 9, 12, 20), (0, 0, 100, 0, 300), (NEG_INF, NEG_INF, -200, -190)], ids=str)
def test_weights_are_taken_again_when_the_maximum_is_far_out_of_date(emulated, levels):
    bias = torch.tensor(levels).float().repeat_interleave(64)
    assert_flash_matches(*(x.detach() for x in emulated.qkv(40, len(bias), (1, 1))), bias=bias)


@pytest.mark.parametrize(
    ("line", "instead"),
    [
        ('asm volatile("cp.async.wait_all;" ::: "memory");', ""),
        ("await_copies();\n  __syncthreads();", "await_copies();"),
        (" ^ (row % 8 * CHUNKS / 8)", ""),
        ("row.exists & is_inside", "is_inside"),
        ("if (exists && (room", "if ((room"),
    ],
    ids=["a missing wait", "a missing barrier", "a bank conflict", "a read past the end", "a store past the end"],
)
def test_the_emulator_finds(emulated, monkeypatch, line, instead):
    def broken(*args, files_of=emulator.files_of):
        return {name: text.replace(line, instead) for name, text in files_of(*args).items()}

    monkeypatch.setattr(emulator, "files_of", broken)
    monkeypatch.setattr(emulator, "load", emulator.load.__wrapped__)
    with pytest.raises(AssertionError, match=r"is off by|bank conflict|wrong address in global memory|a store outside"):
        assert_flash_matches(*(x.detach() for x in emulated.qkv(40, 150, (1, 1))))


@pytest.mark.parametrize("case", CASES.values())
@pytest.mark.parametrize("dim", tuning.WIDTHS)
@pytest.mark.parametrize("arch", ["sm80", "sm86"])
def test_no_row_of_the_tables_spills(arch, dim, case):
    assert_fits(arch, dim, case, with_deterministic=case == "causal")


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("arch", ["sm89", "sm120"])
def test_the_later_chips_take_the_same_tiles(arch, dim):
    assert_fits(arch, dim, "causal")


def assert_fits(arch, dim, case, with_deterministic=False):
    problem = problem_for(case, arch, torch.bfloat16, [dim])
    passes = [
        each for mode in {False, with_deterministic} for each in tuning.backward_passes(backward_of(problem, 0, mode))
    ]
    forward = kernels.forward_kernel(problem, tuning.forward_tiles(problem))
    for kernel in (forward, *(kernels.backward_kernel(problem, each) for each in passes)):
        assert kernel.shared_memory <= SHARED_MEMORY[arch]
        assert re.findall(r"(\d+) bytes stack frame", compile_cuda(kernel.source, kernel.generated).log) == ["0"], (
            kernel.name
        )


@pytest.mark.parametrize(
    ("arch", "case", "dim", "need"),
    [
        ("sm86", "paged+fp8", 64, "sm89 or later for FP8"),
        ("gfx942", "plain", 64, "NVIDIA"),
        ("sm80", "plain", 264, "256"),
    ],
)
def test_what_it_refuses(arch, case, dim, need):
    with pytest.raises(RuntimeError, match=need):
        plan(problem_for(case, arch, torch.bfloat16, [dim]), "ampere")
