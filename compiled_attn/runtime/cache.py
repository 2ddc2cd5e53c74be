"""The disk cache of compiled kernels. Whatever is wrong with it costs a compilation, and never a result."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import stat
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_MAX_BYTES = 1 << 30  # some thousands of kernels

_warned_about: set[Path] = set()


def cache_directory() -> Path:
    """No shell has expanded a `~` that was set in a Dockerfile or from Python."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "compiled_attn")
    return Path(os.path.expanduser(os.environ.get("COMPILED_ATTN_CACHE_DIR") or default))


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gives, which must depend on `key` alone. An entry is its checksum, then its content."""
    path = cache_directory() / hashlib.sha256(key.encode()).hexdigest()
    if (content := _read(path)) is not None:
        with contextlib.suppress(OSError):  # a read-only cache still serves
            os.utime(path)
        return content
    content = build()
    try:
        _write_atomically(path, _checksum(path, content) + content)
        _evict(path.parent)
    except OSError as error:
        if path.parent not in _warned_about:
            _warned_about.add(path.parent)
            advice = "Every process will compile them again, unless COMPILED_ATTN_CACHE_DIR names another place."
            message = f"compiled_attn cannot cache kernels in {path.parent}: {error.strerror}. {advice}"
            warnings.warn(message, stacklevel=1)
    return content


def _read(path: Path) -> bytes | None:
    with contextlib.suppress(OSError), path.open("rb") as file:
        if _is_trusted(os.fstat(file.fileno())):
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
            if checksum == _checksum(path, content):
                return content
    return None


def _evict(directory: Path) -> None:
    """Deletes the entries that were used longest ago. The user's own files may lie here, so each is verified first."""
    entries = []
    for path in directory.glob("[0-9a-f]" * 2 * _CHECKSUM_BYTES):
        with contextlib.suppress(FileNotFoundError):  # another process may be evicting too
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    excess = sum(size for _, size, _ in entries) - _MAX_BYTES
    for _, size, path in sorted(entries):
        if excess <= 0:
            return
        if _read(path) is not None:
            path.unlink(missing_ok=True)
        excess -= size


def _is_trusted(entry: os.stat_result) -> bool:
    """An entry is code, so nobody but this user or root, who may have filled an image's cache, can have written it."""
    return os.name != "posix" or (
        entry.st_uid in (0, os.geteuid()) and not entry.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    )


def _checksum(path: Path, content: bytes) -> bytes:
    """With the name, so that no entry can stand in for another."""
    return hashlib.sha256(path.name.encode() + content).digest()


def _write_atomically(path: Path, entry: bytes) -> None:
    if path.parts[0] == "~":  # or it would make a folder of that name
        raise OSError(errno.ENOENT, "this user has no home directory")
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.touch(0o600)
        draft.write_bytes(entry)
        draft.replace(path)
