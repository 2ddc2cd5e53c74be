"""The environment variables. They are read at each use, so setting one after the import works."""

from __future__ import annotations

import os


def fuse_mode() -> str:
    """ "0" for off, "1" for where it is expected to be faster, or "always"."""
    mode = os.environ.get("COMPILED_ATTN_FUSE") or "1"
    if mode not in ("0", "1", "always"):
        raise ValueError(f"COMPILED_ATTN_FUSE must be 0, 1 or always, got {mode!r}")
    return mode


def is_checking() -> bool:
    return os.environ.get("COMPILED_ATTN_CHECK") == "1"
