"""Launch descriptions for the Hopper kernels."""

from __future__ import annotations

import math
from typing import Any

import torch

from compiled_attn.kernels import arguments
from compiled_attn.kernels.arguments import ROW_VECTORS
from compiled_attn.kernels.dropout import PHILOX_ROUNDS
from compiled_attn.kernels.hopper import generate
from compiled_attn.kernels.hopper.runtime import Clear, CudaKernel
from compiled_attn.kernels.launch import Launch, Pointer, Program, TensorMap
from compiled_attn.kernels.problem import BackwardProblem, Layout, Problem, Scores, ceil_div
from compiled_attn.kernels.triton.describe import (
    add_gradient,
    add_row_preparation,
    add_saved,
    add_tensor_gradient,
    add_tile_lists,
)
from compiled_attn.kernels.tuning import HopperTiles, TritonTiles
from compiled_attn.variant.derivative import gradient
from compiled_attn.variant.expression import GRAD, SCORE
from compiled_attn.variant.spelling import to_float32

_SLAB_COLUMNS = 64  # 128 bytes, the widest row that TMA can swizzle
_WARPGROUP_THREADS, _WARPGROUP_ROWS = 128, 64
_BARRIER_BYTES = 1024
# Enough short items to even out the blocks, from few enough heads to fit the L2 cache.
_FINAL_ITEMS_PER_BLOCK = 2


def forward(problem: Problem, tiles: HopperTiles) -> Program:
    scores = problem.scores
    program = Program(scores.device)
    program.allocate("out", problem.out)
    blocks, schedule = _add_schedule(program, scores, problem.query, tiles.queries, tiles.keys)
    args = (
        TensorMap("query", problem.query, _WARPGROUP_ROWS, _SLAB_COLUMNS),
        TensorMap("key", problem.key, tiles.keys, _SLAB_COLUMNS),
        TensorMap("value", problem.value, tiles.keys, _SLAB_COLUMNS),
        arguments.matrix("out", problem.out),
        program.allocate("row_max", problem.row_statistic),
        program.allocate("log_sum", problem.row_statistic),
        arguments.sinks(problem),
        schedule,
        arguments.scoring(problem),
    )
    program.launches.append(Launch(_forward_kernel(problem, tiles), blocks, args))
    return program


def backward(task: BackwardProblem, tiles: HopperTiles, tensor_tiles: TritonTiles) -> Program:
    """Triton kernels prepare the rows' statistics, and give the variant's tensors their gradients."""
    problem, scores = task.forward, task.forward.scores
    program = Program(scores.device)
    saved = add_saved(program, task, tiles.queries)
    padded_queries = program.buffers["rows"].shape[-1]
    sums = Layout.packed(torch.float32, (*scores.shape[:-2], padded_queries, problem.head_dim))
    query_sums = program.allocate("query_sums", sums)
    add_row_preparation(program, task, saved, query_sums)

    blocks, schedule = _add_schedule(program, scores, problem.key, tiles.keys, tiles.queries, by_key=True)
    args: tuple[Any, ...] = (
        TensorMap("query", problem.query, tiles.queries, _SLAB_COLUMNS),
        TensorMap("key", problem.key, tiles.keys, _SLAB_COLUMNS),
        TensorMap("value", problem.value, tiles.keys, _SLAB_COLUMNS),
        TensorMap("grad_out", task.grad_out, tiles.queries, _SLAB_COLUMNS),
        saved.rows,
        add_gradient(program, problem, "key"),
        add_gradient(program, problem, "value"),
        query_sums,
        schedule,
        arguments.scoring(problem),
    )
    program.launches.append(Launch(_backward_kernel(problem, tiles), blocks, args))

    args = query_sums, add_gradient(program, problem, "query"), arguments.sizes(scores), to_float32(problem.scale)
    pieces = math.prod(sums.shape) // (_WARPGROUP_ROWS * _SLAB_COLUMNS)
    program.launches.append(Launch(_query_gradient_kernel(problem, tiles), pieces, args))
    for slot in task.grad_slots:
        add_tensor_gradient(program, problem, tensor_tiles, saved, slot)
    return program


def _add_schedule(
    program: Program, scores: Scores, owned: Layout, own: int, step: int, by_key: bool = False
) -> tuple[int, tuple[Any, ...]]:
    """The number of blocks, and the `Schedule` by which they share the tiles of `own` rows of `owned`."""
    heads, tiles = math.prod(owned.shape[:-2]), ceil_div(owned.shape[-2], own)
    blocks = min(heads * tiles, scores.device.multiprocessors)
    # Blocks take turns when all items cost the same. Otherwise each claims its next one from a counter.
    counter, final_heads = Pointer(None, torch.int32), 1
    if (scores.variant.limits or scores.variant.masking) and heads * tiles > blocks:
        counter = program.allocate("claimed", Layout.packed(torch.int32, ()))
        program.launches.append(Launch(Clear(), 1, (counter,)))
        final_heads = min(max(round(_FINAL_ITEMS_PER_BLOCK * blocks / tiles), 1), heads)
    return blocks, (add_tile_lists(program, scores, own, step, by_key), counter, final_heads)


def _forward_kernel(problem: Problem, tiles: HopperTiles) -> CudaKernel:
    row_bytes = problem.head_dim * problem.dtype.itemsize
    query_bytes, other_bytes = tiles.queries * row_bytes, 2 * tiles.stages * tiles.keys * row_bytes + _BARRIER_BYTES
    query_stages = 2 if 2 * query_bytes + other_bytes <= problem.scores.device.shared_memory else 1
    constants = {
        "OWNS_KEYS": False,
        "QUERY_STAGES": query_stages,
        "KEY_STAGES": tiles.stages,
        "SHARED_BYTES": query_stages * query_bytes + other_bytes,
        "LAZY_RESCALE": tiles.lazy_rescale,
        "HAS_LOWER_LIMIT": any(limit.direction < 0 for limit in problem.scores.variant.limits),
    }
    return _attention_kernel("forward", problem, tiles, constants, generate.mma_from_shared(problem.dtype, tiles.keys))


def _backward_kernel(problem: Problem, tiles: HopperTiles) -> CudaKernel:
    variant, dim, size = problem.scores.variant, problem.head_dim, problem.dtype.itemsize
    mixed, clear = gradient(variant.mixed_score, SCORE), gradient(variant.clear_score, SCORE)
    stage_bytes = tiles.queries * ((2 * dim + tiles.keys) * size + ROW_VECTORS * 4)
    constants = {
        "OWNS_KEYS": True,
        "SHARED_BYTES": tiles.keys * (2 * dim * size + _SLAB_COLUMNS * 4) + 2 * stage_bytes + _BARRIER_BYTES,
        "HAS_MIXED_DERIVATIVE": mixed is not GRAD,
        "HAS_CLEAR_DERIVATIVE": clear is not GRAD,
    }
    functions = generate.gradient_function("mixed_gradient", mixed), generate.gradient_function("clear_gradient", clear)
    products = (generate.mma_from_shared(problem.dtype, columns) for columns in sorted({tiles.queries, _SLAB_COLUMNS}))
    return _attention_kernel("backward", problem, tiles, constants, *functions, *products)


def _attention_kernel(
    direction: str, problem: Problem, tiles: HopperTiles, constants: dict[str, int], *parts: str
) -> CudaKernel:
    variant = problem.scores.variant
    common = {
        "HEAD_DIM": problem.head_dim,
        "TILE_QUERIES": tiles.queries,
        "TILE_KEYS": tiles.keys,
        "FOLDS_SCALE": problem.folds_scale,
        "HAS_TILE_MAP": variant.masking is not None,
        "HAS_DROPOUT": problem.dropout_p > 0,
        "PHILOX_ROUNDS": PHILOX_ROUNDS,
    }
    generated = generate.header(
        problem.dtype,
        common | constants,
        generate.operands_struct(arguments.operands(problem.scores)),
        generate.score_function("mixed_score", variant.mixed_score),
        generate.score_function("clear_score", variant.clear_score),
        generate.mma_from_registers(problem.dtype, problem.head_dim),
        *parts,
    )
    consumers = (tiles.keys if constants["OWNS_KEYS"] else tiles.queries) // _WARPGROUP_ROWS
    threads = (1 + consumers) * _WARPGROUP_THREADS
    return CudaKernel(f"{direction}.cu", f"hopper_attention_{direction}", generated, threads, constants["SHARED_BYTES"])


def _query_gradient_kernel(problem: Problem, tiles: HopperTiles) -> CudaKernel:
    generated = generate.header(problem.dtype, {"HEAD_DIM": problem.head_dim, "TILE_QUERIES": tiles.queries})
    return CudaKernel("query_gradient.cu", "hopper_attention_query_gradient", generated, _WARPGROUP_THREADS, 0)
