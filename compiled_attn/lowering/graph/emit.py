"""Adds nodes to a graph: calls, views, and the nodes that give symbolic numbers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from compiled_attn.lowering.graph.coordinates import Arrangement
from compiled_attn.lowering.graph.dataflow import Dataflow
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.read import example_of, is_plain_tensor
from compiled_attn.lowering.graph.sizes import SYMBOLIC, Number, Shape, as_number, as_shape

aten = torch.ops.aten

# By the name of the sympy function; torch has its own versions of most.
_ARITHMETIC: dict[str, Any] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}


class Emitter:
    """Inserts before `self.position`, and can take back what it has inserted."""

    def __init__(self, graph: Graph, flow: Dataflow) -> None:
        self.graph, self.flow, self.position = graph, flow, 0
        self.added: list[Node] = []

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        with self.graph.inserting_before(self.flow.nodes[self.position]):
            self.added.append(self.graph.call_function(target, args, kwargs))
        return self.added[-1]

    def undo(self, keep: int = 0) -> None:
        while len(self.added) > keep:
            self.graph.erase_node(self.added.pop())

    def prune(self) -> None:
        """Takes back the items of a call's results that have found no use."""
        for node in (node for node in self.added if node.target is operator.getitem and not node.users):
            self.graph.erase_node(node)

    def is_before_position(self, node: Node) -> bool:
        return node < self.flow.nodes[self.position]

    def number(self, number: Number) -> Any:
        number = as_number(number)
        if not isinstance(number, sympy.Expr):
            return number
        source, dim = self._sources.get(number, (None, None))
        if source is not None and self.flow.positions[source] < self.position:
            return source if dim is None else self.call(aten.sym_size.int, source, dim)
        if (function := _ARITHMETIC.get(type(number).__name__)) is None:
            raise Decline(f"the graph does not compute {number}")
        return functools.reduce(functools.partial(self.call, function), self.numbers(number.args))

    def numbers(self, numbers: Iterable[Number]) -> list[Any]:
        return [self.number(number) for number in numbers]

    def reshape(self, node: Node, old: Shape, new: Shape) -> Node:
        return node if old == new else self.call(aten.reshape.default, node, self.numbers(new))

    def permute(self, node: Node, order: Sequence[int]) -> Node:
        return node if list(order) == sorted(order) else self.call(aten.permute.default, node, list(order))

    def arrange(self, node: Node, shape: Shape, arrangement: Arrangement) -> Node:
        split, order, with_gaps, filled, merged = arrangement
        if list(order) != sorted(order):
            node, shape = self.permute(self.reshape(node, shape, split), order), tuple(split[dim] for dim in order)
        if with_gaps != filled:
            node = self.call(aten.expand.default, self.reshape(node, shape, with_gaps), self.numbers(filled))
            shape = filled
        return self.reshape(node, shape, merged)

    def cast(self, node: Node, old: torch.dtype, new: torch.dtype) -> Node:
        return node if old == new else self.call(aten.to.dtype, node, new)

    @functools.cached_property
    def _sources(self) -> dict[sympy.Expr, tuple[Node, int | None]]:
        """For each symbolic number, the first node that gives it, or that has it as a size."""
        sources: dict[sympy.Expr, tuple[Node, int | None]] = {}
        for node in self.flow.nodes:
            if isinstance(example := example_of(node), SYMBOLIC):
                sources.setdefault(example.node.expr, (node, None))
            elif is_plain_tensor(example):
                for dim, size in enumerate(as_shape(example.shape)):
                    if size.is_symbol:
                        sources.setdefault(size, (node, dim))
        return sources
