"""Launch descriptions for the Hopper kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from compiled_attn.kernels import arguments, driver
from compiled_attn.kernels.arguments import NO_MATRIX, Matrix
from compiled_attn.kernels.hopper import kernels
from compiled_attn.kernels.hopper.bias_sums import add_bias_gradient, add_bias_sums, shared_bias
from compiled_attn.kernels.hopper.kernels import SLAB_COLUMNS, WARPGROUP_ROWS
from compiled_attn.kernels.hopper.staging import Staging, add_tensor_maps
from compiled_attn.kernels.launch import HostCall, Launch, Pointer, Program, TensorMap
from compiled_attn.kernels.problem import BackwardProblem, Layout, Problem, Scores, ceil_div, round_up
from compiled_attn.kernels.tiles import HopperPass, HopperTiles, TritonTiles
from compiled_attn.kernels.triton.describe import (
    NO_COUNTER,
    add_gradient,
    add_row_preparation,
    add_saved,
    add_tensor_gradient,
    add_tile_lists,
)
from compiled_attn.variant.expression import BATCH
from compiled_attn.variant.spelling import to_float32

# Enough short items to even out the blocks, from few enough heads to fit the L2 cache.
_FINAL_ITEMS_PER_BLOCK = 2
# With fewer, blocks stand idle while the longest items finish.
_ENOUGH_ITEMS_PER_BLOCK = 1.5

_NO_SUMS = Pointer(None, torch.float32)


def forward(problem: Problem, tiles: HopperTiles) -> Program:
    scores, tiles = problem.scores, kernels.fit_forward(problem, tiles)
    program = Program(scores.device)
    program.allocate("out", problem.out)
    kernel, staging = kernels.forward_kernel(problem, tiles)
    blocks, schedule = _add_schedule(program, scores, staging, tiles.queries, tiles.keys)
    args = (
        TensorMap("query", problem.query, WARPGROUP_ROWS, SLAB_COLUMNS),
        TensorMap("key", problem.key, tiles.keys, SLAB_COLUMNS),
        TensorMap("value", problem.value, tiles.keys, SLAB_COLUMNS),
        arguments.matrix("out", problem.out),
        program.allocate("row_max", problem.row_statistic),
        program.allocate("log_sum", problem.row_statistic),
        arguments.sinks(problem),
        schedule,
        arguments.scoring(problem),
        add_tensor_maps(program, scores, staging),
    )
    program.launches.append(Launch(kernel, blocks, args))
    return program


def backward(task: BackwardProblem, passes: Sequence[HopperPass], tensor_tiles: TritonTiles) -> Program:
    """Triton kernels prepare the rows' statistics, and give the variant's tensors the gradients that no pass does."""
    problem, scores = task.forward, task.forward.scores
    program = Program(scores.device)
    passes = [kernels.fit_backward(problem, part) for part in passes]
    query_tiles = [part.visit_rows if part.owns_keys else part.own_rows for part in passes]
    padded_queries = round_up(max(round_up(scores.shape[-2], rows) for rows in query_tiles), WARPGROUP_ROWS)
    saved = add_saved(program, task, padded_queries)

    query_sums, columns = _NO_SUMS, kernels.piece_columns(problem)
    sums = Layout.packed(torch.float32, (*scores.shape[:-2], padded_queries, round_up(problem.head_dim, columns)))
    if passes[0].sums_queries:
        query_sums = program.allocate("query_sums", sums)
    add_row_preparation(program, task, saved, query_sums)

    padded_scores = padded_queries, round_up(scores.shape[-1], passes[0].own_rows)
    bias = shared_bias(task, *padded_scores) if passes[0].sums_queries else None
    bias_sums = NO_MATRIX if bias is None else add_bias_sums(program, scores, bias, *padded_scores)

    for part in passes:
        _add_pass(program, task, part, saved.rows, query_sums, bias_sums)
    if passes[0].sums_queries:
        args = query_sums, add_gradient(program, problem, "query"), arguments.sizes(scores), to_float32(problem.scale)
        pieces = math.prod(sums.shape) // (WARPGROUP_ROWS * columns)
        program.launches.append(Launch(kernels.query_gradient_kernel(problem, passes[0]), pieces, args))
    for slot in task.grad_slots:
        if bias is not None and slot == bias.value:
            add_bias_gradient(program, scores, bias, bias_sums)
        else:
            add_tensor_gradient(program, problem, tensor_tiles, saved, slot)
    return program


def _add_pass(
    program: Program, task: BackwardProblem, part: HopperPass, rows: Matrix, query_sums: Pointer, bias_sums: Matrix
) -> None:
    problem, scores = task.forward, task.forward.scores
    kernel, staging = kernels.backward_kernel(problem, part, bias_sums is not NO_MATRIX)
    members = _members(problem, part.own_rows) if part.owns_keys else 1
    blocks, schedule = _add_schedule(program, scores, staging, part.own_rows, part.visit_rows, part.owns_keys, members)
    sides = [(("query", problem.query), ("grad_out", task.grad_out)), (("key", problem.key), ("value", problem.value))]
    own, visited = reversed(sides) if part.owns_keys else sides
    is_shared_out = part.owns_keys and members < problem.group_size
    gradients = {name: add_gradient(program, problem, name) for name in part.results}
    targets = {name: _add_parts(program, problem, name, members) for name in gradients} if is_shared_out else gradients
    args = (
        *(TensorMap(*tensor, part.own_rows, SLAB_COLUMNS) for tensor in own),
        *(TensorMap(*tensor, part.visit_rows, SLAB_COLUMNS) for tensor in visited),
        rows,
        targets.get("key" if part.owns_keys else "query", NO_MATRIX),
        targets.get("value", NO_MATRIX),
        query_sums,
        bias_sums,
        schedule,
        arguments.scoring(problem),
        add_tensor_maps(program, scores, staging),
    )
    program.launches.append(Launch(kernel, blocks, args))
    if is_shared_out:
        program.launches += [Launch(HostCall(_sum_heads), 1, (targets[x].data, gradients[x].data)) for x in gradients]


def _add_parts(program: Program, problem: Problem, name: str, members: int) -> Matrix:
    """Where blocks share out a group's query heads, each leaves its own part of the key head's gradient."""
    *leading, _, keys, width = getattr(problem, name).shape
    layout = Layout.packed(problem.dtype, (*leading, problem.scores.shape[-3] // members, keys, width))
    program.allocate(f"{name}_parts", layout)
    return arguments.matrix(f"{name}_parts", layout)


def _members(problem: Problem, own_rows: int) -> int:
    """How many of a group's query heads one block takes: all, unless that leaves too few items to fill the GPU."""
    scores, group = problem.scores, problem.group_size
    items = math.prod(scores.shape[:-2]) * ceil_div(scores.shape[-1], own_rows)
    most = items / (_ENOUGH_ITEMS_PER_BLOCK * scores.device.multiprocessors)
    if scores.shape[-2] <= own_rows:  # the parts would cost more to store than to compute
        return group
    return max(count for count in range(1, group + 1) if group % count == 0 and count <= max(most, 1))


def _sum_heads(parts: torch.Tensor, total: torch.Tensor) -> None:
    torch.sum(parts.unflatten(-3, (total.shape[-3], -1)), -3, out=total)


def _add_schedule(
    program: Program, scores: Scores, staging: Staging, own: int, step: int, by_key: bool = False, members: int = 1
) -> tuple[int, tuple[Any, ...]]:
    """The number of blocks, and the `Schedule` by which they share the tiles of `own` rows."""
    heads, tiles = math.prod(scores.shape[:-2]) // members, ceil_div(scores.shape[-1 if by_key else -2], own)
    blocks: Any = torch.sym_min(heads * tiles, scores.device.multiprocessors)
    # Blocks take turns when all items cost the same. Otherwise each claims its next one from a counter.
    counter = NO_COUNTER
    final_heads: Any = 1
    if (scores.variant.limits or scores.variant.masking) and heads * tiles > blocks:
        counter = program.allocate("claimed", Layout.packed(torch.int32, ()))
        if not scores.variant.masking:
            program.launches.append(Launch(HostCall(driver.clear), 1, (counter,)))
        final_heads = torch.sym_min(torch.sym_max((_FINAL_ITEMS_PER_BLOCK * blocks + tiles // 2) // tiles, 1), heads)
    biases = [node for node, load in staging.loads.items() if load.when_clear and load.rows > 1]
    batches_first = any(BATCH not in node.args for node in biases)
    lists = add_tile_lists(program, scores, own, step, by_key, counter)
    return blocks, (lists, counter, final_heads, members, batches_first)
