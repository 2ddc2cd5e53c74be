"""What each Ampere kernel is compiled for."""

from __future__ import annotations

from typing import Any

from compiled_attn.kernels import arguments
from compiled_attn.kernels.cuda import generate
from compiled_attn.kernels.cuda.ampere.arguments import BackwardArguments, ForwardArguments
from compiled_attn.kernels.cuda.ampere.config import WARP_ROWS, AmperePass, AmpereTiles, architecture_of
from compiled_attn.kernels.cuda.compiler import Source
from compiled_attn.kernels.cuda.kernel import CudaKernel
from compiled_attn.kernels.cuda.structs import arguments_struct
from compiled_attn.problem.records import Problem

PIECE_COLUMNS = 32  # of the queries' sums


def forward_kernel(problem: Problem, tiles: AmpereTiles) -> CudaKernel:
    constants = generate.score_constants(problem, False, tiles.queries, tiles.keys) | {
        "WARPS": tiles.warps,
        "ROW_WARPS": tiles.warps,
        "STRIPS": tiles.queries // (WARP_ROWS * tiles.warps),
        "SCORE_COLUMNS": tiles.keys,
        "STAGES": tiles.stages,
        "HELD_COLUMNS": tiles.held_columns,
        "SHARED_BYTES": tiles.shared_bytes(problem.head_dim, problem.value_dim),
    }
    return _kernel("forward", problem, constants, ForwardArguments)


def backward_kernel(problem: Problem, config: AmperePass) -> CudaKernel:
    row_warps = config.warps // (1 + config.shares_rows)
    constants = generate.score_constants(problem, config.kv_stationary, config.stationary_rows, config.streamed_rows)
    constants |= generate.gradient_constants(problem) | {
        "WARPS": config.warps,
        "ROW_WARPS": row_warps,
        "STRIPS": config.stationary_rows // (WARP_ROWS * row_warps),
        "SCORE_COLUMNS": config.scored_rows,
        "STAGES": config.stages,
        "SHARES_ROWS": config.shares_rows,
        "HELD_COLUMNS": config.held_columns,
        "SUMS_QUERIES": config.sums_queries,
        "DIFFERENTIATES_SCORES": True,
        "PIECE_COLUMNS": PIECE_COLUMNS,
        "SHARED_BYTES": config.shared_bytes(problem.head_dim, problem.value_dim),
    }
    return _kernel("backward", problem, constants, BackwardArguments)


def source(problem: Problem, file: str) -> Source:
    return Source("ampere", file, architecture_of(problem.scores.device))


def _kernel(direction: str, problem: Problem, constants: dict[str, int], record: Any) -> CudaKernel:
    generated = generate.header(
        problem.dtype,
        constants,
        generate.operands_struct(arguments.operands(problem.scores)),
        arguments_struct(record),
        generate.warp_mma(problem.dtype),
        *generate.variant_functions(problem.scores),
    )
    name, threads = f"ampere_attention_{direction}", 32 * constants["WARPS"]
    own_source = source(problem, f"{direction}.cu")._replace(contracts=not problem.is_batch_invariant)
    return CudaKernel(own_source, name, generated, threads, constants["SHARED_BYTES"])
