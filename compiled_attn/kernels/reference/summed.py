"""A sum of functions that can be differentiated any number of times, in the memory that one of them takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from compiled_attn.torch_internals import eager

Term = Callable[..., Sequence[Tensor]]


def summed(terms: Sequence[Term], *tensors: Tensor) -> tuple[Tensor, ...]:
    """Each result, added up over `terms`, which must read no tensors but these."""
    return _Sum.apply(tuple(terms), *tensors)


def pulled_back(function: Term, wanted: Sequence[bool]) -> Term:
    """From `function`'s arguments and its results' gradients to the `wanted` arguments' gradients."""

    def gradients(*tensors: Tensor) -> Sequence[Tensor]:
        args, grads = tensors[: len(wanted)], tensors[len(wanted) :]
        return linearised(function, args, wanted)[1](grads)

    return gradients


def among(values: Sequence[Any], places: Sequence[bool], others: Sequence[Any] | None = None) -> list[Any]:
    """`values` in the true `places`, and in the rest `others` or None."""
    remaining = iter(values)
    return [next(remaining) if is_place else others and others[index] for index, is_place in enumerate(places)]


def pushed_forward(function: Term, given: Sequence[bool]) -> Term:
    """Like `pulled_back`, from the `given` arguments' tangents to the results'.

    It transposes the backward, because torch has only one level of forward mode, which the caller may hold.
    """

    def tangents(*tensors: Tensor) -> Sequence[Tensor]:
        results, backward = linearised(function, tensors[: len(given)], given)
        return torch.func.vjp(backward, tuple(map(torch.zeros_like, results)))[1](tensors[len(given) :])[0]

    return tangents


def linearised(function: Term, args: Sequence[Any], varying: Sequence[bool]) -> Any:
    """`torch.func.vjp`, in the `varying` arguments only."""
    chosen = [arg for arg, varies in zip(args, varying, strict=True) if varies]
    return torch.func.vjp(lambda *values: tuple(function(*among(values, varying, args))), *chosen)


class _Sum(torch.autograd.Function):
    """Each derivative is another such sum, whose terms compute theirs anew."""

    @staticmethod
    def forward(terms: Sequence[Term], *tensors: Tensor) -> tuple[Tensor, ...]:
        with eager.without_autocast():
            totals = [result.clone() for result in terms[0](*tensors)]
            for term in terms[1:]:
                for total, result in zip(totals, term(*tensors), strict=True):
                    total += result
        return tuple(totals)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.terms, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        wanted = ctx.needs_input_grad[1:]
        return None, *among(summed([pulled_back(x, wanted) for x in ctx.terms], *ctx.saved_tensors, *grads), wanted)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        with eager.set_forward_grad_enabled(True):  # or an outer transform's tangents would be dropped
            duals = [forward_ad.unpack_dual(x, level=0) for x in ctx.saved_tensors]
            given = [dual.tangent is not None for dual in duals]
            chosen = [dual.tangent for dual in duals if dual.tangent is not None]
            return summed([pushed_forward(x, given) for x in ctx.terms], *(dual.primal for dual in duals), *chosen)

    @staticmethod
    def vmap(info: Any, in_dims: Any, terms: Sequence[Term], *tensors: Tensor) -> Any:
        return summed([torch.vmap(term, tuple(in_dims[1:])) for term in terms], *tensors), 0
