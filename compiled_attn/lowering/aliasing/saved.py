"""Makes autograd notice when an input that our backward reads is changed after a compiled forward.

Inductor saves a view of an input as a tensor with a version counter of its own, so the input is saved beside it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef

from compiled_attn.lowering.graph.read import storages_of
from compiled_attn.lowering.hook import our_calls
from compiled_attn.ops import core
from compiled_attn.torch_internals.eager import tree_leaves

Partition = Callable[..., tuple[GraphModule, GraphModule]]


def saving_inputs(partition: Partition) -> Partition:
    def with_inputs(*args: Any, **options: Any) -> tuple[GraphModule, GraphModule]:
        forward, backward = partition(*args, **options)
        if read := _placeholders_behind(_attention_operands(backward)):
            _save_inputs(forward, backward, {node.name: node for node in read}, options["num_fwd_outputs"])
        return forward, backward

    return with_inputs


def _attention_operands(backward: GraphModule) -> Iterable[Any]:
    """All but the gradients. A higher-order op that holds attention counts with all of its own."""
    for node in backward.graph.nodes:
        if node.target is core.attention_backward.op:
            yield from node.args[2:]
        body = getattr(backward, node.target, None) if node.op == "get_attr" else None
        if isinstance(body, GraphModule) and our_calls(body):
            yield from node.users


def _placeholders_behind(operands: Iterable[Any]) -> list[Node]:
    seen, pending = set(), [operand for operand in operands if isinstance(operand, Node)]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += node.all_input_nodes
    return [node for node in seen if node.op == "placeholder"]


def _save_inputs(forward: GraphModule, backward: GraphModule, read: dict[str, Node], first_saved: int) -> None:
    """A saved value has one name in both graphs. Each input goes in front of its view, among the checked tensors."""
    output, owners = forward.graph.output_node(), _inputs_by_storage(forward)
    results: list[Any] = list(tree_leaves(output.args[0]))
    for saved in results[first_saved:]:
        if saved.name not in read or saved.op == "placeholder":
            continue
        for owner in [owner for storage in storages_of(_viewed(saved)) for owner in owners.get(storage, ())]:
            if owner in results[first_saved:]:
                continue
            position = results.index(saved, first_saved)
            results.insert(position, owner)
            if (descriptions := output.meta.get("desc")) is not None:
                output.meta["desc"] = [*descriptions[: position + 1], *descriptions[position:]]
            with backward.graph.inserting_before(read[saved.name]):
                backward.graph.node_copy(owner)
    output.args = (tuple(results),)
    forward.recompile()
    backward.recompile()


def _viewed(node: Any) -> Node:
    """A view's example still has the memory of any `clone` that Inductor has dropped from under it."""
    while node.target is operator.getitem or getattr(node.target, "is_view", False):
        node = node.args[0]
    return node


def _inputs_by_storage(forward: GraphModule) -> dict[StorageWeakRef, list[Node]]:
    """The new value of an input that the graph writes to may be computed in that input's memory."""
    owners: dict[StorageWeakRef, list[Node]] = {}
    for node in forward.graph.find_nodes(op="placeholder"):
        writes = [user for user in node.users if user.target is torch.ops.aten.copy_.default and user.args[0] is node]
        for holder in (node, *(write.args[1] for write in writes)):
            for storage in storages_of(holder):
                owners.setdefault(storage, []).append(node)
    return owners
