"""The first step towards a tile map: it judges blocks by the masks' intervals, and leaves open what they cannot say."""

import functools
import math

import torch
import triton
import triton.language as tl

from compiled_attn.kernels.arguments import Matrix, Scoring, Sizes
from compiled_attn.kernels.triton_common.kernel import TritonKernel
from compiled_attn.kernels.triton_common.scores import evaluate
from compiled_attn.kernels.triton_common.sequences import local_sizes, sequence_at
from compiled_attn.kernels.triton_common.spec import Spec, jit_expression
from compiled_attn.kernels.triton_common.tiles import Position, head_at, row_address
from compiled_attn.problem import tile_map as map_format
from compiled_attn.problem.layout import ceil_div
from compiled_attn.problem.records import Scores
from compiled_attn.runtime.launch import Constant, Program
from compiled_attn.variant.expression import TRUE, Expr, constant
from compiled_attn.variant.intervals import interval_of, is_one_sided
from compiled_attn.variant.masking import Masking
from compiled_attn.variant.primitives import Kind

BLOCK, MIN_BLOCKS = tl.constexpr(map_format.BLOCK), tl.constexpr(map_format.MIN_BLOCKS)
HIDDEN, CLEAR, MIXED = map(tl.constexpr, (map_format.HIDDEN, map_format.CLEAR, map_format.MIXED))
# Two states that a finished map does not have. A filled block is hidden if each of its rows keeps a key elsewhere.
FILLED, OPEN = tl.constexpr(4), tl.constexpr(5)


def blocks_at_once(scores: Scores) -> int:
    """Along each side of the part of a map that one program takes. It runs on an eighth as many warps."""
    return 16 if torch.sym_max(*scores.shape[-2:]) <= 16 * map_format.BLOCK else 64


@functools.lru_cache(maxsize=256)
def state_from_intervals(masking: Masking) -> Expr:
    """A block's state, without regard to the band."""
    clear = interval_of(masking.clear)
    is_mixed = TRUE if is_one_sided(*conditions_of(masking)) else clear.high if is_one_sided(masking.clear) else ~TRUE
    filled = ~TRUE if masking.filled is None else interval_of(masking.filled).low
    state = constant(OPEN.value, Kind.INT)
    for holds, then in (
        (is_mixed, MIXED),
        (filled, FILLED),
        (interval_of(masking.hidden).low, HIDDEN),
        (clear.low, CLEAR),
    ):
        state = holds.where(then.value, state)
    return state


def conditions_of(masking: Masking) -> list[Expr]:
    return [condition for condition in masking if condition is not None]


def add_tile_bounds(program: Program, scores: Scores, states: Matrix, call: Scoring, state: Expr) -> None:
    (*leading, rows, columns), side = scores.tile_map.shape, blocks_at_once(scores)
    aligns_ends = scores.sequences is not None and scores.sequences.aligns_ends
    spec = Spec(side=side, aligns_ends=aligns_ends, state=jit_expression(state, scores.device.is_nvidia))
    blocks = math.prod(leading) * ceil_div(rows, side) * ceil_div(columns, side)
    program.launch(TritonKernel(triton_tile_bounds, warps=side // 8), blocks, states, call, Constant(spec))


@triton.jit
def triton_tile_bounds(states: Matrix, call: Scoring, spec: tl.constexpr) -> None:
    """A program takes a square of blocks, and evaluates only along its sides."""
    rows, columns = map_sides(call.sizes)
    across, down = tl.cdiv(columns, spec.side), tl.cdiv(rows, spec.side)
    head = head_at(tl.program_id(0) // across // down, call.sizes.batch, call.sizes.heads)
    first_row, first_column = tl.program_id(0) // across % down * spec.side, tl.program_id(0) % across * spec.side
    row, column = first_row + tl.arange(0, spec.side), first_column + tl.arange(0, spec.side)
    sizes = local_sizes(call, sequence_at(call, head.batch))
    target = row_address(states, head, row[:, None]) + column[None, :]
    exists = (row[:, None] < rows) & (column[None, :] < columns)
    distance = (first_column - first_row) * BLOCK
    if (distance + spec.side * BLOCK <= sizes.band_low) | (distance - spec.side * BLOCK >= sizes.band_high):
        tl.store(target, HIDDEN, exists)
        return
    at = Position(head.outer, head.batch, head.head, _positions(row, sizes.queries), _positions(column, sizes.keys))
    state = evaluate(spec.state, None, None, at, Scoring(sizes, 0.0, (), call.addressing, call.operands), spec)
    tl.store(target, within_band(state, row[:, None], column[None, :], sizes), exists)


@triton.jit
def _positions(blocks: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.minimum(blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :], tl.maximum(length - 1, 0))


@triton.jit
def map_sides(sizes: Sizes) -> tuple[tl.tensor, tl.tensor]:
    return tl.maximum(tl.cdiv(sizes.queries, BLOCK), MIN_BLOCKS), tl.maximum(tl.cdiv(sizes.keys, BLOCK), MIN_BLOCKS)


@triton.jit
def within_band(state: tl.tensor, row: tl.tensor, column: tl.tensor, sizes: Sizes) -> tl.tensor:
    """What the band and the sequences' ends make of a block's state."""
    first_query, first_key = row * BLOCK, column * BLOCK
    least = first_key - tl.minimum(first_query + BLOCK, sizes.queries) + 1  # of j - i
    most = tl.minimum(first_key + BLOCK, sizes.keys) - 1 - first_query
    state = tl.where((state == CLEAR) & ((least < sizes.band_low) | (most > sizes.band_high)), MIXED, state)
    exists = (first_query < sizes.queries) & (first_key < sizes.keys)
    return tl.where(exists & (most >= sizes.band_low) & (least <= sizes.band_high), state, HIDDEN)
