"""What happens when a kernel does not compile, as for a chip that is newer than the compiler: the next one runs."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Hashable
from typing import TypeVar

Binary = TypeVar("Binary")

_warned_about: set[str] = set()


class CompileError(RuntimeError):
    pass


def compiled_once(compile_kernel: Callable[..., Binary]) -> Callable[..., Binary]:
    """Caches a compiler's binaries, and its failures too, which each new length would otherwise wait for again."""
    failures: dict[Hashable, str] = {}

    @functools.cache
    @functools.wraps(compile_kernel)
    def binary(*job: Hashable) -> Binary:
        if job not in failures:
            try:
                return compile_kernel(*job)
            except Exception as error:  # compilers have no common kind
                failures[job] = str(error)
        raise CompileError(failures[job])

    return binary


def warn_once(failed: str, instead: str, error: CompileError) -> None:
    if failed not in _warned_about:
        _warned_about.add(failed)
        message = f"compiled_attn runs its slower {instead} kernel, since the {failed} kernel did not compile: {error}"
        warnings.warn(message, stacklevel=1)
