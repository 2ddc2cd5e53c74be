"""Launch descriptions for the Ampere kernels."""

from __future__ import annotations

from collections.abc import Sequence

from compiled_attn.kernels import arguments
from compiled_attn.kernels.arguments import matrix
from compiled_attn.kernels.cuda.ampere import kernels
from compiled_attn.kernels.cuda.ampere.arguments import BackwardArguments, ForwardArguments
from compiled_attn.kernels.cuda.ampere.config import AmperePass, AmpereTiles
from compiled_attn.kernels.cuda.arguments import Schedule
from compiled_attn.kernels.cuda.query_sums import add_query_gradient, add_query_sums
from compiled_attn.kernels.cuda.schedule import FINAL_ITEMS_PER_BLOCK, Items
from compiled_attn.kernels.steps.finish import finish_results
from compiled_attn.kernels.steps.partial_sums import summed_into
from compiled_attn.kernels.steps.post_pass import add_post_pass
from compiled_attn.kernels.steps.pre_pass import Backward, add_pre_pass
from compiled_attn.problem.layout import Layout
from compiled_attn.problem.records import BackwardProblem, Problem
from compiled_attn.runtime.launch import Pointer, Program
from compiled_attn.variant.expression import BATCH

_RESIDENTS = 2  # blocks that share a multiprocessor, roughly


def forward(problem: Problem, tiles: AmpereTiles) -> Program:
    program = Program(problem.scores.device)
    results = arguments.add_results(program, problem)
    schedule = _add_schedule(program, Items(problem, tiles.queries, tiles.keys))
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
    program, problem = shared.program, shared.problem
    items = Items.of_pass(problem, config.stationary_rows, config.streamed_rows, config.kv_stationary)
    gradients = (shared.grad_key, shared.grad_value) if config.kv_stationary else (shared.grad_query, None)
    with summed_into(program, gradients, items.shares) as targets:
        schedule, scoring = _add_schedule(program, items), arguments.scoring(problem, shared.spare_slots)
        args = BackwardArguments._make([*shared.inputs, *map(matrix, targets), Pointer(query_sums), schedule, scoring])
        program.launch(kernels.backward_kernel(problem, config), schedule.items, args)


def _add_schedule(program: Program, items: Items) -> Schedule:
    """It has an item for each block."""
    final_items = FINAL_ITEMS_PER_BLOCK * _RESIDENTS * program.device.multiprocessors if items.are_unequal else 0
    biases = items.problem.scores.variant.matrix_biases
    return items.add_schedule(program, final_items, any(BATCH not in node.sources for node in biases))
