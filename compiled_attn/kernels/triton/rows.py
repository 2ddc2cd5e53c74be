"""What every backward reads for each query, as four vectors per head, in which each sequence is padded to whole tiles.

They are the `Normaliser`'s two numbers; both in one logarithm, for the Hopper kernel, unless the maximum is large and
left out; and delta, which is dO·O less grad_lse.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from compiled_attn.kernels import arguments
from compiled_attn.kernels.arguments import Matrix, Scoring
from compiled_attn.kernels.triton.scores import INF, LOG2_E, Normaliser
from compiled_attn.kernels.triton.sequences import (
    PADDED_ROWS,
    Sequence,
    find_slot,
    first_statistic,
    from_row,
    padded_rows,
    sequence_at,
)
from compiled_attn.kernels.triton.tiles import Head, head_at, load_tile, row_address

LARGEST_FOLDED_MAX = tl.constexpr(arguments.LARGEST_FOLDED_MAX)


class ForwardResults(NamedTuple):
    out: Any
    row_max: Any
    log_sum: Any
    grad_lse: Any
    delta: Any  # written too, unpadded, for the gradient of sinks


@triton.jit
def triton_attention_prepare_rows(
    rows: Matrix, results: ForwardResults, grad_out: Matrix, query_sums: tl.tensor, call: Scoring, spec: tl.constexpr
) -> None:
    """Runs before the Hopper backward, and also clears any sums that it adds to."""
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
