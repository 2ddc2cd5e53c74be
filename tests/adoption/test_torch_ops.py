"""Uncompiled SDPA and `varlen_attn` after `install()`."""

import subprocess
import sys
from unittest import mock

import pytest
import torch

from compiled_attn.adoption import torch_ops
from compiled_attn.problem.device import Device
from compiled_attn.runtime.launcher import Launchers
from tests.support import ROOT


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_calls_keep_their_results(device):
    done = subprocess.run(
        [sys.executable, "-m", "tests.adoption.torch_calls", device], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.fixture
def on_hopper(monkeypatch):
    monkeypatch.delenv("COMPILED_ATTN_FUSE")
    monkeypatch.setattr(torch_ops, "describe_device", lambda _: Device("cuda", 0, "sm90", 132))
    monkeypatch.setattr(torch_ops, "flash", lambda *_, scale: "ours")
    Launchers.forget()
    yield
    Launchers.forget()


@pytest.mark.parametrize(
    ("queries", "keys", "options", "is_taken"),
    [
        (8192, 8192, {}, True),
        (4096, 4096, {}, False),
        (64, 2**20, {}, False),
        (192, 2**18, {}, False),
        (8192, 8192, {"dropout_p": 0.1}, False),  # which counts as training
        (16384, 16384, {"dropout_p": 0.1}, True),
    ],
)
def test_only_large_calls_are_taken(on_hopper, queries, keys, options, is_taken):
    query, key = (torch.empty(1, 8, length, 64, dtype=torch.bfloat16) for length in (queries, keys))
    with torch.no_grad():
        assert (torch_ops._sdpa(query, key, key, **options) == "ours") == is_taken


def test_calls_that_are_left_to_torch_are_planned_once(on_hopper):
    """Also where the bound differs from call to call, as between training and inference."""
    query = torch.empty(1, 8, 4096, 64, dtype=torch.bfloat16)

    def both_ways():
        assert [torch_ops._sdpa(x, x, x) for x in (query, query.detach().requires_grad_())] == [None, None]

    both_ways(), both_ways()
    with mock.patch.object(torch_ops, "pose_problem", side_effect=AssertionError):
        both_ways()


def test_batch_invariance_takes_short_calls_too(on_hopper, monkeypatch):
    kernel, x = torch_ops._sdpa_kernel(lambda *_: "theirs", 1e9), torch.empty(1, 2, 8, 64, dtype=torch.bfloat16)
    assert kernel(x, x, x) == "theirs"
    monkeypatch.setenv("COMPILED_ATTN_BATCH_INVARIANT", "1")
    assert kernel(x, x, x) == "ours"
    with pytest.warns(UserWarning, match="not batch-invariant"):
        assert kernel(x[0], x[0], x[0]) == "theirs"
