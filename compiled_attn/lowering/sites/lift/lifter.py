"""Follows the ops between the product and the softmax, and the index arithmetic beside them, to one expression."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection
from typing import Any

import torch

from compiled_attn.lowering.graph import views
from compiled_attn.lowering.graph.coordinates import Coordinates, Dim, axes_of, broadcast, index_of, whole
from compiled_attn.lowering.graph.dataflow import Value
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.read import PLAIN_PRODUCTS
from compiled_attn.lowering.graph.sizes import ONE, Size, as_number
from compiled_attn.lowering.sites.lift.operands import Operand, Operands
from compiled_attn.lowering.sites.lift.pointwise import POINTWISE
from compiled_attn.problem.validation import KINDS
from compiled_attn.torch_internals import compiler
from compiled_attn.variant.bounds import Bounds
from compiled_attn.variant.expression import BATCH, HEAD, HIDDEN, KEY, QUERY, SCORE, Expr, constant, is_choice, walk
from compiled_attn.variant.primitives import Kind

# How many ops to follow an operand back. Masks take a dozen; a residual stream would lead through the whole model.
MAX_DEPTH = 32
TOO_MANY_STEPS = "the scores are changed in too many steps"
# Each op can double the work: `x[1:] + x[:-1]` lifts `x` at two places, and a sum or a negation visits `x + x` twice.
_MAX_LIFTED, _MAX_TREE_SIZE = 2**11, 2**14
# A float16 sum is rebuilt with one level for each term, and code that reads a variant recurses into sums.
_MAX_TERMS = 128
_KEEPS_FILLS = ("add", "sub", "neg", "minimum", "maximum", "mask")


@dataclasses.dataclass
class Lifter:
    product: Value
    chain: Collection[Value]  # what is computed from the product, up to the softmax
    operands: Operands
    output: Value  # of the attention; the fused op runs in its place
    depth_left: int
    # If it is given, any further product of queries and keys gets an input of its own here, and is not loaded.
    other_products: dict[Expr, tuple[Value, Coordinates]] | None = None
    product_coordinates: Coordinates | None = None
    followed: set[Value] = dataclasses.field(default_factory=set)
    _lifted: dict[tuple[Value, Coordinates], Expr] = dataclasses.field(default_factory=dict)
    _rounded: set[Expr] = dataclasses.field(default_factory=set)  # eager narrows these floats, and the kernel does not
    _narrowed: dict[Expr, torch.dtype] = dataclasses.field(default_factory=dict)  # the results of such casts

    def lift(self, value: Value, coordinates: Coordinates) -> Expr:
        """The element of `value` at `coordinates`."""
        if (value, coordinates) not in self._lifted:
            step = self._follow if value in self.chain else self._follow_or_load
            try:
                self._lifted[value, coordinates] = step(value, coordinates)
            except Decline as reason:
                reason.obstacle = reason.obstacle or value.maker
                raise
        return self._lifted[value, coordinates]

    def lift_exactly(self, value: Value, coordinates: Coordinates) -> Expr:
        """For a comparison, where a different rounding could give a different answer."""
        lifted = self.lift(value, coordinates)
        inexact = (node.op not in ("constant", "load", "where") or node in self._rounded for node in floats_in(lifted))
        return self.operands.load(value, coordinates) if value not in self.chain and any(inexact) else lifted

    def can_compute_in(self, dtype: torch.dtype) -> bool:
        """A variant's floats are float32, unless the attention is in float64."""
        return dtype in KINDS and (dtype != torch.float64 or self.output.dtype == torch.float64)

    def narrow(self, lifted: Expr, dtype: torch.dtype) -> Expr:
        """Rounds constants as storing them in `dtype` does."""
        if is_choice(lifted):
            return lifted.args[0].where(*(self.narrow(choice, dtype) for choice in lifted.args[1:]))
        if lifted.is_constant() and lifted.kind is Kind.FLOAT:
            return constant(_round(lifted.value, dtype), Kind.FLOAT)
        return lifted

    def mark_masks(self, addend: Expr, dtype: torch.dtype | None = None) -> Expr:
        """Guesses which stored addends are masks. A wrong guess costs time, and changes no result.

        In a mask that was narrowed to `dtype`, a fill beyond its range becomes -inf.
        """
        dtype = self._narrowed.get(addend, dtype)
        if addend.op == "add":
            return self.mark_masks(addend.args[0], dtype) + self.mark_masks(addend.args[1], dtype)
        if dtype and addend.op == "where":
            addend = addend.args[0].where(addend.args[1], self.narrow(addend.args[2], dtype))
        operands = self.operands
        is_per_head = HEAD in addend.sources and BATCH in operands.axes
        is_candidate = reads_memory(addend) and KEY in addend.sources and not _is_mask(addend)
        is_marked = is_candidate and not (is_per_head or operands.needs_gradient(addend))
        marked = addend.apply("mask") if is_marked else addend
        if dtype and (is_marked or any(-math.inf < x.value < _least(dtype) for x in walk(addend) if x.is_fill())):
            return hidden_below_range(addend, marked, dtype)
        return marked

    def may_overflow(self, addend: Expr, dtype: torch.dtype) -> bool:
        """Whether it may hold a fill that is finite in the kernel, and infinite where eager stores it in `dtype`."""
        largest, args = torch.finfo(dtype).max, addend.args
        if addend.is_constant():
            return largest < abs(addend.value) < math.inf
        if addend.op == "load":
            operand = self.operands.tensors[addend.value]
            return isinstance(operand, Operand) and KEY in addend.sources and not _fits(operand.value.dtype, dtype)
        if addend.op == "where":
            is_hidden_there = args[2] is HIDDEN and any(x.is_constant(_least(dtype)) for x in walk(args[0]))
            return not is_hidden_there and any(self.may_overflow(arg, dtype) for arg in args[1:])
        if addend.op == "add" and dtype == torch.float16 and all(map(_is_mask, args)):
            return True
        keeps_fills = addend.op in _KEEPS_FILLS or (addend.op == "mul" and any(arg.is_constant() for arg in args))
        return keeps_fills and any(self.may_overflow(arg, dtype) for arg in args)

    def _follow_or_load(self, value: Value, coordinates: Coordinates) -> Expr:
        if self.depth_left > 0 and len(self._lifted) < _MAX_LIFTED:
            self.depth_left -= 1
            try:
                lifted = self._follow(value, coordinates)
                if value.node is None or _is_worth_computing(lifted, coordinates):
                    self.followed.add(value)
                    return lifted
            except Decline:
                pass
            finally:
                self.depth_left += 1
        return self.operands.load(value, coordinates)

    def _follow(self, value: Value, coordinates: Coordinates) -> Expr:
        if not self.can_compute_in(value.dtype):
            raise Decline(f"the scores pass through {value.dtype}")
        if not self._can_move(value):
            raise Decline("gradients are switched on or off halfway")
        if views.is_view(value):
            return self.lift(value.inputs[0], views.pull(value, coordinates, self.operands.integer))
        arguments = _Arguments(self, value, coordinates, KINDS[value.dtype], value.args)
        if value is self.product:
            return self._score(arguments)
        if self.other_products is not None and value.op in PLAIN_PRODUCTS and {QUERY, KEY} <= axes_of(coordinates):
            product = Expr("input", Kind.FLOAT, value=f"product{len(self.other_products)}")
            self.other_products[product] = value, coordinates
            return product
        if value.op == "index":
            return self._gather(value, coordinates)
        if value.op not in POINTWISE:
            raise Decline("an op is not pointwise")
        try:
            lifted = self.narrow(POINTWISE[value.op](arguments), value.dtype)
        except TypeError as error:
            raise Decline(f"{value.op} has no equivalent for these types") from error
        if _tree_size(lifted) > _MAX_TREE_SIZE:
            raise Decline(TOO_MANY_STEPS)
        if lifted.kind is Kind.INT and not lifted.bounds.within(_range_of(value.dtype)):
            lifted = self._overflowing(lifted, value.dtype)
        if any(source.dtype.is_floating_point and not _fits(source.dtype, value.dtype) for source in value.inputs):
            self._rounded.update(node for node in floats_in(lifted) if node.op == "load" or node.is_constant())
            if views.is_float_cast(value):
                self._narrowed[lifted] = value.dtype
        return lifted

    def _can_move(self, value: Value) -> bool:
        return value.flow.can_move(value, self.output.time)

    def _overflowing(self, lifted: Expr, dtype: torch.dtype) -> Expr:
        raise Decline("an integer may overflow")

    def _score(self, x: _Arguments) -> Expr:
        if self.product_coordinates not in (None, x.coordinates):
            raise Decline("each score is mixed with others")
        self.product_coordinates = x.coordinates
        if x.value.op != "baddbmm":
            return SCORE
        return SCORE * x["alpha"] if x.raw["beta"] == 0 else x.add(SCORE * x["alpha"], x["self"] * x["beta"])

    def _gather(self, value: Value, coordinates: Coordinates) -> Expr:
        table, indices = value.args["self"], value.args["indices"]
        if len(indices) != len(table.shape) or any(x is None or x.dtype != torch.int64 for x in indices):
            raise Decline("only some dimensions are indexed")
        dims = []
        for index, size in zip(indices, table.shape, strict=True):
            position = self.lift(index, broadcast(coordinates, index.shape))
            if reads_memory(position):
                raise Decline("an index is data")  # two dependent loads a score cost more than storing the result
            dims.append(self._indexed_by(position, size))
        return self.lift(table, tuple(dims))

    def _indexed_by(self, index: Expr, size: Size) -> Dim:
        return whole((index < 0).where(index + self.operands.integer(size), index), size)


@dataclasses.dataclass
class _Arguments:
    """See `pointwise.Arguments`."""

    lifter: Lifter
    value: Value
    coordinates: Coordinates
    kind: Kind
    raw: dict[str, Any]

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    def __getitem__(self, name: str) -> Expr:
        return self._as(name, self.kind, exactly=self.kind is Kind.BOOL)

    def stored(self, name: str) -> Expr:
        return self.lifter.narrow(self[name], self.value.dtype)

    def integer(self, name: str) -> Expr:
        return self._as(name, Kind.INT)

    def truth(self, name: str) -> Expr:
        return self._as(name, Kind.BOOL, exactly=True)

    def compared(self, first: str = "self", second: str = "other") -> tuple[Expr, Expr]:
        dtype = torch.result_type(*map(_like, (self.raw[first], self.raw[second])))
        is_converted = any(source.dtype != dtype for source in self.value.inputs)
        if self.kind is not Kind.BOOL or not self.lifter.can_compute_in(dtype):
            raise Decline(f"a comparison is made in {dtype}")
        left, right = (self.lifter.narrow(self._as(name, KINDS[dtype], True), dtype) for name in (first, second))
        integers = (x for x in (left, right) if x.kind is Kind.INT and x.op in ("constant", "scalar"))
        is_wrapped = any(not x.bounds.within(_range_of(dtype)) for x in integers)
        if is_wrapped or (
            dtype.itemsize < 4
            and (is_converted or any(x.op == "scalar" for x in left.sources | right.sources if x.kind is Kind.FLOAT))
        ):
            raise Decline(f"a comparison rounds to {dtype}")
        return left, right

    def reciprocal(self, name: str) -> Expr | None:
        divisor = self.raw[name]
        if isinstance(divisor, Value):
            lifted = self[name]
            divisor = lifted.value if lifted.is_constant() else 0
        return None if divisor == 0 else self.lifter.operands.number(as_number(ONE / divisor), Kind.FLOAT)

    def add(self, left: Expr, right: Expr) -> Expr:
        score, addend = (right, left) if SCORE in right.sources else (left, right)
        if SCORE not in score.sources or SCORE in addend.sources:
            return left + right
        addend = self.lifter.mark_masks(addend)
        if self.value.dtype != torch.float16:
            return score + addend
        # A float16 fill swallows every ordinary term, so the masks come last.
        terms = sorted((*_terms(score), *_terms(addend)), key=lambda term: SCORE not in term.sources and _is_mask(term))
        if len(terms) > _MAX_TERMS:
            raise Decline(TOO_MANY_STEPS)
        return functools.reduce(_add_half, terms)

    def index(self, dim: int) -> Expr:
        return index_of(self.coordinates[dim], self.lifter.operands.integer)

    def _as(self, name: str, kind: Kind, exactly: bool = False) -> Expr:
        if name not in self.raw:
            raise Decline(f"{self.value.op} is not pointwise")
        arg = self.raw[name]
        if not isinstance(arg, Value):
            return self.lifter.operands.number(arg, kind)
        lift = self.lifter.lift_exactly if exactly else self.lifter.lift
        return lift(arg, broadcast(self.coordinates, arg.shape)).to(kind)


def _is_worth_computing(lifted: Expr, coordinates: Coordinates) -> bool:
    """A matrix is not stored. A vector is, unless index arithmetic gives it, which may reveal a band."""
    if {QUERY, KEY} <= axes_of(coordinates) or lifted.is_constant():
        return True
    return lifted.kind is not Kind.FLOAT and not reads_memory(lifted)


def _tree_size(root: Expr) -> int:
    """Counts a node once for each path to it."""
    sizes: dict[Expr, int] = {}
    for node in walk(root):
        sizes[node] = 1 + sum(sizes[arg] for arg in node.args)
    return sizes[root]


def reads_memory(lifted: Expr) -> bool:
    return any(source.op == "load" for source in lifted.sources)


def _is_mask(term: Expr) -> bool:
    return any(node.op == "mask" or node.is_fill() for node in walk(term))


def hidden_below_range(addend: Expr, marked: Expr, dtype: torch.dtype) -> Expr:
    """`marked`, but -inf where narrowing `addend` to `dtype` gives that."""
    return (addend < _least(dtype)).where(HIDDEN, marked)


def sunk_below_range(addend: Expr, score: Expr, dtype: torch.dtype) -> Expr:
    """The same for `score`, spelled as arithmetic, so that a bias does not come to need a tile map."""
    return score - (addend < _least(dtype)).where(math.inf, 0.0)


def _least(dtype: torch.dtype) -> float:
    """Whatever is below it rounds to -inf."""
    return torch.finfo(dtype).min * (1 + torch.finfo(dtype).eps / 4)


def _terms(total: Expr) -> list[Expr]:
    return [term for arg in total.args for term in _terms(arg)] if total.op in ("add", "add_half") else [total]


def _add_half(total: Expr, term: Expr) -> Expr:
    return total + term if SCORE in term.sources else total.apply("add_half", term)


def floats_in(lifted: Expr) -> list[Expr]:
    return [node for node in walk(lifted) if node.kind is Kind.FLOAT]


def _fits(narrow: torch.dtype, wide: torch.dtype) -> bool:
    return not wide.is_floating_point or torch.promote_types(narrow, wide) == wide


def _range_of(dtype: torch.dtype) -> Bounds:
    return Bounds(torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _like(arg: Any) -> Any:
    """Something that promotes as `arg` does."""
    if isinstance(arg, Value):
        return torch.empty((0,) * len(arg.shape), dtype=arg.dtype, device="meta")
    return arg if isinstance(arg, int | float) else 0 if arg.is_integer else 0.0


def _round(number: float, dtype: torch.dtype) -> float:
    with compiler.unset_fake_temporarily():
        return torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()
