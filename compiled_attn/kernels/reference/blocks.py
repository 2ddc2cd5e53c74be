"""Cuts the scores into blocks of bounded size, and evaluates a variant on one of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiled_attn.problem import tile_map
from compiled_attn.problem.layout import RANK, ceil_div, padded_shape
from compiled_attn.problem.records import Scores
from compiled_attn.variant.expression import AXES, KEY, QUERY, ZERO, Expr, is_direct, scalar
from compiled_attn.variant.primitives import Kind
from compiled_attn.variant.spelling import evaluate

_QUERIES = 128
# Scores per block: on a CPU about a cache's worth, elsewhere enough to outweigh the launches.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**21, 2**25


class Block(NamedTuple):
    """Index ranges, which also index a tensor of the scores' padded shape."""

    outer: slice
    batch: slice
    heads: slice
    queries: slice
    keys: slice

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(span.stop - span.start for span in self)

    @property
    def rows(self) -> tuple[slice, ...]:
        return self[:-1]

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """This block of a tensor that broadcasts to the scores."""
        return tensor[tuple(span if size != 1 else slice(None) for span, size in zip(self, tensor.shape, strict=True))]

    def positions(self, axis: Expr, device: torch.device) -> torch.Tensor:
        span = self[AXES.index(axis)]
        return torch.arange(span.start, span.stop, device=device).view([-1 if a is axis else 1 for a in AXES])


def padded(tensor: torch.Tensor, rank: int = RANK) -> torch.Tensor:
    return tensor[(None,) * (rank - tensor.ndim)]


def scores_per_block(device: torch.device) -> int:
    return _CPU_BLOCK if device.type == "cpu" else _ACCELERATOR_BLOCK


def split_scores(shape: tuple[int, ...], group_size: int, device: torch.device, step: int = 16) -> Iterator[Block]:
    """Blocks of whole rows and whole groups of heads. Each starts at a multiple of `step` queries."""
    *sizes, keys = padded_shape(shape)
    if 0 in sizes:
        return
    rows = scores_per_block(device) // max(keys, 1)
    queries = min(max(rows // group_size // step, 1) * step, _QUERIES)
    steps = [queries]
    for size, unit in zip(reversed(sizes[:3]), (group_size, 1, 1), strict=True):
        taken = math.prod(map(min, steps, sizes[-len(steps) :]))
        steps.insert(0, min(max(rows // taken // unit, 1) * unit, size))
    spans = [
        [slice(start, min(start + stride, size)) for start in range(0, size, stride)]
        for size, stride in zip(sizes, steps, strict=True)
    ]
    for outer, batch, heads, rows_span in itertools.product(*spans):
        yield Block(outer, batch, heads, rows_span, slice(0, keys))


def trim_keys(block: Block, scores: Scores, states: Tensor | None) -> tuple[Block, list[slice]]:
    """`block` without its hidden keys at either end, and the spans of its keys that the band or a mask touches."""
    (low, high), first, last = scores.band, block.queries.start, block.queries.stop - 1
    start, stop = max(first + low, 0), min(last + high + 1, block.keys.stop)
    clear_start, clear_stop = last + low, first + high + 1
    if states is not None:
        clear_start = clear_stop = stop
        if states.is_cpu and start < stop:  # elsewhere, reading the map would stall the host
            start, stop, clear_start, clear_stop = _read_tile_map(block, states)
    stop = max(stop, start)
    clear_start = min(max(clear_start, start), stop)
    clear_stop = min(max(clear_stop, clear_start), stop)
    edges = [(start, stop)] if clear_start == clear_stop else [(start, clear_start), (clear_stop, stop)]
    return block._replace(keys=slice(start, stop)), [slice(*edge) for edge in edges if edge[0] < edge[1]]


def _read_tile_map(block: Block, states: torch.Tensor) -> tuple[int, ...]:
    """The ends of the keys that are not hidden, and of the longest run of clear ones."""
    rows = slice(block.queries.start // tile_map.BLOCK, ceil_div(block.queries.stop, tile_map.BLOCK))
    states = block._replace(queries=rows, keys=slice(None)).of(states).flatten(0, -2)
    highest, lowest = states.amax(0).tolist(), states.amin(0).tolist()
    visible = [column for column, state in enumerate(highest) if state != tile_map.HIDDEN] or [-1]
    runs = itertools.groupby(range(len(highest)), lambda column: highest[column] == lowest[column] == tile_map.CLEAR)
    clear = max((list(run) for is_clear, run in runs if is_clear), key=len, default=[-1])
    ends = visible[0], visible[-1] + 1, clear[0], clear[-1] + 1
    return tuple(min(max(end, 0) * tile_map.BLOCK, block.keys.stop) for end in ends)


def operand_view(tensor: torch.Tensor, node: Expr, block: Block) -> torch.Tensor:
    """The part of `tensor` that a direct load reads in `block`, as a view that broadcasts to the block."""
    part = tensor[tuple(0 if index is ZERO else block[AXES.index(index)] for index in node.args)]
    axes = [index for index in node.args if index is not ZERO]
    ordered = part.permute([axes.index(axis) for axis in AXES if axis in axes])
    return ordered[tuple(slice(None) if axis in axes else None for axis in AXES)]


def _clamped(indices: Sequence[torch.Tensor], tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(index.clamp(0, size - 1) for index, size in zip(indices, tensor.shape, strict=True))


class Evaluator:
    """Evaluates a variant's expressions on blocks."""

    def __init__(self, scores: Scores, tensors: Sequence[Any], dtype: torch.dtype, device: torch.device) -> None:
        self.scores, self.tensors, self.dtype, self.device = scores, tensors, dtype, device
        self.has_band = bool(scores.variant.limits)
        zero = torch.zeros((), dtype=torch.int64, device=device)  # TensorRT cannot fill with a dynamic size
        self.scalars = {scalar(slot, Kind.INT): zero + value for slot, value in enumerate(scores.ints)}
        for slot, number in enumerate(scores.floats):
            self.scalars[scalar(slot, Kind.FLOAT)] = torch.full((), number, dtype=dtype, device=device)

    def __call__(self, root: Expr, block: Block, inputs: dict[Expr, torch.Tensor]) -> torch.Tensor:
        def read(node: Expr, indices: list[torch.Tensor]) -> torch.Tensor:
            tensor = self.tensors[node.value]
            if is_direct(node):
                return operand_view(tensor, node, block)
            return tensor[_clamped(indices, tensor)]

        positions = {axis: block.positions(axis, self.device) for axis in AXES if axis in root.sources}
        return evaluate(root, self.scalars | positions | inputs, read, self.dtype, self.device)

    def add_to(self, sums: torch.Tensor, node: Expr, block: Block, grad: torch.Tensor) -> None:
        """Adds each score's `grad` to the element that the load `node` reads for it."""
        if is_direct(node):
            target = operand_view(sums, node, block)
            target += grad.sum_to_size(target.shape)
        else:
            indices = torch.broadcast_tensors(*(padded(self(index, block, {})) for index in node.args))
            sums.index_put_(_clamped(indices, sums), grad.sum_to_size(indices[0].shape), accumulate=True)

    def outside_band(self, block: Block) -> torch.Tensor:
        low, high = self.scores.band
        distance = block.positions(KEY, self.device) - block.positions(QUERY, self.device)
        return (distance < low) | (distance > high)
