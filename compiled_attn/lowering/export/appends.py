"""Spells out the writes to a cache, for a runtime that lacks the op that appends."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from compiled_attn.kernels.reference.append import append as reference_append
from compiled_attn.lowering.graph.read import example_of, named_arguments
from compiled_attn.ops import core
from compiled_attn.ops.core.signature import unflatten_append
from compiled_attn.ops.registration import COMPOSITES
from compiled_attn.torch_internals.compiler import auto_functionalized_v2, views_written_by
from compiled_attn.torch_internals.eager import argument_names, schema_of, tree_leaves

aten = torch.ops.aten

# Whether the runtime has the ops that append and merge, on this device and for these dtypes.
KeepsHelpers = Callable[[torch.device, Collection[torch.dtype]], bool]


def open_appends(graph: Graph, keeps_helpers: KeepsHelpers) -> None:
    """Ops that write are wrapped before any decomposition sees them, so their nodes get the decomposition as target."""

    def is_kept(args: Any) -> bool:
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        return keeps_helpers(tensors[0].device, [x.dtype for x in tensors])

    def append(*args: Any) -> tuple[torch.Tensor, ...]:
        return (core.cache_append.op if is_kept(args) else _append_in_plain_ops)(*args)

    def opened(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **options: function(*args, append_op=append, **options)

    for node in graph.nodes:
        if node.target is core.cache_append.op:
            _select_unbound_inputs(node)
            node.target = append
        elif node.target in COMPOSITES and schema_of(node.target).is_mutable:
            _select_unbound_inputs(node)
            node.target = opened(COMPOSITES[node.target])
        elif _is_wrapped_append(node) and not is_kept(map_arg(node.kwargs, example_of)):
            node.target = _wrapped_append_in_plain_ops


def _select_unbound_inputs(node: Node) -> None:
    """A write to one of `unbind`'s results would fix the sizes in its offset, as in `keys, values = caches`."""
    for view in node.all_input_nodes:
        if view.target is operator.getitem and (parts := view.all_input_nodes[0]).target is aten.unbind.int:
            named = named_arguments(parts, ("input", "dim"))
            view.target, view.args = aten.select.int, (named["input"], named.get("dim", 0), view.args[1])
        if getattr(view.target, "is_view", False):
            _select_unbound_inputs(view)


def _is_wrapped_append(node: Node) -> bool:
    """As a program holds it after `run_decompositions`."""
    return node.target is auto_functionalized_v2 and node.args[0] is core.cache_append.op


def _append_in_plain_ops(*args: Any) -> tuple[torch.Tensor, ...]:
    return reference_append(unflatten_append(args))


def _wrapped_append_in_plain_ops(op: Any, _all_bases: list[torch.Tensor], **named: Any) -> tuple[torch.Tensor, ...]:
    """The op's results, then new contents for the tensors that the caches are views of."""
    bases = list(_all_bases)
    views = views_written_by(op, named, bases)
    caches = {name: view.regenerate_view(bases) for name, view in views.items()}
    named |= {name: cache.clone() for name, cache in caches.items()}
    results = _append_in_plain_ops(*map(named.__getitem__, argument_names(op)))
    for name, cache in caches.items():
        index, place = views[name].base_index, (cache.shape, cache.stride(), cache.storage_offset())
        bases[index] = bases[index].as_strided_scatter(named[name], *place)
    return *results, *bases
