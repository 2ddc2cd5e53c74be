"""The backward kernels. Each gradient has one writer and no atomics, so results are the same from run to run.

That costs recomputing the scores in each: one kernel for the queries, which runs first and does the pre-pass too,
and one for keys and values.
"""

import triton
import triton.language as tl

from compiled_attn.kernels.arguments import Matrix, Scoring
from compiled_attn.kernels.steps.pre_pass import BackwardInputs, ForwardResults, load_rows, sequence_inputs, store_rows
from compiled_attn.kernels.triton_common.scores import backward_tile
from compiled_attn.kernels.triton_common.sequences import (
    from_row,
    is_outside,
    local_sizes,
    sequence_at,
    stationary_tile,
)
from compiled_attn.kernels.triton_common.tiles import (
    Head,
    Position,
    key_head_of,
    load_tile,
    store_tile,
    streamed_keys,
    streamed_queries,
    streamed_tile,
)


@triton.jit
def triton_attention_query_gradient(
    inputs: BackwardInputs,
    results: ForwardResults,
    grad_query: Matrix,
    tile_lists: Matrix,
    call: Scoring,
    spec: tl.constexpr,
) -> None:
    head, tile = stationary_tile(call, spec.queries, False)
    sequence, first_query = sequence_at(call, head.batch), tile * spec.queries
    if is_outside(first_query, sequence.queries):
        return
    scoring = Scoring(local_sizes(call, sequence), call.scale, call.dropout, call.addressing, call.operands)
    inputs = sequence_inputs(inputs, call, head.batch, sequence)
    sizes, key_head = scoring.sizes, key_head_of(head, call.sizes)
    q = load_tile(inputs.query, head, first_query, sizes.queries, spec.queries, spec.head_dim)
    grad_o = load_tile(inputs.grad_out, head, first_query, sizes.queries, spec.queries, spec.value_dim)
    normaliser, delta = store_rows(inputs.rows, results, grad_o, head, first_query, call, sequence, spec)
    i = first_query + tl.arange(0, spec.queries)
    total = tl.zeros(q.shape, tl.float32)

    streamed = streamed_keys(tile_lists, head, tile, sizes, spec)
    for CLEAR in tl.static_range(2):
        for step in range(streamed.mixed if CLEAR else 0, streamed.total if CLEAR else streamed.mixed):
            first_key = streamed_tile(streamed, step, not CLEAR, spec) * spec.keys
            at = Position(head.outer, head.batch, head.head, i[:, None], first_key + tl.arange(0, spec.keys)[None, :])
            k = load_tile(inputs.key, key_head, first_key, sizes.keys, spec.keys, spec.head_dim, not CLEAR)
            v = load_tile(inputs.value, key_head, first_key, sizes.keys, spec.keys, spec.value_dim, not CLEAR)
            _, _, grad_scores = backward_tile(
                (q, grad_o), (k, v), normaliser, delta, at, first_query, first_key, scoring, not CLEAR, spec
            )
            total = tl.dot(grad_scores.to(k.dtype), k, total, input_precision=spec.precision)

    grad_query = from_row(grad_query, sequence.query_start)
    store_tile(grad_query, head, first_query, sizes.queries, total * scoring.scale, spec.head_dim)


@triton.jit
def triton_attention_key_gradient(
    inputs: BackwardInputs, grad_key: Matrix, grad_value: Matrix, tile_lists: Matrix, call: Scoring, spec: tl.constexpr
) -> None:
    """Works on transposed scores, so that both gradients are plain products of them."""
    key_head, tile = stationary_tile(call, spec.keys, True)
    sequence, first_key = sequence_at(call, key_head.batch), tile * spec.keys
    if is_outside(first_key, sequence.keys):
        return
    scoring = Scoring(local_sizes(call, sequence), call.scale, call.dropout, call.addressing, call.operands)
    inputs = sequence_inputs(inputs, call, key_head.batch, sequence)
    sizes = scoring.sizes
    k = load_tile(inputs.key, key_head, first_key, sizes.keys, spec.keys, spec.head_dim)
    v = load_tile(inputs.value, key_head, first_key, sizes.keys, spec.keys, spec.value_dim)
    totals = tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32)
    # Beside two wide totals, a mask leaves registers for only part of a tile.
    PARTS: tl.constexpr = 2 if spec.queries >= 64 and spec.head_dim > 64 else 1
    MIXED_ROWS: tl.constexpr = spec.queries // PARTS

    for query_head in tl.range(sizes.group_size, disable_licm=True):  # what would be hoisted out of a loop spills
        head = Head(key_head.outer, key_head.batch, key_head.head * sizes.group_size + query_head)
        streamed = streamed_queries(tile_lists, head, tile, sizes, spec)
        for step in range(streamed.mixed * PARTS):
            first_query = (streamed_tile(streamed, step // PARTS, True, spec) * PARTS + step % PARTS) * MIXED_ROWS
            totals = _add_queries(totals, inputs, k, v, head, first_query, first_key, scoring, MIXED_ROWS, True, spec)
        for step in tl.range(streamed.mixed, streamed.total, disable_licm=True):
            first_query = streamed_tile(streamed, step, False, spec) * spec.queries
            totals = _add_queries(
                totals, inputs, k, v, head, first_query, first_key, scoring, spec.queries, False, spec
            )

    key_total, value_total = totals
    grad_key, grad_value = from_row(grad_key, sequence.key_start), from_row(grad_value, sequence.key_start)
    store_tile(grad_key, key_head, first_key, sizes.keys, key_total * scoring.scale, spec.head_dim)
    store_tile(grad_value, key_head, first_key, sizes.keys, value_total * scoring.dropout.keep_scale, spec.value_dim)


@triton.jit
def _add_queries(
    totals: tl.tuple,
    inputs: BackwardInputs,
    k: tl.tensor,
    v: tl.tensor,
    head: Head,
    first_query: tl.tensor,
    first_key: tl.tensor,
    scoring: Scoring,
    ROWS: tl.constexpr,
    MIXED: tl.constexpr,
    spec: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Adds what `ROWS` queries give to the gradients of `k` and `v`."""
    i, j = first_query + tl.arange(0, ROWS), first_key + tl.arange(0, spec.keys)
    at = Position(head.outer, head.batch, head.head, i[None, :], j[:, None])
    q = load_tile(inputs.query, head, first_query, scoring.sizes.queries, ROWS, spec.head_dim, MIXED)
    grad_o = load_tile(inputs.grad_out, head, first_query, scoring.sizes.queries, ROWS, spec.value_dim, MIXED)
    normaliser, delta = load_rows(inputs.rows, head, i, scoring.sizes.queries, 0, MIXED)
    _, weights, grad_scores = backward_tile(
        (k, v), (q, grad_o), normaliser, delta, at, first_query, first_key, scoring, MIXED, spec
    )
    value_total = tl.dot(weights.to(q.dtype), grad_o, totals[1], input_precision=spec.precision)
    return tl.dot(grad_scores.to(q.dtype), q, totals[0], input_precision=spec.precision), value_total
