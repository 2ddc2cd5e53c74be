"""Our two kinds of op: those that run a kernel, and those that are made of others."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from compiled_attn.ops import batching, transforms
from compiled_attn.torch_internals import eager
from compiled_attn.torch_internals.compiler import hidden_from_dynamo, let_inductor_call

library = torch.library.Library("compiled_attn", "FRAGMENT")
COMPOSITES: dict[Any, Callable[..., Any]] = {}


class KernelOp:
    """A `torch.library.custom_op` that runs a kernel.

    Graphs hold its `op`. The package's own code calls this, which skips the dispatcher wherever that would do nothing.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        kernel: Callable[..., Any],
        fake: Callable[..., Any],
        derivatives: transforms.Derivatives | None = None,
        batch: batching.Rule | None = batching.one_by_one,
        mutates_args: Sequence[str] = (),
    ) -> None:
        self.name = f"compiled_attn::{name}"

        def checked_kernel(*args: Any) -> Any:
            if derivatives is not None:
                transforms.refuse_dropped_tangents(self.name)
            return kernel(*args)

        @hidden_from_dynamo
        def directly(*args: Any, **last: Any) -> Any:
            """Inductor gives the arguments that a graph leaves out by their names."""
            with eager.profiled(self.name):
                return kernel(*args, *map(last.__getitem__, names[len(args) :])) if last else kernel(*args)

        self.custom_op = torch.library.custom_op(self.name, checked_kernel, mutates_args=mutates_args, schema=schema)
        self.custom_op.register_fake(fake)
        self.op = op = getattr(torch.ops.compiled_attn, name).default
        names = eager.argument_names(op)
        self.directly = op.directly = directly
        let_inductor_call(op, "directly")  # its code has only ordinary tensors

        self._direct_function = self._transformable = None
        self._push = derivatives.push if derivatives else None
        if derivatives is not None and batch is not None:
            self.custom_op.register_autograd(derivatives.differentiate, setup_context=derivatives.setup_context)
            self._direct_function = transforms.for_autograd(name, derivatives)
            self._transformable = transforms.for_torch_func(name, op, derivatives, functools.partial(batch, self))
            # With `register_autograd` alone, `torch.func.grad` raises and `torch.func.jvp` gives zeros.
            library.impl(op, self._under_transform, eager.BEFORE_TRANSFORMS)
        elif batch is not None:
            self.custom_op.register_vmap(lambda info, dims, *args: batch(self, info.batch_size, dims, args))

    def __repr__(self) -> str:
        return self.name

    @hidden_from_dynamo
    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.op(*args)
        if not eager.are_ordinary(args):
            has_tangents = self._transformable is not None and transforms.may_have_tangents()
            return self._under_transform(*args) if has_tangents else self.op(*args)
        if self._direct_function is not None and transforms.is_differentiated(args):
            return self._direct_function.apply(*args, lambda: (self.directly(*args), args))
        return self.directly(*args)

    def differentiable(self, results: Any, args: Sequence[Any], first_args: Sequence[Any]) -> Any:
        """Puts results that were already computed into autograd's graph. `first_args` include every tensor."""
        assert self._direct_function is not None
        return self._direct_function.apply(*first_args, lambda: (results, args))

    @hidden_from_dynamo
    def _under_transform(self, *args: Any) -> Any:
        """`functionalize`, which the backward of `scan` uses, takes no `autograd.Function`."""
        assert self._transformable is not None
        results = None
        if eager.are_transforms_active():
            results = eager.under_jvp(self._with_tangents, args) if self._push else None
            results = eager.under_functionalize(self.op, args) if results is None else results
        return self._transformable.apply(*args) if results is None else results

    def _with_tangents(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        assert self._push is not None
        results = self(*primals)
        if all(tangent is None for tangent in tangents):
            return results, [None] * len(results)
        return results, self._push([result.detach() for result in results], primals, tangents)


class CompositeOp:
    """An op that is made of others."""

    def __init__(self, name: str, schema: str, function: Callable[..., Any]) -> None:
        library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.op, self.function = getattr(torch.ops.compiled_attn, name).default, hidden_from_dynamo(function)
        # Decomposing an exported program reaches an op with autocast already off, unless it has a kernel for that.
        for key in ("CompositeImplicitAutograd", "AutocastCPU", "AutocastCUDA", eager.BEFORE_TRANSFORMS):
            library.impl(self.op, function, key)
        COMPOSITES[self.op] = function
