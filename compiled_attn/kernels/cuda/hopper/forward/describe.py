"""The launch description of Hopper's forward."""

from __future__ import annotations

from typing import Any

from compiled_attn.kernels import arguments
from compiled_attn.kernels.arguments import Results, matrix
from compiled_attn.kernels.cuda.hopper.common.kernel import WARPGROUP_ROWS
from compiled_attn.kernels.cuda.hopper.common.schedule import add_schedule
from compiled_attn.kernels.cuda.hopper.common.staging import add_staged_maps
from compiled_attn.kernels.cuda.hopper.common.tensor_maps import tensor_map
from compiled_attn.kernels.cuda.hopper.common.value_pieces import ValuePiece, value_pieces
from compiled_attn.kernels.cuda.hopper.config import HopperTiles
from compiled_attn.kernels.cuda.hopper.forward import serving
from compiled_attn.kernels.cuda.hopper.forward.kernel import ForwardArguments, fit_forward, forward_kernel
from compiled_attn.kernels.cuda.hopper.forward.serving_schedule import ServingSchedule
from compiled_attn.kernels.cuda.schedule import Items
from compiled_attn.kernels.steps.finish import finish_results
from compiled_attn.problem.records import Problem
from compiled_attn.runtime.launch import Pointer, Program


def forward(problem: Problem, tiles: HopperTiles) -> Program:
    program = Program(problem.scores.device)
    results, pieces, serves = arguments.add_results(program, problem), value_pieces(problem), serving.serves(problem)
    problem = problem.without_tile_map if serves else problem
    tiles = fit_forward(pieces[0].of_problem(problem), tiles)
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
    kernel, staging = forward_kernel(problem, tiles)
    if served:
        blocks, schedule = served.blocks, served.of_piece(piece)
    else:
        blocks, schedule = add_schedule(program, Items(problem, tiles.queries, tiles.keys), staging)
    key, value = _key_sources(problem, tiles, piece)
    args = ForwardArguments(
        query=matrix(problem.query) if served else tensor_map(problem, problem.query, WARPGROUP_ROWS, is_keys=False),
        key=key,
        value=value,
        value_query=matrix(problem.sequences.qv),
        results=results._replace(out=piece.move_matrix(results.out)),
        sinks=Pointer(problem.call.sinks),
        schedule=schedule,
        scoring=arguments.scoring(problem),
        staged=add_staged_maps(program, problem.scores, staging),
    )
    program.launch(kernel, blocks, args)


def _key_sources(problem: Problem, tiles: HopperTiles, piece: ValuePiece) -> tuple[Any, Any]:
    if serving.gathers_keys(problem):
        return matrix(problem.key), piece.move_matrix(matrix(problem.value))
    rows = serving.paged_rows(problem, tiles)
    key, value = (tensor_map(problem, layout, rows, is_keys=True) for layout in (problem.key, problem.value))
    return key, piece.move_map(value)
