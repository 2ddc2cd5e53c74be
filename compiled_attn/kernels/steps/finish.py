"""A call's last launch, if it has tables. It fills the rows that no sequence uses, and makes faults loud."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from compiled_attn.kernels import arguments
from compiled_attn.kernels.arguments import (
    Operands,
    Scoring,
    Side,
    Sizes,
)
from compiled_attn.kernels.steps.pre_pass import Backward
from compiled_attn.kernels.triton_common.faults import (
    CHUNK,
    INDEX_FAULT,
    cache_fault,
    falls,
    falls_at,
    first_of,
    report,
    spans_fault,
)
from compiled_attn.kernels.triton_common.kernel import TritonKernel
from compiled_attn.kernels.triton_common.sequences import (
    find_slot,
    first_seen_key,
    is_outside,
    local_sizes,
    sequence_at,
    span,
)
from compiled_attn.kernels.triton_common.spec import Spec, jit_expression
from compiled_attn.kernels.triton_common.tiles import Head, Position, head_at, padded_width, row_address
from compiled_attn.problem.indices import index_check
from compiled_attn.problem.layout import Layout, ceil_div
from compiled_attn.problem.records import Problem
from compiled_attn.runtime.faults import FAULT_WORD
from compiled_attn.runtime.launch import NULL, Constant, Pointer, Program

_ROWS = 64
_INDEX_ROWS, _INDEX_KEYS = 16, 256


class Target(NamedTuple):
    matrix: Any
    fill: Any


# A result, with the value that its unused rows get.
Fill = tuple[Layout, float]


def finish_results(program: Program, problem: Problem) -> None:
    fills = list(zip(program.results, (0.0, 0.0, -math.inf), strict=True))
    _add_launch(program, problem, fills, reports=True)
    if check := index_check(problem.scores):
        targets, widths = _targets(problem, fills)
        *leading, queries, _ = check.scores.shape
        condition = jit_expression(check.is_outside, problem.scores.device.is_nvidia)
        spec = Spec(rows=_INDEX_ROWS, keys=_INDEX_KEYS, widths=widths, is_outside=condition)
        sizes = arguments.sizes(problem.scores), arguments.sizes(check.scores)
        args = targets, *sizes, arguments.operands(check.scores), Pointer(FAULT_WORD), Constant(spec)
        program.launch(TritonKernel(triton_check_indices), math.prod(leading) * ceil_div(queries, _INDEX_ROWS), *args)


def finish_gradients(backward: Backward) -> None:
    """The forward has reported any fault."""
    program, problem = backward.program, backward.problem
    _add_launch(program, problem, [(backward.grad_query, 0.0), (backward.delta, 0.0)])
    _add_launch(program, problem, [(backward.grad_key, 0.0), (backward.grad_value, 0.0)], by_key=True)


def _targets(problem: Problem, fills: list[Fill]) -> tuple[tuple[Target, ...], tuple[int, ...]]:
    """And their widths."""
    targets, widths = [], []
    for layout, fill in fills:
        if layout.ndim < problem.query.ndim:
            layout = layout.viewed((*layout.shape, 1), (*layout.strides, 1))
        targets.append(Target(arguments.matrix(layout, layout.shape[-1] > 1), fill))
        widths.append(layout.shape[-1])
    return tuple(targets), tuple(widths)


def _add_launch(
    program: Program, problem: Problem, fills: list[Fill], by_key: bool = False, reports: bool = False
) -> None:
    if (sequences := problem.call.sequences) is None:
        return
    targets, widths = _targets(problem, fills)
    call = arguments.scoring(problem)._replace(dropout=(), operands=())
    if not reports:
        call = call._replace(addressing=call.addressing._replace(fault_word=NULL))
    heads, rows = (problem.key if by_key else problem.query).shape[1:3]
    shares = ceil_div(pages.shape[1], CHUNK.value) if (pages := sequences.cache.pages) else 1
    blocks = problem.scores.shape[0] * shares + (ceil_div(rows, _ROWS) if sequences.queries else 0)
    spec = Spec(rows=_ROWS, widths=widths, by_key=by_key)
    program.launch(TritonKernel(triton_finish_rows), blocks, targets, heads, shares, call, Constant(spec))


@triton.jit
def triton_finish_rows(
    targets: tl.tuple, heads: tl.tensor, shares: tl.tensor, call: Scoring, spec: tl.constexpr
) -> None:
    """The first programs check a sequence each, and one of the `shares` of its pages. The others take packed rows."""
    side, checks = call.addressing.key if spec.by_key else call.addressing.query, call.sizes.batch * shares
    if tl.program_id(0) < checks:
        _check_sequence(targets, heads, side, tl.program_id(0) // shares, tl.program_id(0) % shares, call, spec)
    elif side.starts is not None:
        _fill_unused(targets, heads, side, (tl.program_id(0) - checks) * spec.rows, call, spec)


@triton.jit
def triton_check_indices(
    targets: tl.tuple, sizes: Sizes, checked: Sizes, operands: Operands, word: tl.tensor, spec: tl.constexpr
) -> None:
    """A program takes a tile of the `checked` rows. Along an axis of size 1, that stands for all of the call's."""
    tiles = tl.cdiv(checked.queries, spec.rows)
    own = head_at(tl.program_id(0) // tiles, checked.batch, checked.heads)
    i = tl.minimum(tl.program_id(0) % tiles * spec.rows + tl.arange(0, spec.rows), checked.queries - 1)
    found = tl.zeros([spec.rows, spec.keys], tl.int32)
    for first in range(0, checked.keys, spec.keys):
        j = tl.minimum(first + tl.arange(0, spec.keys), checked.keys - 1)
        at = Position(own.outer, own.batch, own.head, i[:, None], j[None, :])
        found |= spec.is_outside(None, None, at, operands).to(tl.int32)
    if tl.max(found) > 0:
        report(word, tl.zeros_like(own.batch) + INDEX_FAULT, own.batch)
        outers, batches, heads = (
            sizes.outer // checked.outer,
            sizes.batch // checked.batch,
            sizes.heads // checked.heads,
        )
        for flat in range(outers * batches * heads):
            other = head_at(tl.cast(flat, tl.int32), batches, heads)
            head = Head(own.outer + other.outer, own.batch + other.batch, own.head + other.head)
            for row in range(sizes.queries // checked.queries):
                _fill_head(targets, head, i + row, tl.max(found, 1) > 0, i >= 0, spec)


@triton.jit
def _check_sequence(
    targets: tl.tuple,
    heads: tl.tensor,
    side: Side,
    batch: tl.tensor,
    share: tl.tensor,
    call: Scoring,
    spec: tl.constexpr,
) -> None:
    addressing, sequence = call.addressing, sequence_at(call, batch)
    first = sequence.key_start + first_seen_key(addressing, local_sizes(call, sequence))
    end = sequence.key_start + sequence.keys
    if addressing.pages.data is not None:
        first_page = share * CHUNK
        last_page = tl.minimum(first_page + CHUNK, addressing.key.rows // addressing.page_size)
        first = tl.maximum(first, first_page * addressing.page_size)
        end = tl.minimum(end, last_page * addressing.page_size)
    fault = spans_fault(addressing, call.sizes, batch)
    fault = first_of(fault, sequence.queries > 0, cache_fault(addressing, call.sizes, batch, first, end))
    if fault != 0:
        report(addressing.fault_word, fault, batch)
        start, length = span(side, batch, side.rows)
        if falls_at(addressing.query, batch) | falls_at(addressing.key, batch):
            start, length = tl.zeros_like(start), tl.zeros_like(length) + side.rows
        for first_row in range(start, start + length, spec.rows):
            row = first_row + tl.arange(0, spec.rows)
            _fill(targets, heads, batch, row, row < start + length, row >= 0, spec)


@triton.jit
def _fill_unused(
    targets: tl.tuple, heads: tl.tensor, side: Side, first_row: tl.tensor, call: Scoring, spec: tl.constexpr
) -> None:
    """Where a check writes too, both write NaN."""
    addressing, sequences, row = call.addressing, call.sizes.batch, first_row + tl.arange(0, spec.rows)
    batch, place = find_slot(side, row, sequences, 1, 0)
    is_unused = (row < side.rows) & is_outside(place, span(side, batch, side.rows)[1])
    if tl.max(is_unused.to(tl.int32)) > 0:
        is_faulty = spans_fault(addressing, call.sizes, batch) != 0
        is_faulty |= falls(addressing.query.starts, sequences) | falls(addressing.key.starts, sequences)
        _fill(targets, heads, tl.zeros_like(first_row), row, is_unused, is_faulty, spec)


@triton.jit
def _fill(
    targets: tl.tuple,
    heads: tl.tensor,
    batch: tl.tensor,
    row: tl.tensor,
    is_filled: tl.tensor,
    is_faulty: tl.tensor,
    spec: tl.constexpr,
) -> None:
    for head in range(heads):
        _fill_head(
            targets, Head(tl.zeros_like(batch), batch, tl.zeros_like(batch) + head), row, is_filled, is_faulty, spec
        )


@triton.jit
def _fill_head(
    targets: tl.tuple, head: Head, row: tl.tensor, is_filled: tl.tensor, is_faulty: tl.tensor, spec: tl.constexpr
) -> None:
    for index in tl.static_range(len(targets)):
        values = tl.where(is_faulty, float("nan"), targets[index].fill)
        _store(row_address(targets[index].matrix, head, row), values, is_filled, spec.widths[index])


@triton.jit
def _store(rows: tl.tensor, values: tl.tensor, exists: tl.tensor, WIDTH: tl.constexpr) -> None:
    column = tl.arange(0, padded_width(WIDTH))[None, :]
    tl.store(rows[:, None] + column, values[:, None], exists[:, None] & (column < WIDTH))
