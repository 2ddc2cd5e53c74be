"""Launch descriptions for the Hopper kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from compiled_attn.kernels import arguments
from compiled_attn.kernels.arguments import Results, matrix
from compiled_attn.kernels.cuda.arguments import Schedule
from compiled_attn.kernels.cuda.compiler import Source
from compiled_attn.kernels.cuda.hopper import kernels, serving
from compiled_attn.kernels.cuda.hopper.arguments import BackwardArguments, ForwardArguments, SideMaps
from compiled_attn.kernels.cuda.hopper.bias_sums import add_bias_gradient, add_bias_sums, shared_bias
from compiled_attn.kernels.cuda.hopper.config import ARCHITECTURE, HopperPass, HopperTiles
from compiled_attn.kernels.cuda.hopper.kernels import SLAB_COLUMNS, WARPGROUP_ROWS, WINDOW_ROWS
from compiled_attn.kernels.cuda.hopper.serving_schedule import ServingSchedule
from compiled_attn.kernels.cuda.hopper.staging import Staging, add_tensor_maps
from compiled_attn.kernels.cuda.hopper.value_pieces import ValuePiece, value_pieces
from compiled_attn.kernels.cuda.query_sums import add_query_gradient, add_query_sums
from compiled_attn.kernels.cuda.schedule import FINAL_ITEMS_PER_BLOCK, finale_of, query_heads_per_block
from compiled_attn.kernels.steps.finish import finish_results
from compiled_attn.kernels.steps.partial_sums import add_partial, add_totals
from compiled_attn.kernels.steps.post_pass import add_post_pass
from compiled_attn.kernels.steps.pre_pass import Backward, add_pre_pass
from compiled_attn.kernels.steps.tile_lists import add_tile_lists
from compiled_attn.problem.layout import FP8, Layout, round_up
from compiled_attn.problem.records import BackwardProblem, Problem
from compiled_attn.runtime.driver import Clear
from compiled_attn.runtime.launch import Pointer, Program, TensorMap
from compiled_attn.variant.expression import BATCH, HEAD


def forward(problem: Problem, tiles: HopperTiles) -> Program:
    program = Program(problem.scores.device)
    results, pieces, serves = arguments.add_results(program, problem), value_pieces(problem), serving.serves(problem)
    problem = problem.without_tile_map if serves else problem
    tiles = kernels.fit_forward(pieces[0].of_problem(problem), tiles)
    served = ServingSchedule(program, problem, tiles, results) if serves else None
    for piece in pieces:
        _add_forward(program, piece.of_problem(problem), tiles, piece, results, served)
    if served:
        served.add_merge()
    finish_results(program, problem)
    return program


def _add_forward(
    program: Program,
    problem: Problem,
    tiles: HopperTiles,
    piece: ValuePiece,
    results: Results,
    served: ServingSchedule | None,
) -> None:
    kernel, staging = kernels.forward_kernel(problem, tiles)
    if served:
        blocks, schedule = served.blocks, served.of_piece(piece)
    else:
        blocks, schedule = _add_schedule(program, problem, staging, tiles.queries, tiles.keys)
    key, value = _key_sources(problem, tiles, piece)
    args = ForwardArguments(
        query=matrix(problem.query) if served else _tensor_map(problem, problem.query, WARPGROUP_ROWS, is_keys=False),
        key=key,
        value=value,
        value_query=matrix(problem.sequences.qv),
        results=results._replace(out=piece.move_matrix(results.out)),
        sinks=Pointer(problem.call.sinks),
        schedule=schedule,
        scoring=arguments.scoring(problem),
        staged=add_tensor_maps(program, problem.scores, staging),
    )
    program.launch(kernel, blocks, args)


def _key_sources(problem: Problem, tiles: HopperTiles, piece: ValuePiece) -> tuple[Any, Any]:
    if serving.gathers_keys(problem):
        return matrix(problem.key), piece.move_matrix(matrix(problem.value))
    rows = serving.paged_rows(problem, tiles)
    key, value = (_tensor_map(problem, layout, rows, is_keys=True) for layout in (problem.key, problem.value))
    return key, piece.move_map(value)


def backward(task: BackwardProblem, passes: Sequence[HopperPass]) -> Program:
    problem, scores = task.forward, task.forward.scores
    passes = [kernels.fit_backward(_pieces(problem, each)[0].of_problem(problem), each) for each in passes]
    shared = Backward(task, [each.streamed_rows if each.kv_stationary else each.stationary_rows for each in passes])
    program, padded_queries = shared.program, shared.rows.shape[-1]

    query_sums, columns = None, kernels.piece_columns(problem)
    if kernels.has_all_keys(problem, passes[0]):
        if scores.variant.limits or scores.variant.masking:  # a hidden tile is not stored
            program.steps.append(Clear(shared.grad_query))
    elif passes[0].sums_queries:
        query_sums = add_query_sums(shared, columns)
    add_pre_pass(shared, query_sums)

    padded_scores = padded_queries, round_up(scores.shape[-1], passes[0].stationary_rows)
    bias = shared_bias(task, *padded_scores) if query_sums and not problem.is_ragged else None
    bias_sums = None if bias is None else add_bias_sums(program, scores, bias, *padded_scores)

    for each in passes:
        _add_pass(shared, each, query_sums, bias_sums if each.sums_queries else None)
    if query_sums:
        source = Source("hopper", "query_gradient.cu", ARCHITECTURE)
        add_query_gradient(
            shared, query_sums, columns, source, TILE_QUERIES=passes[0].streamed_rows, WINDOW_ROWS=WINDOW_ROWS
        )
    if bias is None or bias_sums is None:
        return add_post_pass(shared)
    return add_post_pass(shared, {bias.value: add_bias_gradient(program, scores, bias, bias_sums)})


def _pieces(problem: Problem, config: HopperPass) -> list[ValuePiece]:
    """The scores' gradients need all the values at once."""
    return [ValuePiece(0, problem.value_dim)] if config.differentiates_scores else value_pieces(problem)


def _add_pass(shared: Backward, config: HopperPass, query_sums: Layout | None, bias_sums: Layout | None) -> None:
    program, kv_stationary = shared.program, config.kv_stationary
    heads_per_block = query_heads_per_block(shared.problem, config.stationary_rows) if kv_stationary else 1
    gradients = (
        (shared.grad_key if kv_stationary else shared.grad_query) if config.differentiates_scores else None,
        shared.grad_value if config.differentiates_values else None,
    )
    shares = shared.problem.group_size // heads_per_block if kv_stationary else 1
    targets = [add_partial(program, x, shares) if x and shares > 1 else x for x in gradients]
    for piece in _pieces(shared.problem, config):
        problem = piece.of_problem(shared.problem)
        kernel, staging = kernels.backward_kernel(problem, config, bias_sums is not None)
        blocks, schedule = _add_schedule(
            program, problem, staging, config.stationary_rows, config.streamed_rows, kv_stationary, heads_per_block
        )
        args = BackwardArguments(
            stationary=_side_maps(shared, piece, kv_stationary, config.stationary_rows),
            streamed=_side_maps(shared, piece, not kv_stationary, config.streamed_rows),
            rows=shared.inputs.rows,
            grad_scored=matrix(targets[0]),
            grad_values=piece.move_matrix(matrix(targets[1])),
            grad_query=matrix(shared.grad_query),
            query_sums=Pointer(query_sums),
            bias_sums=matrix(bias_sums),
            schedule=schedule,
            scoring=arguments.scoring(problem, shared.spare_slots),
            staged=add_tensor_maps(program, problem.scores, staging),
        )
        program.launch(kernel, blocks, args)
    if shares > 1:
        add_totals(program, targets, gradients)


def _side_maps(shared: Backward, piece: ValuePiece, is_keys: bool, rows: int) -> SideMaps:
    problem = shared.problem
    scored, paired = (problem.key, problem.value) if is_keys else (problem.query, shared.task.saved.grad_out)
    paired_map = _tensor_map(problem, piece.of_layout(paired), rows, is_keys)
    return SideMaps(_tensor_map(problem, scored, rows, is_keys), piece.move_map(paired_map))


def _add_schedule(
    program: Program,
    problem: Problem,
    staging: Staging,
    stationary: int,
    step: int,
    by_key: bool = False,
    heads_per_block: int = 1,
) -> tuple[int, Schedule]:
    """The number of blocks, and the schedule by which they share the tiles of `stationary` rows."""
    scores = problem.scores
    items = scores.shape[-3] // heads_per_block * arguments.tile_count(problem, stationary, by_key)
    blocks: Any = torch.sym_min(items, scores.device.multiprocessors)
    # Blocks take turns when all items cost the same. Otherwise each claims its next one from a counter.
    counter = None
    if (scores.variant.limits or scores.variant.masking or problem.is_ragged) and items > blocks:
        counter = program.allocate("claimed", Layout.packed(torch.int32, ()))
        if not scores.variant.masking:
            program.steps.append(Clear(counter))
    finale = finale_of(problem, stationary, by_key, heads_per_block, FINAL_ITEMS_PER_BLOCK * blocks if counter else 0)
    if problem.sequences.queries:
        items += math.prod(finale)
    # A mask is read only in mixed tiles, but one that differs from head to head is most likely a bias.
    biases = [node for node, load in staging.loads.items() if load.rows > 1 and (load.when_clear or HEAD in node.args)]
    batches_first = not problem.is_ragged and any(BATCH not in node.args for node in biases)
    lists = add_tile_lists(program, problem, stationary, step, by_key, counter)
    return blocks, Schedule(lists, Pointer(counter), items, finale, heads_per_block, batches_first)


def _tensor_map(problem: Problem, layout: Layout, rows: int, is_keys: bool) -> TensorMap:
    if layout.dtype == FP8:  # see `stored_columns` in forward.cuh
        *leading, width = layout.shape
        strides = *(stride // 2 for stride in layout.strides[:-1]), 1
        layout = layout.viewed((*leading, width // 2), strides)._replace(dtype=torch.int16)
    if not problem.is_ragged:
        return TensorMap(layout, rows, SLAB_COLUMNS)
    # See `corner_in` in corners.cuh. Every packed sequence finds the same rows.
    (batch, heads, length, width), strides = layout.shape, layout.broadcast_strides
    is_packed = problem.sequences.packed_keys if is_keys else problem.sequences.queries
    sizes = length + 1, problem.scores.shape[0] if is_packed else batch, heads, WINDOW_ROWS, width
    return TensorMap(layout.viewed(sizes, (strides[2], *strides)), rows, SLAB_COLUMNS, -WINDOW_ROWS * strides[2] * 2)
