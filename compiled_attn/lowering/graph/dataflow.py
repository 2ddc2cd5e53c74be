"""The graph as values that never change, although its nodes write to tensors in place."""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
from collections.abc import Collection, Container
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.multiprocessing.reductions import StorageWeakRef

from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.read import (
    AtenCall,
    example_of,
    is_library_op,
    is_plain_tensor,
    is_torch_call,
    name_of,
    read_node,
    real_input,
    storage_of,
    storages_of,
)
from compiled_attn.lowering.graph.sizes import Shape, Size, as_shape, estimate
from compiled_attn.lowering.graph.writes import Effects, observed_effects, shows_its_memory

# Ops that take only the shape, dtype or device from one of their arguments.
_TEMPLATES = dict.fromkeys(("view_as", "reshape_as", "expand_as", "type_as", "to"), "other") | dict.fromkeys(
    ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"), "self"
)
_SIZE_QUERIES = ("size", "sym_size", "numel", "sym_numel", "dim")
# These change the traced example itself, which then misdescribes the tensor's earlier uses.
_RESHAPES_IN_PLACE = (
    *("transpose_", "t_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_"),
    *("as_strided_", "resize_", "resize_as_", "set_", "detach_"),
)
# A longer chain of views counts as read.
_MAX_UNREAD_VIEWS = 16


class Value:
    """What a tensor holds just after the node at position `time`. A step inside a node has no `node` of its own."""

    def __init__(self, flow: Dataflow, node: Node | None, time: int, call: AtenCall | None = None) -> None:
        self.flow, self.node, self.time, self._given_call = flow, node, time, call
        self.example: torch.Tensor = call.result if call else example_of(flow.nodes[time])
        self.shape: Shape = as_shape(self.example.shape)
        self.dtype = self.example.dtype
        self.next_step: Value | None = None

    @functools.cached_property
    def call(self) -> AtenCall:
        return self._given_call or read_node(self.maker, self.flow.known_ops)

    @property
    def maker(self) -> Node:
        """The node that computes or writes it."""
        return self.flow.nodes[self.time]

    @property
    def op(self) -> str:
        return self.call.op

    @functools.cached_property
    def args(self) -> dict[str, Any]:
        """The call's arguments, with a Value for each tensor whose elements it reads."""

        def resolve(arg: Any) -> Any:
            if isinstance(arg, AtenCall):
                step = Value(self.flow, None, self.time, arg)
                step.next_step = self
                return step
            return self.flow.contents(arg, self.time) if isinstance(arg, Node) else arg

        read = {name: arg for name, arg in self.call.args.items() if name != _TEMPLATES.get(self.op)}
        return {name: map_aggregate(arg, resolve) for name, arg in read.items()}

    @property
    def inputs(self) -> list[Value]:
        args = (arg if isinstance(arg, list | tuple) else [arg] for arg in self.args.values())
        return [item for arg in args for item in arg if isinstance(item, Value)]

    @property
    def stride_order(self) -> list[int]:
        """The dimensions, outermost first."""
        strides = [estimate(stride, [self.example]) for stride in as_shape(self.example.stride())]
        spread = iter(sorted((dim for dim, size in enumerate(self.shape) if size != 1), key=lambda dim: -strides[dim]))
        return [dim if size == 1 else next(spread) for dim, size in enumerate(self.shape)]

    def seal(self) -> None:
        """Makes this opaque, because what computed it is about to be erased."""
        self.call, self.args = AtenCall("", {}, self.example), {}


class Dataflow:
    """A view of the graph as it was when this was made. Nodes are read on demand."""

    def __init__(self, graph: Graph, known_ops: Container[str]) -> None:
        self.nodes, self.known_ops = list(graph.nodes), known_ops
        self.positions = {node: position for position, node in enumerate(self.nodes)}
        self.names = set(map(name_of, self.nodes))
        self.pinned: set[Value] = set()  # read by nodes that have been added since
        self._input_examples = [example_of(node) for node in graph.find_nodes(op="placeholder")]
        self._values: dict[tuple[Node, int], Value] = {}
        self._aliases: dict[StorageWeakRef, list[Node]] = collections.defaultdict(list)
        self._users: dict[StorageWeakRef, list[int]] = collections.defaultdict(list)
        self._held: dict[Node, set[StorageWeakRef]] = {}
        self._effects: dict[Node, Effects] = {}
        self._grad_modes: list[tuple[bool, int]] = []
        enabled, inference_depth = torch.is_grad_enabled(), 0
        for position, node in enumerate(self.nodes):
            for storage in storages_of(node):
                self._aliases[storage].append(node)
            given = self._given_to(node)
            for storage in given if node.op.startswith("call") else ():
                self._users[storage].append(position)
            self._held[node] = set(storages_of(node)) | (set() if shows_its_memory(node) else given)
            enabled = bool(node.args[0]) if name_of(node) == "_set_grad_enabled" else enabled
            inference_depth += {"_enter_inference_mode": 1, "_exit_inference_mode": -1}.get(name_of(node), 0)
            self._grad_modes.append((enabled, inference_depth))

    def result(self, node: Node) -> Value:
        return self.contents(node, self.positions[node] + 1)

    def contents(self, node: Node, before: int) -> Value:
        """What `node`'s tensor holds when the node at position `before` runs."""
        example = example_of(node)
        if not is_plain_tensor(example):
            raise Decline("it runs inside a function transform, or on a tensor subclass")
        writes = self._writes(example)
        if any(name_of(self.nodes[write]) in _RESHAPES_IN_PLACE for write in writes):
            raise Decline("a tensor's shape is changed in place")
        time = max([self.positions[node], *writes[: bisect.bisect_left(writes, before)]])
        if example_of(self.nodes[time]) is example:  # its maker, or an in-place op that returns it
            node = self.nodes[time]
        if (node, time) not in self._values:
            unreadable = None if node is self.nodes[time] else AtenCall("", {}, example)
            self._values[node, time] = Value(self, node, time, unreadable)
        return self._values[node, time]

    def next_write(self, value: Value) -> int | None:
        """The position of the node that overwrites `value`."""
        writes = self._writes(value.example)
        return next((write for write in writes if write > value.time), None)

    def written_by(self, node: Node) -> set[StorageWeakRef]:
        return self._effects_of(node).written

    def is_input(self, value: Value) -> bool:
        """Whether it lies in memory that the caller has."""
        return self._aliases[storage_of(value.example)][0].op in ("placeholder", "get_attr")

    def is_inference_tensor(self, value: Value) -> bool:
        """Whether it is an input that autograd refuses to save. Its example does not tell."""
        given = real_input(self._aliases[storage_of(value.example)][0])
        return given is not None and given.is_inference()

    def estimate(self, size: Size, *examples: torch.Tensor) -> int:
        """The value that `size` was traced with. Its symbols are the inputs', or those of the `examples`."""
        return estimate(size, itertools.chain(examples, self._input_examples))

    def grad_mode(self, time: int) -> tuple[bool, int]:
        return self._grad_modes[time]

    def can_move(self, value: Value, time: int) -> bool:
        """Whether autograd would treat `value`'s op the same at another position."""
        is_differentiated = any(source.example.requires_grad for source in value.inputs)
        return not is_differentiated or self.grad_mode(value.time) == self.grad_mode(time)

    def readers(self, value: Value) -> list[Value | None]:
        """The values computed from `value`, with None for any other use."""
        if value.node is None:
            return [value.next_step]
        holders = [value.node]
        if self.written_by(value.node):  # later nodes may still name the tensor by the node that made it
            aliases = self._aliases[storage_of(value.example)]
            holders = [x for x in aliases if example_of(x) is value.example and self.positions[x] <= value.time]
        nodes = dict.fromkeys(reader for holder in holders for reader in self._readers(holder))
        steps = [self._step_reading(value, node) for node in nodes if self.positions[node] > value.time]
        return [*steps, None] if value in self.pinned else steps

    def only_reader(self, value: Value) -> Value | None:
        readers = self.readers(value)
        return readers[0] if len(readers) == 1 else None

    def outside_reader(self, values: Collection[Value], results: Collection[Value]) -> Node | None:
        """The first node that can see `values`, apart from themselves and the `results` that they lead to."""
        inside = {value.maker for value in values} | {node for x in (*values, *results) for node in x.call.helpers}
        aliases = {alias for node in inside for storage in storages_of(node) for alias in self._aliases[storage]}
        readers = {reader for node in inside for reader in self._readers(node)}
        outside = (aliases | readers) - inside - {result.maker for result in results} - self.unused
        seeing = (node for node in outside if not self._is_unread_view(node))
        return min(seeing, key=self.positions.__getitem__, default=None)

    @functools.cached_property
    def unused(self) -> set[Node]:
        """The calls that have no effect, and whose tensors nothing needs."""
        unused: set[Node] = set()
        for node in reversed(self.nodes):
            is_torchs = is_torch_call(node) and not is_library_op(node)  # another library's op may log or count
            is_unneeded = all(user in unused for user in node.users if user in self.positions)
            if is_unneeded and is_torchs and storages_of(node) and not any(self._effects_of(node)):
                unused.add(node)
        return unused

    def _effects_of(self, node: Node) -> Effects:
        if node not in self._effects:
            observed = observed_effects(node) if node.op.startswith("call") else Effects(set())
            self._effects[node] = observed or Effects(self._given_to(node))
        return self._effects[node]

    def _given_to(self, node: Node) -> set[StorageWeakRef]:
        return {storage for source in node.all_input_nodes for storage in self._held.get(source, ())}

    def _writes(self, example: torch.Tensor) -> list[int]:
        storage = storage_of(example)
        return [user for user in self._users[storage] if storage in self.written_by(self.nodes[user])]

    def _step_reading(self, value: Value, node: Node) -> Value | None:
        steps = [self.result(node)] if is_plain_tensor(example_of(node)) else []
        while steps and value not in steps[0].inputs:
            steps = [*steps[1:], *(step for step in steps[0].inputs if step.node is None)]
        return steps[0] if steps else None

    def _readers(self, node: Node) -> list[Node]:
        return [user for user in self._users_of_elements(node) if not self._is_unread_view(user)]

    def _users_of_elements(self, node: Node) -> list[Node]:
        users = (user for user in node.users if user in self.positions and user not in self.unused)
        return [user for user in users if not self._ignores_elements(user, node)]

    def _is_unread_view(self, node: Node) -> bool:
        """As in `zeros_like(scores[..., :1])`."""
        level = {node}
        for _ in range(_MAX_UNREAD_VIEWS):
            if not all(map(self._is_view, level)):
                return False
            level = {user for view in level for user in self._users_of_elements(view)}
        return not level

    def _is_view(self, node: Node) -> bool:
        example = example_of(node)
        return (
            is_plain_tensor(example) and self._aliases[storage_of(example)][0] is not node and not self.written_by(node)
        )

    def _ignores_elements(self, user: Node, node: Node) -> bool:
        if name_of(user) in _SIZE_QUERIES or (user.target is getattr and user.args[1] == "shape"):
            return True
        if name_of(user) not in _TEMPLATES or not is_plain_tensor(example_of(user)):
            return False
        call = self.result(user).call
        return bool(call.op) and all(
            arg is not node for name, arg in call.args.items() if name != _TEMPLATES.get(call.op)
        )
