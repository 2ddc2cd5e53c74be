"""A tensor without its data, and the arithmetic of sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from compiled_attn.variant.expression import AXES

# Kernels see (outer, batch, head, row, column); tensors of lower rank count as padded on the left.
RANK = len(AXES)
# The widest load, and what TMA asks of addresses and strides, in bytes.
ALIGNMENT = 16
# Offsets inside a tile of up to 256 rows are computed in 32 bits.
MAX_ROW_STRIDE = 2**22
FP8 = torch.float8_e4m3fn


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def padded_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return (1,) * (RANK - len(shape)) + tuple(shape)


class Layout(NamedTuple):
    """It answers as a tensor does where checks and views ask, so that those take either."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    starts_aligned: bool = True
    device: torch.device | None = None
    variable: str = ""  # that holds the tensor in a printed launcher
    is_view: bool = False  # of that one, with other axes

    @classmethod
    def of(cls, tensor: torch.Tensor | Layout) -> Layout:
        """It does not ask for an address, which a traced tensor lacks."""
        if isinstance(tensor, Layout):
            return tensor
        return cls(tensor.dtype, tensor.shape, tensor.stride(), device=tensor.device)

    @classmethod
    def packed(cls, dtype: torch.dtype, shape: Sequence[int], heads_inner: bool = False) -> Layout:
        """Contiguous; with `heads_inner`, contiguous once heads and rows are swapped."""
        order = list(range(len(shape)))
        if heads_inner:
            order[-3], order[-2] = order[-2], order[-3]
        strides = [math.prod(shape[inner] for inner in order[order.index(dim) + 1 :]) for dim in range(len(shape))]
        return cls(dtype, tuple(shape), tuple(strides))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def stride(self) -> tuple[int, ...]:
        return self.strides

    def is_contiguous(self) -> bool:
        return self.broadcast_strides == Layout.packed(self.dtype, self.shape).broadcast_strides

    def viewed(self, shape: Sequence[int], strides: Sequence[int]) -> Layout:
        """Other axes for the same memory."""
        return self._replace(shape=tuple(shape), strides=tuple(strides), is_view=True)

    def transpose(self, first: int, second: int) -> Layout:
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self.viewed([self.shape[dim] for dim in order], [self.strides[dim] for dim in order])

    def unsqueeze(self, dim: int) -> Layout:
        dim %= self.ndim + 1
        return self.viewed(*((*numbers[:dim], 1, *numbers[dim:]) for numbers in (self.shape, self.strides)))

    def squeeze(self, dim: int) -> Layout:
        """For a dimension that is known to have size 1."""
        dim %= self.ndim
        return self.viewed(*((*numbers[:dim], *numbers[dim + 1 :]) for numbers in (self.shape, self.strides)))

    @property
    def broadcast_strides(self) -> tuple[int, ...]:
        """Strides with 0 for each dimension of size 1, whose own stride is arbitrary."""
        return tuple(0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def padded_strides(self) -> tuple[int, ...]:
        return (0,) * (RANK - len(self.shape)) + self.broadcast_strides

    @property
    def has_aligned_rows(self) -> bool:
        row_starts = self.broadcast_strides[:-1]
        return self.starts_aligned and all(stride * self.dtype.itemsize % ALIGNMENT == 0 for stride in row_starts)

    @property
    def has_plain_rows(self) -> bool:
        return self.strides[-1] == 1 and self.broadcast_strides[-2] < MAX_ROW_STRIDE

    @property
    def suits_tma(self) -> bool:
        has_distinct_rows = self.strides[-2] > 0 or self.shape[-2] == 1
        return self.strides[-1] == 1 and self.has_aligned_rows and has_distinct_rows

    def empty(self, device: torch.device) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)
