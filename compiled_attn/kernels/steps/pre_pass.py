"""The backward's pre-pass. It gives each query four numbers, in vectors that pad each sequence to whole tiles.

They are the `Normaliser`'s two numbers; both in one logarithm, unless the maximum is large and
left out; and delta, which is dO·O less grad_lse.
"""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from compiled_attn.kernels import arguments
from compiled_attn.kernels.arguments import (
    ROW_VECTORS,
    Matrix,
    Scoring,
    matrix,
)
from compiled_attn.kernels.triton_common.kernel import TritonKernel
from compiled_attn.kernels.triton_common.scores import INF, LOG2_E, Normaliser
from compiled_attn.kernels.triton_common.sequences import (
    PADDED_ROWS,
    Sequence,
    find_slot,
    first_statistic,
    from_row,
    padded_rows,
    sequence_at,
)
from compiled_attn.kernels.triton_common.spec import Spec
from compiled_attn.kernels.triton_common.tiles import Head, head_at, load_tile, row_address
from compiled_attn.problem.layout import Layout, ceil_div, round_up
from compiled_attn.problem.records import BackwardProblem
from compiled_attn.runtime.launch import Constant, Pointer, Program

LARGEST_FOLDED_MAX = tl.constexpr(arguments.LARGEST_FOLDED_MAX)


_PREPARED_ROWS = 32


class BackwardInputs(NamedTuple):
    """What every backward kernel reads."""

    query: Any
    key: Any
    value: Any
    grad_out: Any
    rows: Any


class ForwardResults(NamedTuple):
    out: Any
    row_max: Any
    log_sum: Any
    grad_lse: Any
    delta: Any  # written too, unpadded, for the gradient of sinks


class Backward:
    """A backward's program, with the buffers and arguments that its steps share.

    The rows' vectors are padded for tiles of each height in `query_tiles`.
    """

    def __init__(self, task: BackwardProblem, query_tiles: Collection[int]) -> None:
        problem, saved = task.forward, task.saved
        self.task, self.problem, self.program = task, problem, Program(problem.scores.device)
        height = arguments.PADDED_ROWS
        # After a packed sequence, so many slots leave room for its last tile.
        self.spare_slots = max(1 if height % rows == 0 else 1 + ceil_div(rows, height) for rows in query_tiles)
        *leading, queries, _ = problem.query.shape
        if problem.is_ragged:
            padded = height * arguments.slot_count(problem, problem.query, height, self.spare_slots)
        else:
            padded = round_up(max(round_up(queries, rows) for rows in query_tiles), 64)
        allocate = self.program.allocate
        self.rows = allocate("rows", Layout.packed(torch.float32, (*leading, ROW_VECTORS, padded)))
        self.delta = allocate("delta", problem.row_statistic)
        self.grad_query, self.grad_key, self.grad_value = (
            allocate(f"grad_{name}", Layout.packed(problem.dtype, layout.shape, problem.call.heads_inner))
            for name, layout in (("query", problem.query), ("key", problem.key), ("value", problem.value))
        )
        self.inputs = BackwardInputs._make(
            map(matrix, (problem.query, problem.key, problem.value, saved.grad_out, self.rows))
        )
        statistics = map(Pointer, (saved.row_max, saved.log_sum, saved.grad_lse))
        self.forward_results = ForwardResults._make([matrix(saved.out), *statistics, Pointer(self.delta, aligned=True)])


def add_pre_pass(backward: Backward, query_sums: Layout | None) -> None:
    """It also clears `query_sums`. A back end's kernel may call `store_rows` itself instead."""
    sum_columns = query_sums.shape[-1] if query_sums else 0
    spec = Spec(queries=_PREPARED_ROWS, value_dim=backward.problem.value_dim, sum_columns=sum_columns)
    call = arguments.scoring(backward.problem, backward.spare_slots)._replace(dropout=(), operands=())
    args = backward.inputs.rows, backward.forward_results, backward.inputs.grad_out, Pointer(query_sums, aligned=True)
    blocks = math.prod(backward.rows.shape) // (ROW_VECTORS * _PREPARED_ROWS)
    backward.program.launch(TritonKernel(triton_attention_prepare_rows), blocks, *args, call, Constant(spec))


@triton.jit
def triton_attention_prepare_rows(
    rows: Matrix, results: ForwardResults, grad_out: Matrix, query_sums: tl.tensor, call: Scoring, spec: tl.constexpr
) -> None:
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # leaves the first heads in the L2 cache
    tiles, sizes, addressing = rows.row_stride // spec.queries, call.sizes, call.addressing
    head, first_query = head_at(program // tiles, sizes.batch, sizes.heads), program % tiles * spec.queries
    if addressing.query.starts is not None:
        batch, slot = find_slot(
            addressing.query, first_query // PADDED_ROWS, sizes.batch, PADDED_ROWS, addressing.spare_slots
        )
        head, first_query = Head(head.outer, batch, head.head), slot * PADDED_ROWS + first_query % PADDED_ROWS
    if first_query < 0:
        return
    sequence = sequence_at(call, head.batch)
    grad_out = from_row(grad_out, sequence.query_start)
    grad_o = load_tile(grad_out, head, first_query, sequence.queries, spec.queries, spec.value_dim)
    store_rows(padded_rows(rows, addressing, head.batch), results, grad_o, head, first_query, call, sequence, spec)
    for piece in tl.static_range(spec.sum_columns // 16):
        first = (program.to(tl.int64) * spec.sum_columns + piece * 16) * spec.queries
        tl.store(query_sums + first + tl.arange(0, spec.queries * 16), 0.0)


@triton.jit
def store_rows(
    rows: Matrix,
    results: ForwardResults,
    grad_o: tl.tensor,
    head: Head,
    first_query: tl.tensor,
    call: Scoring,
    sequence: Sequence,
    spec: tl.constexpr,
) -> tuple[Normaliser, tl.tensor]:
    out = from_row(results.out, sequence.query_start)
    o = load_tile(out, head, first_query, sequence.queries, spec.queries, spec.value_dim)
    i = first_query + tl.arange(0, spec.queries)
    row, exists = first_statistic(call, head, sequence) + i, i < sequence.queries
    delta = tl.sum(o.to(tl.float32) * grad_o.to(tl.float32), 1)
    if results.grad_lse is not None:
        delta -= tl.load(results.grad_lse + row, exists, 0.0)
    tl.store(results.delta + row, delta, exists)
    row_max, log_sum = tl.load(results.row_max + row, exists, 0.0), tl.load(results.log_sum + row, exists, -INF)
    log2_sum = tl.where(log_sum == -INF, INF, log_sum * LOG2_E)
    log2_total = tl.where(tl.abs(row_max) > LARGEST_FOLDED_MAX, 0.0, row_max) * LOG2_E + log2_sum
    vectors = row_max, log2_sum, log2_total, delta
    for which in tl.static_range(4):
        tl.store(row_address(rows, head, tl.full([], which, tl.int32)) + i, vectors[which])
    return Normaliser(row_max[:, None], log2_sum[:, None]), delta[:, None]


@triton.jit
def load_rows(
    rows: Matrix, head: Head, i: tl.tensor, queries: tl.tensor, KEY_AXIS: tl.constexpr, MAY_OVERHANG: tl.constexpr
) -> tuple[Normaliser, tl.tensor]:
    first = row_address(rows, head, tl.full([], 0, tl.int32)) + i
    exists, padding = (i < tl.cdiv(queries, 16) * 16, 0.0) if MAY_OVERHANG else (None, None)
    row_max = tl.load(first, exists, padding).expand_dims(KEY_AXIS)
    log2_sum = tl.load(first + rows.row_stride, exists, padding).expand_dims(KEY_AXIS)
    delta = tl.load(first + 3 * rows.row_stride, exists, padding).expand_dims(KEY_AXIS)
    return Normaliser(row_max, log2_sum), delta


@triton.jit
def sequence_inputs(inputs: BackwardInputs, call: Scoring, batch: tl.tensor, sequence: Sequence) -> BackwardInputs:
    query, grad_out = from_row(inputs.query, sequence.query_start), from_row(inputs.grad_out, sequence.query_start)
    key, value = from_row(inputs.key, sequence.key_start), from_row(inputs.value, sequence.key_start)
    return BackwardInputs(query, key, value, grad_out, padded_rows(inputs.rows, call.addressing, batch))
