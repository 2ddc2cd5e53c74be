"""An expression's three spellings: evaluated with torch, and printed as Triton or CUDA statements."""

from __future__ import annotations

import abc
import ctypes
import math
from collections.abc import Callable, Collection, Mapping

import torch

from compiled_attn.variant.bounds import INT32, MAX_SIZE
from compiled_attn.variant.expression import AXES, KEY, QUERY, ZERO, Expr, walk
from compiled_attn.variant.primitives import PRIMITIVES, Kind


def to_float32(value: float) -> float:
    return ctypes.c_float(value).value


def evaluate(
    root: Expr,
    known: Mapping[Expr, torch.Tensor],
    read: Callable[[Expr, list[torch.Tensor]], torch.Tensor],
    dtype: torch.dtype,
    device: torch.device,
) -> torch.Tensor:
    """`root`, given its inputs and scalars, and `read(load, indices)`. Floats are computed in `dtype`."""
    dtypes = {Kind.BOOL: torch.bool, Kind.INT: torch.int64, Kind.FLOAT: dtype}
    values = dict(known)
    for node in walk(root):
        if node in values:
            continue
        args = [values[arg] for arg in node.args]
        if node.op == "constant":
            is_single = dtypes[node.kind] == torch.float32
            number = to_float32(node.value) if is_single else node.value
            value = torch.full((), number, dtype=dtypes[node.kind], device=device)
        else:
            value = read(node, args) if node.op == "load" else PRIMITIVES[node.op].torch(*args)
        values[node] = value.to(dtypes[node.kind])
    return values[root]


class Printer(abc.ABC):
    """Prints the body of a function of `score`, `grad`, the position `at` and the run-time `operands`."""

    def body(self, root: Expr) -> list[str]:
        names: dict[Expr, str] = {}
        lines = []
        for node in walk(root):
            args = [names[arg] for arg in node.args]
            if node.op == "constant":
                value = self.constant(to_float32(node.value) if node.kind is Kind.FLOAT else node.value, node)
            elif node.op == "input":
                value = f"at.{node.value}" if node in AXES else node.value
            elif node.op == "scalar":
                value = f"operands.{node.kind.value}s[{node.value}]"
            elif node.op == "load":
                value = self.load(node, args)
            else:
                if any(map(_needs_int64, (node, *node.args))):
                    args = [self.widen(names[arg]) if arg.kind is Kind.INT else names[arg] for arg in node.args]
                value = self.primitive(node, args)
            names[node] = f"v{len(names)}"
            lines.append(self.assign(names[node], value, node))
        return [*lines, self.give(names[root])]

    @abc.abstractmethod
    def primitive(self, node: Expr, args: list[str]) -> str: ...

    @abc.abstractmethod
    def constant(self, value: float, node: Expr) -> str: ...

    @abc.abstractmethod
    def load(self, node: Expr, indices: list[str]) -> str: ...

    @abc.abstractmethod
    def widen(self, name: str) -> str: ...

    @abc.abstractmethod
    def assign(self, name: str, value: str, node: Expr) -> str: ...

    @abc.abstractmethod
    def give(self, name: str) -> str: ...

    def address(self, node: Expr, indices: list[str], tensor: str) -> str:
        """The address of a load. A computed index is clamped, so that a wrong one is reported and no worse."""
        terms = [f"{tensor}.data"]
        for dim, (index, name) in enumerate(zip(node.args, indices, strict=True)):
            if index is not ZERO:
                inside = name if index in AXES else f"clamp_index({name}, {tensor}.sizes[{dim}])"
                terms.append(f"{self.widen(inside)} * {tensor}.strides[{dim}]")
        return " + ".join(terms)


def _needs_int64(node: Expr) -> bool:
    return node.kind is Kind.INT and not node.bounds.within(INT32)


class TritonPrinter(Printer):
    def primitive(self, node: Expr, args: list[str]) -> str:
        """For the ends of `intervals.py`, each row of `at.i` and of `at.j` holds one block's positions."""
        if node.op in ("least", "most"):
            return f"{node.op}({args[0]}).expand_dims({int(QUERY in node.sources)})"
        return PRIMITIVES[node.op].triton.format(*args)

    def constant(self, value: float, node: Expr) -> str:
        return f"tl.full([], {value if math.isfinite(value) else f'float({str(value)!r})'}, {self._type(node)})"

    def load(self, node: Expr, indices: list[str]) -> str:
        tensor = f"operands.tensors[{node.value}]"
        # Tiles overhang the last query and key. A mask, unlike a clamp, leaves the load vectorised.
        dims = enumerate(zip(node.args, indices, strict=True))
        inside = " & ".join(f"({name} < {tensor}.sizes[{dim}])" for dim, (index, name) in dims if index in (QUERY, KEY))
        value = f"tl.load({self.address(node, indices, tensor)}{f', {inside}, 0' if inside else ''})"
        return f"is_true({value})" if node.kind is Kind.BOOL else f"{value}.to({self._type(node)})"

    def widen(self, name: str) -> str:
        return f"{name}.to(tl.int64)"

    def assign(self, name: str, value: str, node: Expr) -> str:
        return f"{name} = {value}"

    def give(self, name: str) -> str:
        return f"return {name}"

    @staticmethod
    def _type(node: Expr) -> str:
        names = {Kind.BOOL: "tl.int1", Kind.INT: "tl.int32", Kind.FLOAT: "tl.float32"}
        return "tl.int64" if _needs_int64(node) else names[node.kind]


class CudaPrinter(Printer):
    """`staged` spells the loads that the kernel makes in its own way. The rest are clamped along `overhanging` axes."""

    def __init__(self, staged: Mapping[Expr, str], overhanging: Collection[Expr]) -> None:
        self._staged, self._overhanging = staged, overhanging

    def primitive(self, node: Expr, args: list[str]) -> str:
        """Neighbouring scores share a block's number, and so the load that it indexes; see `PositionInTile`."""
        axis, size = node.args[0], node.args[-1]
        is_block = node.op == "floordiv" and axis in (QUERY, KEY) and size.is_constant() and 0 < size.value < MAX_SIZE
        if is_block and size.value % 16 == 0:
            return f"at.{axis.value}_over_16() / {size.value // 16}"
        return PRIMITIVES[node.op].cuda.format(*args)

    def constant(self, value: float, node: Expr) -> str:
        if node.kind is not Kind.FLOAT:
            return f"i64({int(value) % 2**64}ull)" if _needs_int64(node) else str(int(value))
        return f"{value!r}f" if math.isfinite(value) else {"inf": "INF", "-inf": "-INF", "nan": "INF - INF"}[str(value)]

    def load(self, node: Expr, indices: list[str]) -> str:
        if node in self._staged:
            return self._staged[node]
        tensor = f"operands.tensor{node.value}"
        # The compiler merges equal loads only if they are unconditional.
        inside = [
            f"min({name}, {tensor}.sizes[{dim}] - 1)" if index in self._overhanging else name
            for dim, (index, name) in enumerate(zip(node.args, indices, strict=True))
        ]
        return f"read({self.address(node, inside, tensor)})"

    def widen(self, name: str) -> str:
        return f"i64({name})"

    def assign(self, name: str, value: str, node: Expr) -> str:
        return f"const {'i64' if _needs_int64(node) else node.kind.value} {name} = {value};"

    def give(self, name: str) -> str:
        return f"return {name};"
