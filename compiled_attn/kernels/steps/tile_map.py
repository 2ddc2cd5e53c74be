"""Makes a tile map. It looks at single scores only in the blocks that `tile_bounds.py` leaves open."""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from compiled_attn.kernels import arguments
from compiled_attn.kernels.arguments import Matrix, Scoring, matrix
from compiled_attn.kernels.steps.tile_bounds import (
    BLOCK,
    CLEAR,
    FILLED,
    HIDDEN,
    MIXED,
    OPEN,
    add_tile_bounds,
    conditions_of,
    map_sides,
    state_from_intervals,
    within_band,
)
from compiled_attn.kernels.triton_common.kernel import TritonKernel
from compiled_attn.kernels.triton_common.scores import evaluate
from compiled_attn.kernels.triton_common.sequences import clamp, local_sizes, sequence_at
from compiled_attn.kernels.triton_common.spec import Spec, jit_expression
from compiled_attn.kernels.triton_common.tiles import Head, Position, head_at, is_inside, row_address
from compiled_attn.problem.layout import Layout, ceil_div
from compiled_attn.problem.records import Scores
from compiled_attn.runtime.launch import NULL, Constant, Program
from compiled_attn.variant.bounds import MAX_SIZE
from compiled_attn.variant.intervals import is_one_sided

_KEYS_IN_WORDS = 256
_PROGRAMS_PER_MULTIPROCESSOR, _MOST_BLOCKS_EACH = 8, 2**20


def describe_tile_map(scores: Scores) -> Program:
    masking = scores.variant.masking
    assert masking is not None
    program = Program(scores.device)
    program.results = layout = program.allocate("tile_map", scores.tile_map)
    states, call, rows = matrix(layout, aligned=False), scoring_of_map(scores), math.prod(layout.shape[:-1])
    if mask := _mask_in_words(scores):
        blocks, spec = rows * ceil_div(scores.shape[-1], _KEYS_IN_WORDS), Spec(keys=_KEYS_IN_WORDS)
        program.launch(TritonKernel(triton_boolean_tile_map), blocks, states, mask, call, Constant(spec))
        return program
    call, state = call._replace(operands=arguments.operands(scores)), state_from_intervals(masking)
    if has_bounds := not state.is_constant(OPEN.value):
        add_tile_bounds(program, scores, states, call, state)
    if masking.filled is None and is_one_sided(*conditions_of(masking)):  # then the intervals are exact
        return program
    roots = masking._asdict()
    spec = Spec(
        chunk=1024,
        has_bounds=has_bounds,
        has_band=bool(scores.variant.limits),
        aligns_ends=scores.sequences is not None and scores.sequences.aligns_ends,
        **{name: None if x is None else jit_expression(x, scores.device.is_nvidia) for name, x in roots.items()},
    )
    heads, enough = math.prod(layout.shape[:-2]), _PROGRAMS_PER_MULTIPROCESSOR * scores.device.multiprocessors
    each: Any = torch.sym_min(ceil_div(rows * layout.shape[-1], enough), _MOST_BLOCKS_EACH)
    blocks = heads * ceil_div(math.prod(layout.shape[-2:]), each)
    program.launch(TritonKernel(triton_tile_map, warps=8), blocks, states, each, call, Constant(spec))
    return program


def scoring_of_map(scores: Scores) -> Scoring:
    """With the map's batch and heads, and only what says where each packed sequence ends."""
    sizes = arguments.sizes(scores._replace(shape=(*scores.tile_map.shape[:3], *scores.shape[-2:])))
    lengths = scores.shape[-2:] if scores.sequences is None else [MAX_SIZE] * 2
    query, key = (Layout.packed(torch.uint8, (length, 1)) for length in lengths)
    return Scoring(sizes, 0.0, (), arguments.addressing(scores.sequences, query, key)._replace(fault_word=NULL), ())


def _mask_in_words(scores: Scores) -> Matrix | None:
    """The variant's one mask as int32, if it is an aligned boolean matrix that hides whatever it does not show."""
    variant = scores.variant
    assert variant.masking is not None
    view = scores.view(variant.masking.clear)
    if view is None or variant.shown_score is not variant.clear_score or variant.masking.filled is not None:
        return None
    if (
        is_one_sided(variant.masking.clear)
        or not view.suits_tma
        or view.shape[-1] % 16
        or view.shape[-1] <= BLOCK.value
    ):
        return None
    return matrix(view._replace(dtype=torch.int32, strides=tuple(stride // 4 for stride in view.strides)))


@triton.jit
def triton_tile_map(states: Matrix, each: tl.tensor, call: Scoring, spec: tl.constexpr) -> None:
    """A program takes `each` of a head's blocks, which are numbered row by row."""
    rows, columns = map_sides(call.sizes)
    count = rows.to(tl.int64) * columns
    shares = tl.cdiv(count, each).to(tl.int32)
    head = head_at(tl.program_id(0) // shares, call.sizes.batch, call.sizes.heads)
    first = (tl.program_id(0) % shares).to(tl.int64) * each
    first_row, start = (first // columns).to(tl.int32), (first % columns).to(tl.int32)
    end, sizes = start + tl.minimum(count - first, each).to(tl.int32), local_sizes(call, sequence_at(call, head.batch))
    scoring = Scoring(sizes, 0.0, (), call.addressing, call.operands)
    searched_row, meaning_of_fills = tl.full([], -1, tl.int32), tl.full([], MIXED, tl.int32)
    for chunk in range(tl.cdiv(end - start, spec.chunk)):
        block = start + chunk * spec.chunk + tl.arange(0, spec.chunk)  # counted from the first row's start
        address = row_address(states, head, first_row) + block
        if spec.has_bounds:
            state = tl.load(address, block < end, HIDDEN).to(tl.int32)
        else:
            state = within_band(tl.full([], OPEN, tl.int32), first_row + block // columns, block % columns, sizes)
            state = tl.where(block < end, state, HIDDEN)
        found, is_open = _first_unsettled(state, block, end)
        while found < end:
            row = first_row + found // columns
            if is_open:
                state = tl.where(block == found, _look_inside(head, row, found % columns, scoring, spec), state)
            elif spec.filled is not None:
                if row != searched_row:
                    meaning_of_fills = tl.where(_keeps_a_key(head, row, scoring, spec), HIDDEN, MIXED)
                    searched_row = row
                is_in_row = block < (row - first_row + 1) * columns
                state = tl.where((state == FILLED) & is_in_row, meaning_of_fills, state)
            found, is_open = _first_unsettled(state, block, end)
        tl.store(address, state, block < end)


@triton.jit
def _first_unsettled(state: tl.tensor, block: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """That block, or else `end`, and whether it is open rather than filled."""
    both = tl.min(tl.where(state >= FILLED, 2 * block + state - FILLED, 2 * end))
    return both // 2, both % 2 == 1


@triton.jit
def _scores_in(head: Head, row: tl.tensor, column: tl.tensor) -> Position:
    i, j = row * BLOCK + tl.arange(0, BLOCK)[:, None], column * BLOCK + tl.arange(0, BLOCK)[None, :]
    return Position(head.outer, head.batch, head.head, i, j)


@triton.jit
def _look_inside(head: Head, row: tl.tensor, column: tl.tensor, scoring: Scoring, spec: tl.constexpr) -> tl.tensor:
    """It reads biases, which costs most, only if the masks touch every score."""
    at, sizes = _scores_in(head, row, column), scoring.sizes
    inside = is_inside(at, sizes, spec.has_band)
    untouched = tl.sum((inside & evaluate(spec.clear, None, None, at, scoring, spec)).to(tl.int32))
    count = tl.minimum(sizes.queries - row * BLOCK, BLOCK) * tl.minimum(sizes.keys - column * BLOCK, BLOCK)
    state = tl.where(untouched == count, CLEAR, MIXED)
    if untouched == 0:
        shown = inside & ~evaluate(spec.hidden, None, None, at, scoring, spec)
        weighty = shown
        if spec.filled is not None:
            weighty &= ~evaluate(spec.filled, None, None, at, scoring, spec)
        highest = tl.max(shown.to(tl.int32) + weighty.to(tl.int32))
        state = tl.where(highest == 0, HIDDEN, tl.where(highest == 1, FILLED, MIXED))
    return state


@triton.jit
def _keeps_a_key(head: Head, row: tl.tensor, scoring: Scoring, spec: tl.constexpr) -> tl.tensor:
    """Whether every query of the row does. It tries the band's first block, and then goes back from the diagonal."""
    sizes = scoring.sizes
    first = tl.maximum(row * BLOCK + sizes.band_low, 0) // BLOCK
    count = tl.cdiv(tl.minimum((row + 1) * BLOCK + sizes.band_high, sizes.keys), BLOCK) - first
    diagonal = clamp(((row + 1) * BLOCK - 1 + sizes.keys - sizes.queries) // BLOCK - first, 0, count - 1)
    keeps, tried = _scores_in(head, row, first).i >= sizes.queries, 0
    while (tried <= count) & (tl.min(keeps.to(tl.int32)) == 0):
        at = _scores_in(head, row, first + tl.where(tried == 0, 0, (diagonal + 1 - tried + count) % count))
        kept = is_inside(at, sizes, spec.has_band) & evaluate(spec.kept, None, None, at, scoring, spec)
        keeps |= tl.max(kept.to(tl.int32), 1, keep_dims=True) > 0
        tried += 1
    return tl.min(keeps.to(tl.int32)) > 0


@triton.jit
def triton_boolean_tile_map(states: Matrix, mask: Matrix, call: Scoring, spec: tl.constexpr) -> None:
    """The same for one boolean tensor, read four keys at a time. A program classifies `spec.keys` of a row."""
    sizes = call.sizes
    rows, columns = map_sides(sizes)
    chunks = tl.cdiv(sizes.keys, spec.keys)
    chunk, row = tl.program_id(0) % chunks, tl.program_id(0) // chunks % rows
    head = head_at(tl.program_id(0) // chunks // rows, sizes.batch, sizes.heads)
    i = tl.minimum(row * BLOCK + tl.arange(0, BLOCK), sizes.queries - 1)[:, None]
    word = chunk * (spec.keys // 4) + tl.arange(0, spec.keys // 4)[None, :]
    exists = word < sizes.keys // 16 * 4
    words = tl.load(row_address(mask, head, i) + word, exists, 0)
    votes = tl.where(words == 0, 0, CLEAR) | tl.where((words == 0x01010101) | ~exists, 0, HIDDEN)
    state = _union(_union(votes, 0).reshape(spec.keys // BLOCK, BLOCK // 4), 1)
    column = chunk * (spec.keys // BLOCK) + tl.arange(0, spec.keys // BLOCK)
    state = within_band(state, row, column, local_sizes(call, sequence_at(call, head.batch)))
    tl.store(row_address(states, head, row) + column, state, column < columns)


@triton.jit
def _union(states: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.max(states & HIDDEN, AXIS) | tl.max(states & CLEAR, AXIS)
