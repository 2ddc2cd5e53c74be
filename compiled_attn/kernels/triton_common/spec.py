"""What a Triton kernel is compiled for: tile sizes, switches, and the variant as `triton.jit` functions."""

from __future__ import annotations

import functools
import hashlib
import linecache
import types
from typing import Any

import triton
import triton.language as tl

from compiled_attn.kernels.triton_common import functions
from compiled_attn.runtime.tracing import Traced
from compiled_attn.variant.expression import Expr
from compiled_attn.variant.spelling import TritonPrinter


class Spec(types.SimpleNamespace):
    """Compile-time values, passed to a kernel as one `tl.constexpr`."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(**{name: _as_constexpr(value) for name, value in fields.items()})

    @property
    def cache_key(self) -> str:
        """Triton keys its disk cache by this."""
        fields = sorted((name, getattr(value, "cache_key", value)) for name, value in vars(self).items())
        return _digest(repr(fields))

    def with_stages(self, stages: int) -> Spec:
        """For a kernel whose loop names its own stages, which makes Triton pipeline all its loads."""
        return Spec(**vars(self) | {"stages": stages}) if hasattr(self, "stages") else self

    def __repr__(self) -> str:  # Triton builds function names from it
        return f"spec_{self.cache_key}"

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(vars(self).items()))


def _as_constexpr(value: Any) -> Any:
    value = value.fixed() if isinstance(value, Traced) else value
    return tl.constexpr(value) if isinstance(value, int | str) else value


@functools.lru_cache(maxsize=4096)
def jit_expression(root: Expr, is_nvidia: bool, is_16_bit: bool = False) -> Any:
    """`root` as a Triton function of `(score, grad, at, operands)`."""
    body = "".join(f"    {line}\n" for line in TritonPrinter().body(root))
    name = f"variant_{_digest(f'{body}{is_nvidia}{is_16_bit}')}"
    source = f"def {name}(score, grad, at, operands):\n{body}"
    # Triton reads a function's source through `inspect`, which looks here before it looks for a file.
    filename = f"<compiled_attn {name}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    scope = vars(functions) | {
        "tanh": functions.fast_tanh if is_nvidia and is_16_bit else functions.precise_tanh,
        "is_true": functions.is_true_one_by_one if is_nvidia else functions.is_nonzero,
    }
    exec(compile(source, filename, "exec"), scope)
    return triton.jit(scope[name])


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]
