"""The gradient of one of the variant's tensors, from scores that are computed again."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from compiled_attn.kernels.arguments import (
    Matrix,
    Scoring,
    matrix,
)
from compiled_attn.kernels.steps.pre_pass import Backward, BackwardInputs, load_rows, sequence_inputs
from compiled_attn.kernels.steps.tile_lists import is_hidden
from compiled_attn.kernels.triton_common import tuning
from compiled_attn.kernels.triton_common.launch import launch_on_scores
from compiled_attn.kernels.triton_common.scores import backward_tile, evaluate
from compiled_attn.kernels.triton_common.sequences import (
    local_sizes,
    sequence_at,
)
from compiled_attn.kernels.triton_common.spec import jit_expression
from compiled_attn.kernels.triton_common.tiles import (
    Head,
    Position,
    key_head_of,
    load_tile,
    row_address,
)
from compiled_attn.problem.layout import Layout, ceil_div, padded_shape, round_up
from compiled_attn.runtime.launch import Constant, HostCall
from compiled_attn.variant.expression import AXES, BATCH, KEY, QUERY, ZERO, Expr, is_direct, scalar
from compiled_attn.variant.primitives import Kind

_PROGRAMS_PER_MULTIPROCESSOR = 8
# Atomic additions to one address take turns, so a small table's are spread over copies of it.
_TABLE_COPIES, _LARGEST_COPIED_TABLE = 64, 2**16


class Grid(NamedTuple):
    outer: Any
    batch: Any
    head: Any
    query_tile: Any
    key_tile: Any


def add_operand_sums(backward: Backward, slot: int) -> Layout:
    """They have the scores' axes, or for a gather a row for each copy of the table. Added up, they are its gradient."""
    program, problem, scores = backward.program, backward.problem, backward.problem.scores
    tiles = tuning.config_for(problem).tensor_gradient
    node, layout = scores.variant.differentiable_load(slot), scores.tensors[slot]
    assert layout is not None
    if {QUERY, KEY} <= node.sources:
        kept, dtype = node.sources, layout.dtype
    else:  # a tensor this small would give too few programs, and sums per head are small too
        kept, dtype = frozenset([*AXES[:3], KEY if KEY in node.sources else QUERY]), torch.float32
    *leading, queries, keys = padded_shape(scores.shape)
    # Tiles for the longest possible sequence would be mostly empty, so each program goes on as far as its own has any.
    follows_sequence = problem.is_ragged and not {QUERY, KEY} <= node.sources
    if follows_sequence and QUERY not in node.args:
        queries = round_up(problem.expected_lengths[0], tiles.queries)
    shape = *leading, queries, keys
    counts = (*leading, ceil_div(queries, tiles.queries), ceil_div(keys, tiles.keys))
    grid = Grid._make(count if axis in kept else 1 for axis, count in zip(AXES, counts, strict=True))
    summed = Grid._make(Constant(1) if axis in kept else count for axis, count in zip(AXES, counts, strict=True))
    sizes = Grid._make(size if axis in kept else 1 for axis, size in zip(AXES, shape, strict=True))
    if BATCH not in kept:  # a small bias has too few tiles to fill the GPU, so programs share out the batch too
        wanted = ceil_div(_PROGRAMS_PER_MULTIPROCESSOR * scores.device.multiprocessors, math.prod(grid))
        shares = min(wanted, summed.batch)
        grid, sizes = grid._replace(batch=shares), sizes._replace(batch=shares)
        dtype = dtype if shares == 1 else torch.float32
    if is_direct(node):
        sums, entry = program.allocate(f"sums{slot}", Layout.packed(dtype, sizes)), None
    else:
        entries = math.prod(layout.shape)
        copies = _TABLE_COPIES if entries <= _LARGEST_COPIED_TABLE else 1
        sums = program.allocate(f"sums{slot}", Layout.packed(torch.float32, (copies, entries)))
        program.steps.append(HostCall(torch.Tensor.zero_, (sums,)))
        entry = jit_expression(_entry(node, len(scores.ints)), scores.device.is_nvidia)
        problem = problem._replace(scores=scores._replace(ints=(*scores.ints, *layout.shape)))
    trusts_map = scores.variant.masking is not None and scores.largest_product == math.inf
    states = matrix(problem.call.tile_map if trusts_map else None, aligned=False)
    launch_on_scores(
        program,
        triton_attention_tensor_gradient,
        problem,
        tiles,
        math.prod(grid),
        (backward.inputs, matrix(sums, aligned=False), grid, summed, states),
        node,
        backward.spare_slots,
        shares_batch=BATCH not in kept,
        follows_sequence=follows_sequence,
        has_sum_for_each_query=not follows_sequence or QUERY in node.args,
        varies_by_query=QUERY in kept,
        varies_by_key=KEY in kept,
        entry=entry,
        copies=sums.shape[0] if entry else 1,
    )
    return sums


def _entry(gather: Expr, first_size: int) -> Expr:
    """Its place in the flattened table, whose sizes are the ints from `first_size` on. It is clamped as the load is."""
    place = ZERO
    for dim, index in enumerate(gather.args):
        size = scalar(first_size + dim, Kind.INT)
        place = place * size + index.apply("maximum", 0).apply("minimum", size - 1)
    return place


@triton.jit
def triton_attention_tensor_gradient(
    inputs: BackwardInputs,
    sums: Matrix,
    grid: Grid,
    summed: Grid,
    tile_map: Matrix,
    scoring: Scoring,
    spec: tl.constexpr,
) -> None:
    """Sums the gradient of one of the variant's loads over the axes along which it is broadcast.

    Along each axis, either programs own a tile each, or each program sums over all; the other count is 1. With
    `shares_batch`, they take the batch's members in turn, and with `follows_sequence`, a packed sequence's tiles.
    """
    sizes = scoring.sizes
    in_grid = _unravel(tl.program_id(0), grid)
    if spec.shares_batch:
        batch = tl.cdiv(summed.batch - in_grid.batch, grid.batch)
        summed = Grid(summed.outer, batch, summed.head, summed.query_tile, summed.key_tile)
    if spec.follows_sequence:
        sequence = sequence_at(scoring, in_grid.batch)
        query_tiles = tl.cdiv(tl.cdiv(sequence.queries, spec.queries) - in_grid.query_tile, grid.query_tile)
        key_tiles = tl.cdiv(tl.cdiv(sequence.keys, spec.keys) - in_grid.key_tile, grid.key_tile)
        summed = Grid(summed.outer, summed.batch, summed.head, tl.maximum(query_tiles, 1), tl.maximum(key_tiles, 1))

    # Hidden tiles are skipped only at the two ends, since a branch in the loop would keep its loads from overlapping.
    start = tl.zeros_like(in_grid.batch)
    end = start + summed.outer * summed.batch * summed.head * summed.query_tile * summed.key_tile
    if tile_map.data is not None or spec.has_band or scoring.addressing.query.starts is not None:
        while (start < end) & _is_skipped(
            tile_map, _tile_at(tl.minimum(start, end - 1), in_grid, grid, summed, spec), scoring, spec
        ):
            start += 1
        while (start < end) & _is_skipped(
            tile_map, _tile_at(tl.maximum(end - 1, 0), in_grid, grid, summed, spec), scoring, spec
        ):
            end -= 1
    total = tl.zeros([spec.queries, spec.keys], tl.float32)
    for step in range(start, end):
        total += _load_gradient_tile(inputs, _tile_at(step, in_grid, grid, summed, spec), scoring, spec)

    head = Head(in_grid.outer, in_grid.batch, in_grid.head)
    i = in_grid.query_tile * spec.queries + tl.arange(0, spec.queries)[:, None]
    j = in_grid.key_tile * spec.keys + tl.arange(0, spec.keys)[None, :]
    if spec.entry is not None:
        if start < end:
            _add_to_table(sums, total, Position(head.outer, head.batch, head.head, i, j), scoring, spec)
    elif not spec.varies_by_key:
        exists = i < sizes.queries if spec.has_sum_for_each_query else None
        tl.store(row_address(sums, head, i), tl.sum(total, 1, keep_dims=True), exists)
    elif not spec.varies_by_query:
        tl.store(row_address(sums, head, in_grid.query_tile) + j, tl.sum(total, 0, keep_dims=True), j < sizes.keys)
    else:
        tl.store(row_address(sums, head, i) + j, total, (i < sizes.queries) & (j < sizes.keys))


@triton.jit
def _add_to_table(sums: Matrix, total: tl.tensor, at: Position, scoring: Scoring, spec: tl.constexpr) -> None:
    if not spec.varies_by_key:
        total = tl.sum(total, 1, keep_dims=True)
    elif not spec.varies_by_query:
        total = tl.sum(total, 0, keep_dims=True)
    zero = tl.zeros_like(at.head)
    table = row_address(sums, Head(zero, zero, zero), tl.program_id(0) % spec.copies)
    entries = tl.broadcast_to(evaluate(spec.entry, None, None, at, scoring, spec), total.shape)
    tl.atomic_add(table + entries, total, total != 0, sem="relaxed")  # a hidden score's gradient is 0


@triton.jit
def _tile_at(step: tl.tensor, in_grid: Grid, grid: Grid, summed: Grid, spec: tl.constexpr) -> Position:
    """The corner of the tile that a program sums at `step`."""
    other = _unravel(step, summed)
    i = (in_grid.query_tile + other.query_tile * grid.query_tile) * spec.queries
    j = (in_grid.key_tile + other.key_tile * grid.key_tile) * spec.keys
    return Position(
        in_grid.outer + other.outer, in_grid.batch + other.batch * grid.batch, in_grid.head + other.head, i, j
    )


@triton.jit
def _is_skipped(tile_map: Matrix, corner: Position, call: Scoring, spec: tl.constexpr) -> tl.tensor:
    sizes = local_sizes(call, sequence_at(call, corner.batch))
    return (corner.i >= sizes.queries) | (corner.j >= sizes.keys) | is_hidden(tile_map, corner, sizes, spec)


@triton.jit
def _load_gradient_tile(inputs: BackwardInputs, corner: Position, call: Scoring, spec: tl.constexpr) -> tl.tensor:
    sequence = sequence_at(call, corner.batch)
    scoring = Scoring(local_sizes(call, sequence), call.scale, call.dropout, call.addressing, call.operands)
    inputs = sequence_inputs(inputs, call, corner.batch, sequence)
    sizes = scoring.sizes
    head, first_query, first_key = Head(corner.outer, corner.batch, corner.head), corner.i, corner.j
    key_head = key_head_of(head, sizes)
    q = load_tile(inputs.query, head, first_query, sizes.queries, spec.queries, spec.head_dim)
    grad_o = load_tile(inputs.grad_out, head, first_query, sizes.queries, spec.queries, spec.value_dim)
    k = load_tile(inputs.key, key_head, first_key, sizes.keys, spec.keys, spec.head_dim)
    v = load_tile(inputs.value, key_head, first_key, sizes.keys, spec.keys, spec.value_dim)
    i, j = first_query + tl.arange(0, spec.queries), first_key + tl.arange(0, spec.keys)
    at = Position(head.outer, head.batch, head.head, i[:, None], j[None, :])
    normaliser, delta = load_rows(inputs.rows, head, i, sizes.queries, 1, True)
    return backward_tile((q, grad_o), (k, v), normaliser, delta, at, first_query, first_key, scoring, True, spec)[2]


@triton.jit
def _unravel(flat: tl.tensor, counts: Grid) -> Grid:
    """A count that is the constant 1 gives a constant 0, which lets the compiler take a load out of the loop."""
    heads = flat // counts.key_tile // counts.query_tile
    outer, batch = heads // counts.head // counts.batch % counts.outer, heads // counts.head % counts.batch
    return Grid(outer, batch, heads % counts.head, flat // counts.key_tile % counts.query_tile, flat % counts.key_tile)
