"""An op's derivatives as `autograd.Function`s: one for autograd itself, and one for `torch.func`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from compiled_attn.kernels.reference.summed import among, pulled_back
from compiled_attn.ops.batching import Rule

_has_seen_forward_mode = False


class Derivatives(NamedTuple):
    """`plain` gives the op's results in differentiable PyTorch, with None for those that count as constants.

    Forward mode differentiates that, and so does the backward unless it is given. `save` and `backward` are as for
    `torch.library.register_autograd`, except that `ctx.needs_input_grad` may have a further entry at its end.
    """

    plain: Callable[..., Sequence[Tensor | None]]
    save: Callable[[Any, tuple[Any, ...], Any], None] | None = None
    backward: Callable[..., Sequence[Any]] | None = None


def may_have_tangents() -> bool:
    """True from the first use of forward mode on. A graph that Dynamo traced in it enters it again unseen by Python."""
    global _has_seen_forward_mode
    if forward_ad._current_level >= 0:
        _has_seen_forward_mode = True
    return _has_seen_forward_mode and torch._C._is_fwd_grad_enabled()


def refuse_forward_mode(name: str) -> None:
    """For an op without derivatives, which would otherwise drop its tangents in silence."""
    if forward_ad._current_level >= 0:
        raise NotImplementedError(f"{name} has no forward-mode derivative")


def for_autograd(name: str, run: Callable[[Any, tuple[Any, ...]], Any], derivatives: Derivatives) -> Any:
    """Takes one argument after the op's, which `run` gets first. `setup_context` would double the host time."""

    def forward(ctx: Any, *args: Any) -> Any:
        results = run(args[-1], args[:-1])
        _save(derivatives, ctx, args[:-1], results)
        return results

    return _function(name, derivatives, forward=forward)


def for_torch_func(op: Any, derivatives: Derivatives, batch: Rule) -> Any:
    def setup_context(ctx: Any, args: tuple[Any, ...], results: Any) -> None:
        _save(derivatives, ctx, args, results)

    def vmap(info: Any, dims: Sequence[Any], *args: Any) -> Any:
        return batch(op, info.batch_size, dims, args)

    return _function(op._opname, derivatives, forward=lambda *args: op(*args), setup_context=setup_context, vmap=vmap)


def _function(name: str, derivatives: Derivatives, **methods: Callable[..., Any]) -> Any:
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        found = derivatives.backward(ctx, *grads) if derivatives.backward else _backward(derivatives, ctx, grads)
        return (*found, None)[: len(ctx.needs_input_grad)]

    methods |= {"backward": backward, "jvp": lambda ctx, *_: _tangents(derivatives, ctx)}
    return type(name, (torch.autograd.Function,), {name: staticmethod(method) for name, method in methods.items()})


def _save(derivatives: Derivatives, ctx: Any, args: tuple[Any, ...], results: Any) -> None:
    if derivatives.save:
        derivatives.save(ctx, args, results)
        if not (_has_seen_forward_mode or torch._C._are_functorch_transforms_active()):
            return
    ctx.are_tensors = [isinstance(arg, Tensor) for arg in args]
    ctx.others = [None if isinstance(arg, Tensor) else arg for arg in args]
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    ctx.save_for_forward(*tensors)
    if not derivatives.save:
        ctx.save_for_backward(*tensors)


def _arguments(ctx: Any) -> list[Any]:
    return among(ctx.saved_tensors, ctx.are_tensors, ctx.others)


def _tangents(derivatives: Derivatives, ctx: Any) -> tuple[Tensor | None, ...]:
    def tangent_of(result: Tensor) -> Tensor:
        primal, tangent = forward_ad.unpack_dual(result, level=0)
        return torch.zeros_like(primal) if tangent is None else tangent

    with forward_ad._set_fwd_grad_enabled(True):  # the saved arguments still carry their tangents
        return tuple(None if x is None else tangent_of(x) for x in derivatives.plain(*_arguments(ctx)))


def _backward(derivatives: Derivatives, ctx: Any, grads: Sequence[Tensor | None]) -> list[Any]:
    args = _arguments(ctx)
    wanted = ctx.needs_input_grad[: len(args)]

    def results(*given: Any) -> list[Any]:
        return [x for x, grad in zip(derivatives.plain(*given), grads, strict=True) if grad is not None]

    return among(pulled_back(results, wanted)(*args, *(grad for grad in grads if grad is not None)), wanted)
