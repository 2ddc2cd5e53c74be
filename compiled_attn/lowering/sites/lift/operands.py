"""The tensors and numbers that a variant reads, collected while it is lifted."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

import sympy
import torch

from compiled_attn.lowering.graph.coordinates import (
    Arrangement,
    Coordinates,
    arrange,
    axes_of,
    broadcast_sizes,
    index_of,
)
from compiled_attn.lowering.graph.dataflow import Value
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.sizes import ONE, Number, Shape, Size, as_number
from compiled_attn.problem.validation import KINDS
from compiled_attn.variant.expression import (
    BATCH,
    HEAD,
    KEY,
    QUERY,
    ZERO,
    Expr,
    constant,
    load,
    scalar,
    transform,
    walk,
    with_args,
)
from compiled_attn.variant.primitives import Kind

_Item = TypeVar("_Item")
# A table with fewer entries is small, however short the sequences are.
_LARGE_TABLE = 2**20

Window = tuple[tuple[int, Size], ...]  # a start and a length for each dimension


class Operand(NamedTuple):
    """A tensor of the graph, and the views to take of it first."""

    value: Value
    arrangement: Arrangement | None = None
    is_packed: bool = False  # copied, so that neighbouring keys are adjacent
    window: Window | None = None  # which is taken before the arrangement
    indices: tuple[Expr, ...] = ()  # of a table that needs a gradient, and so a slot for each way of reading it

    @property
    def shape(self) -> Shape:
        return self.value.shape if self.window is None else tuple(length for _, length in self.window)


class BlockLists(NamedTuple):
    """Those of a FlexAttention `BlockMask`. They stand for a tensor with a tile map's state for each block."""

    lists: tuple[Value, ...]  # the counts and the indices of the partial blocks, and perhaps those of the full ones
    block: tuple[Size, Size]
    shape: Shape
    has_mask: bool  # without a `mask_mod`, a partial block is as good as a full one


class Operands:
    """Hands out slots freely, since lifting backtracks. `compact` then keeps those that are used."""

    def __init__(self, axes: Mapping[Expr, Size], device: torch.device, fixed_symbols: set[sympy.Symbol]) -> None:
        self.axes, self.device, self.fixed_symbols = axes, device, fixed_symbols
        self.tensors: list[Operand | BlockLists | sympy.Expr] = []  # an expression stands for a 0-d tensor
        self.ints: list[sympy.Expr] = []
        self.floats: list[sympy.Expr] = []

    def integer(self, size: Size) -> Expr:
        return self.number(as_number(size), Kind.INT)

    def number(self, number: Number, kind: Kind) -> Expr:
        if not isinstance(number, sympy.Expr):
            return constant(number, kind)
        if number.is_integer:
            return scalar(_slot(self.ints, number), Kind.INT).to(kind)
        # torch specialises a graph on each float argument, so one that follows a length must travel as a tensor.
        if all(symbol in self.fixed_symbols or symbol.name.startswith("zf") for symbol in number.free_symbols):
            return scalar(_slot(self.floats, number), Kind.FLOAT).to(kind)
        return load(_slot(self.tensors, number), Kind.FLOAT, ()).to(kind)

    def split_factor(self, node: Expr) -> tuple[Expr, Number] | None:
        """What is multiplied, and by which `number`, if `node` is such a product."""
        factor = next((arg for arg in node.args if arg.op in ("constant", "scalar")), None)
        if node.op != "mul" or factor is None:
            return None
        return node.args[node.args[0] is factor], factor.value if factor.is_constant() else self.floats[factor.value]

    def load(self, value: Value, coordinates: Coordinates, window: Window | None = None) -> Expr:
        self._check_readable(value)
        axes = broadcast_sizes(coordinates, self.axes)
        try:
            arrangement = arrange(coordinates, axes)
        except Decline:
            if value.example.requires_grad:
                raise
            arrangement = None
        # Filling a gap copies the tensor, which only a gradient is worth: it needs a dimension per axis.
        if arrangement and (value.example.requires_grad or arrangement.with_gaps == arrangement.filled):
            operand = Operand(value, arrangement, self._is_worth_packing(value, coordinates), window)
            indices = [ZERO if size == 1 else axis for axis, size in axes.items()]
        else:
            operand, indices = Operand(value, window=window), [index_of(dim, self.integer) for dim in coordinates]
        return load(_slot(self.tensors, operand), KINDS[value.dtype], indices)

    def gather(self, value: Value, indices: tuple[Expr, ...]) -> Expr:
        """Its gradient is added up atomically."""
        self._check_readable(value)
        operand = Operand(value, indices=indices if value.example.requires_grad else ())
        return load(_slot(self.tensors, operand), KINDS[value.dtype], indices)

    def block_state(self, blocks: BlockLists) -> Expr:
        batch, heads = (ZERO if size == 1 else axis for axis, size in zip((BATCH, HEAD), blocks.shape, strict=False))
        rows, columns = (axis // self.integer(size) for axis, size in zip((QUERY, KEY), blocks.block, strict=True))
        return load(_slot(self.tensors, blocks), Kind.INT, (batch, heads, rows, columns))

    def needs_gradient(self, expression: Expr) -> bool:
        loaded = (self.tensors[node.value] for node in expression.sources if node.op == "load")
        return any(isinstance(operand, Operand) and operand.value.example.requires_grad for operand in loaded)

    def is_dense(self, slot: int, loads: Iterable[Expr]) -> bool:
        """Whether a tensor stores an element for each pair of a query and a key, unlike padding or a table."""
        if not isinstance(operand := self.tensors[slot], Operand):
            return False
        value, arrangement, *_ = operand

        def count(sizes: Iterable[Size]) -> int:
            return value.flow.estimate(math.prod(sizes, start=ONE), value.example)

        pairs, strides = count([self.axes[QUERY], self.axes[KEY]]), map(as_number, value.example.stride())
        stored = count(size for size, stride in zip(value.shape, strides, strict=True) if stride != 0)
        for node in (node for node in loads if node.value == slot):
            dims = zip(node.args, arrangement.merged if arrangement else value.shape, strict=True)
            varying = [(axes, size) for index, size in dims if (axes := index.sources & {QUERY, KEY})]
            is_matrix = {frozenset([QUERY]), frozenset([KEY])} <= {frozenset(axes) for axes, _ in varying}
            if min(stored, count(size for _, size in varying)) >= (pairs if is_matrix else max(pairs, _LARGE_TABLE)):
                return True
        return False

    def compact(self, root: Expr) -> Expr:
        """Drops the operands that `root` does not read, and returns it with the slots that the rest now have."""
        slots: dict[Expr, int] = {}
        for pool, op, kinds in (
            (self.tensors, "load", tuple(Kind)),
            (self.ints, "scalar", (Kind.INT,)),
            (self.floats, "scalar", (Kind.FLOAT,)),
        ):
            used: list[int] = []
            slots |= {node: _slot(used, node.value) for node in walk(root) if node.op == op and node.kind in kinds}
            pool[:] = [pool[slot] for slot in used]

        def renumber(node: Expr, args: list[Expr]) -> Expr:
            return Expr(node.op, node.kind, tuple(args), slots[node]) if node in slots else with_args(node, args)

        return transform(root, renumber)

    def _check_readable(self, value: Value) -> None:
        if value.node is None or value.dtype not in KINDS or (value.example.device != self.device and value.shape):
            raise Decline("an operand cannot be read by the kernel")

    def _is_worth_packing(self, value: Value, coordinates: Coordinates) -> bool:
        *_, query, key = self.axes
        strides = [as_number(stride) for stride in value.example.stride()]
        is_adjacent = any(dim and dim[-1].source is key and s == 1 for dim, s in zip(coordinates, strides, strict=True))
        return {query, key} <= axes_of(coordinates) and not is_adjacent and 0 not in strides


def _slot(pool: list[_Item], item: _Item) -> int:
    if item not in pool:
        pool.append(item)
    return pool.index(item)
