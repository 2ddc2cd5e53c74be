"""The launch description for the Hopper kernel."""

from __future__ import annotations

import math

import torch

from compiled_attn.kernels import arguments
from compiled_attn.kernels.dropout import PHILOX_ROUNDS
from compiled_attn.kernels.hopper import generate
from compiled_attn.kernels.hopper.runtime import CudaKernel
from compiled_attn.kernels.launch import Launch, Pointer, Program, TensorMap
from compiled_attn.kernels.problem import Layout, Problem, ceil_div
from compiled_attn.kernels.triton.describe import add_tile_lists
from compiled_attn.kernels.tuning import HopperTiles

_SLAB_COLUMNS = 64  # 128 bytes, the widest row that TMA can swizzle
_WARPGROUP_THREADS, _WARPGROUP_ROWS = 128, 64
_BARRIER_BYTES = 1024


def forward(problem: Problem, tiles: HopperTiles) -> Program:
    scores = problem.scores
    program = Program(scores.device)
    program.allocate("out", problem.out)
    work_items = math.prod(scores.shape[:-2]) * ceil_div(scores.shape[-2], tiles.queries)
    blocks = min(work_items, scores.device.multiprocessors)
    # Blocks take turns when all items cost the same. Otherwise each claims its next one from a counter.
    counter = Pointer(None, torch.int32)
    if (scores.variant.limits or scores.variant.masking) and work_items > blocks:
        counter = program.allocate("claimed", Layout.packed(torch.int32, ()), zeroed=True)
    args = (
        TensorMap("query", problem.query, tiles.queries, _SLAB_COLUMNS),
        TensorMap("key", problem.key, tiles.keys, _SLAB_COLUMNS),
        TensorMap("value", problem.value, tiles.keys, _SLAB_COLUMNS),
        arguments.matrix("out", problem.out),
        program.allocate("row_max", problem.row_statistic),
        program.allocate("log_sum", problem.row_statistic),
        arguments.sinks(problem),
        add_tile_lists(program, scores, tiles.queries, tiles.keys),
        counter,
        arguments.scoring(problem),
    )
    program.launches.append(Launch(_forward_kernel(problem, tiles), blocks, args))
    return program


def _forward_kernel(problem: Problem, tiles: HopperTiles) -> CudaKernel:
    variant, row_bytes = problem.scores.variant, problem.head_dim * problem.dtype.itemsize
    query_bytes, other_bytes = tiles.queries * row_bytes, 2 * tiles.stages * tiles.keys * row_bytes + _BARRIER_BYTES
    query_stages = 2 if 2 * query_bytes + other_bytes <= problem.scores.device.shared_memory else 1
    shared_memory = query_stages * query_bytes + other_bytes
    constants = {
        "HEAD_DIM": problem.head_dim,
        "TILE_QUERIES": tiles.queries,
        "TILE_KEYS": tiles.keys,
        "QUERY_STAGES": query_stages,
        "KEY_STAGES": tiles.stages,
        "SHARED_BYTES": shared_memory,
        "LAZY_RESCALE": tiles.lazy_rescale,
        "FOLDS_SCALE": problem.folds_scale,
        "HAS_TILE_MAP": variant.masking is not None,
        "HAS_LOWER_LIMIT": any(limit.direction < 0 for limit in variant.limits),
        "HAS_DROPOUT": problem.dropout_p > 0,
        "PHILOX_ROUNDS": PHILOX_ROUNDS,
    }
    generated = generate.header(
        problem.dtype,
        constants,
        generate.operands_struct(arguments.operands(problem.scores)),
        generate.score_function("mixed_score", variant.mixed_score),
        generate.score_function("clear_score", variant.clear_score),
        generate.mma_from_shared(problem.dtype, tiles.keys),
        generate.mma_from_registers(problem.dtype, problem.head_dim),
    )
    threads = (1 + tiles.queries // _WARPGROUP_ROWS) * _WARPGROUP_THREADS
    return CudaKernel("forward.cu", "hopper_attention_forward", generated, threads, shared_memory)
