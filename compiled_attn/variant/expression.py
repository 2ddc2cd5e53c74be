"""Typed scalar expressions over a score, its position, run-time scalars and tensor loads."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, ClassVar, TypeAlias

from compiled_attn.variant import bounds
from compiled_attn.variant.primitives import FILL, PRIMITIVES, Kind

Operand: TypeAlias = "Expr | bool | int | float"

_PYTHON_TYPES: dict[Kind, type] = {Kind.BOOL: bool, Kind.INT: int, Kind.FLOAT: float}


class Expr:
    """One node of an expression graph. Equal nodes are the same object, so `is` compares whole graphs.

    `op` names a primitive, or one of four sources, for which `value` says which: a "constant" (its value), an "input"
    (its name), a run-time "scalar" (its slot), or a "load" (the tensor's slot; `args` holds an index per dimension).
    Only `intervals.py` makes "least" and "most".
    """

    __slots__ = ("__weakref__", "args", "bounds", "kind", "op", "sources", "value")
    op: str
    kind: Kind
    args: tuple[Expr, ...]
    value: Any
    bounds: bounds.Bounds
    sources: frozenset[Expr]  # the inputs, scalars and loads that this depends on

    _interned: ClassVar[weakref.WeakValueDictionary[tuple[Any, ...], Expr]] = weakref.WeakValueDictionary()
    _lock = threading.Lock()

    def __new__(cls, op: str, kind: Kind, args: tuple[Expr, ...] = (), value: Any = None) -> Expr:
        key = (op, kind, args, repr(value))
        with cls._lock:
            if (node := cls._interned.get(key)) is None:
                node = cls._interned[key] = super().__new__(cls)
                node.op, node.kind, node.args, node.value = op, kind, args, value
                own = [node] if op in ("input", "scalar", "load") else []
                node.sources = frozenset(own).union(*(arg.sources for arg in args))
                node.bounds = _bounds_of(node)
        return node

    def __repr__(self) -> str:
        args = ", ".join(map(repr, self.args))
        if self.op == "load":
            return f"tensor{self.value}[{args}]"
        if self.op == "scalar":
            return f"{self.kind.value}{self.value}"
        return f"{self.op}({args})" if self.args else str(self.value)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value before a kernel runs; use `where`")

    def is_constant(self, value: float | None = None) -> bool:
        return self.op == "constant" and (value is None or self.value == value)

    def is_fill(self) -> bool:
        return self.op == "constant" and self.kind is Kind.FLOAT and self.value <= FILL

    def apply(self, op: str, *others: Operand) -> Expr:
        return apply(op, self, *(as_expr(other, self.kind) for other in others))

    def where(self, if_true: Operand, if_false: Operand) -> Expr:
        kind = next((branch.kind for branch in (if_true, if_false) if isinstance(branch, Expr)), Kind.FLOAT)
        return apply("where", self, as_expr(if_true, kind), as_expr(if_false, kind))

    def to(self, kind: Kind) -> Expr:
        if kind is self.kind:
            return self
        if self.kind is Kind.BOOL:
            return self.where(constant(1, kind), constant(0, kind))
        if kind is Kind.INT:
            raise TypeError("a float cannot be converted to an int")
        return ~self.apply("eq", 0) if kind is Kind.BOOL else self.apply("to_float")

    def __add__(self, other: Operand) -> Expr:
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> Expr:
        return self.apply("sub", other)

    def __rsub__(self, other: Operand) -> Expr:
        return as_expr(other, self.kind) - self

    def __mul__(self, other: Operand) -> Expr:
        return self.apply("mul", other)

    def __truediv__(self, other: Operand) -> Expr:
        return self.apply("div", other)

    def __floordiv__(self, other: Operand) -> Expr:
        return self.apply("floordiv", other)

    def __mod__(self, other: Operand) -> Expr:
        return self.apply("mod", other)

    def __neg__(self) -> Expr:
        return self.apply("neg")

    def __lt__(self, other: Operand) -> Expr:
        return self.apply("lt", other)

    def __le__(self, other: Operand) -> Expr:
        return self.apply("le", other)

    def __gt__(self, other: Operand) -> Expr:
        return as_expr(other, self.kind) < self

    def __ge__(self, other: Operand) -> Expr:
        return as_expr(other, self.kind) <= self

    def __and__(self, other: Operand) -> Expr:
        return self.apply("and", other)

    def __or__(self, other: Operand) -> Expr:
        return self.apply("or", other)

    def __invert__(self) -> Expr:
        return self.apply("not")


def _bounds_of(node: Expr) -> bounds.Bounds:
    if node.kind is not Kind.INT:
        return bounds.INT64
    if node.op == "constant":
        return bounds.Bounds(node.value, node.value)
    if node.op in ("input", "scalar"):
        return bounds.INDEX if node.op == "input" else bounds.SCALAR
    return bounds.infer_bounds(node.op, [arg.bounds for arg in node.args])


def constant(value: float, kind: Kind) -> Expr:
    return Expr("constant", kind, value=_PYTHON_TYPES[kind](value))


def scalar(slot: int, kind: Kind) -> Expr:
    return Expr("scalar", kind, value=slot)


def load(slot: int, kind: Kind, indices: Iterable[Expr]) -> Expr:
    return Expr("load", kind, tuple(indices), slot)


def as_expr(operand: Operand, kind: Kind) -> Expr:
    return operand if isinstance(operand, Expr) else constant(operand, kind)


SCORE = Expr("input", Kind.FLOAT, value="score")  # scale * q·k
GRAD = Expr("input", Kind.FLOAT, value="grad")  # in a derivative, the gradient of the variant's result
AXES = OUTER, BATCH, HEAD, QUERY, KEY = tuple(
    Expr("input", Kind.INT, value=name) for name in ("outer", "batch", "head", "i", "j")
)
ZERO = constant(0, Kind.INT)
TRUE = constant(True, Kind.BOOL)
HIDDEN = constant(float("-inf"), Kind.FLOAT)


@functools.lru_cache(maxsize=1024)  # transformers builds the same mask anew for each token
def apply(op: str, *args: Expr) -> Expr:
    """A primitive's result, in canonical form."""
    primitive = PRIMITIVES[op]
    kinds = tuple(arg.kind for arg in args)
    if kinds not in primitive.types:
        raise TypeError(f"{op} does not take ({', '.join(kind.value for kind in kinds)})")
    kind = primitive.types[kinds]
    if primitive.fold and all(arg.is_constant() for arg in args):
        folded = constant(primitive.fold(*(arg.value for arg in args)), kind)
        if folded.bounds.within(bounds.INT64):
            return folded
    simpler = _simplify(op, *args)
    return Expr(op, kind, args) if simpler is None else simpler


def _simplify(op: str, a: Expr, *others: Expr) -> Expr | None:
    """Drops identities, and gives masks one shape: `where(keep, value, fill)`, with `keep` a conjunction."""
    b = others[0] if others else a
    if op in ("add", "sub", "add_half") and b.is_constant(0):
        return a
    if op in ("mul", "div", "floordiv") and b.is_constant(1):
        return a
    if (op in ("add", "add_half") and a.is_constant(0)) or (op == "mul" and a.is_constant(1)):
        return b
    if op in ("and", "or") and (a.is_constant() or b.is_constant()):
        known, other = (a, b) if a.is_constant() else (b, a)
        return other if known.value == (op == "and") else known
    # A run-time integer's bounds only choose the width of its arithmetic. A call may widen that, and no more.
    if op in ("lt", "le") and a.kind is Kind.INT and not any(x.op == "scalar" for x in a.sources | b.sources):
        holds = PRIMITIVES[op].fold
        assert holds is not None
        if (always := holds(a.bounds.high, b.bounds.low)) == holds(a.bounds.low, b.bounds.high):
            return constant(always, Kind.BOOL)
    if op == "not":
        return _negation(a)
    if PRIMITIVES[op].fold and len(varying := [arg for arg in (a, *others) if not arg.is_constant()]) == 1:
        choice = varying[0]
        if is_choice(choice):  # so that `(1 - keep) * fill` and `tril(ones) == 0` show as the masks they are
            outcomes = ([outcome if arg is choice else arg for arg in (a, *others)] for outcome in choice.args[1:])
            return choice.args[0].where(*(apply(op, *args) for args in outcomes))
    if op == "where":
        if_true, if_false = others
        if a.is_constant() or if_true is if_false:
            return if_true if a is TRUE else if_false
        if if_true.is_fill() and not if_false.is_fill():
            return (~a).where(if_false, if_true)
        if if_true.kind is Kind.BOOL and if_false.is_constant():
            return ~a | if_true if if_false.value else a & if_true
        if if_true.kind is Kind.BOOL and if_true.is_constant():
            return a | if_false if if_true.value else ~a & if_false
    return None


def is_choice(node: Expr) -> bool:
    """Whether `node` selects one of two constants."""
    return node.op == "where" and node.args[1].is_constant() and node.args[2].is_constant()


def _negation(condition: Expr) -> Expr | None:
    if condition.op == "not":
        return condition.args[0]
    if condition.op == "or":
        return transform(condition, _negate_alternatives)
    if condition.op in ("lt", "le") and condition.args[0].kind is Kind.INT:  # for floats, NaN forbids this
        return apply("le" if condition.op == "lt" else "lt", *reversed(condition.args))
    return None


def _negate_alternatives(node: Expr, args: list[Expr]) -> Expr:
    if node.op == "or":
        return args[0] & args[1]
    return ~node if node.kind is Kind.BOOL else node


def walk(*roots: Expr) -> list[Expr]:
    """Every node under `roots`, once, with arguments before their users."""
    done: dict[Expr, None] = {}
    pending = list(reversed(roots))
    while pending:
        waiting = [arg for arg in pending[-1].args if arg not in done]
        if waiting:
            pending.extend(reversed(waiting))
        else:
            done[pending.pop()] = None
    return list(done)


def transform(root: Expr, rule: Callable[[Expr, list[Expr]], Expr]) -> Expr:
    """Replaces each node, from the leaves up, by `rule(node, its replaced arguments)`."""
    replaced: dict[Expr, Expr] = {}
    for node in walk(root):
        replaced[node] = rule(node, [replaced[arg] for arg in node.args])
    return replaced[root]


def with_args(node: Expr, args: list[Expr]) -> Expr:
    return apply(node.op, *args) if node.op in PRIMITIVES else Expr(node.op, node.kind, tuple(args), node.value)


def substitute(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    return transform(root, lambda node, args: replacements[node] if node in replacements else with_args(node, args))


def shift_axes(root: Expr, offsets: Mapping[Expr, Expr], sliced: Container[Expr | None]) -> Expr:
    """`root` for a part of the scores that starts at `offsets`. The `sliced` loads read that part of their tensors."""

    def rule(node: Expr, args: list[Expr]) -> Expr:
        if node in offsets:
            return node + offsets[node]
        return node if node in sliced else with_args(node, args)

    return transform(root, rule)


def is_direct(node: Expr) -> bool:
    """Whether a load only permutes and broadcasts its tensor. Any other load is a gather."""
    axes = [index for index in node.args if index is not ZERO]
    return all(axis in AXES for axis in axes) and len(set(axes)) == len(axes)
