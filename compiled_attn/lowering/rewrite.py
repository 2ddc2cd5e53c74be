"""Replaces matched sites with calls of our ops."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.fx import Graph, Node

from compiled_attn.lowering.graph.coordinates import FEATURE, arrange, digits_of
from compiled_attn.lowering.graph.dataflow import Dataflow, Value
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.emit import Emitter
from compiled_attn.lowering.lookups import crowded_lookups, spread
from compiled_attn.lowering.placements import check_placements
from compiled_attn.lowering.sites.operands import Operand
from compiled_attn.lowering.sites.site import Site
from compiled_attn.ops import core
from compiled_attn.ops.core.signature import flatten, in_slots
from compiled_attn.ops.public import sharded
from compiled_attn.ops.public.arguments import SEED_RANGE
from compiled_attn.ops.snapshot import snapshot
from compiled_attn.problem.call import Call
from compiled_attn.problem.records import statistic_dtype
from compiled_attn.variant.expression import HEAD, KEY, QUERY

aten = torch.ops.aten


class Rewriter:
    """`prepare` only adds nodes that nothing uses yet, so until `commit` the graph can be put back as it was."""

    def __init__(self, graph: Graph, flow: Dataflow) -> None:
        self.graph, self.flow, self.emit = graph, flow, Emitter(graph, flow)
        self.prepared: list[tuple[Site, Node]] = []
        self._shared: dict[Hashable, Node] = {}  # operands and tile maps, made once for all layers
        self._lookups: dict[Node, Node] = {}  # and what replaces each

    def prepare(self, site: Site) -> None:
        node_count, shared = len(self.emit.added), dict(self._shared)
        try:
            self.emit.position = site.output.time
            result = self._attention(site)
            if sharded.is_sharded(site.output.example):
                check_placements(result, site.result.value.example, self.emit.added)
            self.prepared.append((site, result))
        except Decline:
            self.emit.undo(node_count)
            self._shared = shared
            raise
        site.result.value.seal()
        for lookup in crowded_lookups(site):
            if (node := self.flow.nodes[lookup.result.time]) not in self._lookups:
                self._lookups[node] = spread(lookup, self.emit)

    def abandon(self) -> None:
        self.emit.undo()

    def commit(self) -> None:
        followed = {value.node for site, _ in self.prepared for value in site.followed if value.node}
        obsolete = set(self._lookups) | {node for node in followed if not self.flow.written_by(node)}
        for lookup, replacement in self._lookups.items():
            lookup.replace_all_uses_with(replacement, propagate_meta=True)
        for site, result in self.prepared:
            self.flow.nodes[site.result.value.time].replace_all_uses_with(result, propagate_meta=True)
            for value in site.replaced:
                obsolete |= {value.node, *value.call.helpers} if value.node else set()
                # A query of its size can keep a node in the graph for now. Dropout would then stay for good.
                if value.op == "dropout" and value.node:
                    value.node.replace_all_uses_with(value.node.all_input_nodes[0])
        for node in reversed(self.flow.nodes):
            if node in obsolete and not node.users:
                self.graph.erase_node(node)

    def _attention(self, site: Site) -> Node:
        emit, device = self.emit, site.output.example.device
        query, key, value = (self._tensor(operand, site, site.dtype) for operand in (site.query, site.key, site.value))
        tensors = [self._variant_tensor(slot, site) for slot in range(len(site.operands.tensors))]
        ints, floats = emit.numbers(site.operands.ints), emit.numbers(site.operands.floats)
        dropout_p = emit.number(site.dropout_p)
        seed = emit.call(aten.randint.default, SEED_RANGE, [], device=device) if dropout_p else None
        is_sharded = sharded.is_sharded(site.output.example)
        forward = sharded.sharded_forward if is_sharded else core.attention_forward.op
        tile_map = None if is_sharded else self._tile_map(site, tensors, ints, floats)
        options = emit.number(site.scale), dropout_p, _has_heads_inner(site), site.variant.text, None
        call: Any = Call._make([query, key, value, self._sinks(site), seed, tile_map, tensors, ints, floats, *options])
        out = emit.call(operator.getitem, emit.call(forward, *flatten(call)), 0)
        return self._as_eager(emit.cast(out, site.dtype, site.result.value.dtype), site)

    def _once(self, key: Hashable, make: Callable[[], Node]) -> Node:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def _variant_tensor(self, slot: int, site: Site) -> Node:
        if isinstance(operand := site.operands.tensors[slot], Operand):
            is_small = not site.operands.is_dense(slot, site.variant.loads)
            return self._tensor(operand, site, operand.value.dtype, is_small)
        return self.emit.call(aten.scalar_tensor.default, self.emit.number(operand), **_like_scores(site))

    def _sinks(self, site: Site) -> Node | None:
        if isinstance(site.sinks, float):
            return self.emit.call(
                aten.full.default, [self.emit.number(site.axes[HEAD])], site.sinks, **_like_scores(site)
            )
        return site.sinks and self._tensor(site.sinks, site, site.sinks.value.dtype, is_small=True)

    def _tensor(self, operand: Operand, site: Site, dtype: torch.dtype, is_small: bool = False) -> Node:
        value, held, device = operand.value, self._held(operand.value, site, is_small), site.output.example.device

        def make() -> Node:
            node = self.emit.cast(held, value.dtype, dtype)
            if value.example.device != device:
                node = self.emit.call(aten._to_copy.default, node, device=device)
            if operand.arrangement:
                node = self.emit.arrange(node, value.shape, operand.arrangement)
            return self.emit.call(aten.contiguous.default, node) if operand.is_packed else node

        return self._once((operand, held, dtype, device, self.flow.grad_mode(site.output.time)), make)

    def _held(self, value: Value, site: Site, is_small: bool) -> Node:
        """A node that still holds `value` when the forward runs, and the backward if there is one.

        Eager keeps no addend for its backward, so the caller may refill one. A small one is copied for that. For a
        large one, autograd raises.
        """
        assert value.node is not None
        is_training = site.output.example.requires_grad
        write, now = self.flow.next_write(value), site.output.time
        needs_copy = is_training and (is_small or write is not None or self.flow.is_inference_tensor(value))
        if not needs_copy and (write is None or write > now):
            return value.node
        self.emit.position = now if write is None else min(write, now)
        mode = self.flow.grad_mode(self.emit.position)
        if value.example.requires_grad and mode != self.flow.grad_mode(now):
            raise Decline("an operand is overwritten while gradients are off")
        copy = self._once((value, mode), lambda: self.emit.call(snapshot.op, value.node))
        self.emit.position = now
        return copy

    def _tile_map(self, site: Site, tensors: list[Node], ints: list[Any], floats: list[Any]) -> Node | None:
        variant, operands, device = site.variant, site.operands, site.output.example.device
        if variant.masking is None:
            return None
        masks = {slot: tensors[slot] for slot in sorted(variant.mask_slots)}

        def make() -> Node:
            slots: list[Node | None] = [None] * len(tensors)
            for slot, node in masks.items():
                slots[slot] = self.emit.call(aten.detach.default, node)
            shape = self.emit.numbers(site.axes.values())
            return self.emit.call(core.tile_map.op, *in_slots(slots), ints, floats, shape, device, variant.text)

        contents = tuple((operands.tensors[slot], node) for slot, node in masks.items())
        return self._once(
            (variant, contents, *map(tuple, (operands.ints, operands.floats, site.axes.values())), device), make
        )

    def _as_eager(self, out: Node, site: Site) -> Node:
        """Gives the op's result eager's shape and strides, in a tensor that the graph is free to overwrite."""
        emit, (result, coordinates), stride_order = self.emit, site.result, site.result.value.stride_order
        assert site.value.arrangement is not None
        axes = {axis: size for axis, size in site.axes.items() if axis is not KEY}
        axes[FEATURE] = site.value.arrangement.merged[-1]
        split, order, _, parts, merged = arrange(tuple(coordinates[dim] for dim in stride_order), axes)
        out = emit.permute(emit.reshape(out, merged, parts), _inverse(order))
        out = emit.call(aten.clone.default, out, memory_format=torch.contiguous_format)
        out = emit.reshape(out, split, tuple(result.shape[dim] for dim in stride_order))
        return emit.permute(out, _inverse(stride_order))


def _like_scores(site: Site) -> dict[str, Any]:
    return {"dtype": statistic_dtype(site.dtype), "device": site.output.example.device}


def _has_heads_inner(site: Site) -> bool:
    result, coordinates = site.result
    axes = [digit.source for digit in digits_of(coordinates[dim] for dim in result.stride_order)]
    return HEAD in axes and QUERY in axes and axes.index(QUERY) < axes.index(HEAD)


def _inverse(order: Any) -> list[int]:
    return [order.index(position) for position in range(len(order))]
