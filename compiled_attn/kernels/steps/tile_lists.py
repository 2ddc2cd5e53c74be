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
from compiled_attn.kernels.steps.tile_map import BLOCK, CLEAR, HIDDEN, MIXED, scoring_of_map, union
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
    spec = Spec(stationary=stationary, step=step, by_key=by_key, chunk=32, most_norms=_MOST_NORMS)
    args = matrix(problem.call.tile_map, aligned=False), lists, Pointer(counter, aligned=True), products, call
    program.launch(TritonKernel(triton_tile_lists), math.prod(shape[:-1]), *args, Constant(spec))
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
    """A program writes one list: the count of mixed tiles, the count of all, the mixed ones, the clear ones."""
    if products.norms is not None:
        visits_hidden = _may_lift_fills(products, spec)
    if counter is not None:
        tl.store(counter, 0, tl.program_id(0) == 0)
    stationary_tiles = tl.cdiv(call.sizes.keys if spec.by_key else call.sizes.queries, spec.stationary)
    head = head_at(tl.program_id(0) // stationary_tiles, call.sizes.batch, call.sizes.heads)
    sizes, stationary = local_sizes(call, sequence_at(call, head.batch)), tl.program_id(0) % stationary_tiles
    length = sizes.queries if spec.by_key else sizes.keys
    listed = row_address(lists, head, stationary)
    count = 0
    for ARE_CLEAR in tl.static_range(2):
        for chunk in range(tl.cdiv(length, spec.step * spec.chunk)):
            tile = tl.arange(0, spec.chunk) + chunk * spec.chunk
            if spec.by_key:
                state = _tile_states(
                    states, head, tile * spec.step, stationary * spec.stationary, sizes, spec.step, spec.stationary
                )
            else:
                state = _tile_states(
                    states, head, stationary * spec.stationary, tile * spec.step, sizes, spec.stationary, spec.step
                )
            state = tl.where((state == CLEAR) & ((tile + 1) * spec.step > length), MIXED, state)
            if products.norms is not None:
                state = tl.where(visits_hidden & (state == HIDDEN), MIXED, state)
            wanted = (state == (CLEAR if ARE_CLEAR else MIXED)).to(tl.int32)
            tl.store(listed + 1 + count + tl.cumsum(wanted, 0), tile, wanted == 1)
            count += tl.sum(wanted)
        tl.store(listed + ARE_CLEAR, count)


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
    return union(tl.load(row_address(states, head, row) + column, exists, 0).to(tl.int32), 1)


@triton.constexpr_function
def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
