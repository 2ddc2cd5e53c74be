"""The forward kernel: a program holds a tile of queries and folds in one tile of keys after another."""

import torch
import triton
import triton.language as tl

from compiled_attn.kernels.arguments import Matrix, Results, Scoring
from compiled_attn.kernels.triton_common.dropout import keep_mask
from compiled_attn.kernels.triton_common.scores import INF, LOG2_E, apply_variant, products_of
from compiled_attn.kernels.triton_common.sequences import (
    Sequence,
    first_seen_key,
    first_statistic,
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
    padded_width,
    store_tile,
    streamed_keys,
    streamed_tile,
)

LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit
def triton_attention_forward(
    query: Matrix,
    key: Matrix,
    value: Matrix,
    results: Results,
    sinks: tl.tensor,
    tile_lists: Matrix,
    call: Scoring,
    spec: tl.constexpr,
) -> None:
    head, tile = stationary_tile(call, spec.queries, False)
    sequence, first_query = sequence_at(call, head.batch), tile * spec.queries
    if is_outside(first_query, sequence.queries):
        return
    scoring = Scoring(local_sizes(call, sequence), call.scale, call.dropout, call.addressing, call.operands)
    sizes, key_head = scoring.sizes, key_head_of(head, call.sizes)
    query = from_row(query, sequence.query_start)
    key, value = from_row(key, sequence.key_start), from_row(value, sequence.key_start)
    i = first_query + tl.arange(0, spec.queries)
    q = load_tile(query, head, first_query, sizes.queries, spec.queries, spec.head_dim)

    row_max, row_sum = start_softmax(sinks, head.head, spec)
    total = tl.zeros([spec.queries, padded_width(spec.value_dim)], tl.float32)

    streamed = streamed_keys(tile_lists, head, tile, sizes, spec)
    for CLEAR in tl.static_range(2):
        first_step, end = streamed.mixed if CLEAR else 0, streamed.total if CLEAR else streamed.mixed
        for step in tl.range(first_step, end, disable_licm=not CLEAR):  # what would be hoisted out of it spills
            first_key = streamed_tile(streamed, step, not CLEAR, spec) * spec.keys
            at = Position(head.outer, head.batch, head.head, i[:, None], first_key + tl.arange(0, spec.keys)[None, :])
            k = load_tile(key, key_head, first_key, sizes.keys, spec.keys, spec.head_dim, not CLEAR)
            scores = apply_variant(products_of(q, k, spec), at, scoring, not CLEAR, spec)

            weights, row_max, correction = exponentiate(scores, row_max)
            row_sum = row_sum * correction + tl.sum(weights, 1)
            if scoring.dropout.seed is not None:
                weights = tl.where(keep_mask(at, first_query, first_key, scoring), weights, 0.0)

            v = load_tile(value, key_head, first_key, sizes.keys, spec.keys, spec.value_dim, not CLEAR)
            if spec.skips_first_keys:  # a weight of 0 would not hide a NaN
                v = tl.where(first_seen_key(call.addressing, sizes) > at.j.T, tl.zeros_like(v), v)
            total = tl.dot(weights.to(v.dtype), v, total * correction[:, None], input_precision=spec.precision)

    store_results(results, total, row_max, row_sum, head, first_query, call, sequence, spec)


@triton.jit
def start_softmax(sinks: tl.tensor, head: tl.tensor, spec: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The rows' maxima and sums before any key."""
    row_max = tl.full([spec.queries], -INF, tl.float32)
    if sinks is not None:
        row_max = tl.zeros_like(row_max) + tl.load(sinks + head)
    return row_max, tl.where(row_max == -INF, 0.0, 1.0)


@triton.jit
def store_results(
    results: Results,
    total: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    head: Head,
    first_query: tl.tensor,
    call: Scoring,
    sequence: Sequence,
    spec: tl.constexpr,
) -> None:
    factor = call.dropout.keep_scale / tl.where(row_sum == 0, 1.0, row_sum)
    out, i = from_row(results.out, sequence.query_start), first_query + tl.arange(0, spec.queries)
    store_tile(out, head, first_query, sequence.queries, total * factor[:, None], spec.value_dim)
    row = first_statistic(call, head, sequence) + i
    tl.store(results.row_max + row, tl.where(row_max == -INF, 0.0, row_max), i < sequence.queries)
    tl.store(results.log_sum + row, tl.log(row_sum), i < sequence.queries)


@triton.jit
def exponentiate(scores: tl.tensor, old_max: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Weights relative to the rows' new maxima, those maxima, and the factor that brings earlier sums in line."""
    new_max = tl.maximum(old_max, tl.max(scores, 1))
    base = tl.maximum(new_max, LOWEST)  # for a row that has seen no key
    weights = tl.exp2((scores - base[:, None]) * LOG2_E)  # subtracting first keeps large scores and fills exact
    return weights, new_max, tl.exp2((old_max - base) * LOG2_E)
