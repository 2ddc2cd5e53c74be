"""Registers an op with torch.library, as `custom_op` does, in half the host time per call.

`custom_op` crosses the dispatcher twice, converting every argument each time. Here a call on ordinary tensors goes
from autograd's turn straight to the kernel.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._C._functorch import TransformType
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen
from torch._inductor.virtualized import NullHandler, V
from torch._subclasses.functional_tensor import FunctorchFunctionalizeAPI

from compiled_attn.ops import batching, transforms

library = torch.library.Library("compiled_attn", "FRAGMENT")
COMPOSITES: dict[Any, Callable[..., Any]] = {}

# A kernel at this key runs as a user's code does, before any of `torch.func`'s transforms has its turn.
_BEFORE_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"

# Any other dispatch key belongs to a mode, a subclass, a transform or a device that must get its turn.
_ORDINARY_KEYS = "CPU CUDA AutogradCPU AutogradCUDA AutocastCPU AutocastCUDA ADInplaceOrView BackendSelect"
_UNUSUAL = ~functools.reduce(
    operator.or_, (DispatchKeySet(getattr(DispatchKey, name)).raw_repr() for name in _ORDINARY_KEYS.split())
)


def define(name: str, schema: str) -> Any:
    library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    return getattr(torch.ops.compiled_attn, name).default


def define_composite(name: str, schema: str, function: Callable[..., Any]) -> Any:
    """An op that is made of others."""
    op = define(name, schema)
    for key in ("CompositeImplicitAutograd", _BEFORE_TRANSFORMS):
        library.impl(op, _hidden_from_dynamo(function), key)
    COMPOSITES[op] = function
    return op


def implement(
    op: Any,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    derivatives: transforms.Derivatives | None = None,
    batch: batching.Rule = batching.one_by_one,
) -> None:
    library.impl(op, _hidden_from_dynamo(kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=library)
    let_inductor_call(op, kernel)
    if derivatives is None:
        library.impl(op, torch.library.fallthrough_kernel, "Autograd")
        if not op._schema.is_mutable:
            torch.library.register_vmap(
                op, lambda info, dims, *args: batch(op, info.batch_size, dims, args), lib=library
            )
        return

    def below_autograd(keys: DispatchKeySet, args: tuple[Any, ...]) -> Any:
        if not keys.raw_repr() & _UNUSUAL:
            return kernel(*args)
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & torch._C._after_autograd_keyset, *args)

    function = transforms.for_autograd(op._opname, below_autograd, derivatives)
    transformable = transforms.for_torch_func(op, derivatives, batch)

    def autograd(keys: DispatchKeySet, *args: Any) -> Any:
        return function.apply(*args, keys) if _is_differentiated(args) else below_autograd(keys, args)

    def under_transform(*args: Any) -> Any:
        """`functionalize`, which the backward of `scan` uses, takes no `autograd.Function`."""
        interpreter: Any = retrieve_current_functorch_interpreter()
        if interpreter.key() != TransformType.Functionalize:
            return transformable.apply(*args)
        functional = FunctorchFunctionalizeAPI(interpreter)
        unwrapped = functional.unwrap_tensors(args)
        with functional.redispatch_to_next():
            results = op(*unwrapped)
        return functional.wrap_tensors(results)

    library.impl(op, _hidden_from_dynamo(autograd), "Autograd", with_keyset=True)
    library.impl(op, _hidden_from_dynamo(under_transform), _BEFORE_TRANSFORMS)


def _is_differentiated(args: Iterable[Any]) -> bool:
    return transforms.may_have_tangents() or (torch.is_grad_enabled() and torch._C._any_requires_grad(*args))


def let_inductor_call(op: Any, kernel: Callable[..., Any]) -> None:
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


def is_inductor_tracing() -> bool:
    return not isinstance(V.fake_mode, NullHandler)


def would_reach_kernel(tensors: Collection[torch.Tensor]) -> bool:
    """Whether the dispatcher would do nothing but call an op's kernel, which the caller may then do itself."""
    bits = torch._C._dispatch_tls_local_include_set().raw_repr()
    for tensor in tensors:
        bits |= torch._C._dispatch_keys(tensor).raw_repr()
    return not bits & _UNUSUAL and not _is_differentiated(tensors)


def _hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo would trace it when a frame that it skips calls the op. `torch.compiler.disable` costs 5 µs a call."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function
