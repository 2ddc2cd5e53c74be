"""Launch descriptions for the Ampere kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence

from compiled_attn.kernels import arguments
from compiled_attn.kernels.arguments import matrix
from compiled_attn.kernels.cuda.ampere import kernels
from compiled_attn.kernels.cuda.ampere.arguments import BackwardArguments, ForwardArguments
from compiled_attn.kernels.cuda.ampere.config import AmperePass, AmpereTiles
from compiled_attn.kernels.cuda.arguments import Schedule
from compiled_attn.kernels.cuda.query_sums import add_query_gradient, add_query_sums
from compiled_attn.kernels.cuda.schedule import FINAL_ITEMS_PER_BLOCK, finale_of, query_heads_per_block
from compiled_attn.kernels.steps.finish import finish_results
from compiled_attn.kernels.steps.partial_sums import add_partial, add_totals
from compiled_attn.kernels.steps.post_pass import add_post_pass
from compiled_attn.kernels.steps.pre_pass import Backward, add_pre_pass
from compiled_attn.kernels.steps.tile_lists import add_tile_lists
from compiled_attn.problem.layout import Layout
from compiled_attn.problem.records import BackwardProblem, Problem
from compiled_attn.runtime.launch import NULL, Pointer, Program
from compiled_attn.variant.expression import BATCH

_RESIDENTS = 2  # blocks that share a multiprocessor, roughly


def forward(problem: Problem, tiles: AmpereTiles) -> Program:
    program = Program(problem.scores.device)
    results = arguments.add_results(program, problem)
    schedule = _add_schedule(program, problem, tiles.queries, tiles.keys)
    inputs = map(matrix, (problem.query, problem.key, problem.value))
    args = ForwardArguments._make([*inputs, results, Pointer(problem.call.sinks), schedule, arguments.scoring(problem)])
    program.launch(kernels.forward_kernel(problem, tiles), schedule.items, args)
    finish_results(program, problem)
    return program


def backward(task: BackwardProblem, passes: Sequence[AmperePass]) -> Program:
    shared = Backward(task, [each.streamed_rows if each.kv_stationary else each.stationary_rows for each in passes])
    query_sums = add_query_sums(shared, kernels.PIECE_COLUMNS) if passes[0].sums_queries else None
    add_pre_pass(shared, query_sums)
    for each in passes:
        _add_pass(shared, each, query_sums)
    if query_sums:
        add_query_gradient(shared, query_sums, kernels.PIECE_COLUMNS, kernels.source(task.forward, "query_gradient.cu"))
    return add_post_pass(shared)


def _add_pass(shared: Backward, config: AmperePass, query_sums: Layout | None) -> None:
    program, problem, by_key = shared.program, shared.problem, config.kv_stationary
    heads_per_block = query_heads_per_block(problem, config.stationary_rows) if by_key else 1
    shares = problem.group_size // heads_per_block if by_key else 1
    gradients = (shared.grad_key, shared.grad_value) if by_key else (shared.grad_query, None)
    targets = [add_partial(program, x, shares) if x and shares > 1 else x for x in gradients]
    schedule = _add_schedule(program, problem, config.stationary_rows, config.streamed_rows, by_key, heads_per_block)
    scoring = arguments.scoring(problem, shared.spare_slots)
    args = BackwardArguments._make([*shared.inputs, *map(matrix, targets), Pointer(query_sums), schedule, scoring])
    program.launch(kernels.backward_kernel(problem, config), schedule.items, args)
    if shares > 1:
        add_totals(program, targets, gradients)


def _add_schedule(
    program: Program, problem: Problem, stationary: int, step: int, by_key: bool = False, heads_per_block: int = 1
) -> Schedule:
    """It has an item for each block."""
    scores, variant = problem.scores, problem.scores.variant
    items = scores.shape[-3] // heads_per_block * arguments.tile_count(problem, stationary, by_key)
    are_unequal = bool(variant.limits or variant.masking or problem.is_ragged)
    wanted = FINAL_ITEMS_PER_BLOCK * _RESIDENTS * scores.device.multiprocessors if are_unequal else 0
    finale = finale_of(problem, stationary, by_key, heads_per_block, wanted)
    if problem.sequences.queries:
        items += math.prod(finale)
    batches_first = not problem.is_ragged and any(BATCH not in node.sources for node in variant.matrix_biases)
    lists = add_tile_lists(program, problem, stationary, step, by_key)
    return Schedule(lists, NULL, items, finale, heads_per_block, batches_first)
