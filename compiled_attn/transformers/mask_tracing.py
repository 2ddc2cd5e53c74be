"""Turns one of transformers' mask functions into an expression, by calling it on stand-ins for the indices."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, prepare_padding_mask

from compiled_attn.ops import snapshot
from compiled_attn.problem.validation import KINDS
from compiled_attn.variant.bounds import SCALAR
from compiled_attn.variant.expression import BATCH, KEY, QUERY, TRUE, ZERO, Expr, constant, load, scalar
from compiled_attn.variant.primitives import Kind
from compiled_attn.variant.variant import TENSOR_SLOTS


def trace_mask(given: dict[str, Any], operands: Operands) -> Expr:
    """Which keys a query sees, by the arguments of `eager_mask`. What that reads is added to `operands`."""
    first_key, key_count = given["kv_offset"], given["kv_length"]
    if given["mask_function"] is causal_mask_function and given["q_offset"] >= first_key + key_count - 1:
        visible = TRUE  # as in each step of `generate`, which waits for the host
    else:
        indices = BATCH, ZERO, QUERY + operands.read(given["q_offset"]), KEY + operands.read(first_key)
        visible = operands.read(given["mask_function"](*(MaskValue(x, operands) for x in indices)))
    if (padding := prepare_padding_mask(given.get("attention_mask"), key_count, first_key)) is not None:
        if padding.shape[1] != key_count:
            padding = padding[:, first_key : first_key + key_count]
        # Where eager would have no mask at all, a model may count on that.
        if not (given.get("allow_is_bidirectional_skip") and visible.is_constant(True) and padding.all()):
            visible &= operands.load(padding, [BATCH, KEY])
    if visible.kind is not Kind.BOOL:
        raise TypeError("a mask must be boolean")
    return visible


def loads_by_token(slot: int) -> tuple[Expr, Expr]:
    """The query's and the key's entries in a table of integers, `(batch, length)`."""
    return load(slot, Kind.INT, [BATCH, QUERY]), load(slot, Kind.INT, [BATCH, KEY])


class Operands:
    """What the expression reads. Its slots come after `flash`'s own."""

    FIRST_TENSOR, FIRST_INT = 3, 4

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tensors: list[Tensor] = []
        self.ints: list[int] = []
        self._originals: list[Tensor] = []

    def read(self, value: Any) -> Expr:
        """A number is passed at run time, so that another length compiles nothing."""
        if isinstance(value, MaskValue):
            return value.expression
        if isinstance(value, Tensor):
            return self.load(value, [])
        if isinstance(value, bool) or (isinstance(value, int) and abs(value) <= 1):
            return constant(value, Kind.BOOL if isinstance(value, bool) else Kind.INT)
        if not (isinstance(value, int) and SCALAR.low <= value <= SCALAR.high):
            raise TypeError(f"a mask cannot read {value!r}")
        self.ints.append(value)
        return scalar(self.FIRST_INT + len(self.ints) - 1, Kind.INT)

    def load(self, tensor: Tensor, indices: list[Expr]) -> Expr:
        is_readable = KINDS.get(tensor.dtype) in (Kind.BOOL, Kind.INT) and tensor.device == self.device
        if not is_readable or tensor.ndim != len(indices) or any(index.kind is not Kind.INT for index in indices):
            raise TypeError("a mask reads single integers or booleans, from the model's device")
        if not any(tensor is known for known in self._originals):
            self._originals.append(tensor)
            # A backward reads it again, and so does a checkpointed layer, where autograd would notice no change.
            self.tensors.append(snapshot.copy(tensor) if torch.is_grad_enabled() else tensor)
        slot = self.FIRST_TENSOR + next(place for place, known in enumerate(self._originals) if known is tensor)
        if slot >= TENSOR_SLOTS - 1:  # the last is for documents
            raise TypeError("the mask reads too many tensors")
        from_start = [
            index if index.bounds.low >= 0 else (index < 0).where(index + self.read(size), index)
            for index, size in zip(indices, tensor.shape, strict=True)
        ]
        return load(slot, KINDS[tensor.dtype], from_start)


def _binary(function: Callable[[Expr, Expr], Expr], is_reflected: bool = False) -> Any:
    def method(self: MaskValue, other: Any) -> MaskValue:
        pair = self.expression, self.operands.read(other)
        return MaskValue(function(*reversed(pair)) if is_reflected else function(*pair), self.operands)

    return method


class MaskValue:
    """Stands for a tensor of indices, or for what is computed from them. What it cannot follow raises."""

    def __init__(self, expression: Expr, operands: Operands) -> None:
        self.expression, self.operands, self.device = expression, operands, operands.device

    __add__ = __radd__ = _binary(operator.add)
    __mul__ = __rmul__ = _binary(operator.mul)
    __and__ = __rand__ = _binary(operator.and_)
    __or__ = __ror__ = _binary(operator.or_)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, is_reflected=True)
    __floordiv__, __mod__ = _binary(operator.floordiv), _binary(operator.mod)
    __lt__, __le__, __gt__, __ge__ = map(_binary, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = _binary(lambda a, b: a.apply("eq", b)), _binary(lambda a, b: ~a.apply("eq", b))

    def __abs__(self) -> MaskValue:
        return MaskValue(self.expression.apply("abs"), self.operands)

    def __invert__(self) -> MaskValue:
        return MaskValue(~self.expression, self.operands)

    def __bool__(self) -> bool:
        return bool(self.expression)

    def to(self, device: torch.device) -> MaskValue:
        if device != self.device:
            raise TypeError(f"a mask cannot be moved to {device}")
        return self

    def new_ones(self, shape: tuple[()], dtype: torch.dtype) -> MaskValue:
        if shape != () or dtype != torch.bool:
            raise TypeError("only a single boolean can be made")
        return MaskValue(TRUE, self.operands)

    def new_zeros(self, shape: tuple[()], dtype: torch.dtype) -> MaskValue:
        return ~self.new_ones(shape, dtype)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> MaskValue:
        if function is not Tensor.__getitem__:
            raise TypeError(f"a mask cannot call {function}")
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        operands = next(index.operands for index in indices if isinstance(index, MaskValue))
        return MaskValue(operands.load(args[0], list(map(operands.read, indices))), operands)
