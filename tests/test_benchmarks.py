import contextlib
import gc
import runpy
import weakref
from unittest import mock

import torch

from tests.support import ROOT


def test_a_captured_call_keeps_what_it_reads(monkeypatch):
    """Otherwise a backward is timed on freed memory, and visits whichever tiles that happens to list."""
    monkeypatch.setattr(torch, "cuda", mock.Mock(stream=contextlib.nullcontext))
    saved = torch.ones(3)
    alive = weakref.ref(saved)
    replay = runpy.run_path(str(ROOT / "benchmarks" / "timing.py"))["captured"](lambda x=saved: x.sum())
    del saved
    gc.collect()
    replay()
    assert alive() is not None
