"""From a tile map, the list of tiles that each block of an attention kernel streams."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from compiled_attn.kernels import arguments
from compiled_attn.kernels.arguments import (
    NO_MATRIX,
    Matrix,
    Scoring,
    Sizes,
    matrix,
)
from compiled_attn.kernels.steps.tile_bounds import BLOCK, CLEAR, HIDDEN, MIXED, blocks_at_once
from compiled_attn.kernels.steps.tile_map import scoring_of_map
from compiled_attn.kernels.triton_common.kernel import TritonKernel
from compiled_attn.kernels.triton_common.sequences import local_sizes, sequence_at
from compiled_attn.kernels.triton_common.spec import Spec
from compiled_attn.kernels.triton_common.tiles import Head, Position, head_at, load_tile, row_address
from compiled_attn.problem.layout import Layout, ceil_div, padded_shape
from compiled_attn.problem.records import Problem
from compiled_attn.runtime.launch import NULL, Constant, Pointer, Program
from compiled_attn.runtime.tracing import at_run_time
from compiled_attn.variant.spelling import to_float32

_NORM_ROWS, _MOST_NORMS = 64, 1024
# A program writes so many lists, so that it reads whole sectors of the map even down its columns.
_LISTS_AT_ONCE = 16


class ProductBound(NamedTuple):
    """The map's hidden tiles may be skipped only while ‖q‖·‖k‖ is below `limit`. Without `norms`, they always may."""

    norms: Any  # `count` pairs, from `triton_largest_norms`
    count: Any
    limit: Any


def add_tile_lists(
    program: Program, problem: Problem, stationary: int, step: int, by_key: bool = False, counter: Layout | None = None
) -> Matrix:
    """For each tile of `stationary` queries, lists the tiles of `step` keys to stream. `by_key` swaps the sides.

    The same launch zeroes `counter`, which saves one.
    """
    if (scores := problem.scores).variant.masking is None:
        return NO_MATRIX
    products = _add_product_bound(program, problem)
    stationary_length, length = reversed(scores.shape[-2:]) if by_key else scores.shape[-2:]
    shape = *scores.tile_map.shape[:3], ceil_div(stationary_length, stationary), 2 + ceil_div(length, step)
    lists = matrix(program.allocate(f"lists{len(program.steps)}", Layout.packed(torch.int32, shape)), aligned=False)
    # The lists must end where the attention kernel's sequences do, even if their tables are wrong.
    call = scoring_of_map(scores)._replace(addressing=arguments.scoring(problem).addressing)
    queries, keys = (step, stationary) if by_key else (stationary, step)
    chunk = blocks_at_once(scores)
    spec = Spec(queries=queries, keys=keys, by_key=by_key, lists=_LISTS_AT_ONCE, chunk=chunk, most_norms=_MOST_NORMS)
    args = matrix(problem.call.tile_map, aligned=False), lists, Pointer(counter, aligned=True), products, call
    blocks = math.prod(shape[:3]) * ceil_div(shape[3], _LISTS_AT_ONCE)
    program.launch(TritonKernel(triton_tile_lists, warps=chunk // 8), blocks, *args, Constant(spec))
    return lists


def _add_product_bound(program: Program, problem: Problem) -> ProductBound:
    scores, scale = problem.scores, problem.call.scale
    if scores.largest_product == math.inf or not scale:
        return ProductBound(NULL, 0, 0.0)
    shape = *problem.query.shape[:-1], problem.key.shape[-2]  # packed sequences count as one
    count: Any = torch.sym_min(math.prod(shape[:-2]) * ceil_div(sum(shape[-2:]), _NORM_ROWS), _MOST_NORMS)
    if "norms" not in program.buffers:
        norms = Pointer(program.allocate("norms", Layout.packed(torch.float32, (count, 2))), aligned=True)
        sizes = Sizes._make([*padded_shape(shape), 0, 0, problem.group_size, 1])
        args = matrix(problem.query), matrix(problem.key), norms, sizes
        spec = Spec(rows=_NORM_ROWS, head_dim=problem.head_dim)
        program.launch(TritonKernel(triton_largest_norms), count, *args, Constant(spec))
    limit = at_run_time(to_float32, scores.largest_product / abs(scale))
    return ProductBound(Pointer(program.buffers["norms"]), count, limit)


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
        norms = tl.sum(tile * tile, 1)
        largest = tl.where(norms > largest, norms, largest)  # a row that no sequence uses may be NaN
    return tl.max(largest)


@triton.jit
def _may_lift_fills(products: ProductBound, spec: tl.constexpr) -> tl.tensor:
    pair = products.norms + 2 * tl.minimum(tl.arange(0, spec.most_norms), products.count - 1)
    return tl.sqrt(tl.max(tl.load(pair))) * tl.sqrt(tl.max(tl.load(pair + 1))) >= products.limit


@triton.jit
def triton_tile_lists(
    states: Matrix, lists: Matrix, counter: tl.tensor, products: ProductBound, call: Scoring, spec: tl.constexpr
) -> None:
    """A list has the count of mixed tiles, the count of all, the mixed ones, and then the clear ones."""
    if products.norms is not None:
        visits_hidden = _may_lift_fills(products, spec)
    if counter is not None:
        tl.store(counter, 0, tl.program_id(0) == 0)
    ALONG: tl.constexpr = 0 if spec.by_key else 1  # the axis of the streamed tiles, as in the map
    STEP: tl.constexpr = spec.queries if spec.by_key else spec.keys
    list_count = tl.cdiv(call.sizes.keys, spec.keys) if spec.by_key else tl.cdiv(call.sizes.queries, spec.queries)
    groups = tl.cdiv(list_count, spec.lists)
    head = head_at(tl.program_id(0) // groups, call.sizes.batch, call.sizes.heads)
    stationary = (tl.program_id(0) % groups * spec.lists + tl.arange(0, spec.lists)).expand_dims(ALONG)
    sizes = local_sizes(call, sequence_at(call, head.batch))
    length = sizes.queries if spec.by_key else sizes.keys
    listed, count = row_address(lists, head, stationary), tl.zeros_like(stationary)
    start, end = tl.full([], 0, tl.int32), tl.cdiv(length, STEP * spec.chunk)
    for ARE_CLEAR in tl.static_range(2):
        first_seen, last_seen = end, start - 1
        for chunk in range(start, end):
            tile = (tl.arange(0, spec.chunk) + chunk * spec.chunk).expand_dims(1 - ALONG)
            row, column = (tile, stationary) if spec.by_key else (stationary, tile)
            state = _tile_states(states, head, row * spec.queries, column * spec.keys, sizes, spec)
            state = tl.where((state == CLEAR) & ((tile + 1) * STEP > length), MIXED, state)
            if products.norms is not None:
                state = tl.where(visits_hidden & (state == HIDDEN), MIXED, state)
            if tl.max(state) > HIDDEN:
                wanted = (state == (CLEAR if ARE_CLEAR else MIXED)).to(tl.int32)
                tl.store(listed + 1 + count + tl.cumsum(wanted, ALONG), tile, wanted == 1)
                count += tl.sum(wanted, ALONG, keep_dims=True)
                first_seen, last_seen = tl.minimum(first_seen, chunk), tl.maximum(last_seen, chunk)
        tl.store(listed + ARE_CLEAR, count, stationary < list_count)
        start, end = first_seen, last_seen + 1


@triton.jit
def is_hidden(states: Matrix, corner: Position, sizes: Sizes, spec: tl.constexpr) -> tl.tensor:
    """Whether the tile map, or without one the band, hides a whole tile."""
    if states.data is not None:
        head = Head(corner.outer, corner.batch, corner.head)
        hidden = _tile_states(states, head, corner.i, corner.j, sizes, spec) == HIDDEN
    else:
        distance = corner.j - corner.i
        hidden = (distance - spec.queries >= sizes.band_high) | (distance + spec.keys <= sizes.band_low)
    return hidden


@triton.jit
def _tile_states(
    states: Matrix, head: Head, first_query: tl.tensor, first_key: tl.tensor, sizes: Sizes, spec: tl.constexpr
) -> tl.tensor:
    """A tile past the end has the state 0."""
    state = first_query * 0 + first_key * 0
    for down in tl.static_range(_most_blocks_in(spec.queries)):
        row = first_query // BLOCK + down
        has_row = tl.maximum(row * BLOCK, first_query) < tl.minimum(first_query + spec.queries, sizes.queries)
        for across in tl.static_range(_most_blocks_in(spec.keys)):
            column = first_key // BLOCK + across
            has_column = tl.maximum(column * BLOCK, first_key) < tl.minimum(first_key + spec.keys, sizes.keys)
            state |= tl.load(row_address(states, head, row) + column, has_row & has_column, 0).to(tl.int32)
    return state


@triton.constexpr_function
def _most_blocks_in(side: int) -> int:
    """Along one side of a tile, which starts at a multiple of that."""
    return (side - math.gcd(side, BLOCK.value) + BLOCK.value - 1) // BLOCK.value + 1
