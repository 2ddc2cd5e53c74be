"""Prepares an exported program for a runtime that has no Python."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch.fx import Graph, Node

from compiled_attn.kernels.reference import whole
from compiled_attn.kernels.reference.merge import merge
from compiled_attn.kernels.reference.ragged import whole_forward
from compiled_attn.lowering import hook
from compiled_attn.lowering.export.appends import KeepsHelpers, open_appends
from compiled_attn.lowering.export.guards import DynamicSizes, check_floats
from compiled_attn.lowering.export.names import check_names
from compiled_attn.lowering.fuse import Objection, fuse_attention, graph_modules
from compiled_attn.lowering.graph.read import example_of
from compiled_attn.ops import core, snapshot
from compiled_attn.ops.core.signature import TABLES, unflatten
from compiled_attn.ops.registration import COMPOSITES
from compiled_attn.problem.call import Call, map_tensors
from compiled_attn.problem.kernel_form import contiguous_as
from compiled_attn.problem.pose import problem_of
from compiled_attn.problem.records import Problem
from compiled_attn.torch_internals import eager
from compiled_attn.torch_internals.compiler import auto_functionalized_v2, following_signature

if TYPE_CHECKING:
    from torch.export import ExportedProgram

aten, ours = torch.ops.aten, torch.ops.compiled_attn

# Gives a forward's results, or NotImplemented to keep the op. Sizes may be symbols, and looking at one adds a guard.
LowerForward = Callable[[Problem, Call[torch.Tensor]], Any]


def _keeps_none(device: torch.device, dtypes: Collection[torch.dtype]) -> bool:
    return False


def lower(
    program: ExportedProgram,
    objection: Objection,
    lower_forward: LowerForward,
    keeps_helpers: KeepsHelpers = _keeps_none,
) -> ExportedProgram:
    """A copy, with the same weights, in which attention is fused and each forward is offered to `lower_forward`."""
    if not isinstance(program, torch.export.ExportedProgram):
        raise TypeError(f"expected the result of torch.export.export, got {type(program).__name__}")
    check_names(program)
    original, program, dynamic = program, _copy(program), DynamicSizes(program)
    with following_signature(program):
        _spell_out_literals(program)
        for module in graph_modules(program.graph_module):
            _drop_formalities(module.graph)
            if hook.is_on():
                fuse_attention(module.graph, objection)
            check_floats(original, module)
            _narrow_tables(module.graph)
            open_appends(module.graph, keeps_helpers)
            module.recompile()
    program = program.run_decompositions(decompositions(lower_forward, keeps_helpers))
    dynamic.check(program)
    return program


def decompositions(
    lower_forward: LowerForward, keeps_helpers: KeepsHelpers = _keeps_none
) -> dict[Any, Callable[..., Any]]:
    """A tile map stays only if a forward that reads it does."""

    def offer(*args: Any) -> Any:
        call = unflatten(args)
        return lower_forward(problem_of(call), call)

    def lower_merge(outs: torch.Tensor, lses: torch.Tensor, out_dtype: torch.dtype | None = None) -> Any:
        dtype = out_dtype or outs.dtype
        return NotImplemented if keeps_helpers(outs.device, (outs.dtype, dtype)) else merge(outs, lses, dtype)

    return {
        **{op: function for op, function in COMPOSITES.items() if not eager.schema_of(op).is_mutable},
        ours.snapshot.default: snapshot.copy,
        ours.merge.default: lower_merge,
        core.attention_forward.op: offer,
        core.attention_backward.op: _refuse_backward,
    }


def in_plain_ops(problem: Problem, call: Call[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    return (whole_forward if problem.is_ragged else whole.forward)(problem, with_plain_strides(call))


def with_plain_strides(call: Call[torch.Tensor]) -> Call[torch.Tensor]:
    """A view would ask whether the example's strides let dims be merged, and a package would keep that answer."""
    names = ("tensors",) if call.sequences else ("query", "key", "value", "tensors")  # ragged rows are gathered
    copy_of = functools.partial(map_tensors, lambda x: x.clone(memory_format=torch.contiguous_format))
    return call._replace(**{name: copy_of(getattr(call, name)) for name in names})


def _copy(program: ExportedProgram) -> ExportedProgram:
    module = copy.deepcopy(program.graph_module)  # weights are its inputs, so this copies none
    return torch.export.ExportedProgram(
        module,
        module.graph,
        copy.deepcopy(program.graph_signature),
        program.state_dict,
        program.range_constraints,
        copy.deepcopy(program.module_call_graph),
        program.example_inputs,
        program.constants,
        verifiers=program.verifiers,
    )


def _spell_out_literals(program: ExportedProgram) -> None:
    """Export turns `torch.tensor(0.0)` into an input, in which the pass could not recognise a mask's zero or fill."""
    names = program.graph_signature.inputs_to_lifted_tensor_constants
    for node in program.graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
        constant: Any = program.constants.get(names.get(node.args[0].name, ""))
        if type(constant) is torch.Tensor and constant.ndim == 0:
            node.target, node.args = aten.full.default, ([], constant.item())
            node.kwargs = {"dtype": constant.dtype, "device": constant.device}


def _drop_formalities(graph: Graph) -> None:
    """Export asserts a dtype before each cast and detaches each literal in place. Neither matters to a forward."""
    for target in (aten._assert_tensor_metadata.default, aten.detach_.default):
        for node in graph.find_nodes(op="call_function", target=target):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


def _narrow_tables(graph: Graph) -> None:
    """A package can only cast an int64 table, which could wrap a wrong value into range."""

    def narrow(name: str, table: Any) -> Any:
        if name not in TABLES or not isinstance(table, Node) or (example := example_of(table)).dtype != torch.int64:
            return table
        result = graph.call_function(contiguous_as, (table, torch.int32))
        result.meta["val"] = contiguous_as(example, torch.int32)
        return result

    for node in graph.nodes:
        op: Any = node.args[0] if node.target is auto_functionalized_v2 else node.target
        if getattr(op, "namespace", None) == "compiled_attn":
            names = eager.argument_names(op)
            with graph.inserting_before(node):
                node.args = tuple(map(narrow, names, node.args))
                node.kwargs = {name: narrow(name, value) for name, value in node.kwargs.items()}


def _refuse_backward(*args: Any) -> NoReturn:
    raise NotImplementedError("compiled_attn can deploy a forward, but this program holds attention's backward")
