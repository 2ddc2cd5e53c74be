"""Launch descriptions for the Triton kernels."""

from __future__ import annotations

import math
from typing import Any

import torch

from compiled_attn.kernels import arguments
from compiled_attn.kernels.arguments import (
    Results,
    SplitKV,
    matrix,
)
from compiled_attn.kernels.decoding import DecodeTiles, decode_rows
from compiled_attn.kernels.steps.finish import finish_results
from compiled_attn.kernels.steps.partial_sums import summed_into
from compiled_attn.kernels.steps.post_pass import add_post_pass, added_matrices
from compiled_attn.kernels.steps.pre_pass import Backward
from compiled_attn.kernels.steps.split_kv import NO_PARTIAL, Decoding
from compiled_attn.kernels.steps.tile_lists import add_tile_lists
from compiled_attn.kernels.triton.backward import triton_attention_key_gradient, triton_attention_query_gradient
from compiled_attn.kernels.triton.decode import triton_attention_decode
from compiled_attn.kernels.triton.forward import triton_attention_forward
from compiled_attn.kernels.triton.single_pass import triton_attention_single_pass
from compiled_attn.kernels.triton.tiny import triton_attention_tiny_backward, triton_attention_tiny_forward
from compiled_attn.kernels.triton_common.config import TritonConfig, TritonTiles
from compiled_attn.kernels.triton_common.launch import launch_on_scores
from compiled_attn.kernels.workload import next_width
from compiled_attn.problem.layout import Layout, ceil_div
from compiled_attn.problem.records import BackwardProblem, Problem
from compiled_attn.runtime.launch import NULL, Pointer, Program
from compiled_attn.variant.expression import AXES, SCORE

# A shorter share of the queries saves less than the launches that add up the shares take.
_FEWEST_STEPS = 8
_TINY_WARPS_PER_MULTIPROCESSOR = 48


def forward(problem: Problem, tiles: TritonTiles) -> Program:
    program = Program(problem.scores.device)
    args = (
        *map(matrix, (problem.query, problem.key, problem.value)),
        arguments.add_results(program, problem),
        Pointer(problem.call.sinks),
        add_tile_lists(program, problem, tiles.queries, tiles.keys),
    )
    blocks = problem.query.shape[-3] * arguments.tile_count(problem, tiles.queries)
    launch_on_scores(program, triton_attention_forward, problem, tiles, blocks, args)
    finish_results(program, problem)
    return program


def decode(problem: Problem) -> Program:
    sequences, tiles = problem.sequences, _decode_tiles(problem)
    # Tiles for the longest sequence would be mostly empty in the others.
    by_slots = bool(sequences.queries) and problem.splits < 2 and problem.expected_lengths[0] >= tiles.rows

    def launch(program: Program, blocks: int, results: Results, partial: Results, split_kv: SplitKV) -> None:
        inputs = (
            matrix(problem.query),
            matrix(sequences.qv),
            *map(arguments.strided_cache, (problem.key, problem.value)),
        )
        args = *inputs, results, partial, Pointer(problem.call.sinks), split_kv
        shape = TritonTiles(tiles.rows, tiles.keys, tiles.warps, tiles.stages)
        launch_on_scores(
            program,
            triton_attention_decode,
            problem,
            shape,
            blocks,
            args,
            by_slots=by_slots,
            aligns_keys=problem.is_batch_invariant,
        )

    if by_slots:
        program, unsplit = Program(problem.scores.device), SplitKV(NULL, 1, 0, problem.scores.shape[-2])
        blocks = problem.query.shape[1] * arguments.tile_count(problem, tiles.rows)
        launch(program, blocks, arguments.add_results(program, problem), NO_PARTIAL, unsplit)
    else:
        decoding = Decoding(problem, tiles)
        if decoding.is_unscheduled:
            decoding.add_schedule()
        launch(program := decoding.program, decoding.blocks, decoding.results, decoding.partial, decoding.split_kv)
        decoding.add_merge()
    finish_results(program, problem)
    return program


def backward(task: BackwardProblem, config: TritonConfig) -> Program:
    tiles = config.query_gradient
    shared = Backward(task, [tiles.queries])
    program, problem = shared.program, task.forward
    lists = add_tile_lists(program, problem, tiles.queries, tiles.keys)
    args: tuple[Any, ...] = shared.inputs, shared.forward_results, matrix(shared.grad_query), lists
    blocks = problem.query.shape[-3] * arguments.tile_count(problem, tiles.queries)
    launch_on_scores(program, triton_attention_query_gradient, problem, tiles, blocks, args, SCORE)

    tiles = config.key_gradient
    lists = add_tile_lists(program, problem, tiles.keys, tiles.queries, by_key=True)
    args = shared.inputs, matrix(shared.grad_key), matrix(shared.grad_value), lists
    blocks = problem.key.shape[-3] * arguments.tile_count(problem, tiles.keys, by_key=True)
    launch_on_scores(program, triton_attention_key_gradient, problem, tiles, blocks, args, SCORE)
    return add_post_pass(shared)


def single_pass(task: BackwardProblem, tiles: TritonTiles) -> Program:
    shared = Backward(task, [tiles.queries])
    program, problem = shared.program, task.forward
    key_heads = math.prod(problem.key.shape[:-2])
    steps = problem.group_size * ceil_div(problem.query.shape[-2], tiles.queries)
    shares: Any = torch.sym_max(torch.sym_min(program.device.multiprocessors // key_heads, steps // _FEWEST_STEPS), 1)
    with summed_into(program, (shared.grad_key, shared.grad_value), shares) as targets:
        args = shared.inputs, shared.forward_results, *map(matrix, (shared.grad_query, *targets)), shares
        launch_on_scores(
            program, triton_attention_single_pass, problem, tiles, key_heads * shares, args, SCORE, stages=tiles.stages
        )
    return add_post_pass(shared)


def tiny_forward(problem: Problem, tiles: TritonTiles) -> Program:
    program = Program(problem.scores.device)
    inputs = map(matrix, (problem.query, problem.key, problem.value))
    args = *inputs, arguments.add_results(program, problem), Pointer(problem.call.sinks)
    blocks = problem.query.shape[-3] * _batch_shares(problem, tiles)
    launch_on_scores(
        program,
        triton_attention_tiny_forward,
        problem,
        tiles,
        blocks,
        args,
        stages=tiles.stages,
        reads_matrix=problem.scores.variant.reads_matrix,
    )
    finish_results(program, problem)
    return program


def tiny_backward(task: BackwardProblem, tiles: TritonTiles) -> Program:
    shared = Backward(task, [tiles.queries])
    program, problem, shares = shared.program, task.forward, _batch_shares(task.forward, tiles)
    bias = next((node for node in added_matrices(task) if node.sources.isdisjoint(AXES[:2])), None)
    shape = 1, shares, *problem.scores.shape[-3:]
    sums = None if bias is None else program.allocate("bias_sums", Layout.packed(torch.float32, shape))
    gradients = map(matrix, (shared.grad_query, shared.grad_key, shared.grad_value))
    args = shared.inputs, shared.forward_results, *gradients, matrix(sums, aligned=False)
    blocks = problem.query.shape[-3] * shares
    launch_on_scores(program, triton_attention_tiny_backward, problem, tiles, blocks, args, SCORE, stages=tiles.stages)
    return add_post_pass(shared, None if bias is None or sums is None else {bias.value: sums})


def _batch_shares(problem: Problem, tiles: TritonTiles) -> Any:
    *batch, heads, _, _ = problem.scores.shape
    programs = _TINY_WARPS_PER_MULTIPROCESSOR // tiles.warps * problem.scores.device.multiprocessors
    return torch.sym_max(torch.sym_min(programs // heads, math.prod(batch)), 1)


def _decode_tiles(problem: Problem) -> DecodeTiles:
    """Only Hopper has the shared memory for high tiles of wide heads, and nothing else was timed."""
    is_hopper = problem.scores.device.arch == "sm90"
    row_bytes = max(problem.dtype.itemsize, 2) * next_width(problem.width, 64)
    copies = 2 if problem.dtype == torch.float32 else 1  # Hopper's high products stage float32 as two TF32 terms
    has_many_rows = problem.is_batch_invariant or decode_rows(problem) > 16
    rows = 64 if has_many_rows and row_bytes <= (1024 // copies if is_hopper else 256) else 16
    keys = max(min((max(1024 * rows, 32768) if is_hopper else 8192) // row_bytes, 64), 16)
    return DecodeTiles(rows, keys, 8 if rows * row_bytes > 16384 else 4, 1 if row_bytes > 256 else 2, 3)
