"""`aoti_compile_and_package`."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import map_arg

from compiled_attn.kernels import table_values
from compiled_attn.kernels.choice import forced_kernel, wants_gpu_kernels
from compiled_attn.kernels.peers import Peer
from compiled_attn.kernels.plan import why_no_gpu_kernel
from compiled_attn.kernels.steps.run import helps_with_triton
from compiled_attn.lowering import hook
from compiled_attn.lowering.export.exported import in_plain_ops, lower
from compiled_attn.lowering.fuse import why_no_gain
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.read import example_of, without_guards
from compiled_attn.problem.call import Call
from compiled_attn.problem.device import describe_device
from compiled_attn.problem.records import Problem
from compiled_attn.torch_internals import compiler
from compiled_attn.torch_internals.eager import tree_leaves

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.types import FileLike

_LIBRARY = "compiled_attn_shim"
# At the hooks for graphs, an op that writes is still wrapped in a functional one.
_LAST_HOOK = "_pre_fusion_custom_pass"


def aoti_compile_and_package(
    exported_program: ExportedProgram,
    *,
    package_path: FileLike | None = None,
    inductor_configs: dict[str, Any] | None = None,
) -> str:
    """As `torch._inductor.aoti_compile_and_package`, but it fuses attention, and takes programs that call `flash`.

    On an NVIDIA GPU the package holds the kernels that `torch.compile` would run, for every size that was exported. It
    needs only libtorch. `exported_program` is left as it is.
    """
    program = lower(exported_program, _why_unfused, _lower_forward, _keeps_helpers)
    configs = dict(inductor_configs or {})
    with contextlib.ExitStack() as stack:
        stack.enter_context(hook.packaging())
        if calls := hook.our_calls(program.graph_module):
            configs |= stack.enter_context(_shim_configs(calls[0], configs))
        return compiler.aoti_compile_and_package(program, package_path=package_path, inductor_configs=configs)


def _has_kernel(problem: Problem) -> bool:
    device = problem.scores.device
    return device.is_nvidia and wants_gpu_kernels(device, forced_kernel()) and not why_no_gpu_kernel(problem)


def _why_unfused(peer: Peer, problem: Problem) -> Decline | None:
    return why_no_gain(peer, problem) if _has_kernel(problem) else Decline("a package has kernels only for NVIDIA GPUs")


def _lower_forward(problem: Problem, call: Call[torch.Tensor]) -> Any:
    if _has_kernel(problem):
        return NotImplemented
    if problem.is_ragged:
        table_values.assert_in_graph(table_values.attention_rules(problem, call))
    return in_plain_ops(problem, call)


def _keeps_helpers(device: torch.device, dtypes: Collection[torch.dtype]) -> bool:
    return (described := describe_device(device)).is_nvidia and helps_with_triton(described, forced_kernel(), *dtypes)


@contextlib.contextmanager
def _shim_configs(first_call: torch.fx.Node, given: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Inductor's settings for linking the shim, which is printed from its last graphs: only they have final strides."""
    from compiled_attn.lowering.export.aoti.build import build_library
    from compiled_attn.lowering.export.aoti.shim import SHIMMED_OPS, Shim, declaration

    def setting(name: str) -> Any:
        return given.get(name, getattr(compiler.inductor_config, name))

    device = _first_result(first_call).device
    shim = Shim(describe_device(device), device.type)
    users_pass: Callable[[Any], Any] | None = setting(_LAST_HOOK)

    def build(scheduled: Any) -> Any:
        if calls := list(filter(hook.is_our_op, compiler.V.graph.graph.nodes)):
            for node in calls:
                with without_guards(_first_result(node).fake_mode):
                    shim.add_call(node.target, _promised_arguments(node))
            build_library(shim.source(), library)
        return scheduled if users_pass is None else users_pass(scheduled)

    with tempfile.TemporaryDirectory() as folder, _on_library_path(folder):
        library = Path(folder, f"lib{_LIBRARY}.a")
        declarations = {op: [declaration(op, device.type)] for op in SHIMMED_OPS}
        yield {
            _LAST_HOOK: build,
            "aot_inductor.custom_ops_to_c_shims": setting("aot_inductor.custom_ops_to_c_shims") | declarations,
            "aot_inductor.custom_op_libs": [*(setting("aot_inductor.custom_op_libs") or ()), _LIBRARY],
        }


def _promised_arguments(node: torch.fx.Node) -> list[Any]:
    """Inductor gives a custom op's tensors the strides that they had when it was traced."""
    current = map_arg(node.args, example_of)
    traced, _ = node.meta.get("eager_input_vals", (current, {}))
    return [old if isinstance(old, torch.Tensor) else new for old, new in zip(traced, current, strict=True)]


def _first_result(call: torch.fx.Node) -> Any:
    return tree_leaves(example_of(call))[0]


@contextlib.contextmanager
def _on_library_path(folder: str) -> Iterator[None]:
    """Inductor takes the names of libraries, but no folders."""
    earlier = os.environ.get("LIBRARY_PATH")
    os.environ["LIBRARY_PATH"] = os.pathsep.join(filter(None, (folder, earlier)))
    try:
        yield
    finally:
        if earlier is None:
            del os.environ["LIBRARY_PATH"]
        else:
            os.environ["LIBRARY_PATH"] = earlier
