"""An op's derivatives, in the forms that `register_autograd`, direct calls and `torch.func` need."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from compiled_attn.kernels.reference.summed import among, pulled_back
from compiled_attn.torch_internals import eager

_has_seen_forward_mode = False


class Derivatives(NamedTuple):
    """`plain` gives the op's results in differentiable PyTorch, with None for those that count as constants.

    The backward differentiates that unless `save` and `backward` are given, which may leave out the last gradients.
    So does forward mode, unless `push` gives the results' tangents from the results, the arguments and their tangents.
    """

    plain: Callable[..., Sequence[Tensor | None]]
    save: Callable[[Any, tuple[Any, ...], Any], None] | None = None
    backward: Callable[..., Sequence[Any]] | None = None
    push: Callable[..., tuple[Tensor | None, ...] | None] | None = None

    def setup_context(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        if self.save:
            self.save(ctx, inputs, output)
            if not (_has_seen_forward_mode or eager.are_transforms_active()):
                return
        ctx.are_tensors = [isinstance(arg, Tensor) for arg in inputs]
        ctx.others = [None if isinstance(arg, Tensor) else arg for arg in inputs]
        tensors = [arg for arg in inputs if isinstance(arg, Tensor)]
        ctx.save_for_forward(*tensors, *(output if self.push else ()))
        if not self.save:
            ctx.save_for_backward(*tensors)

    def differentiate(self, ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        found = self.backward(ctx, *grads) if self.backward else self._pulled_back(ctx, grads)
        count = len(ctx.needs_input_grad)
        return (*found, *[None] * (count - len(found)))[:count]

    def tangents(self, ctx: Any, *given: Any) -> tuple[Tensor | None, ...]:
        def primal_of(arg: Any) -> Any:
            return forward_ad.unpack_dual(arg, level=0).primal if isinstance(arg, Tensor) else arg

        def tangent_of(result: Tensor) -> Tensor:
            primal, tangent = forward_ad.unpack_dual(result, level=0)
            return torch.zeros_like(primal) if tangent is None else tangent

        with eager.set_forward_grad_enabled(True):  # the saved arguments still carry their tangents
            args = _arguments(ctx)
            if self.push:
                results = [x.detach() for x in ctx.saved_tensors[sum(ctx.are_tensors) :]]
                if pushed := self.push(results, list(map(primal_of, args)), [*given, *[None] * len(args)]):
                    return pushed
            return tuple(None if x is None else tangent_of(x) for x in self.plain(*args))

    def _pulled_back(self, ctx: Any, grads: Sequence[Tensor | None]) -> list[Any]:
        args = _arguments(ctx)
        wanted = [*ctx.needs_input_grad, *[False] * len(args)][: len(args)]

        def results(*given: Any) -> list[Any]:
            return [x for x, grad in zip(self.plain(*given), grads, strict=True) if grad is not None]

        return among(pulled_back(results, wanted)(*args, *(grad for grad in grads if grad is not None)), wanted)


def is_differentiated(args: Sequence[Any]) -> bool:
    return may_have_tangents() or (torch.is_grad_enabled() and eager.any_requires_grad(*args))


def may_have_tangents() -> bool:
    """True from the first use of forward mode on. A graph that Dynamo traced in it enters it again unseen by Python."""
    global _has_seen_forward_mode
    if eager.is_in_dual_level():
        _has_seen_forward_mode = True
    return _has_seen_forward_mode and eager.is_forward_grad_enabled()


def refuse_forward_mode(name: str) -> None:
    """For an op without derivatives, which would otherwise drop its tangents in silence."""
    if eager.is_in_dual_level():
        raise NotImplementedError(f"{name} has no forward-mode derivative")


def refuse_dropped_tangents(name: str) -> None:
    """A `custom_op` drops them in silence. Inside the `autograd.Function`s below, forward mode is off."""
    if eager.is_in_dual_level() and eager.is_forward_grad_enabled():
        raise NotImplementedError(f"a graph that holds {name} takes no dual tensors; use torch.func.jvp")


def for_autograd(name: str, derivatives: Derivatives) -> Any:
    """It takes the first of the op's arguments, at least up to the last tensor, and then a function.

    That gives the results and all the arguments. A `setup_context` would double the host time.
    """

    def forward(ctx: Any, *given: Any) -> Any:
        results, args = given[-1]()
        derivatives.setup_context(ctx, args, results)
        return results

    return _function(name, derivatives, forward=forward)


def for_torch_func(name: str, op: Any, derivatives: Derivatives, batch: Callable[..., Any]) -> Any:
    def vmap(info: Any, dims: Sequence[Any], *args: Any) -> Any:
        return batch(info.batch_size, dims, args)

    return _function(
        name, derivatives, forward=lambda *args: op(*args), setup_context=derivatives.setup_context, vmap=vmap
    )


def _function(name: str, derivatives: Derivatives, **methods: Callable[..., Any]) -> Any:
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:  # compiled autograd takes no bound method
        return derivatives.differentiate(ctx, *grads)

    methods |= {"backward": backward, "jvp": derivatives.tangents}
    return type(name, (torch.autograd.Function,), {name: staticmethod(method) for name, method in methods.items()})


def _arguments(ctx: Any) -> list[Any]:
    return among(ctx.saved_tensors, ctx.are_tensors, ctx.others)
