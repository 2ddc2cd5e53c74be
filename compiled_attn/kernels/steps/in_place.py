"""Sums that are kept in place, as a ring keeps them: of gradients, and of results for different keys."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from compiled_attn.kernels.arguments import Matrix, Sizes, matrix
from compiled_attn.kernels.triton_common.kernel import TritonKernel
from compiled_attn.kernels.triton_common.scores import INF
from compiled_attn.kernels.triton_common.spec import Spec
from compiled_attn.kernels.triton_common.tiles import Head, head_at, padded_width, row_address
from compiled_attn.problem.device import Device
from compiled_attn.problem.layout import Layout, ceil_div, padded_shape
from compiled_attn.runtime.launch import Constant, Program

_ROWS = 16


class _Part(NamedTuple):
    """Results for some of the keys. Each statistic is a matrix of one column, as its rows may be a slice."""

    out: Matrix
    row_max: Matrix
    log_sum: Matrix

    @classmethod
    def of(cls, results: Sequence[Layout]) -> "_Part":
        out, *statistics = results
        return cls(matrix(out), *(matrix(x.unsqueeze(-1), aligned=False) for x in statistics))


def describe_accumulation(total: Layout, term: Layout, device: Device) -> Program:
    return _over_rows(triton_accumulate, total.shape, device, matrix(total), matrix(term))


def describe_merge_into(total: Sequence[Layout], part: Sequence[Layout], device: Device) -> Program:
    return _over_rows(triton_merge_into, total[0].shape, device, _Part.of(total), _Part.of(part))


def _over_rows(kernel: Any, shape: Sequence[int], device: Device, *args: Any) -> Program:
    program, spec = Program(device), Spec(rows=_ROWS, width=shape[-1])
    blocks = math.prod(shape[:-2]) * ceil_div(shape[-2], _ROWS)
    program.launch(TritonKernel(kernel), blocks, *args, Sizes(*padded_shape(shape)), Constant(spec))
    return program


@triton.jit
def _own_tile(sizes: Sizes, spec: tl.constexpr) -> tuple[Head, tl.tensor, tl.tensor]:
    """This program's head, rows and columns."""
    tiles = tl.cdiv(sizes.queries, spec.rows)
    head = head_at(tl.program_id(0) // tiles, sizes.batch, sizes.heads)
    row = tl.program_id(0) % tiles * spec.rows + tl.arange(0, spec.rows)[:, None]
    return head, row, tl.arange(0, padded_width(spec.width))[None, :]


@triton.jit
def triton_accumulate(total: Matrix, term: Matrix, sizes: Sizes, spec: tl.constexpr) -> None:
    head, row, column = _own_tile(sizes, spec)
    target, exists = row_address(total, head, row) + column, (row < sizes.queries) & (column < spec.width)
    tl.store(target, tl.load(target, exists) + tl.load(row_address(term, head, row) + column, exists), exists)


@triton.jit
def triton_merge_into(total: _Part, part: _Part, sizes: Sizes, spec: tl.constexpr) -> None:
    head, row, column = _own_tile(sizes, spec)
    has_row, in_width = row < sizes.queries, column < spec.width
    out, row_max, log_sum = _load_part(total, head, row, column, has_row, in_width)
    other_out, other_max, other_log_sum = _load_part(part, head, row, column, has_row, in_width)
    tl.debug_barrier()  # several warps may read the statistic that one of them overwrites

    new_max = _larger_or_zero(row_max, other_max)
    log_sum, other_log_sum = row_max - new_max + log_sum, other_max - new_max + other_log_sum
    base = _larger_or_zero(log_sum, other_log_sum)
    weight, other_weight = tl.exp(log_sum - base), tl.exp(other_log_sum - base)
    row_sum = weight + other_weight
    out = (weight * out + other_weight * other_out) / tl.where(row_sum == 0, 1.0, row_sum)
    tl.store(row_address(total.out, head, row) + column, out, has_row & in_width)
    tl.store(row_address(total.row_max, head, row), new_max, has_row)
    tl.store(row_address(total.log_sum, head, row), base + tl.log(row_sum), has_row)


@triton.jit
def _larger_or_zero(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    larger = tl.maximum(first, second)
    return tl.where(larger == -INF, 0.0, larger)


@triton.jit
def _load_part(
    part: _Part, head: Head, row: tl.tensor, column: tl.tensor, has_row: tl.tensor, in_width: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """In float32. A row that saw no key has no maximum, and may hold anything."""
    out = tl.load(row_address(part.out, head, row) + column, has_row & in_width, 0.0).to(tl.float32)
    row_max = tl.load(row_address(part.row_max, head, row), has_row, 0.0)
    log_sum = tl.load(row_address(part.log_sum, head, row), has_row, -INF)
    is_empty = log_sum == -INF
    return tl.where(is_empty, 0.0, out), tl.where(is_empty, -INF, row_max), log_sum
