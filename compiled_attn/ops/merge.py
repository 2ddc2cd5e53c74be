"""`merge`, which joins attention over parts of the keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_attn.kernels.reference import merge as reference
from compiled_attn.kernels.steps import run
from compiled_attn.ops.batching import first_dims, samples_at
from compiled_attn.ops.registration import KernelOp
from compiled_attn.ops.transforms import Derivatives
from compiled_attn.problem.records import statistic_dtype
from compiled_attn.problem.validation import FLOAT_DTYPES


def merge(outs: Tensor, lses: Tensor, *, out_dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    """Attention over all keys, from its results on disjoint parts of them. Both results are differentiable.

    Args:
        outs: `(parts, ..., Dv)`.
        lses: `(parts, ...)`, in float32, or float64 for float64 `outs`. A part with `-inf` is ignored, whatever its
            `outs` hold. A log-sum-exp includes its sink, so give a sink to only one part.
        out_dtype: That of `outs` by default.

    Returns:
        `(out, lse)`, without the first axis.
    """
    return (merge_op if isinstance(outs, Tensor) and isinstance(lses, Tensor) else merge_op.op)(outs, lses, out_dtype)


def check_merge(outs: Tensor, lses: Tensor, out_dtype: torch.dtype | None) -> torch.dtype:
    """Returns the output's dtype."""
    for name, dtype in (("outs", outs.dtype), ("out_dtype", out_dtype or outs.dtype)):
        if dtype not in FLOAT_DTYPES:
            raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {dtype}")
    if lses.dtype != statistic_dtype(outs.dtype):
        raise TypeError(f"lses must be {statistic_dtype(outs.dtype)} beside outs of {outs.dtype}, got {lses.dtype}")
    if outs.ndim < 2 or outs.shape[0] == 0:
        raise ValueError(f"outs must have shape (parts, ..., dim) with at least one part, got {tuple(outs.shape)}")
    if lses.shape != outs.shape[:-1]:
        raise ValueError(f"lses must have shape {tuple(outs.shape[:-1])}, got {tuple(lses.shape)}")
    return out_dtype or outs.dtype


def _run(outs: Tensor, lses: Tensor, out_dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    return run.merge(outs, lses, check_merge(outs, lses, out_dtype))


def _fake(outs: Tensor, lses: Tensor, out_dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    return outs.new_empty(outs.shape[1:], dtype=check_merge(outs, lses, out_dtype)), lses.new_empty(lses.shape[1:])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:2])


def _differentiate(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
    outs, lses = ctx.saved_tensors
    weights, grad_out = reference.part_weights(lses)[0], grad_out.to(lses.dtype)
    grad_weights = (reference.without_empty(outs, lses) * grad_out).sum(-1)
    grad_lses = weights * (grad_weights - (weights * grad_weights).sum(0) + grad_lse)
    return ((weights[..., None] * grad_out).to(outs.dtype), grad_lses, None)


def _plain(outs: Tensor, lses: Tensor, out_dtype: torch.dtype | None = None) -> list[Tensor]:
    return list(reference.merge(outs, lses, out_dtype or outs.dtype))


def _batch(op: Any, count: int, dims: Sequence[Any], args: Sequence[Any]) -> tuple[Any, Any]:
    return first_dims(op(*(samples_at(1, x, dim, count) for x, dim in zip(args[:2], dims, strict=False)), *args[2:]))


merge_op = KernelOp(
    "merge",
    "(Tensor outs, Tensor lses, ScalarType? out_dtype=None) -> (Tensor out, Tensor lse)",
    _run,
    _fake,
    Derivatives(_plain, _save, _differentiate),
    _batch,
)
