"""Registers an op with torch.library, as `custom_op` does, in half the host time per call.

`custom_op` crosses the dispatcher twice, converting every argument each time. Here a call on ordinary tensors goes
from autograd's turn straight to the kernel.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen
from torch._inductor.virtualized import V

library = torch.library.Library("compiled_attn", "FRAGMENT")

# Any other dispatch key belongs to a mode, a subclass, a transform or a device that must get its turn.
_ORDINARY_KEYS = "CPU CUDA AutogradCPU AutogradCUDA AutocastCPU AutocastCUDA ADInplaceOrView BackendSelect"
_UNUSUAL = ~functools.reduce(
    operator.or_, (DispatchKeySet(getattr(DispatchKey, name)).raw_repr() for name in _ORDINARY_KEYS.split())
)


def define(name: str, schema: str) -> Any:
    library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    return getattr(torch.ops.compiled_attn, name).default


def implement(
    op: Any,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., tuple[Any, ...]] | None = None,
    save: Callable[[Any, tuple[Any, ...], Any], None] | None = None,
) -> None:
    """`backward` and `save` are as for `torch.library.register_autograd`; an op without gradients has neither.

    `ctx.needs_input_grad` has one more entry, at the end, than the op has arguments.
    """
    library.impl(op, _hidden_from_dynamo(kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=library)
    _let_inductor_call(op, kernel)
    if backward is None:
        library.impl(op, torch.library.fallthrough_kernel, "Autograd")
        return

    def below_autograd(keys: DispatchKeySet, args: tuple[Any, ...]) -> Any:
        if not keys.raw_repr() & _UNUSUAL:
            return kernel(*args)
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & torch._C._after_autograd_keyset, *args)

    def forward(ctx: Any, *args: Any) -> Any:
        results = below_autograd(args[-1], args[:-1])
        if save is not None:
            save(ctx, args[:-1], results)
        return results

    methods = {"forward": staticmethod(forward), "backward": staticmethod(lambda *args: (*backward(*args), None))}
    function: Any = type(op._opname, (torch.autograd.Function,), methods)

    def autograd(keys: DispatchKeySet, *args: Any) -> Any:
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
            return function.apply(*args, keys)
        return below_autograd(keys, args)

    library.impl(op, _hidden_from_dynamo(autograd), "Autograd", with_keyset=True)


def _let_inductor_call(op: Any, kernel: Callable[..., Any]) -> None:
    """Its code has only ordinary tensors, and the dispatcher would take a third of the call's time to find that out."""
    name = op.name()

    def directly(*args: Any) -> Any:
        with torch._C._profiler._RecordFunctionFast(name):
            return kernel(*args)

    def write_call(node: Any, write_line: Callable[[Any], None]) -> None:
        node.python_kernel_name += ".directly"
        V.graph.wrapper_code.generate_fallback_kernel(node)

    op.directly = _hidden_from_dynamo(directly)
    CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{op}"] = CustomCodegen(python=write_call)


def would_reach_kernel(tensors: Collection[torch.Tensor]) -> bool:
    """Whether the dispatcher would do nothing but call an op's kernel, which the caller may then do itself."""
    bits = torch._C._dispatch_tls_local_include_set().raw_repr()
    for tensor in tensors:
        bits |= torch._C._dispatch_keys(tensor).raw_repr()
    return not bits & _UNUSUAL and not (torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors))


def _hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo would trace it when a frame that it skips calls the op. `torch.compiler.disable` costs 5 µs a call."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function
