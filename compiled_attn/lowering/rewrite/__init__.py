"""Replaces matched sites with calls of our ops."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import torch
from torch.fx import Graph, Node

from compiled_attn.lowering.graph.dataflow import Dataflow, Value
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.emit import Emitter
from compiled_attn.lowering.rewrite import results
from compiled_attn.lowering.rewrite.arguments import Arguments
from compiled_attn.lowering.rewrite.lookups import crowded_lookups, spread
from compiled_attn.lowering.rewrite.placements import check_placements
from compiled_attn.lowering.rewrite.results import Results
from compiled_attn.lowering.sites.site import Site
from compiled_attn.lowering.sites.varlen import PackedSite
from compiled_attn.ops import core
from compiled_attn.ops.core.signature import flatten
from compiled_attn.ops.public import sharded
from compiled_attn.ops.public.torch_varlen import torch_varlen

aten = torch.ops.aten


class Rewriter:
    """`prepare` only adds nodes that nothing uses yet, so until `commit` the graph can be put back as it was."""

    def __init__(self, graph: Graph, flow: Dataflow) -> None:
        self.graph, self.flow, self.emit = graph, flow, Emitter(graph, flow)
        self.replacements: dict[Node, Node] = {}
        self._arguments = Arguments(self.emit)
        self._obsolete: set[Node] = set()  # unless something else uses them
        self._dropouts: list[Node] = []
        self._lookups: dict[Node, Node] = {}  # and what replaces each

    def prepare(self, terms: Sequence[Site]) -> list[Value]:
        """For sites whose outputs add up to one result. It gives the values that it had to copy."""
        node_count, shared, site = len(self.emit.added), dict(self._arguments.shared), terms[0]
        self._arguments.copied = []
        try:
            replacements = self._attention(terms)
            self._check_order({value.maker: node for value, node in replacements.items()})
            if sharded.is_sharded(site.output.example):
                if len(replacements) > 1:
                    raise Decline("a statistic of sharded scores is used")
                check_placements(replacements[site.result.value], site.result.value.example, self.emit.added)
        except Decline:
            self.emit.undo(node_count)
            self._arguments.shared = shared
            raise
        self._retire(terms)
        for value, replacement in replacements.items():
            self.replacements[value.maker] = replacement
            value.seal()
        for lookup in (lookup for term in terms for lookup in crowded_lookups(term)):
            if lookup.result.maker not in self._lookups:
                self._lookups[lookup.result.maker] = spread(lookup, self.emit)
        return self._arguments.copied

    def prepare_packed(self, site: PackedSite) -> None:
        self.emit.position = self.flow.positions[site.anchor]
        self.replacements[site.anchor] = self.emit.call(torch_varlen.op, *site.args)

    def abandon(self) -> None:
        self.emit.undo()

    def commit(self) -> None:
        for node, replacement in (self._lookups | self.replacements).items():
            # A statistic may be a step of the softmax too, whose next step comes before the op.
            node.replace_all_uses_with(replacement, functools.partial(operator.lt, replacement))
            replacement.meta = dict(node.meta)
        # A query of its size can keep a node in the graph for now. Dropout would then stay for good.
        for dropout in self._dropouts:
            dropout.replace_all_uses_with(dropout.all_input_nodes[0])
        obsolete = {*self._obsolete, *self._lookups, *self.replacements}
        for node in self.flow.nodes:
            if node in self.flow.unused and not obsolete.isdisjoint(node.all_input_nodes):
                obsolete.add(node)
        for node in reversed(self.flow.nodes):
            if node in obsolete and not node.users:
                self.graph.erase_node(node)
        self.emit.prune()

    def _check_order(self, replacements: dict[Node, Node]) -> None:
        """An op that came too early would read the old result, whose writes and dropout are erased."""
        for node, replacement in (self.replacements | replacements).items():
            if any(user not in self.flow.positions and user < replacement for user in node.users):
                raise Decline("one attention needs a statistic of another before that has run", obstacle=node)

    def _retire(self, terms: Sequence[Site]) -> None:
        for site in terms:
            self.flow.pinned.update(site.inputs, site.unmasked.inputs if site.unmasked else ())
            replaced = [value for value in (*site.replaced, *(x.value for x in site.statistics)) if value.node]
            self._obsolete |= {node for value in replaced for node in (value.maker, *value.call.helpers)}
            self._obsolete |= {x.node for x in site.followed if x.node and not self.flow.written_by(x.node)}
            self._obsolete |= {site.anchor, *site.anchor.users} if site.anchor else set()
            self._dropouts += (value.maker for value in replaced if value.op == "dropout")

    def _attention(self, terms: Sequence[Site]) -> dict[Value, Node]:
        emit, outs = self.emit, []
        replacements: dict[Value, Node] = {}
        calls: dict[frozenset[Value], tuple[Results, Results]] = {}  # the selections from one softmax share theirs
        for site in sorted(terms, key=lambda site: site.time):  # so that a shared seed comes before all that read it
            emit.position = site.time
            if (inside := frozenset(site.replaced)) not in calls:
                found = self._forward(site)
                calls[inside] = found, found if site.unmasked is None else self._forward(site.unmasked)
                replacements |= {x.value: results.statistic(emit, found, x, site) for x in site.statistics}
            outs.append(results.output(emit, self._gated(site, *calls[inside]), site))
        emit.position, result = max(site.time for site in terms), terms[0].result.value
        out = functools.reduce(functools.partial(emit.call, aten.add.Tensor), outs)
        is_cast = any(site.dtype != result.dtype or site.gates or site.unmasked for site in terms)
        return {result: emit.call(aten.to.dtype, out, result.dtype) if is_cast else out, **replacements}

    def _forward(self, site: Site) -> Results:
        op = sharded.sharded_forward if sharded.is_sharded(site.output.example) else core.attention_forward.op
        call, value_scale = self._arguments.call(site)
        forward = self.emit.call(op, *flatten(call))
        out, *rows = (self.emit.call(operator.getitem, forward, index) for index in range(3))
        return Results(out if value_scale is None else self.emit.call(aten.mul.Tensor, out, value_scale), *rows)

    def _gated(self, site: Site, found: Results, unmasked: Results) -> Node:
        out = found.out if found is unmasked else results.renormalised(self.emit, found, unmasked)
        for gate in (gate for gate in site.gates if not gate.is_per_key):
            by = results.nan_rows(self.emit, unmasked) if gate.op == "zero_nan" else self._arguments.gate(gate, site)
            out = results.apply_gate(self.emit, gate, out, by)
        return out
