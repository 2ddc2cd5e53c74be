"""Which tile a program holds stationary, which tiles it streams, and how it reads and writes them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from compiled_attn.kernels.arguments import Matrix, Sizes, Strided


class Head(NamedTuple):
    outer: Any
    batch: Any
    head: Any


class Position(NamedTuple):
    """Where a tile's scores are. `i` and `j` broadcast against each other, either way round."""

    outer: Any
    batch: Any
    head: Any
    i: Any
    j: Any


class StreamedTiles(NamedTuple):
    """First `mixed` tiles, which the band, a mask or the sequence's end touches, then clear ones."""

    mixed: Any
    total: Any
    listed: Any  # with a tile map, their numbers
    first: Any  # otherwise, the band's first tile,
    first_clear: Any  # and the first of its clear ones


@triton.jit
def head_at(flat: tl.tensor, batch: tl.tensor, heads: tl.tensor) -> Head:
    return Head(flat // heads // batch, flat // heads % batch, flat % heads)


@triton.jit
def flat_index(head: Head, sizes: Sizes) -> tl.tensor:
    return (head.outer.to(tl.int64) * sizes.batch + head.batch) * sizes.heads + head.head


@triton.jit
def key_head_of(head: Head, sizes: Sizes) -> Head:
    return Head(head.outer, head.batch, head.head // sizes.group_size)


@triton.jit
def own_tile(heads: tl.tensor, section_heads: tl.tensor, tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's head and tile. Heads go in sections that fit the L2 cache, and tile 0 of each goes first."""
    section_heads = tl.minimum(section_heads, heads)
    first = tl.program_id(0) // (section_heads * tiles) * section_heads
    rank = tl.program_id(0) - first * tiles
    count = tl.minimum(section_heads, heads - first)
    return first + rank % count, rank // count


@triton.jit
def row_address(matrix: Matrix, head: Head, row: tl.tensor) -> tl.tensor:
    start = head.outer.to(tl.int64) * matrix.outer_stride + head.batch.to(tl.int64) * matrix.batch_stride
    return matrix.data + start + head.head.to(tl.int64) * matrix.head_stride + row.to(tl.int64) * matrix.row_stride


@triton.jit
def cached_address(cache: Strided, head: Head, slot: tl.tensor, column: tl.tensor) -> tl.tensor:
    strides = cache.strides
    start = head.outer * strides[0] + head.batch * strides[1] + head.head * strides[2] + slot * strides[3]
    return cache.data + start[:, None] + column * strides[4]


@triton.jit
def load_tile(
    matrix: Matrix,
    head: Head,
    start: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    MAY_OVERHANG: tl.constexpr = True,
) -> tl.tensor:
    """Rows from `start`, padded with zeros to a width that `tl.dot` takes."""
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, padded_width(WIDTH))[None, :]
    addresses = row_address(matrix, head, start) + (rows * matrix.row_stride + columns)
    if MAY_OVERHANG:
        tile = tl.load(addresses, (rows < length - start) & (columns < WIDTH), 0.0)
    elif padded_width(WIDTH) > WIDTH:
        tile = tl.load(addresses, columns < WIDTH, 0.0)
    else:
        tile = tl.load(addresses)
    return tile


@triton.jit
def store_tile(
    matrix: Matrix, head: Head, start: tl.tensor, length: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr
) -> None:
    rows, columns = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    addresses = row_address(matrix, head, start + rows) + columns
    tl.store(addresses, tile.to(matrix.data.dtype.element_ty), (rows < length - start) & (columns < WIDTH))


@triton.constexpr_function
def padded_width(width: int) -> int:
    return max(16, 1 << (width - 1).bit_length())


@triton.jit
def is_inside(at: Position, sizes: Sizes, HAS_BAND: tl.constexpr) -> tl.tensor:
    """Inside the band and both sequences."""
    if at.i.shape[1] == 1:
        return _in_row(at.i, at.j, sizes.queries, sizes.keys, sizes.band_low, sizes.band_high, HAS_BAND)
    else:
        return _in_row(at.j, at.i, sizes.keys, sizes.queries, -sizes.band_high, -sizes.band_low, HAS_BAND)


@triton.jit
def _in_row(
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    HAS_BAND: tl.constexpr,
) -> tl.tensor:
    """One comparison per score, where four would be plain. A thread has few rows, so work per row is cheap."""
    if HAS_BAND:
        count = tl.where(row < rows, tl.maximum(tl.minimum(row + high + 1, columns) - (row + low), 0), 0)
        return (column - (row + low)).to(tl.uint32) < count.to(tl.uint32)
    else:
        return column < tl.where(row < rows, columns, 0)


@triton.jit
def streamed_keys(lists: Matrix, head: Head, tile: tl.tensor, sizes: Sizes, spec: tl.constexpr) -> StreamedTiles:
    """The key tiles that a tile of queries sees."""
    first = tile * spec.queries
    last = tl.minimum(first + spec.queries, sizes.queries) - 1
    return _streamed(lists, head, tile, first, last, sizes.band_low, sizes.band_high, sizes.keys, spec.keys)


@triton.jit
def streamed_queries(lists: Matrix, head: Head, tile: tl.tensor, sizes: Sizes, spec: tl.constexpr) -> StreamedTiles:
    """The query tiles that see a tile of keys."""
    first = tile * spec.keys
    last = tl.minimum(first + spec.keys, sizes.keys) - 1
    return _streamed(lists, head, tile, first, last, -sizes.band_high, -sizes.band_low, sizes.queries, spec.queries)


@triton.jit
def _streamed(
    lists: Matrix,
    head: Head,
    tile: tl.tensor,
    first_row: tl.tensor,
    last_row: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    length: tl.tensor,
    STEP: tl.constexpr,
) -> StreamedTiles:
    if lists.data is not None:
        listed = row_address(lists, head, tile)
        streamed = StreamedTiles(tl.load(listed), tl.load(listed + 1), listed + 2, 0, 0)
    else:
        first = tl.maximum(first_row + low, 0) // STEP
        end = tl.maximum(tl.cdiv(tl.minimum(last_row + high + 1, length), STEP), first)
        first_clear = tl.minimum(tl.cdiv(tl.maximum(last_row + low, 0), STEP), end)
        clear = tl.maximum(tl.minimum(first_row + high + 1, length) // STEP - first_clear, 0)
        streamed = StreamedTiles(end - first - clear, end - first, 0, first, first_clear)
    return streamed


@triton.jit
def streamed_tile(streamed: StreamedTiles, step: tl.tensor, MIXED: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    if spec.has_tile_map:
        tile = tl.load(streamed.listed + step)
    elif MIXED:
        tile = streamed.first + step
        tile = tl.where(tile < streamed.first_clear, tile, tile + streamed.total - streamed.mixed)
    else:
        tile = streamed.first_clear + step - streamed.mixed
    return tile
