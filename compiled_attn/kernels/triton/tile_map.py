"""Makes a tile map, and from it the list of tiles that each program of an attention kernel visits."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from compiled_attn.kernels.arguments import Matrix, Operands, Sizes
from compiled_attn.kernels.triton.tiles import Head, Position, head_at, is_inside, load_tile, row_address
from compiled_attn.problem import tile_map as map_format

BLOCK, MIN_BLOCKS = tl.constexpr(map_format.BLOCK), tl.constexpr(map_format.MIN_BLOCKS)
HIDDEN, CLEAR, MIXED = map(tl.constexpr, (map_format.HIDDEN, map_format.CLEAR, map_format.MIXED))


class ProductBound(NamedTuple):
    """The map's hidden tiles may be skipped only while ‖q‖·‖k‖ is below `limit`. Without `norms`, they always may."""

    norms: Any  # `count` pairs, from `triton_largest_norms`
    count: Any
    limit: Any


@triton.jit
def triton_tile_map(states: Matrix, sizes: Sizes, operands: Operands, spec: tl.constexpr) -> None:
    """A program classifies one row of blocks."""
    row_blocks = tl.maximum(tl.cdiv(sizes.queries, BLOCK), MIN_BLOCKS)
    head, row = head_at(tl.program_id(0) // row_blocks, sizes.batch, sizes.heads), tl.program_id(0) % row_blocks
    i = row * BLOCK + tl.arange(0, BLOCK)[:, None]

    keeps_a_key, searched = i >= sizes.queries, tl.maximum(row * BLOCK + sizes.band_low, 0) // spec.keys
    for chunk in range(tl.cdiv(sizes.keys, spec.keys)):
        at = Position(head.outer, head.batch, head.head, i, tl.arange(0, spec.keys)[None, :] + chunk * spec.keys)
        inside = is_inside(at, sizes, spec.has_band)
        untouched = inside & spec.clear(None, None, at, operands)
        clear = untouched | (at.i >= sizes.queries) | (at.j >= sizes.keys)
        column = tl.arange(0, spec.keys // BLOCK) + chunk * (spec.keys // BLOCK)
        state = tl.full(column.shape, CLEAR, tl.int32)
        may_hide = tl.min(clear.to(tl.int32)) == 0
        if spec.reads_biases:  # which costs most, and is in vain if the masks leave a key of each block alone
            state = _block_states(untouched, clear)
            may_hide = tl.max(((state == HIDDEN) & (column * BLOCK < sizes.keys)).to(tl.int32)) > 0
        if may_hide:
            hidden = ~inside | spec.hidden(None, None, at, operands)
            if spec.filled is not None:
                keeps_a_key, searched = _find_kept_keys(keeps_a_key, searched, at, sizes, operands, spec)
                hidden |= keeps_a_key & spec.filled(None, None, at, operands)
            state = _block_states(~hidden, clear)
        tl.store(row_address(states, head, row) + column, state, (column * BLOCK < sizes.keys) | (column < MIN_BLOCKS))


@triton.jit
def _find_kept_keys(
    keeps_a_key: tl.tensor, chunk: tl.tensor, rows: Position, sizes: Sizes, operands: Operands, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Goes on from `chunk` until every row has one, or none is left."""
    while (chunk * spec.keys < sizes.keys) & (tl.min(keeps_a_key.to(tl.int32)) == 0):
        at = Position(rows.outer, rows.batch, rows.head, rows.i, tl.arange(0, spec.keys)[None, :] + chunk * spec.keys)
        kept = is_inside(at, sizes, spec.has_band) & spec.kept(None, None, at, operands)
        keeps_a_key |= tl.max(kept.to(tl.int32), 1, keep_dims=True) > 0
        chunk += 1
    return keeps_a_key, chunk


@triton.jit
def _block_states(shown: tl.tensor, clear: tl.tensor) -> tl.tensor:
    votes = tl.where(shown, CLEAR, 0) | tl.where(clear, 0, HIDDEN)  # each rules out one of the pure states
    state = _union(_union(votes, 0).reshape(votes.shape[1] // BLOCK, BLOCK), 1)  # rows first: a thread has them all
    return tl.where(state & CLEAR == 0, HIDDEN, state)


@triton.jit
def triton_boolean_tile_map(states: Matrix, mask: Matrix, sizes: Sizes, spec: tl.constexpr) -> None:
    """The same for one boolean tensor, read four keys at a time. A program classifies `spec.keys` of a row."""
    chunks, row_blocks = tl.cdiv(sizes.keys, spec.keys), tl.cdiv(sizes.queries, BLOCK)
    chunk, row = tl.program_id(0) % chunks, tl.program_id(0) // chunks % row_blocks
    head = head_at(tl.program_id(0) // chunks // row_blocks, sizes.batch, sizes.heads)
    i = tl.minimum(row * BLOCK + tl.arange(0, BLOCK), sizes.queries - 1)[:, None]
    word = chunk * (spec.keys // 4) + tl.arange(0, spec.keys // 4)[None, :]
    words = tl.load(row_address(mask, head, i) + word, word < sizes.keys // BLOCK * 4, 0)
    votes = _union(tl.where(words == 0, 0, CLEAR) | tl.where(words == 0x01010101, 0, HIDDEN), 0)
    state = _union(votes.reshape(spec.keys // BLOCK, 4), 1)

    column = chunk * (spec.keys // BLOCK) + tl.arange(0, spec.keys // BLOCK)
    least, most = (column - row - 1) * BLOCK + 1, (column - row + 1) * BLOCK - 1  # of j - i
    state |= tl.where((least < sizes.band_low) | (most > sizes.band_high), HIDDEN, 0)
    state = tl.where((most < sizes.band_low) | (least > sizes.band_high), HIDDEN, state)
    tl.store(row_address(states, head, row) + column, state, column * BLOCK < sizes.keys)


@triton.jit
def triton_largest_norms(query: Matrix, key: Matrix, norms: tl.tensor, sizes: Sizes, spec: tl.constexpr) -> None:
    """Programs share out the rows, and each leaves the largest squared norm of its queries, and that of its keys."""
    pair = norms + 2 * tl.program_id(0)
    tl.store(pair, _largest_norm(query, sizes, sizes.heads, sizes.queries, spec))
    tl.store(pair + 1, _largest_norm(key, sizes, sizes.heads // sizes.group_size, sizes.keys, spec))


@triton.jit
def _largest_norm(matrix: Matrix, sizes: Sizes, heads: tl.tensor, rows: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    tiles, largest = tl.cdiv(rows, spec.rows), tl.zeros([spec.rows], tl.float32)
    for index in range(tl.program_id(0), sizes.outer * sizes.batch * heads * tiles, tl.num_programs(0)):
        head, first = head_at(tl.cast(index // tiles, tl.int32), sizes.batch, heads), index % tiles * spec.rows
        tile = load_tile(matrix, head, first, rows, spec.rows, spec.head_dim).to(tl.float32)
        largest = tl.maximum(largest, tl.sum(tile * tile, 1))
    return tl.max(largest)


@triton.jit
def _may_lift_fills(products: ProductBound, spec: tl.constexpr) -> tl.tensor:
    pair = products.norms + 2 * tl.minimum(tl.arange(0, spec.most_norms), products.count - 1)
    return tl.sqrt(tl.max(tl.load(pair))) * tl.sqrt(tl.max(tl.load(pair + 1))) >= products.limit


@triton.jit
def triton_tile_lists(
    states: Matrix, lists: Matrix, counter: tl.tensor, products: ProductBound, sizes: Sizes, spec: tl.constexpr
) -> None:
    """A program writes one list: the count of mixed tiles, the count of all, the mixed ones, the clear ones."""
    if products.norms is not None:
        visits_hidden = _may_lift_fills(products, spec)
    if counter is not None:
        tl.store(counter, 0, tl.program_id(0) == 0)
    own_tiles = tl.cdiv(sizes.keys if spec.by_key else sizes.queries, spec.own)
    length = sizes.queries if spec.by_key else sizes.keys
    head, own = head_at(tl.program_id(0) // own_tiles, sizes.batch, sizes.heads), tl.program_id(0) % own_tiles
    listed = row_address(lists, head, own)
    count = 0
    for part in tl.static_range(2):
        for chunk in range(tl.cdiv(length, spec.step * spec.chunk)):
            tile = tl.arange(0, spec.chunk) + chunk * spec.chunk
            if spec.by_key:
                state = _tile_states(states, head, tile * spec.step, own * spec.own, sizes, spec.step, spec.own)
            else:
                state = _tile_states(states, head, own * spec.own, tile * spec.step, sizes, spec.own, spec.step)
            state = tl.where((state == CLEAR) & ((tile + 1) * spec.step > length), MIXED, state)
            if products.norms is not None:
                state = tl.where(visits_hidden & (state == HIDDEN), MIXED, state)
            wanted = (state == (CLEAR if part else MIXED)).to(tl.int32)
            tl.store(listed + 1 + count + tl.cumsum(wanted, 0), tile, wanted == 1)
            count += tl.sum(wanted)
        tl.store(listed + part, count)


@triton.jit
def is_hidden(states: Matrix, corner: Position, sizes: Sizes, spec: tl.constexpr) -> tl.tensor:
    """Whether the tile map, or without one the band, hides a whole tile."""
    if states.data is not None:
        head, first_query = Head(corner.outer, corner.batch, corner.head), corner.i + tl.zeros([1], tl.int32)
        hidden = tl.max(_tile_states(states, head, first_query, corner.j, sizes, spec.queries, spec.keys)) == HIDDEN
    else:
        distance = corner.j - corner.i
        hidden = (distance - spec.queries >= sizes.band_high) | (distance + spec.keys <= sizes.band_low)
    return hidden


@triton.jit
def _tile_states(
    states: Matrix,
    head: Head,
    first_query: tl.tensor,
    first_key: tl.tensor,
    sizes: Sizes,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """The states of a vector of tiles; 0 for a tile past the end."""
    first_query, first_key = tl.broadcast(first_query, first_key)
    block = tl.arange(0, _power_of_two(QUERIES // BLOCK * (KEYS // BLOCK)))[None, :]
    row = first_query[:, None] // BLOCK + block // (KEYS // BLOCK)
    column = first_key[:, None] // BLOCK + block % (KEYS // BLOCK)
    exists = (
        (block < QUERIES // BLOCK * (KEYS // BLOCK)) & (row * BLOCK < sizes.queries) & (column * BLOCK < sizes.keys)
    )
    return _union(tl.load(row_address(states, head, row) + column, exists, 0).to(tl.int32), 1)


@triton.jit
def _union(states: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.max(states & HIDDEN, AXIS) | tl.max(states & CLEAR, AXIS)


@triton.constexpr_function
def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
