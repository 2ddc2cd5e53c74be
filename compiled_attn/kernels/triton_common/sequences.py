"""Where a program's sequence lies, if sequences are packed or cached. Tables are clamped, and checked in faults.py.

Packed sequences need no list of their tiles. Sequence `b` gets the slots from `start // rows + b` on, which leaves room
for its last tile, and a program finds its slot's sequence by bisection.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from compiled_attn.kernels import arguments
from compiled_attn.kernels.arguments import Addressing, Matrix, Scoring, Side, Sizes, Table
from compiled_attn.kernels.triton_common.tiles import Head, flat_index, head_at, own_tile

PADDED_ROWS = tl.constexpr(arguments.PADDED_ROWS)


class Sequence(NamedTuple):
    query_start: Any
    queries: Any
    key_start: Any
    keys: Any


@triton.jit
def clamp(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, low), high)


@triton.jit
def span(side: Side, batch: tl.tensor, longest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first row and the length."""
    start, end = tl.zeros_like(batch), side.rows
    if side.starts is not None:
        start = clamp(tl.load(side.starts + batch), 0, end)
        end = clamp(tl.load(side.starts + batch + 1), start, end)
    if side.lengths is not None:
        end = start + clamp(tl.load(side.lengths + batch), 0, end - start)
    if side.skips is not None:
        start = clamp(tl.load(side.skips + batch), start, end)
    return start, tl.minimum(end - start, longest)


@triton.jit
def sequence_at(scoring: Scoring, batch: tl.tensor) -> Sequence:
    query_start, queries = span(scoring.addressing.query, batch, scoring.sizes.queries)
    key_start, keys = span(scoring.addressing.key, batch, scoring.sizes.keys)
    return Sequence(query_start, queries, key_start, keys)


@triton.jit
def local_sizes(call: Scoring, sequence: Sequence) -> Sizes:
    """As if the call had only this sequence's lengths. Triton cannot return a whole `Scoring`, which has constants."""
    sizes, shift = call.sizes, (sequence.keys - sequence.queries) * call.addressing.aligns_ends
    return Sizes(
        sizes.outer, sizes.batch, sizes.heads, sequence.queries, sequence.keys,
        sizes.band_low + shift, sizes.band_high + shift, sizes.group_size, sizes.heads_per_section,
    )  # fmt: skip


@triton.jit
def first_seen_key(addressing: Addressing, sizes: Sizes) -> tl.tensor:
    """For local sizes. Slots and page numbers before it may hold anything."""
    first_query = tl.maximum(sizes.keys - sizes.queries, 0) * addressing.aligns_ends
    chunk = first_query // tl.maximum(addressing.chunk_size, 1) * addressing.chunk_size
    return tl.maximum(sizes.band_low, chunk)


@triton.jit
def first_slot(side: Side, batch: tl.tensor, ROWS: tl.constexpr, spare: tl.tensor) -> tl.tensor:
    return clamp(tl.load(side.starts + batch), 0, side.rows) // ROWS + batch * spare


@triton.jit
def find_slot(
    side: Side, slot: tl.tensor, count: tl.tensor, ROWS: tl.constexpr, spare: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Which of `count` sequences has the slot, and which of its own that is. That may lie before or after its rows."""
    batch = tl.zeros_like(slot)
    while count > 1:
        middle = batch + count // 2
        batch = tl.where(first_slot(side, middle, ROWS, spare) <= slot, middle, batch)
        count -= count // 2
    return batch, slot - first_slot(side, batch, ROWS, spare)


@triton.jit
def stationary_tile(scoring: Scoring, ROWS: tl.constexpr, BY_KEY: tl.constexpr) -> tuple[Head, tl.tensor]:
    """This program's head and tile, of queries or of keys. Those that a causal mask makes the longest go first."""
    sizes = scoring.sizes
    side = scoring.addressing.key if BY_KEY else scoring.addressing.query
    group = sizes.group_size if BY_KEY else 1
    heads, section = sizes.heads // group, sizes.heads_per_section // group
    if side.starts is None:
        tiles = tl.cdiv(side.rows, ROWS)
        flat, rank = own_tile(sizes.outer * sizes.batch * heads, section, tiles)
        head, tile = head_at(flat, sizes.batch, heads), rank if BY_KEY else tiles - 1 - rank
    else:
        slots = side.rows // ROWS + sizes.batch
        flat, rank = own_tile(heads, section, slots)
        batch, tile = find_slot(side, rank if BY_KEY else slots - 1 - rank, sizes.batch, ROWS, 1)
        head = Head(tl.zeros_like(batch), batch, flat)
    return head, tile


@triton.jit
def is_outside(first_row: tl.tensor, length: tl.tensor) -> tl.tensor:
    return (first_row < 0) | (first_row >= length)


@triton.jit
def from_row(matrix: Matrix, row: tl.tensor) -> Matrix:
    data = matrix.data + row.to(tl.int64) * matrix.row_stride
    return Matrix(data, matrix.outer_stride, matrix.batch_stride, matrix.head_stride, matrix.row_stride)


@triton.jit
def first_statistic(scoring: Scoring, head: Head, sequence: Sequence) -> tl.tensor:
    """Where a head's rows begin in a contiguous tensor with one number for each."""
    side = scoring.addressing.query
    index = flat_index(head, scoring.sizes) if side.starts is None else head.head.to(tl.int64)
    return index * side.rows + sequence.query_start


@triton.jit
def padded_rows(rows: Matrix, addressing: Addressing, batch: tl.tensor) -> Matrix:
    """A sequence's part of the vectors of steps/pre_pass.py."""
    data = rows.data
    if addressing.query.starts is not None:
        data += first_slot(addressing.query, batch, PADDED_ROWS, addressing.spare_slots) * PADDED_ROWS
    return Matrix(data, rows.outer_stride, rows.batch_stride, rows.head_stride, rows.row_stride)


@triton.jit
def cache_row(addressing: Addressing, batch: tl.tensor) -> tl.tensor:
    """Not yet clamped."""
    return batch if addressing.key_rows is None else tl.load(addressing.key_rows + batch)


@triton.jit
def entry(table: Table, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return tl.load(table.data + row.to(tl.int64) * table.row_stride + column.to(tl.int64) * table.column_stride)


@triton.jit
def descale(table: Table, batch: tl.tensor, key_head: tl.tensor) -> tl.tensor:
    return 1.0 if table.data is None else entry(table, batch, key_head)
