"""Results of calls that have no backward. They stay in autograd's graph, and raise when a backward reaches them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from compiled_attn.ops.registration import KernelOp


def refuse(*args: Any) -> NoReturn:
    raise NotImplementedError("compiled_attn has no backward or forward mode for a cache, for 8 bits or for qv")


# A compiler traces the backward along with the forward, so only running it may raise.
_no_gradient = KernelOp(
    "_no_gradient",
    "(Tensor grad_out, SymInt[] shape, ScalarType dtype) -> Tensor",
    refuse,
    lambda grad_out, shape, dtype: grad_out.new_empty(shape, dtype=dtype),
)


def remember_inputs(ctx: Any, inputs: Sequence[Any]) -> None:
    """For `refused_gradients`. It keeps no tensor alive."""
    ctx.gradient_types = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in inputs]


def refused_gradients(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    grad = next((grad for grad in grads if grad is not None), None)
    return tuple(
        _no_gradient(grad, *kind) if is_needed and grad is not None else None
        for kind, is_needed in zip(ctx.gradient_types, ctx.needs_input_grad, strict=False)
    )


class _Depending(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.detach() for x in tensors[:count])  # one that is returned as it is could not be written to

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        remember_inputs(ctx, inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return refused_gradients(ctx, grads)


def depending_on(sources: Sequence[Tensor], results: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """`results`, which were computed from detached `sources`."""
    return _Depending.apply(len(results), *results, *sources)
