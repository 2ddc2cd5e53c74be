"""Copies and sums between the layouts and dtypes that users have and those that the kernels need."""

import triton
import triton.language as tl

from compiled_attn.kernels.arguments import Matrix, Sizes, Strided
from compiled_attn.kernels.triton.tiles import head_at, padded_width, row_address


@triton.jit
def triton_aligned_copy(source: Strided, target: Matrix, sizes: Sizes, spec: tl.constexpr) -> None:
    """For TMA. Neighbouring programs take the same tile of different heads, which are often adjacent in the source."""
    heads, key_tiles = sizes.outer * sizes.batch * sizes.heads, tl.cdiv(sizes.keys, spec.keys)
    head, tile = head_at(tl.program_id(0) % heads, sizes.batch, sizes.heads), tl.program_id(0) // heads
    i = tile // key_tiles * spec.queries + tl.arange(0, spec.queries)[:, None]
    j = tile % key_tiles * spec.keys + tl.arange(0, spec.keys)[None, :]
    strides = source.strides
    start = source.data + head.outer * strides[0] + head.batch * strides[1] + head.head * strides[2]
    values = tl.load(start + i * strides[3] + j * strides[4], (i < sizes.queries) & (j < sizes.keys), 0)
    padded_keys = tl.cdiv(sizes.keys, spec.alignment) * spec.alignment
    tl.store(row_address(target, head, i) + j, values, (i < sizes.queries) & (j < padded_keys))


@triton.jit
def triton_accumulate(total: Matrix, term: Matrix, sizes: Sizes, spec: tl.constexpr) -> None:
    tiles = tl.cdiv(sizes.queries, spec.rows)
    head = head_at(tl.program_id(0) // tiles, sizes.batch, sizes.heads)
    row = tl.program_id(0) % tiles * spec.rows + tl.arange(0, spec.rows)[:, None]
    column = tl.arange(0, padded_width(spec.width))[None, :]
    target, exists = row_address(total, head, row) + column, (row < sizes.queries) & (column < spec.width)
    tl.store(target, tl.load(target, exists) + tl.load(row_address(term, head, row) + column, exists), exists)


@triton.jit
def triton_bias_gradient(sums: Matrix, target: Matrix, sizes: Sizes, spec: tl.constexpr) -> None:
    """Rounds the sums of cuda/hopper/bias_sums.cuh, and puts them in order."""
    query_tiles, key_tiles = tl.cdiv(sizes.queries, spec.queries), tl.cdiv(sizes.keys, spec.keys)
    head = head_at(tl.program_id(0) // key_tiles // query_tiles, sizes.batch, sizes.heads)
    first_query = tl.program_id(0) // key_tiles % query_tiles * spec.queries
    first_key = tl.program_id(0) % key_tiles * spec.keys
    rows = row_address(sums, head, first_key // 16 + tl.arange(0, spec.keys // 16)[:, None])
    tile = tl.load(rows + first_query * 16 + tl.arange(0, spec.queries * 16)[None, :])
    # The axes: 16 keys, 8 queries, a key, 2 queries, 8 keys, a query.
    tile = tile.reshape(spec.keys // 16, spec.queries // 8, 8, 4, 2, 2).permute(1, 3, 5, 0, 4, 2)
    i, j = first_query + tl.arange(0, spec.queries)[:, None], first_key + tl.arange(0, spec.keys)[None, :]
    exists = (i < sizes.queries) & (j < sizes.keys)
    tl.store(row_address(target, head, i) + j, tile.reshape(spec.queries, spec.keys), exists)
