"""Fills the rows of packed results that belong to no sequence."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from compiled_attn.kernels import arguments
from compiled_attn.kernels.arguments import Side
from compiled_attn.kernels.launch import Constant, Launch, Program
from compiled_attn.kernels.problem import Problem, ceil_div
from compiled_attn.kernels.triton.runtime import TritonKernel
from compiled_attn.kernels.triton.sequences import find_slot, is_outside, span
from compiled_attn.kernels.triton.spec import Spec
from compiled_attn.kernels.triton.tiles import padded_width

_ROWS = 64


class Target(NamedTuple):
    matrix: Any
    fill: Any


def fill_unused_results(program: Program, problem: Problem) -> None:
    _add_fill(program, problem, {"out": 0.0, "row_max": 0.0, "log_sum": -math.inf})


def fill_unused_gradients(program: Program, problem: Problem) -> None:
    _add_fill(program, problem, {"grad_query": 0.0, "delta": 0.0})
    _add_fill(program, problem, {"grad_key": 0.0, "grad_value": 0.0}, by_key=True)


def _add_fill(program: Program, problem: Problem, fills: dict[str, float], by_key: bool = False) -> None:
    if not problem.has("cu_seqlens_q"):
        return
    targets, widths = [], []
    for name, fill in fills.items():
        layout = program.buffers[name]
        if len(layout.shape) < len(problem.query.shape):
            layout = layout._replace(shape=(*layout.shape, 1), strides=(*layout.strides, 1))
        targets.append(Target(arguments.matrix(name, layout, layout.shape[-1] > 1), fill))
        widths.append(layout.shape[-1])
    addressing, (sequences, _, *longest) = arguments.scoring(problem).addressing, problem.scores.shape
    side, heads = (addressing.key, problem.key.shape[1]) if by_key else (addressing.query, problem.query.shape[1])
    args = tuple(targets), side, sequences, heads, longest[by_key], Constant(Spec(rows=_ROWS, widths=tuple(widths)))
    program.launches.append(Launch(TritonKernel(triton_fill_unused_rows), ceil_div(side.rows, _ROWS), args))


@triton.jit
def triton_fill_unused_rows(
    targets: tl.tuple, side: Side, sequences: tl.tensor, heads: tl.tensor, longest: tl.tensor, spec: tl.constexpr
) -> None:
    row = tl.program_id(0) * spec.rows + tl.arange(0, spec.rows)
    batch, place = find_slot(side, row, sequences, 1, 0)
    is_unused = (row < side.rows) & is_outside(place, span(side, batch, longest)[1])
    if tl.max(is_unused.to(tl.int32)) > 0:
        for head in range(heads):
            for index in tl.static_range(len(targets)):
                _fill(targets[index], head, row[:, None], is_unused[:, None], spec.widths[index])


@triton.jit
def _fill(target: Target, head: tl.tensor, row: tl.tensor, is_unused: tl.tensor, WIDTH: tl.constexpr) -> None:
    matrix, column = target.matrix, tl.arange(0, padded_width(WIDTH))[None, :]
    addresses = matrix.data + head * matrix.head_stride + row.to(tl.int64) * matrix.row_stride + column
    tl.store(addresses, target.fill, is_unused & (column < WIDTH))
