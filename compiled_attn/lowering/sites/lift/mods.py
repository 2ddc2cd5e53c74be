"""Lifts FlexAttention's `score_mod` and `mask_mod`, which are graphs on single numbers, into expressions."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from compiled_attn.lowering.graph.coordinates import Coordinates, index_of, whole
from compiled_attn.lowering.graph.dataflow import Dataflow, Value
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.read import call_target, example_of, is_plain_tensor, is_torch_call, leaving_no_trace
from compiled_attn.lowering.graph.sizes import ONE, same
from compiled_attn.lowering.sites.lift.lifter import MAX_DEPTH, TOO_MANY_STEPS, Lifter, floats_in, reads_memory
from compiled_attn.problem.indices import is_inside
from compiled_attn.problem.records import statistic_dtype
from compiled_attn.torch_internals import eager
from compiled_attn.variant.expression import KEY, QUERY, SCORE, Expr

_POINTWISE_ONLY = "write it with arithmetic, comparisons, `where` and look-ups in tensors"
_MOST_NODES = 16 * MAX_DEPTH
_EXACT_OPS = {"constant", "scalar", "load", "to_float", "where", "add", "sub", "neg", "abs", "minimum", "maximum"}


def lift_mod(
    call: Node, function: Node, scores: Sequence[Expr], captured: Sequence[Any], outer: Lifter, is_masked: bool = False
) -> Expr:
    """What `function` gives for `scores`, which are one or none, at each position of the `outer` lifter's axes."""
    flow, operands = outer.output.flow, outer.operands
    graph = getattr(call.graph.owning_module, str(function.target)).graph
    if len(graph.nodes) > _MOST_NODES:
        raise Decline(TOO_MANY_STEPS)
    positions = [index_of(whole(axis, size), operands.integer) for axis, size in operands.axes.items()]
    dtypes = [statistic_dtype(outer.output.dtype)] * len(scores) + [torch.int64] * len(positions)
    examples = map_arg(tuple(captured), example_of)
    copy = _with_true_types(graph, dtypes, examples, outer.output.example)
    inner = Dataflow(copy, flow.known_ops)
    if "_set_grad_enabled" in inner.names:
        raise Decline("gradients are switched on or off halfway")
    held = [
        flow.contents(arg, flow.positions[call]) if isinstance(example, torch.Tensor) else None
        for arg, example in zip(captured, examples, strict=True)
    ]
    given = dict(zip(copy.find_nodes(op="placeholder"), (*scores, *positions, *held), strict=True))
    lifter = _ModLifter(outer.product, (), operands, outer.output, MAX_DEPTH, given=given, is_masked=is_masked)
    (result,) = copy.output_node().all_input_nodes
    return lifter.lift(inner.contents(result, len(inner.nodes)), ())


def _with_true_types(graph: Graph, dtypes: Sequence[torch.dtype], captured: Sequence[Any], like: Any) -> Graph:
    """A copy with eager's examples. The function is traced in the queries' dtype and int32, and run in wider ones."""
    copy, fake_mode = Graph(), like.fake_mode
    copies: dict[Node, Node] = {}
    with leaving_no_trace(fake_mode), torch.no_grad(), eager.without_autocast():
        inputs = iter([*(torch.empty((), dtype=dtype, device=like.device) for dtype in dtypes), *captured])
        for node in graph.nodes:
            if node.target is operator.getitem and isinstance(example_of(node), torch.Tensor):
                copies[node] = _look_up(copy, node, *map_arg(node.args, copies.__getitem__))
                continue
            copies[node] = new = copy.node_copy(node, copies.__getitem__)
            if node.op == "placeholder":
                new.meta["example_value"] = next(inputs)
            elif isinstance(example_of(node), torch.Tensor) and is_torch_call(node):
                _run(new)
    return copy


def _look_up(graph: Graph, origin: Node, table: Any, index: Any) -> Node:
    """Python's indexing would read a tensor of one element as a number, so those go to ATen's `index`."""

    def add(target: Any, *args: Any) -> Node:
        node = graph.call_function(target, args)
        node.meta = dict(origin.meta)
        return _run(node)

    def is_position(entry: Any) -> bool:
        return isinstance(entry, Node) and is_plain_tensor(example_of(entry))

    entries = index if isinstance(index, tuple) else (index,)
    if not any(map(is_position, entries)) or any(entry is None or entry is Ellipsis for entry in entries):
        return add(operator.getitem, table, index)
    rows = add(operator.getitem, table, tuple(slice(None) if is_position(x) else x for x in entries))
    indices = [x if is_position(x) else None for x in entries if is_position(x) or isinstance(x, slice)]
    return add(torch.ops.aten.index.Tensor, rows, indices)


def _run(node: Node) -> Node:
    try:
        node.meta["example_value"] = call_target(node, *map_arg((node.args, node.kwargs), example_of))
    except Exception as error:
        raise Decline("an op of the function cannot be followed", _POINTWISE_ONLY, node) from error
    return node


def _rounds_as_in_torch(node: Expr) -> bool:
    """A product by a fraction may stand for a division, and a kernel may fuse it with the next sum."""
    if node.op == "mul":
        return all(float(factor.value).is_integer() for factor in node.args if factor.is_constant())
    return node.op in _EXACT_OPS


@dataclasses.dataclass
class _ModLifter(Lifter):
    """It stores nothing: whatever it cannot compute in the kernel stays with FlexAttention."""

    given: Mapping[Node, Expr | Value | None] = dataclasses.field(default_factory=dict)
    is_masked: bool = False

    def lift_exactly(self, value: Value, coordinates: Coordinates) -> Expr:
        lifted = self.lift(value, coordinates)
        if SCORE not in lifted.sources and not all(map(_rounds_as_in_torch, floats_in(lifted))):
            raise Decline("a comparison depends on how floats are rounded", "compare integers", value.maker)
        return lifted

    def _follow_or_load(self, value: Value, coordinates: Coordinates) -> Expr:
        if (source := self.given.get(value.maker)) is not None:
            return source if isinstance(source, Expr) else self._read(source, coordinates)
        try:
            return self._follow(value, coordinates)
        except Decline as reason:
            reason.advice = reason.advice or _POINTWISE_ONLY
            raise

    def _can_move(self, value: Value) -> bool:
        return True

    def _overflowing(self, lifted: Expr, dtype: torch.dtype) -> Expr:
        least = torch.iinfo(dtype).min
        return (lifted - least) % 2 ** torch.iinfo(dtype).bits + least

    def _gather(self, value: Value, coordinates: Coordinates) -> Expr:
        table, indices = value.args["self"], value.args["indices"]
        if any(x is not None and (x.shape or x.dtype not in (torch.int32, torch.int64)) for x in indices):
            raise Decline("a tensor is indexed by more than a number")
        remaining, dims = iter(coordinates), []
        for index, size in zip([*indices, *[None] * len(table.shape)], table.shape, strict=False):
            position = None if index is None else self.lift(index, ())
            if position is not None and size == 1 and position in self.operands.axes:
                raise Decline("a tensor is shorter than the axis that indexes it", "expand it")
            dims.append(next(remaining) if position is None else self._indexed_by(position, size))
        return self.lift(table, tuple(dims))

    def _read(self, tensor: Value, coordinates: Coordinates) -> Expr:
        """A part of it that has the scores' own axes is read in tiles, and anything else is gathered."""
        axes, indices = self.operands.axes, tuple(index_of(dim, self.operands.integer) for dim in coordinates)
        varying = [index for index in indices if not index.is_constant()]
        if len(set(varying)) < len(varying) or not all(index in axes for index in varying):
            self._check_gather(tensor, indices)
            return self.operands.gather(tensor, indices)
        window = tuple((0, axes[index]) if index in axes else (index.value, ONE) for index in indices)
        if any(
            (size - start - length).is_negative or start < 0
            for (start, length), size in zip(window, tensor.shape, strict=True)
        ):
            raise Decline("a tensor is shorter than the axis that indexes it")
        is_whole = all(same(length, size) for (_, length), size in zip(window, tensor.shape, strict=True))
        dims = tuple(whole(index, length) for index, (_, length) in zip(indices, window, strict=True))
        return self.operands.load(tensor, dims, None if is_whole else window)

    def _check_gather(self, table: Value, indices: Sequence[Expr]) -> None:
        if table.example.requires_grad and torch.are_deterministic_algorithms_enabled():
            raise Decline("a table's gradient would be added up in any order")

        def traced(sizes: Any) -> list[int]:
            return [table.flow.estimate(size, self.output.example, table.example) for size in sizes]

        shape, ints = traced(self.operands.axes.values()), traced(self.operands.ints)
        for index, size in zip(indices, traced(table.shape), strict=True):
            # FlexAttention reads past a table for a hidden key and gets away with it, where our kernels would raise.
            is_hazard = self.is_masked and {QUERY, KEY} <= index.sources and not reads_memory(index)
            if is_hazard and not is_inside(index, size, shape, ints):
                raise Decline("an index may be outside its table where the mask hides the key", "clamp that index")
