"""`python -m compiled_attn --benchmark`. Without a GPU, its table is made from tiny calls and a clock that ticks."""

import contextlib
import gc
import subprocess
import sys
import weakref
from unittest import mock

import pytest
import torch

import compiled_attn
from compiled_attn.diagnostics import benchmark, bug_report, timing
from tests.support import run_python

needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")


def rows_in(output):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines() if line.startswith("|")]


@pytest.fixture
def tiny(monkeypatch):
    for name, value in {"_BATCH": 1, "_FEATURES": 32, "_LENGTH": 40}.items():
        monkeypatch.setattr(benchmark, name, value)
    monkeypatch.setattr(benchmark, "CASES", [benchmark.Case("documents", 32, documents=3)])
    monkeypatch.setattr(timing, "_elapsed", lambda call, repeats: 20.0)


@needs_no_gpu
def test_a_peer_that_fails_is_noted(tiny, capsys):
    """FlexAttention has no backward on a CPU."""
    assert benchmark.print_table(torch.device("cpu")) == 0
    output, errors = capsys.readouterr()
    header, _, *rows = rows_in(output)
    assert header[3:] == ["triton", "SDPA", "FlexAttention"]
    assert rows == [["documents", "32", step, "20.000", "20.000", "failed"] for step in ("forward", "training")]
    assert "FlexAttention, documents, head dim 32: " in errors and "as accurate as eager's" in output


@needs_no_gpu
def test_a_wrong_kernel_is_not_timed(tiny, capsys, monkeypatch):
    monkeypatch.setattr(compiled_attn, "flash", lambda *args, flash=compiled_attn.flash, **_: flash(*args))
    assert benchmark.print_table(torch.device("cpu")) == 1
    output, errors = capsys.readouterr()
    assert rows_in(output)[2][3] == "failed" and "the output is off by" in errors and "as accurate" not in output


def test_the_self_test_checks_every_head(monkeypatch):
    def wrong_in_the_first(*args, flash=compiled_attn.flash, **options):
        return flash(*args, **options) + torch.tensor([[0.1, 0], [0, 0]])[..., None, None]

    monkeypatch.setattr(compiled_attn, "flash", wrong_in_the_first)
    with pytest.raises(AssertionError, match="the output is off by"):
        bug_report._compare_with_float64(torch.float32, torch.device("cpu"))


@needs_no_gpu
def test_it_says_that_it_needs_a_gpu():
    result = subprocess.run([sys.executable, "-m", "compiled_attn", "--benchmark"], capture_output=True, text=True)
    assert result.returncode == 2 and "needs a GPU" in result.stderr


@pytest.mark.gpu
def test_every_contender_is_timed():
    _, _, *rows = rows_in(run_python("-m", "compiled_attn", "--benchmark"))
    assert len(rows) == 2 * len(benchmark.CASES) and all(float(cell) > 0 for row in rows for cell in row[3:])


def test_a_captured_call_keeps_what_it_reads(monkeypatch):
    """Otherwise a backward is timed on freed memory, and visits whichever tiles that happens to list."""
    monkeypatch.setattr(torch, "cuda", mock.Mock(stream=contextlib.nullcontext))
    saved = torch.ones(3)
    alive = weakref.ref(saved)
    replay = timing.captured(lambda x=saved: x.sum())
    del saved
    gc.collect()
    replay()
    assert alive() is not None
