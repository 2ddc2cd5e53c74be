"""Makes a tile map."""

import math

import torch
import triton
import triton.language as tl

from compiled_attn.kernels import arguments
from compiled_attn.kernels.arguments import (
    Matrix,
    Scoring,
    matrix,
)
from compiled_attn.kernels.triton_common.kernel import TritonKernel
from compiled_attn.kernels.triton_common.scores import evaluate
from compiled_attn.kernels.triton_common.sequences import local_sizes, sequence_at
from compiled_attn.kernels.triton_common.spec import Spec, jit_expression
from compiled_attn.kernels.triton_common.tiles import Head, Position, head_at, is_inside, row_address
from compiled_attn.problem import tile_map as map_format
from compiled_attn.problem.layout import Layout, ceil_div
from compiled_attn.problem.records import Scores
from compiled_attn.runtime.launch import NULL, Constant, Program
from compiled_attn.variant.bounds import MAX_SIZE
from compiled_attn.variant.expression import QUERY

BLOCK, MIN_BLOCKS = tl.constexpr(map_format.BLOCK), tl.constexpr(map_format.MIN_BLOCKS)
HIDDEN, CLEAR, MIXED = map(tl.constexpr, (map_format.HIDDEN, map_format.CLEAR, map_format.MIXED))

_KEYS_IN_WORDS = 1024
_PROGRAMS_PER_MULTIPROCESSOR = 16


def describe_tile_map(scores: Scores) -> Program:
    assert scores.variant.masking is not None
    program = Program(scores.device)
    program.results = layout = program.allocate("tile_map", scores.tile_map)
    states, call, rows = matrix(layout, aligned=False), scoring_of_map(scores), math.prod(layout.shape[:-1])
    if mask := _mask_in_words(scores):
        blocks, spec = rows * ceil_div(scores.shape[-1], _KEYS_IN_WORDS), Spec(keys=_KEYS_IN_WORDS)
        program.launch(TritonKernel(triton_boolean_tile_map), blocks, states, mask, call, Constant(spec))
        return program
    roots = scores.variant.masking._asdict()
    beyond_masks = scores.variant.mask_sources - scores.variant.masking.clear.sources
    reads_biases = any(node.op == "load" for node in beyond_masks)
    masks_only_keys = QUERY not in scores.variant.masking.clear.sources and not scores.variant.limits
    tries_keys_first = reads_biases and masks_only_keys and scores.sequences is None
    spec = Spec(
        keys=256,
        has_band=bool(scores.variant.limits),
        aligns_ends=scores.sequences is not None and scores.sequences.aligns_ends,
        reads_biases=reads_biases,
        **{name: None if x is None else jit_expression(x, scores.device.is_nvidia) for name, x in roots.items()},
    )
    call = call._replace(operands=arguments.operands(scores))
    if tries_keys_first:
        enough = _PROGRAMS_PER_MULTIPROCESSOR * scores.device.multiprocessors
        shares = torch.sym_min(ceil_div(enough, heads := math.prod(layout.shape[:-2])), layout.shape[-2])
        program.launch(TritonKernel(triton_key_tile_map), heads * shares, states, shares, call, Constant(spec))
    else:
        program.launch(TritonKernel(triton_tile_map), rows, states, call, Constant(spec))
    return program


def scoring_of_map(scores: Scores) -> Scoring:
    """With the map's batch and heads, and only what says where each packed sequence ends."""
    sizes = arguments.sizes(scores._replace(shape=(*scores.tile_map.shape[:3], *scores.shape[-2:])))
    lengths = scores.shape[-2:] if scores.sequences is None else [MAX_SIZE] * 2
    query, key = (Layout.packed(torch.uint8, (length, 1)) for length in lengths)
    return Scoring(sizes, 0.0, (), arguments.addressing(scores.sequences, query, key)._replace(fault_word=NULL), ())


def _mask_in_words(scores: Scores) -> Matrix | None:
    """The variant's one mask as int32, if it is an aligned boolean tensor that hides whatever it does not show."""
    variant = scores.variant
    assert variant.masking is not None
    view = scores.view(variant.masking.clear)
    if view is None or variant.shown_score is not variant.clear_score or variant.masking.filled is not None:
        return None
    if not view.suits_tma or view.shape[-1] % map_format.BLOCK:
        return None
    if min(view.shape[-1], scores.shape[-2]) < map_format.MIN_BLOCKS * map_format.BLOCK:
        return None
    return matrix(view._replace(dtype=torch.int32, strides=tuple(stride // 4 for stride in view.strides)))


@triton.jit
def triton_tile_map(states: Matrix, call: Scoring, spec: tl.constexpr) -> None:
    """A program classifies one row of blocks."""
    row_blocks = tl.maximum(tl.cdiv(call.sizes.queries, BLOCK), MIN_BLOCKS)
    head = head_at(tl.program_id(0) // row_blocks, call.sizes.batch, call.sizes.heads)
    _classify_row(states, head, tl.program_id(0) % row_blocks, call, spec)


@triton.jit
def triton_key_tile_map(states: Matrix, shares: tl.tensor, call: Scoring, spec: tl.constexpr) -> None:
    """The same for masks that all queries share. A bias gives each head a map, but mostly has no say in it.

    So many programs share out a head's rows. They look at single rows only if the masks touch every key of a block.
    """
    sizes, blocks = call.sizes, tl.arange(0, spec.keys // BLOCK)
    head, first_row = head_at(tl.program_id(0) // shares, sizes.batch, sizes.heads), tl.program_id(0) % shares
    row_blocks, may_hide = tl.maximum(tl.cdiv(sizes.queries, BLOCK), MIN_BLOCKS), blocks < 0
    for chunk in range(tl.cdiv(sizes.keys, spec.keys)):
        column = chunk * (spec.keys // BLOCK) + blocks
        j = column[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
        untouched = evaluate(
            spec.clear, None, None, Position(head.outer, head.batch, head.head, first_row, j), call, spec
        )
        state = union(tl.where(j < sizes.keys, tl.where(untouched, CLEAR, HIDDEN), 0), 1)
        may_hide |= state == HIDDEN
        exists = (column * BLOCK < sizes.keys) | (column < MIN_BLOCKS)
        for turn in range(tl.cdiv(row_blocks - first_row, shares)):
            row = first_row + turn * shares
            has_scores = (row * BLOCK < sizes.queries) & (state != 0)
            tl.store(row_address(states, head, row) + column, tl.where(has_scores, state, HIDDEN), exists)
    if tl.max(may_hide.to(tl.int32)) > 0:
        tl.debug_barrier()  # other threads store the same states again
        for turn in range(tl.cdiv(row_blocks - first_row, shares)):
            _classify_row(states, head, first_row + turn * shares, call, spec)


@triton.jit
def _classify_row(states: Matrix, head: Head, row: tl.tensor, call: Scoring, spec: tl.constexpr) -> None:
    sizes = local_sizes(call, sequence_at(call, head.batch))
    scoring = Scoring(sizes, call.scale, call.dropout, call.addressing, call.operands)
    i = row * BLOCK + tl.arange(0, BLOCK)[:, None]

    keeps_a_key, searched = i >= sizes.queries, tl.maximum(row * BLOCK + sizes.band_low, 0) // spec.keys
    for chunk in range(tl.cdiv(call.sizes.keys, spec.keys)):
        at = Position(head.outer, head.batch, head.head, i, tl.arange(0, spec.keys)[None, :] + chunk * spec.keys)
        inside = is_inside(at, sizes, spec.has_band)
        untouched = inside & evaluate(spec.clear, None, None, at, scoring, spec)
        clear = untouched | (at.i >= sizes.queries) | (at.j >= sizes.keys)
        column = tl.arange(0, spec.keys // BLOCK) + chunk * (spec.keys // BLOCK)
        state = tl.full(column.shape, CLEAR, tl.int32)
        may_hide = tl.min(clear.to(tl.int32)) == 0
        if spec.reads_biases:  # which costs most, and is in vain if the masks leave a key of each block alone
            state = _block_states(untouched, clear)
            may_hide = tl.max(((state == HIDDEN) & (column * BLOCK < sizes.keys)).to(tl.int32)) > 0
        if may_hide:
            hidden = ~inside | evaluate(spec.hidden, None, None, at, scoring, spec)
            if spec.filled is not None:
                keeps_a_key, searched = _find_kept_keys(keeps_a_key, searched, at, scoring, spec)
                hidden |= keeps_a_key & evaluate(spec.filled, None, None, at, scoring, spec)
            state = _block_states(~hidden, clear)
        state = tl.where((row * BLOCK < sizes.queries) & (column * BLOCK < sizes.keys), state, HIDDEN)
        exists = (column * BLOCK < call.sizes.keys) | (column < MIN_BLOCKS)
        tl.store(row_address(states, head, row) + column, state, exists)


@triton.jit
def _find_kept_keys(
    keeps_a_key: tl.tensor, chunk: tl.tensor, rows: Position, scoring: Scoring, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Goes on from `chunk` until every row has one, or none is left."""
    sizes = scoring.sizes
    while (chunk * spec.keys < sizes.keys) & (tl.min(keeps_a_key.to(tl.int32)) == 0):
        at = Position(rows.outer, rows.batch, rows.head, rows.i, tl.arange(0, spec.keys)[None, :] + chunk * spec.keys)
        kept = is_inside(at, sizes, spec.has_band) & evaluate(spec.kept, None, None, at, scoring, spec)
        keeps_a_key |= tl.max(kept.to(tl.int32), 1, keep_dims=True) > 0
        chunk += 1
    return keeps_a_key, chunk


@triton.jit
def _block_states(shown: tl.tensor, clear: tl.tensor) -> tl.tensor:
    votes = tl.where(shown, CLEAR, 0) | tl.where(clear, 0, HIDDEN)  # each rules out one of the pure states
    state = union(union(votes, 0).reshape(votes.shape[1] // BLOCK, BLOCK), 1)  # rows first: a thread has them all
    return tl.where(state & CLEAR == 0, HIDDEN, state)


@triton.jit
def triton_boolean_tile_map(states: Matrix, mask: Matrix, call: Scoring, spec: tl.constexpr) -> None:
    """The same for one boolean tensor, read four keys at a time. A program classifies `spec.keys` of a row."""
    sizes = call.sizes
    chunks, row_blocks = tl.cdiv(sizes.keys, spec.keys), tl.cdiv(sizes.queries, BLOCK)
    chunk, row = tl.program_id(0) % chunks, tl.program_id(0) // chunks % row_blocks
    head = head_at(tl.program_id(0) // chunks // row_blocks, sizes.batch, sizes.heads)
    i = tl.minimum(row * BLOCK + tl.arange(0, BLOCK), sizes.queries - 1)[:, None]
    word = chunk * (spec.keys // 4) + tl.arange(0, spec.keys // 4)[None, :]
    words = tl.load(row_address(mask, head, i) + word, word < sizes.keys // BLOCK * 4, 0)
    votes = union(tl.where(words == 0, 0, CLEAR) | tl.where(words == 0x01010101, 0, HIDDEN), 0)
    state = union(votes.reshape(spec.keys // BLOCK, 4), 1)

    column = chunk * (spec.keys // BLOCK) + tl.arange(0, spec.keys // BLOCK)
    least, most = (column - row - 1) * BLOCK + 1, (column - row + 1) * BLOCK - 1  # of j - i
    local = local_sizes(call, sequence_at(call, head.batch))
    state |= tl.where((least < local.band_low) | (most > local.band_high), HIDDEN, 0)
    state = tl.where((most < local.band_low) | (least > local.band_high), HIDDEN, state)
    tl.store(row_address(states, head, row) + column, state, column * BLOCK < sizes.keys)


@triton.jit
def union(states: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.max(states & HIDDEN, AXIS) | tl.max(states & CLEAR, AXIS)
