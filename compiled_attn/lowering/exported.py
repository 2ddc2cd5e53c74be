"""Prepares an exported program for a runtime that has no Python."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch.fx import Graph

from compiled_attn.kernels.calls import Inputs, allows_tf32, make_scores, name_slots
from compiled_attn.kernels.device import describe_device
from compiled_attn.kernels.launch import Tensors
from compiled_attn.kernels.problem import Layout, Problem
from compiled_attn.lowering import hook
from compiled_attn.lowering.fuse import Objection, fuse_attention, graph_modules
from compiled_attn.ops import composite, core

if TYPE_CHECKING:
    from torch.export import ExportedProgram

aten, ours = torch.ops.aten, torch.ops.compiled_attn


def lower(program: ExportedProgram, objection: Objection, lower_forward: Callable[[Inputs], Any]) -> ExportedProgram:
    """A copy, with the same weights, in which attention is fused and every forward has been offered to `lower_forward`.

    That returns the op's results, or NotImplemented to keep the op.
    """
    if not isinstance(program, torch.export.ExportedProgram):
        raise TypeError(f"expected the result of torch.export.export, got {type(program).__name__}")
    program = _copy(program)
    if hook.is_on():
        with program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook()):
            _spell_out_literals(program)
            for module in graph_modules(program.graph_module):
                _drop_formalities(module.graph)
                fuse_attention(module.graph, objection)
                module.recompile()
    return program.run_decompositions(decompositions(lower_forward))


def decompositions(lower_forward: Callable[[Inputs], Any]) -> dict[Any, Callable[..., Any]]:
    """A tile map stays only if a forward that reads it does."""
    return {
        ours.flash.default: composite.flash,
        ours.flash_with_lse.default: composite.flash_with_lse,
        ours.snapshot.default: lambda tensor: tensor.clone(memory_format=torch.contiguous_format),
        core.attention_forward: lambda *args: lower_forward(core.unflatten(args)),
        core.attention_backward: _refuse_backward,
    }


def traced_problem(inputs: Inputs) -> tuple[Problem, Tensors]:
    """For tensors that are being traced. Its sizes may be symbols, and looking at one would add a guard."""
    given = {name: x for name, x in inputs._asdict().items() if isinstance(x, torch.Tensor)}
    tensors = given | name_slots(inputs.tensors)
    layouts = {name: Layout(x.dtype, x.shape, x.stride()) for name, x in tensors.items()}
    query, key, value = layouts["query"], layouts["key"], layouts["value"]
    numbers = (*query.shape[:-1], key.shape[-2]), tuple(inputs.ints), tuple(inputs.floats)
    scores = make_scores(layouts, inputs.variant, *numbers, describe_device(inputs.query.device))
    switches = "sinks" in tensors, inputs.heads_inner, allows_tf32(query.dtype)
    return Problem(scores, query, key, value, inputs.scale, inputs.dropout_p, *switches), tensors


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


def _refuse_backward(*args: Any) -> NoReturn:
    raise NotImplementedError("compiled_attn can deploy a forward, but this program holds attention's backward")
