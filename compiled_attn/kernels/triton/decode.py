"""The forward for few queries, and for caches of any kind.

A program's rows are the queries of all the heads that share one key head, and it takes one split of that head's keys.
"""

import triton
import triton.language as tl

from compiled_attn.kernels.arguments import Addressing, Matrix, Results, Scoring, SplitKV, Strided
from compiled_attn.kernels.steps.split_kv import find_split
from compiled_attn.kernels.triton.forward import exponentiate
from compiled_attn.kernels.triton_common.scores import INF, apply_variant, products_of
from compiled_attn.kernels.triton_common.sequences import (
    cache_row,
    clamp,
    descale,
    entry,
    find_slot,
    first_seen_key,
    first_statistic,
    is_outside,
    local_sizes,
    sequence_at,
)
from compiled_attn.kernels.triton_common.tiles import Head, Position, cached_address, padded_width, row_address


@triton.jit
def triton_attention_decode(
    query: Matrix,
    value_query: Matrix,
    key: Strided,
    value: Strided,
    results: Results,
    partial: Results,
    sinks: tl.tensor,
    split_kv: SplitKV,
    call: Scoring,
    spec: tl.constexpr,
) -> None:
    """`partial` is by split, head and query."""
    group, addressing = call.sizes.group_size, call.addressing
    key_heads = call.sizes.heads // group
    key_head = tl.program_id(0) % key_heads
    flat_split, flat, first_tile, split, splits = _own_work(tl.program_id(0) // key_heads, split_kv, call, spec)
    sequence = sequence_at(call, flat % call.sizes.batch)
    if is_outside(first_tile * spec.queries, sequence.queries * group) | is_outside(split, splits):
        return
    scoring = Scoring(local_sizes(call, sequence), call.scale, call.dropout, call.addressing, call.operands)
    tiles, tile_step = tl.cdiv(sequence.queries * group, spec.queries), tl.cdiv(split_kv.queries * group, spec.queries)
    if sequence.queries > split_kv.queries:  # see `SplitKV`
        first_tile, tile_step = first_tile + split * tile_step, splits * tile_step
        split, splits = tl.zeros_like(split), tl.full([], 1, tl.int32)
    for tile in tl.range(first_tile, tiles, tile_step, disable_licm=True):
        row = tile * spec.queries + tl.arange(0, spec.queries)
        head, i = Head(flat // call.sizes.batch, flat % call.sizes.batch, key_head * group + row % group), row // group
        exists = i < sequence.queries
        q = _load_queries(query, head, sequence.query_start + i, exists, spec.head_dim)
        if value_query.data is not None:
            qv = _load_queries(value_query, head, sequence.query_start + i, exists, spec.value_dim)
        query_descale = descale(addressing.query_descale, head.batch, key_head)
        key_factor = query_descale * descale(addressing.key_descale, head.batch, key_head)
        value_descale = descale(addressing.value_descale, head.batch, key_head)

        row_max = tl.full([spec.queries], -INF, tl.float32)
        if sinks is not None:
            row_max = tl.where(split == 0, tl.load(sinks + head.head), -INF)
        row_sum = tl.where(row_max == -INF, 0.0, 1.0)
        total = tl.zeros([spec.queries, padded_width(spec.value_dim)], tl.float32)

        first = tl.maximum(tl.min(i) + scoring.sizes.band_low, first_seen_key(addressing, scoring.sizes))
        end = tl.minimum(tl.minimum(tl.max(i) + 1, sequence.queries) + scoring.sizes.band_high, sequence.keys)
        origin = first // spec.keys * spec.keys if spec.aligns_keys else first
        steps = tl.where(end > first, tl.cdiv(end - origin, spec.keys), 0).to(tl.int64)
        row_of_cache = clamp(cache_row(addressing, head.batch), 0, addressing.cache_rows - 1)
        for step in range((steps * split // splits).to(tl.int32), (steps * (split + 1) // splits).to(tl.int32)):
            j = origin + step * spec.keys + tl.arange(0, spec.keys)
            page, slot = _places(addressing, row_of_cache, sequence.key_start + clamp(j, first, end - 1))
            k = _load_cached(key, Head(head.outer, page, key_head), slot, spec.head_dim).to(q.dtype)
            v = _load_cached(value, Head(head.outer, page, key_head), slot, spec.value_dim).to(q.dtype)
            products = products_of(q, k, spec) * key_factor
            if value_query.data is not None:
                products += tl.dot(qv, v.T, input_precision=spec.precision) * (query_descale * value_descale)
            at = Position(head.outer, head.batch, head.head[:, None], i[:, None], j[None, :])
            scores = apply_variant(products, at, scoring, True, spec)
            weights, row_max, correction = exponentiate(scores, row_max)
            row_sum = row_sum * correction + tl.sum(weights, 1)
            total = tl.dot(weights.to(v.dtype), v, total * correction[:, None], input_precision=spec.precision)

        total *= (value_descale / tl.where(row_sum == 0, 1.0, row_sum))[:, None]
        found = total, tl.where(row_max == -INF, 0.0, row_max), tl.log(row_sum)
        if splits == 1:
            out = row_address(results.out, head, sequence.query_start + i)
            _store(results, out, first_statistic(call, head, sequence) + i, found, exists, spec.value_dim)
        elif partial.out is not None:
            index = (flat_split.to(tl.int64) * call.sizes.heads + head.head) * split_kv.queries + i
            _store(partial, partial.out + index * spec.value_dim, index, found, exists, spec.value_dim)


@triton.jit
def _store(
    results: Results, out: tl.tensor, index: tl.tensor, found: tl.tuple, exists: tl.tensor, WIDTH: tl.constexpr
) -> None:
    column = tl.arange(0, padded_width(WIDTH))[None, :]
    tl.store(out[:, None] + column, found[0], exists[:, None] & (column < WIDTH))
    tl.store(results.row_max + index, found[1], exists)
    tl.store(results.log_sum + index, found[2], exists)


@triton.jit
def _own_work(index: tl.tensor, split_kv: SplitKV, call: Scoring, spec: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The split, its sequence, the tile of rows, and what `find_split` says."""
    group = call.sizes.group_size
    if spec.by_slots:  # a slot has `spec.queries` queries, and so as many tiles as the group has heads
        flat, slot = find_slot(call.addressing.query, index // group, call.sizes.batch, spec.queries, 1)
        flat_split, tile, split, splits = (
            flat,
            slot * group + index % group,
            tl.zeros_like(flat),
            tl.full([], 1, tl.int32),
        )
    else:
        tiles = tl.cdiv(split_kv.queries * group, spec.queries)
        flat_split, tile = index // tiles, index % tiles
        flat, split, splits = find_split(split_kv, flat_split, call.sizes)
    return flat_split, flat, tile, split, splits


@triton.jit
def _load_queries(matrix: Matrix, head: Head, row: tl.tensor, exists: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, padded_width(WIDTH))[None, :]
    tile = tl.load(row_address(matrix, head, row)[:, None] + column, exists[:, None] & (column < WIDTH), 0.0)
    return tile.to(tl.float16) if tile.dtype.is_fp8() else tile


@triton.jit
def _places(addressing: Addressing, row: tl.tensor, slot: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Indices into the cache's batch and rows."""
    if addressing.pages.data is None:
        places = row, slot
    else:
        page = entry(addressing.pages, row, slot // addressing.page_size)
        places = clamp(page, 0, addressing.page_count - 1), slot % addressing.page_size
    return places


@triton.jit
def _load_cached(cache: Strided, head: Head, slot: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Past the last key, `slot` repeats that one, since the next may hold NaN."""
    column = tl.arange(0, padded_width(WIDTH))[None, :]
    if padded_width(WIDTH) > WIDTH:
        tile = tl.load(cached_address(cache, head, slot, column), column < WIDTH, 0.0)
    else:
        tile = tl.load(cached_address(cache, head, slot, column))
    return tile
