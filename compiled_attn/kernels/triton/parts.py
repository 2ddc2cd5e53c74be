"""Splitting the keys of decoding into parts, and joining the parts' results. `merge` is that last kernel alone."""

import triton
import triton.language as tl

from compiled_attn.kernels import arguments
from compiled_attn.kernels.arguments import Parts, Results, Side, Sizes
from compiled_attn.kernels.triton.faults import SCHEDULE_FAULT, falls, report
from compiled_attn.kernels.triton.scores import INF
from compiled_attn.kernels.triton.sequences import clamp, span
from compiled_attn.kernels.triton.tiles import Head, row_address

SCHEDULE_BITS, ALL_CLAIMS = tl.constexpr(arguments.SCHEDULE_BITS), tl.constexpr(2**arguments.SCHEDULE_BITS)


@triton.jit
def triton_schedule(schedule: tl.tensor, side: Side, sequences: tl.tensor, most: tl.tensor, spec: tl.constexpr) -> None:
    """One program writes it all. A sequence sees at `most` so many keys."""
    index = tl.arange(0, spec.chunk)
    total, claimed = tl.full([], 1, tl.int64), tl.zeros([], tl.int64)
    for first in range(0, sequences, spec.chunk):
        total += tl.sum(_keys(side, first + index, sequences, most))
    for first in range(0, sequences + 1, spec.chunk):
        claims = tl.maximum(_keys(side, first + index, sequences, most) - tl.cdiv(total * 5, sequences * 4), 0)
        before = claimed + tl.cumsum(claims, 0) - claims
        tl.store(schedule + first + index, (before << SCHEDULE_BITS) // total, first + index <= sequences)
        claimed += tl.sum(claims)


@triton.jit
def _keys(side: Side, sequence: tl.tensor, sequences: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.where(sequence < sequences, span(side, tl.minimum(sequence, sequences - 1), most)[1], 0).to(tl.int64)


@triton.jit
def first_part(parts: Parts, sequence: tl.tensor) -> tl.tensor:
    first = sequence * parts.each
    if parts.schedule is not None:
        first += clamp(tl.load(parts.schedule + sequence), 0, ALL_CLAIMS) * parts.spare >> SCHEDULE_BITS
    return first


@triton.jit
def find_part(parts: Parts, part: tl.tensor, sizes: Sizes) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The part's sequence, which of that one's parts it is, and of how many."""
    if parts.schedule is None:
        sequence = part // parts.each
    else:
        sequence, count = tl.zeros_like(part), sizes.outer * sizes.batch
        while count > 1:
            middle = sequence + count // 2
            sequence = tl.where(first_part(parts, middle) <= part, middle, sequence)
            count -= count // 2
    first = first_part(parts, sequence)
    return sequence, part - first, first_part(parts, sequence + 1) - first


@triton.jit
def triton_merge(
    partial: Results, results: Results, parts: Parts, queries: Side, sizes: Sizes, word: tl.tensor, spec: tl.constexpr
) -> None:
    """`partial` is contiguous, by part, head and query. Where a `row_max` is absent, `log_sum` includes it.

    With the fault `word`, the schedule is the caller's. One that falls has misled every sequence's blocks.
    """
    rows, chunks = sizes.heads * parts.queries, tl.cdiv(spec.width, spec.columns)
    tile, tiles = tl.program_id(0) // chunks, tl.cdiv(rows, spec.rows)
    sequence, row = tile // tiles, tile % tiles * spec.rows + tl.arange(0, spec.rows)
    begin, end = first_part(parts, sequence), first_part(parts, sequence + 1)
    start, length = span(queries, sequence % sizes.batch, sizes.queries)
    is_misled = tl.zeros([], tl.int1)
    if word is not None:
        is_misled = falls(parts.schedule, sizes.batch)
        report(word, tl.where(is_misled, SCHEDULE_FAULT, 0), sequence)
    if (is_misled == 0) & (((end - begin == 1) & (parts.schedule is not None)) | (length > parts.queries)):
        return
    column = tl.program_id(0) % chunks * spec.columns + tl.arange(0, spec.columns)
    head, i = Head(sequence // sizes.batch, sequence % sizes.batch, row // parts.queries), row % parts.queries
    exists, in_width = (row < rows) & (i < length), column < spec.width

    row_max, row_sum = tl.full([spec.rows], -INF, tl.float32), tl.zeros([spec.rows], tl.float32)
    total = tl.zeros([spec.rows, spec.columns], tl.float32)
    for first in range(begin, end, spec.parts):
        part = first + tl.arange(0, spec.parts)[:, None]
        index, is_read = part.to(tl.int64) * rows + row[None, :], (part < end) & exists[None, :]
        outs = tl.load(partial.out + index[:, :, None] * spec.width + column, is_read[:, :, None] & in_width, 0.0)
        log_sums = tl.load(partial.log_sum + index, is_read, -INF)
        if partial.row_max is None:
            maxima, log_sums = log_sums, tl.zeros_like(log_sums)
        else:
            maxima = tl.where(log_sums == -INF, -INF, tl.load(partial.row_max + index, is_read, 0.0))
        new_max = tl.maximum(row_max, tl.max(maxima, 0))
        base = tl.where(new_max == -INF, 0.0, new_max)
        weights, correction = tl.exp(maxima - base[None, :] + log_sums), tl.exp(row_max - base)
        outs = tl.where(maxima[:, :, None] == -INF, 0.0, outs.to(tl.float32))  # an empty part may hold anything
        total = total * correction[:, None] + tl.sum(weights[:, :, None] * outs, 0)
        row_max, row_sum = new_max, row_sum * correction + tl.sum(weights, 0)

    row_sum = tl.where(is_misled, float("nan"), row_sum)
    total /= tl.where(row_sum == 0, 1.0, row_sum)[:, None]
    tl.store(row_address(results.out, head, start + i)[:, None] + column, total, exists[:, None] & in_width)
    index = (sequence.to(tl.int64) * (queries.starts is None) * sizes.heads + head.head) * queries.rows + start + i
    row_max, is_stored = tl.where(row_max == -INF, 0.0, row_max), exists & (tl.program_id(0) % chunks == 0)
    if results.row_max is None:
        tl.store(results.log_sum + index, row_max + tl.log(row_sum), is_stored)
    else:
        tl.store(results.row_max + index, row_max, is_stored)
        tl.store(results.log_sum + index, tl.log(row_sum), is_stored)
