"""Opens `nn.MultiheadAttention`, which reaches the pass as one node, into the calls that it makes."""

from __future__ import annotations

import contextlib
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Interpreter, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from compiled_attn.lowering.graph.dataflow import Dataflow
from compiled_attn.lowering.graph.read import example_of, is_plain_tensor
from compiled_attn.torch_internals.compiler import enable_python_dispatcher


def is_module(node: Node) -> bool:
    return node.target is F.multi_head_attention_forward


class OpenedModules:
    """Puts each module's calls in front of its node, which stays until `commit` so that `abandon` can go back."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._added: list[Node] = []
        self._replacements: dict[Node, Node] = {}  # by the node that picks one of a module's results

    def open_all(self) -> None:
        modules = [node for node in self.graph.nodes if is_module(node) and _is_traceable(node)]
        if not modules:
            return
        flow = Dataflow(self.graph, ())
        for node in modules:
            is_enabled, inference_depth = flow.grad_mode(flow.positions[node])
            with torch.set_grad_enabled(is_enabled and not inference_depth):
                self._open(node)

    def abandon(self) -> None:
        for item, replacement in self._replacements.items():
            replacement.replace_all_uses_with(item)
        for node in reversed(self._added):
            self.graph.erase_node(node)

    def commit(self) -> None:
        for module in dict.fromkeys(item.all_input_nodes[0] for item in self._replacements):
            for node in (*module.users, module):
                self.graph.erase_node(node)

    def _open(self, module: Node) -> None:
        items, inputs = [item for item in module.users if item.users], module.all_input_nodes
        examples = [example_of(node) for node in inputs]

        def call(*tensors: Any) -> list[Any]:
            arguments: Any = map_arg((module.args, module.kwargs), dict(zip(inputs, tensors, strict=True)).__getitem__)
            results: Any = F.multi_head_attention_forward(*arguments[0], **arguments[1])
            return [results[item.args[1]] for item in items]

        # Without the Python dispatcher, some ops turn symbolic sizes into constants.
        with example_of(module)[0].fake_mode, enable_python_dispatcher(), _autocast_of(module):
            traced: GraphModule = make_fx(call, pre_dispatch=True)(*examples)
            traced.graph.eliminate_dead_code()
            # The trace's own examples do not say which need a gradient.
            interpreter = Interpreter(traced, garbage_collect_values=False)
            interpreter.run(*examples)
        copies = dict(zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True))
        origin = {key: module.meta[key] for key in ("stack_trace", "nn_module_stack") if key in module.meta}
        with self.graph.inserting_before(module):
            for node in traced.graph.nodes:
                if node.op == "call_function":
                    copies[node] = self.graph.node_copy(node, copies.__getitem__)
                    copies[node].meta = origin | {"example_value": interpreter.env[node]}
                    self._added.append(copies[node])
        results: Any = traced.graph.output_node().args[0]
        for item, result in zip(items, results, strict=True):
            item.replace_all_uses_with(copies[result])
            self._replacements[item] = copies[result]


def _is_traceable(module: Node) -> bool:
    results = example_of(module)
    is_used = any(item.users for item in module.users)
    return is_used and is_plain_tensor(results[0]) and all(item.target is operator.getitem for item in module.users)


def _autocast_of(module: Node) -> contextlib.AbstractContextManager[Any]:
    """Autocast shows in a result that is narrower than the inputs."""
    result = example_of(module)[0]
    examples = [example_of(node) for node in module.all_input_nodes]
    is_mixed = any(is_plain_tensor(x) and x.is_floating_point() and x.dtype != result.dtype for x in examples)
    return torch.autocast(result.device.type, result.dtype if is_mixed else None, enabled=is_mixed, cache_enabled=False)
