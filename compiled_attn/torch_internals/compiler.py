"""Dynamo, AOTAutograd and Inductor. The functions that import do so because their modules are slow to load."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._dynamo.backends import common as dynamo_backends  # noqa: F401
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2 as auto_functionalized_v2
from torch._higher_order_ops.auto_functionalize import get_base, get_mutable_args, read_view_information_from_args
from torch._higher_order_ops.scan import scan_op as scan_op
from torch._inductor import aoti_compile_and_package as aoti_compile_and_package
from torch._inductor import config as inductor_config  # noqa: F401
from torch._inductor import list_mode_options
from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen
from torch._inductor.custom_graph_pass import CustomGraphPass as CustomGraphPass
from torch._inductor.virtualized import NullHandler
from torch._inductor.virtualized import V as V
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.fake_tensor import unset_fake_temporarily as unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import GraphModule, Node

Function = TypeVar("Function", bound=Callable[..., Any])


def hidden_from_dynamo(function: Function) -> Function:
    """Dynamo would trace it when a frame that it skips calls it. `torch.compiler.disable` costs 5 µs a call."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


def is_inductor_tracing() -> bool:
    return not isinstance(V.fake_mode, NullHandler)


def is_inside_torch_compile() -> bool:
    """Unlike `torch.compiler.is_dynamo_compiling`, it is true in a back end too."""
    return torch._guards.CompileContext.try_get() is not None


def tracing_fake_mode() -> Any:
    context = torch._guards.TracingContext.try_get()
    return context and context.fake_mode


def is_functional_view(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FunctionalTensor) and get_base(tensor) is not None


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    """The same as a function of simpler ops."""
    return op.decompose if op._can_decompose() else decomposition_table.get(op)


def out_of_place(op: Any) -> Any:
    """The overload that gives what the in-place `op` writes."""
    return getattr(getattr(torch.ops.aten, op._opname.rstrip("_")), op._overloadname)


def views_written_by(op: Any, named: dict[str, Any], bases: list[torch.Tensor]) -> dict[str, Any]:
    """Takes their descriptions out of the keywords of `auto_functionalized_v2`."""
    return read_view_information_from_args(*get_mutable_args(op), named, bases)


def guard_storage_offset(placeholder: Node) -> None:
    if (source := getattr(placeholder, "_dynamo_source", None)) is not None:
        offset = TensorPropertySource(source, TensorProperty.STORAGE_OFFSET)
        install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))


def without_autograd_caches() -> contextlib.AbstractContextManager[Any]:
    return torch._functorch.config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False)


def following_signature(program: Any) -> contextlib.AbstractContextManager[Any]:
    """Inside, an exported program's signature follows the replacement of its nodes."""
    return program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook())


def let_inductor_call(op: Any, attribute: str) -> None:
    """Its code then calls this attribute of the op in place of the op."""

    def write_call(node: Any, write_line: Callable[[Any], None]) -> None:
        node.python_kernel_name += f".{attribute}"
        V.graph.wrapper_code.generate_fallback_kernel(node)

    CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{op}"] = CustomCodegen(python=write_call)


def compile_with_inductor(module: GraphModule, inputs: Any, mode: str, options: dict[str, Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(module, inputs, config_patches=list_mode_options(mode) | options)


def register_lowering(op: Any, lowering: Callable[..., Any]) -> None:
    from torch._inductor import lowering as theirs

    theirs.register_lowering(op, type_promotion_kind=None)(lowering)


def mark_compute_intensive(op: Any) -> None:
    """Under a memory budget, the partitioner recomputes any op that is not."""
    from torch._functorch import partitioners

    theirs = partitioners.get_default_op_list

    def with_op() -> Any:
        op_types = theirs()
        op_types.compute_intensive_ops.add(op.overloadpacket)
        return op_types

    partitioners.get_default_op_list = with_op


def cpp_compiler() -> str:
    from torch._inductor.cpp_builder import get_cpp_compiler

    return get_cpp_compiler()


def guard_texts(program: Any) -> list[str]:
    """The conditions on an exported program's inputs, as Python source."""
    return program._guards_code
