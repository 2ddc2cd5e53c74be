"""The disk cache of compiled CUDA kernels. Triton keeps its own."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_directory() -> Path:
    if chosen := os.environ.get("COMPILED_ATTN_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "compiled_attn"


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gives, which must depend on `key` alone. An entry is its checksum, then its content."""
    path = cache_directory() / hashlib.sha256(key.encode()).hexdigest()
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_CHECKSUM_BYTES] == hashlib.sha256(content := entry[_CHECKSUM_BYTES:]).digest():
            return content
    content = build()
    try:
        _write_atomically(path, hashlib.sha256(content).digest() + content)
    except OSError as error:
        warnings.warn(f"compiled_attn cannot cache kernels in {path.parent}: {error.strerror}", stacklevel=1)
    return content


def _write_atomically(path: Path, entry: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.write_bytes(entry)
        draft.replace(path)
