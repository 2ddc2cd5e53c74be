"""What the graph promises about one call's arguments. The package checks each promise before it relies on it."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compiled_attn.lowering.export.aoti.unknown import Branches, quoted, to_cpp
from compiled_attn.problem.layout import ALIGNMENT, Layout
from compiled_attn.torch_internals.symbols import ValueRanges, int_oo

_POSITIVE = ValueRanges(1, int_oo)


class Assumptions:
    """Turns traced arguments into `Unknown`s. `conditions` collects the C++ that must hold, in the order to test it."""

    def __init__(self, tensors: Mapping[str, torch.Tensor | None]) -> None:
        self.branches, self._tensors = Branches(), tensors
        self._known: dict[sympy.Expr, sympy.Expr] = {}  # the graph's sizes, by where C++ reads them
        self.conditions = [
            f"!{name}.exists()" if x is None else f"{name}.is({dtype_code(x.dtype)}, {x.ndim}, gpu)"
            for name, x in tensors.items()
        ]
        self.shapes = {
            name: tuple(self.size(size, f"{name}.size({dim})") for dim, size in enumerate(x.shape))
            for name, x in tensors.items()
            if x is not None
        }

    def layout(self, name: str, may_shift: bool) -> Layout:
        """With `may_shift`, the tensor's alignment is left open."""
        tensor = self._tensors[name]
        assert tensor is not None
        strides = tuple(self._stride(stride, name, dim) for dim, stride in enumerate(tensor.stride()))
        misalignment = f"{name}.address() % {ALIGNMENT}"
        is_aligned: Any = statically_known_true(tensor.storage_offset() * tensor.itemsize % ALIGNMENT == 0)
        if may_shift:
            is_aligned = self.branches.number(self.branches.symbol(f"int({misalignment} == 0)", ValueRanges(0, 1)))
        elif is_aligned:
            self.conditions.append(f"{misalignment} == 0")
        return Layout(tensor.dtype, self.shapes[name], strides, is_aligned, variable=name)

    def ints(self, name: str, values: Sequence[Any], are_sizes: bool = False) -> tuple[Any, ...]:
        self.conditions.append(f"{name}_length == {len(values)}")
        read = self.size if are_sizes else self._integer
        return tuple(read(value, f"{name}[{index}]") for index, value in enumerate(values))

    def equal(self, name: str, value: str | float | Collection[float] | torch.SymFloat | torch.SymInt) -> None:
        if isinstance(value, str):
            self.conditions.append(f"std::strcmp({name}, {quoted(value)}) == 0")
        elif isinstance(value, Collection):
            self.conditions.append(f"{name}_length == {len(value)}")
            for index, item in enumerate(value):
                self.equal(f"{name}[{index}]", item)
        elif isinstance(value, int | float):
            self.conditions.append(f"{name} == {float_code(value) if isinstance(value, float) else int(value)}")
        else:
            raise ValueError(f"a package needs a constant for {name}, got {value}, which depends on a dynamic size")

    def size(self, size: Any, code: str) -> Any:
        """It counts as positive, since nothing is launched for an empty tensor."""
        most = int_oo if isinstance(size, int) else size.node.shape_env.bound_sympy(size.node.expr).upper
        return self._read(size, code, ValueRanges(1, most))

    def _integer(self, value: int | torch.SymInt, code: str) -> Any:
        return self._read(value, code, ValueRanges(-int_oo, int_oo))

    def _read(self, value: int | torch.SymInt, code: str, values: ValueRanges[Any]) -> Any:
        if (known := self._in_known_terms(value)) is not None:
            self.conditions.append(f"{code} == {to_cpp(known)}")
            return self.branches.number(known)
        assert isinstance(value, torch.SymInt)
        self._known[value.node.expr] = self.branches.symbol(code, values)
        if values.upper < 2**63:
            self.conditions.append(f"{code} <= {values.upper}")
        return self.branches.number(self._known[value.node.expr])

    def _stride(self, stride: int | torch.SymInt, name: str, dim: int) -> Any:
        if (known := self._in_known_terms(stride)) is None:
            assert isinstance(stride, torch.SymInt)
            factor, _ = stride.node.expr.as_content_primitive()
            known = factor * self.branches.symbol(f"maximum({name}.stride({dim}) / {factor}, 1)", _POSITIVE)
        self.conditions.append(f"{name}.has_stride({dim}, {to_cpp(known)})")
        return self.branches.number(known)

    def _in_known_terms(self, value: int | torch.SymInt) -> sympy.Expr | None:
        if not isinstance(value, torch.SymInt):
            return sympy.Integer(value)
        expression = value.node.expr.xreplace(self._known)
        is_plain = expression.is_polynomial() and all(x.is_Integer for x in expression.atoms(sympy.Number))
        return expression if is_plain and expression.free_symbols <= set(self._known.values()) else None


def dtype_code(dtype: torch.dtype) -> str:
    return f"aoti_torch_dtype_{str(dtype).removeprefix('torch.')}()"


def float_code(value: float) -> str:
    return value.hex() if math.isfinite(value) else {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}[str(value)]
