"""Emits the arguments of a site's forward op. What several layers have in common is made once."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.fx import Node

from compiled_attn.lowering.graph.coordinates import arrange, broadcast_sizes, digits_of
from compiled_attn.lowering.graph.dataflow import Value
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.emit import Emitter
from compiled_attn.lowering.graph.sizes import same
from compiled_attn.lowering.rewrite.results import apply_gate
from compiled_attn.lowering.sites.lift.operands import BlockLists, Operand
from compiled_attn.lowering.sites.site import Gate, Located, Site
from compiled_attn.ops import block_mask, core
from compiled_attn.ops.core.signature import in_slots
from compiled_attn.ops.public import sharded
from compiled_attn.ops.public.arguments import SEED_RANGE
from compiled_attn.ops.snapshot import snapshot
from compiled_attn.problem.call import Call
from compiled_attn.problem.records import statistic_dtype
from compiled_attn.variant.expression import HEAD, QUERY

aten = torch.ops.aten


class Arguments:
    def __init__(self, emit: Emitter) -> None:
        self.emit, self.flow = emit, emit.flow
        self.shared: dict[Hashable, Node] = {}
        self.copied: list[Value] = []  # for the report

    def call(self, site: Site) -> tuple[Call[Any], Node | None]:
        """The call, and what its output must be multiplied by, if anything."""
        emit, (query, key), (value, value_scale) = self.emit, self._queries_and_keys(site), self._values(site)
        tensors = [self._variant_tensor(slot, site) for slot in range(len(site.operands.tensors))]
        ints, floats = emit.numbers(site.operands.ints), emit.numbers(site.operands.floats)
        dropout_p = emit.number(site.dropout_p)
        seed = self._seed(site) if dropout_p else None
        tile_map = None if sharded.is_sharded(site.output.example) else self._tile_map(site, tensors, ints, floats)
        variant = site.variant.with_exact_max() if any(x.is_maximum for x in site.statistics) else site.variant
        scale, sinks = emit.number(site.scale), self._sinks(site)
        call: Call[Any] = Call(query, key, value, sinks, seed, tile_map, tensors, ints, floats, scale, dropout_p)
        return call._replace(heads_inner=_has_heads_inner(site), variant=variant.text), value_scale

    def gate(self, gate: Gate, site: Site) -> Any:
        """What it multiplies, divides or selects by."""
        if isinstance(gate.by, Located):
            value, coordinates = gate.by
            arrangement = arrange(coordinates, broadcast_sizes(coordinates, site.axes))
            return self.tensor(Operand(value, arrangement), site, value.dtype)
        return None if gate.by is None else self.emit.number(gate.by)

    def tensor(self, operand: Operand, site: Site, dtype: torch.dtype, allows_refill: bool = False) -> Node:
        value, held, device = operand.value, self._held(operand.value, site, allows_refill), site.output.example.device
        if value.dtype != dtype or operand.is_packed:
            self.copied.append(value)

        def make() -> Node:
            node = held
            for dim, ((start, length), size) in enumerate(zip(operand.window or (), value.shape, strict=False)):
                if not same(length, size):
                    node = self.emit.call(aten.narrow.default, node, dim, start, self.emit.number(length))
            node = self.emit.cast(node, value.dtype, dtype)
            if value.example.device != device:
                node = self.emit.call(aten._to_copy.default, node, device=device)
            if operand.arrangement:
                node = self.emit.arrange(node, operand.shape, operand.arrangement)
            return self.emit.call(aten.contiguous.default, node) if operand.is_packed else node

        return self._once((operand, held, dtype, device, self.flow.grad_mode(site.time)), make)

    def _once(self, key: Hashable, make: Callable[[], Node]) -> Node:
        """A site may run before an earlier one's output, and cannot use what was made for that.

        Nor can autograd save what was made in inference mode.
        """
        _, inference_depth = self.flow.grad_mode(self.emit.position)
        key = key, inference_depth
        if key not in self.shared or not self.emit.is_before_position(self.shared[key]):
            self.shared[key] = make()
        return self.shared[key]

    def _queries_and_keys(self, site: Site) -> list[Node]:
        queries, keys = [], []
        for query, key, factor in site.summands:
            queries.append(self.tensor(query, site, site.dtype))
            keys.append(self.tensor(key, site, site.dtype))
            if factor != 1:
                queries[-1] = self.emit.call(aten.mul.Tensor, queries[-1], self.emit.number(factor))
        if len(site.summands) == 1:
            return [*queries, *keys]
        self.copied += (operand.value for query, key, _ in site.summands for operand in (query, key))
        return [self.emit.call(aten.cat.default, parts, -1) for parts in (queries, keys)]

    def _values(self, site: Site) -> tuple[Node, Node | None]:
        """With the gates for each key. In float16 those are scaled down, as a gated value could overflow."""
        emit, value, scale = self.emit, self.tensor(site.value, site, site.dtype), None
        for gate in (gate for gate in site.gates if gate.is_per_key):
            by = emit.call(aten.transpose.int, self.gate(gate, site), -2, -1)
            if gate.op == "mul" and site.dtype == torch.float16:
                by = emit.call(aten.to.dtype, by, torch.float32)
                finite = emit.call(aten.nan_to_num.default, emit.call(aten.detach.default, by), 0, 0, 0)
                largest = emit.call(aten.amax.default, emit.call(aten.abs.default, finite))
                largest = emit.call(aten.clamp.default, largest, 1)
                by = emit.call(aten.div.Tensor, by, largest)
                scale = largest if scale is None else emit.call(aten.mul.Tensor, scale, largest)
            value = emit.call(aten.to.dtype, apply_gate(emit, gate, value, by), site.dtype)
            self.copied.append(site.value.value)
        return value, scale

    def _seed(self, site: Site) -> Node:
        device = site.output.example.device
        return self._once(site.dropout, lambda: self.emit.call(aten.randint.default, SEED_RANGE, [], device=device))

    def _variant_tensor(self, slot: int, site: Site) -> Node:
        operand, emit = site.operands.tensors[slot], self.emit
        if isinstance(operand, Operand):
            is_dense = site.operands.is_dense(slot, site.variant.loads)
            # NumPy can write to an input on a CPU, and autograd does not notice that.
            is_exposed = operand.value.example.is_cpu and self.flow.is_input(operand.value)
            if is_dense and is_exposed and site.output.example.requires_grad:
                self.copied.append(operand.value)
            return self.tensor(operand, site, operand.value.dtype, allows_refill=is_exposed or not is_dense)
        if isinstance(operand, BlockLists):
            lists, _, shape, has_mask = operand
            nodes = [value.node for value in lists]
            return self._once(
                operand, lambda: emit.call(block_mask.block_states.op, nodes, emit.numbers(shape), has_mask)
            )
        return emit.call(aten.scalar_tensor.default, emit.number(operand), **_like_scores(site))

    def _sinks(self, site: Site) -> Node | None:
        if isinstance(site.sinks, float):
            heads = self.emit.number(site.axes[HEAD])
            return self.emit.call(aten.full.default, [heads], site.sinks, **_like_scores(site))
        return site.sinks and self.tensor(site.sinks, site, site.sinks.value.dtype, allows_refill=True)

    def _held(self, value: Value, site: Site, allows_refill: bool) -> Node:
        """A node that still holds `value` when the forward runs, and the backward if there is one.

        Eager keeps no addend for its backward, so the caller may refill one. If that is allowed, it is copied.
        Otherwise autograd raises.
        """
        assert value.node is not None
        is_training = site.output.example.requires_grad
        write, now = self.flow.next_write(value), site.time
        needs_copy = is_training and (allows_refill or write is not None or self.flow.is_inference_tensor(value))
        if not needs_copy and (write is None or write > now):
            return value.node
        self.emit.position = now if write is None else min(write, now)
        mode = self.flow.grad_mode(self.emit.position)
        if value.example.requires_grad and mode != self.flow.grad_mode(now):
            raise Decline("an operand is overwritten while gradients are off")
        copy = self._once((value, mode), lambda: self.emit.call(snapshot.op, value.node))
        self.emit.position = now
        if not allows_refill:
            self.copied.append(value)
        return copy

    def _tile_map(self, site: Site, tensors: list[Node], ints: list[Any], floats: list[Any]) -> Node | None:
        variant, operands, device = site.variant, site.operands, site.output.example.device
        if variant.masking is None:
            return None
        masks = {slot: tensors[slot] for slot in sorted(variant.mask_slots)}

        def make() -> Node:
            shape = self.emit.numbers(site.axes.values())
            if site.block_state is not None:
                blocks: Any = operands.tensors[slot := site.block_state.value]
                sides = self.emit.numbers(blocks.block)
                return self.emit.call(block_mask.tile_map_of_blocks.op, tensors[slot], sides, shape, variant.text)
            slots: list[Node | None] = [None] * len(tensors)
            for slot, node in masks.items():
                slots[slot] = self.emit.call(aten.detach.default, node)
            return self.emit.call(core.tile_map.op, *in_slots(slots), ints, floats, shape, device, variant.text)

        contents = tuple((operands.tensors[slot], node) for slot, node in masks.items())
        return self._once(
            (variant, contents, *map(tuple, (operands.ints, operands.floats, site.axes.values())), device), make
        )


def _like_scores(site: Site) -> dict[str, Any]:
    return {"dtype": statistic_dtype(site.dtype), "device": site.output.example.device}


def _has_heads_inner(site: Site) -> bool:
    result, coordinates = site.result
    axes = [digit.source for digit in digits_of(coordinates[dim] for dim in result.stride_order)]
    return HEAD in axes and QUERY in axes and axes.index(QUERY) < axes.index(HEAD)
