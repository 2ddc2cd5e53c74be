"""The backward kernels. Each gradient has one writer and no atomics, so results are the same from run to run.

That costs recomputing the scores in each: one kernel for the queries, one for keys and values, and one per tensor
of the variant.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from compiled_attn.kernels.arguments import Matrix, Scoring
from compiled_attn.kernels.triton.rows import ForwardResults, load_rows, store_rows
from compiled_attn.kernels.triton.scores import backward_tile
from compiled_attn.kernels.triton.sequences import (
    Sequence,
    from_row,
    is_outside,
    local_sizes,
    own_rows,
    padded_rows,
    sequence_at,
)
from compiled_attn.kernels.triton.tile_map import is_hidden
from compiled_attn.kernels.triton.tiles import (
    Head,
    Position,
    key_head_of,
    key_visits,
    load_tile,
    query_visits,
    row_address,
    store_tile,
    visited_tile,
)


class Saved(NamedTuple):
    """What every backward kernel reads. The query kernel runs first, and writes `rows`."""

    query: Any
    key: Any
    value: Any
    grad_out: Any
    rows: Any


class Grid(NamedTuple):
    outer: Any
    batch: Any
    head: Any
    query_tile: Any
    key_tile: Any


@triton.jit
def triton_attention_query_gradient(
    saved: Saved,
    results: ForwardResults,
    grad_query: Matrix,
    tile_lists: Matrix,
    call: Scoring,
    spec: tl.constexpr,
) -> None:
    head, tile = own_rows(call, spec.queries, False)
    sequence, first_query = sequence_at(call, head.batch), tile * spec.queries
    if is_outside(first_query, sequence.queries):
        return
    scoring = Scoring(local_sizes(call, sequence), call.scale, call.dropout, call.addressing, call.operands)
    saved = saved_for(saved, call, head.batch, sequence)
    sizes, key_head = scoring.sizes, key_head_of(head, call.sizes)
    q = load_tile(saved.query, head, first_query, sizes.queries, spec.queries, spec.head_dim)
    grad_o = load_tile(saved.grad_out, head, first_query, sizes.queries, spec.queries, spec.value_dim)
    normaliser, delta = store_rows(saved.rows, results, grad_o, head, first_query, call, sequence, spec)
    i = first_query + tl.arange(0, spec.queries)
    total = tl.zeros(q.shape, tl.float32)

    visits = key_visits(tile_lists, head, tile, sizes, spec)
    for CLEAR in tl.static_range(2):
        for step in range(visits.mixed if CLEAR else 0, visits.total if CLEAR else visits.mixed):
            first_key = visited_tile(visits, step, not CLEAR, spec) * spec.keys
            at = Position(head.outer, head.batch, head.head, i[:, None], first_key + tl.arange(0, spec.keys)[None, :])
            k = load_tile(saved.key, key_head, first_key, sizes.keys, spec.keys, spec.head_dim, not CLEAR)
            v = load_tile(saved.value, key_head, first_key, sizes.keys, spec.keys, spec.value_dim, not CLEAR)
            _, _, grad_scores = backward_tile(
                (q, grad_o), (k, v), normaliser, delta, at, first_query, first_key, scoring, not CLEAR, spec
            )
            total = tl.dot(grad_scores.to(k.dtype), k, total, input_precision=spec.precision)

    grad_query = from_row(grad_query, sequence.query_start)
    store_tile(grad_query, head, first_query, sizes.queries, total * scoring.scale, spec.head_dim)


@triton.jit
def triton_attention_key_gradient(
    saved: Saved, grad_key: Matrix, grad_value: Matrix, tile_lists: Matrix, call: Scoring, spec: tl.constexpr
) -> None:
    """Works on transposed scores, so that both gradients are plain products of them."""
    key_head, tile = own_rows(call, spec.keys, True)
    sequence, first_key = sequence_at(call, key_head.batch), tile * spec.keys
    if is_outside(first_key, sequence.keys):
        return
    scoring = Scoring(local_sizes(call, sequence), call.scale, call.dropout, call.addressing, call.operands)
    saved = saved_for(saved, call, key_head.batch, sequence)
    sizes = scoring.sizes
    k = load_tile(saved.key, key_head, first_key, sizes.keys, spec.keys, spec.head_dim)
    v = load_tile(saved.value, key_head, first_key, sizes.keys, spec.keys, spec.value_dim)
    totals = tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32)
    # Beside two wide totals, a mask leaves registers for only part of a tile.
    PARTS: tl.constexpr = 2 if spec.queries >= 64 and spec.head_dim > 64 else 1
    MIXED_ROWS: tl.constexpr = spec.queries // PARTS

    for query_head in tl.range(sizes.group_size, disable_licm=True):  # what would be hoisted out of a loop spills
        head = Head(key_head.outer, key_head.batch, key_head.head * sizes.group_size + query_head)
        visits = query_visits(tile_lists, head, tile, sizes, spec)
        for step in range(visits.mixed * PARTS):
            first_query = (visited_tile(visits, step // PARTS, True, spec) * PARTS + step % PARTS) * MIXED_ROWS
            totals = _add_queries(totals, saved, k, v, head, first_query, first_key, scoring, MIXED_ROWS, True, spec)
        for step in tl.range(visits.mixed, visits.total, disable_licm=True):
            first_query = visited_tile(visits, step, False, spec) * spec.queries
            totals = _add_queries(totals, saved, k, v, head, first_query, first_key, scoring, spec.queries, False, spec)

    key_total, value_total = totals
    grad_key, grad_value = from_row(grad_key, sequence.key_start), from_row(grad_value, sequence.key_start)
    store_tile(grad_key, key_head, first_key, sizes.keys, key_total * scoring.scale, spec.head_dim)
    store_tile(grad_value, key_head, first_key, sizes.keys, value_total * scoring.dropout.keep_scale, spec.value_dim)


@triton.jit
def _add_queries(
    totals: tl.tuple,
    saved: Saved,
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
    q = load_tile(saved.query, head, first_query, scoring.sizes.queries, ROWS, spec.head_dim, MIXED)
    grad_o = load_tile(saved.grad_out, head, first_query, scoring.sizes.queries, ROWS, spec.value_dim, MIXED)
    normaliser, delta = load_rows(saved.rows, head, i, scoring.sizes.queries, 0, MIXED)
    _, weights, grad_scores = backward_tile(
        (k, v), (q, grad_o), normaliser, delta, at, first_query, first_key, scoring, MIXED, spec
    )
    value_total = tl.dot(weights.to(q.dtype), grad_o, totals[1], input_precision=spec.precision)
    return tl.dot(grad_scores.to(q.dtype), q, totals[0], input_precision=spec.precision), value_total


@triton.jit
def triton_attention_tensor_gradient(
    saved: Saved, sums: Matrix, owned: Grid, summed: Grid, tile_map: Matrix, scoring: Scoring, spec: tl.constexpr
) -> None:
    """Sums the gradient of one of the variant's loads over the axes along which it is broadcast.

    Along each axis, either programs own a tile each, or each program sums over all; the other count is 1. With
    `shares_batch`, they take the batch's members in turn, and with `follows_sequence`, a packed sequence's tiles.
    """
    sizes = scoring.sizes
    own = _unravel(tl.program_id(0), owned)
    if spec.shares_batch:
        batch = tl.cdiv(summed.batch - own.batch, owned.batch)
        summed = Grid(summed.outer, batch, summed.head, summed.query_tile, summed.key_tile)
    if spec.follows_sequence:
        sequence = sequence_at(scoring, own.batch)
        query_tiles = tl.cdiv(tl.cdiv(sequence.queries, spec.queries) - own.query_tile, owned.query_tile)
        key_tiles = tl.cdiv(tl.cdiv(sequence.keys, spec.keys) - own.key_tile, owned.key_tile)
        summed = Grid(summed.outer, summed.batch, summed.head, tl.maximum(query_tiles, 1), tl.maximum(key_tiles, 1))

    # Hidden tiles are skipped only at the two ends, since a branch in the loop would keep its loads from overlapping.
    start = tl.zeros_like(own.batch)
    end = start + summed.outer * summed.batch * summed.head * summed.query_tile * summed.key_tile
    if tile_map.data is not None or spec.has_band or scoring.addressing.query.starts is not None:
        while (start < end) & _is_skipped(
            tile_map, _tile_at(tl.minimum(start, end - 1), own, owned, summed, spec), scoring, spec
        ):
            start += 1
        while (start < end) & _is_skipped(
            tile_map, _tile_at(tl.maximum(end - 1, 0), own, owned, summed, spec), scoring, spec
        ):
            end -= 1
    total = tl.zeros([spec.queries, spec.keys], tl.float32)
    for step in range(start, end):
        total += _load_gradient_tile(saved, _tile_at(step, own, owned, summed, spec), scoring, spec)

    head = Head(own.outer, own.batch, own.head)
    i = own.query_tile * spec.queries + tl.arange(0, spec.queries)[:, None]
    j = own.key_tile * spec.keys + tl.arange(0, spec.keys)[None, :]
    if not spec.varies_by_key:
        exists = i < sizes.queries if spec.has_sum_for_each_query else None
        tl.store(row_address(sums, head, i), tl.sum(total, 1, keep_dims=True), exists)
    elif not spec.varies_by_query:
        tl.store(row_address(sums, head, own.query_tile) + j, tl.sum(total, 0, keep_dims=True), j < sizes.keys)
    else:
        tl.store(row_address(sums, head, i) + j, total, (i < sizes.queries) & (j < sizes.keys))


@triton.jit
def _tile_at(step: tl.tensor, own: Grid, owned: Grid, summed: Grid, spec: tl.constexpr) -> Position:
    """The corner of the tile that a program sums at `step`."""
    other = _unravel(step, summed)
    i = (own.query_tile + other.query_tile * owned.query_tile) * spec.queries
    j = (own.key_tile + other.key_tile * owned.key_tile) * spec.keys
    return Position(own.outer + other.outer, own.batch + other.batch * owned.batch, own.head + other.head, i, j)


@triton.jit
def _is_skipped(tile_map: Matrix, corner: Position, call: Scoring, spec: tl.constexpr) -> tl.tensor:
    sizes = local_sizes(call, sequence_at(call, corner.batch))
    return (corner.i >= sizes.queries) | (corner.j >= sizes.keys) | is_hidden(tile_map, corner, sizes, spec)


@triton.jit
def _load_gradient_tile(saved: Saved, corner: Position, call: Scoring, spec: tl.constexpr) -> tl.tensor:
    sequence = sequence_at(call, corner.batch)
    scoring = Scoring(local_sizes(call, sequence), call.scale, call.dropout, call.addressing, call.operands)
    saved = saved_for(saved, call, corner.batch, sequence)
    sizes = scoring.sizes
    head, first_query, first_key = Head(corner.outer, corner.batch, corner.head), corner.i, corner.j
    key_head = key_head_of(head, sizes)
    q = load_tile(saved.query, head, first_query, sizes.queries, spec.queries, spec.head_dim)
    grad_o = load_tile(saved.grad_out, head, first_query, sizes.queries, spec.queries, spec.value_dim)
    k = load_tile(saved.key, key_head, first_key, sizes.keys, spec.keys, spec.head_dim)
    v = load_tile(saved.value, key_head, first_key, sizes.keys, spec.keys, spec.value_dim)
    i, j = first_query + tl.arange(0, spec.queries), first_key + tl.arange(0, spec.keys)
    at = Position(head.outer, head.batch, head.head, i[:, None], j[None, :])
    normaliser, delta = load_rows(saved.rows, head, i, sizes.queries, 1, True)
    return backward_tile((q, grad_o), (k, v), normaliser, delta, at, first_query, first_key, scoring, True, spec)[2]


@triton.jit
def saved_for(saved: Saved, call: Scoring, batch: tl.tensor, sequence: Sequence) -> Saved:
    query, grad_out = from_row(saved.query, sequence.query_start), from_row(saved.grad_out, sequence.query_start)
    key, value = from_row(saved.key, sequence.key_start), from_row(saved.value, sequence.key_start)
    return Saved(query, key, value, grad_out, padded_rows(saved.rows, call.addressing, batch))


@triton.jit
def _unravel(flat: tl.tensor, counts: Grid) -> Grid:
    """A count that is the constant 1 gives a constant 0, which lets the compiler take a load out of the loop."""
    heads = flat // counts.key_tile // counts.query_tile
    outer, batch = heads // counts.head // counts.batch % counts.outer, heads // counts.head % counts.batch
    return Grid(outer, batch, heads % counts.head, flat // counts.key_tile % counts.query_tile, flat % counts.key_tile)
