"""The environment variables, and `batch_invariant`. They are read at each use, so they may be set after the import."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import torch

# Every call asks for these two. `os.environ.get` takes half a microsecond to miss, so they are read from behind it.
_ENVIRONMENT = os.environ._data  # type: ignore[attr-defined]
_CHECK, _BATCH_INVARIANT = map(os.environ.encodekey, ("COMPILED_ATTN_CHECK", "COMPILED_ATTN_BATCH_INVARIANT"))
_ON = os.environ.encodevalue("1")

# An entry for each open `batch_invariant` block. They hold for all threads, since a library may generate in another,
# and autograd runs a checkpointed layer again in its own.
_invariant_blocks: list[None] = []


def fuse_mode() -> str:
    """ "0" for off, "1" for where it is expected to be faster, or "always"."""
    mode = os.environ.get("COMPILED_ATTN_FUSE") or "1"
    if mode not in ("0", "1", "always"):
        raise ValueError(f"COMPILED_ATTN_FUSE must be 0, 1 or always, got {mode!r}")
    return mode


def fuses_always() -> bool:
    """Batch invariance needs that, or else a call's size would decide whose kernel runs."""
    return fuse_mode() == "always" or is_batch_invariant()


def is_checking() -> bool:
    return _ENVIRONMENT.get(_CHECK) == _ON


@contextlib.contextmanager
def batch_invariant() -> Iterator[None]:
    """Inside the block, a row's forward result has the same bits however it is batched, packed, paged or chunked.

    Keys must keep their distance from the sequence's start, so skip padding on the left rather than mask it. Compile
    a model and capture a CUDA graph inside the block too. While it is open, it holds for all threads.
    `COMPILED_ATTN_BATCH_INVARIANT=1` does the same for a whole run.
    """
    _open_invariant_block()
    try:
        yield
    finally:
        _invariant_blocks.pop()


def _open_invariant_block() -> None:
    # Without `fullgraph`, torch.compile answers the error by running the block in Python.
    if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
        raise RuntimeError("a graph cannot record batch_invariant(); put the block around compiling and running it")
    _invariant_blocks.append(None)


def is_batch_invariant() -> bool:
    return bool(_invariant_blocks) or _ENVIRONMENT.get(_BATCH_INVARIANT) == _ON
