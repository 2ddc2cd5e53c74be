"""Launch descriptions for the Hopper kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from compiled_attn.kernels import arguments
from compiled_attn.kernels.arguments import NO_MATRIX, Matrix, Parts, Results, Scoring
from compiled_attn.kernels.cuda.hopper import kernels
from compiled_attn.kernels.cuda.hopper.bias_sums import add_bias_gradient, add_bias_sums, shared_bias
from compiled_attn.kernels.cuda.hopper.config import HopperPass, HopperTiles
from compiled_attn.kernels.cuda.hopper.kernels import SLAB_COLUMNS, WARPGROUP_ROWS, WINDOW_ROWS
from compiled_attn.kernels.cuda.hopper.staging import Staging, add_tensor_maps
from compiled_attn.kernels.decoding import DecodeTiles
from compiled_attn.kernels.triton.config import TritonConfig
from compiled_attn.kernels.triton.describe import (
    add_exact_delta,
    add_gradient,
    add_row_preparation,
    add_saved,
    add_tensor_gradient,
    spare_slots,
)
from compiled_attn.kernels.triton.describe_serving import NO_SCHEDULE, UNMADE_SCHEDULE, add_schedule, in_parts
from compiled_attn.kernels.triton.describe_tile_map import NO_COUNTER, add_tile_lists
from compiled_attn.kernels.triton.finish import finish_gradients, finish_results
from compiled_attn.problem.layout import FP8, Layout, ceil_div, round_up
from compiled_attn.problem.records import BackwardProblem, Problem
from compiled_attn.runtime import driver
from compiled_attn.runtime.launch import HostCall, Launch, Pointer, Program, TensorMap
from compiled_attn.variant.expression import BATCH, HEAD

# With fewer, blocks stand idle while the longest items finish.
_ENOUGH_ITEMS_PER_BLOCK = 1.5
# Enough short items to even out the blocks, from few enough heads to fit the L2 cache.
_FINAL_ITEMS_PER_BLOCK = 2
# The kernel for decoding schedules so many sequences itself, one in each lane, which saves a launch.
_SELF_SCHEDULED = 32

_NO_SUMS = Pointer(None, torch.float32)


def forward(problem: Problem, tiles: HopperTiles) -> Program:
    scores, tiles = problem.scores, kernels.fit_forward(problem, tiles)
    program = Program(scores.device)
    kernel, staging = kernels.forward_kernel(problem, tiles)
    blocks, schedule = _add_schedule(program, problem, staging, tiles.queries, tiles.keys)
    key_rows = kernels.paged_rows(problem, tiles) or tiles.keys
    args = (
        _tensor_map(problem, "query", problem.query, WARPGROUP_ROWS),
        _tensor_map(problem, "key", problem.key, key_rows),
        _tensor_map(problem, "value", problem.value, key_rows),
        arguments.add_results(program, problem),
        arguments.sinks(problem),
        schedule,
        arguments.scoring(problem),
        add_tensor_maps(program, scores, staging),
    )
    program.launches.append(Launch(kernel, blocks, args))
    finish_results(program, problem)
    return program


def decode(problem: Problem, tiles: DecodeTiles) -> Program:
    def add_kernel(program: Program, blocks: int, results: Results, partial: Results, parts: Parts) -> None:
        unmade = UNMADE_SCHEDULE if parts.schedule == UNMADE_SCHEDULE else NO_SCHEDULE
        if unmade.tensor and problem.scores.shape[0] > _SELF_SCHEDULED:
            add_schedule(program, problem)
            unmade = NO_SCHEDULE
        inputs = (arguments.matrix(name, getattr(problem, name)) for name in ("query", "key", "value"))
        args = *inputs, results, partial, arguments.sinks(problem), parts, unmade, arguments.scoring(problem)
        program.launches.append(Launch(kernels.decode_kernel(problem, tiles), blocks, args))

    program = in_parts(problem, tiles, add_kernel)
    if problem.has("cu_seqlens_q") or not problem.ragged:  # the kernel itself finds the faults of any other cache
        finish_results(program, problem)
    return program


def backward(task: BackwardProblem, passes: Sequence[HopperPass], triton: TritonConfig) -> Program:
    """Triton kernels prepare the rows' statistics, and give the variant's tensors the gradients that no pass does."""
    problem, scores = task.forward, task.forward.scores
    program = Program(scores.device)
    passes = [kernels.fit_backward(problem, part) for part in passes]
    query_tiles = [part.visit_rows if part.owns_keys else part.own_rows for part in passes]
    saved, scoring = add_saved(program, task, query_tiles), arguments.scoring(problem, spare_slots(query_tiles))
    *leading, _, padded_queries = program.buffers["rows"].shape

    query_sums, columns = _NO_SUMS, kernels.piece_columns(problem)
    sums = Layout.packed(torch.float32, (*leading, padded_queries, round_up(problem.head_dim, columns)))
    if passes[0].sums_queries:
        query_sums = program.allocate("query_sums", sums)
    add_row_preparation(program, task, saved, query_sums, scoring)

    padded_scores = padded_queries, round_up(scores.shape[-1], passes[0].own_rows)
    bias = shared_bias(task, *padded_scores) if passes[0].sums_queries and not problem.ragged else None
    bias_sums = NO_MATRIX if bias is None else add_bias_sums(program, scores, bias, *padded_scores)

    for part in passes:
        _add_pass(program, task, part, saved.rows, query_sums, bias_sums, scoring)
    if passes[0].sums_queries:
        target = add_gradient(program, problem, "query")
        args = query_sums, target, scoring.sizes, scoring.addressing, padded_queries, scoring.scale
        pieces = math.prod(sums.shape) // (WARPGROUP_ROWS * columns)
        program.launches.append(Launch(kernels.query_gradient_kernel(problem, passes[0]), pieces, args))
    finish_gradients(program, problem)
    spare = scoring.addressing.spare_slots
    add_exact_delta(program, task, triton.query_gradient, saved, spare)
    for slot in task.grad_slots:
        if bias is not None and slot == bias.value:
            add_bias_gradient(program, scores, bias, bias_sums)
        else:
            add_tensor_gradient(program, problem, triton.tensor_gradient, saved, slot, spare)
    return program


def _add_pass(
    program: Program,
    task: BackwardProblem,
    part: HopperPass,
    rows: Matrix,
    query_sums: Pointer,
    bias_sums: Matrix,
    scoring: Scoring,
) -> None:
    problem, scores = task.forward, task.forward.scores
    kernel, staging = kernels.backward_kernel(problem, part, bias_sums is not NO_MATRIX)
    heads_per_block = _heads_per_block(problem, part.own_rows) if part.owns_keys else 1
    blocks, schedule = _add_schedule(
        program, problem, staging, part.own_rows, part.visit_rows, part.owns_keys, heads_per_block
    )
    sides = [(("query", problem.query), ("grad_out", task.grad_out)), (("key", problem.key), ("value", problem.value))]
    own, visited = reversed(sides) if part.owns_keys else sides
    is_shared_out = part.owns_keys and heads_per_block < problem.group_size
    gradients = {name: add_gradient(program, problem, name) for name in part.results}
    targets = (
        {name: _add_parts(program, problem, name, heads_per_block) for name in gradients}
        if is_shared_out
        else gradients
    )
    args = (
        *(_tensor_map(problem, *tensor, part.own_rows) for tensor in own),
        *(_tensor_map(problem, *tensor, part.visit_rows) for tensor in visited),
        rows,
        targets.get("key" if part.owns_keys else "query", NO_MATRIX),
        targets.get("value", NO_MATRIX),
        query_sums,
        bias_sums,
        schedule,
        scoring,
        add_tensor_maps(program, scores, staging),
    )
    program.launches.append(Launch(kernel, blocks, args))
    if is_shared_out:
        program.launches += [Launch(HostCall(_sum_heads), 1, (targets[x].data, gradients[x].data)) for x in gradients]


def _add_parts(program: Program, problem: Problem, name: str, heads_per_block: int) -> Matrix:
    """Where blocks share out a group's query heads, each leaves its own part of the key head's gradient."""
    *leading, _, keys, width = getattr(problem, name).shape
    layout = Layout.packed(problem.dtype, (*leading, problem.scores.shape[-3] // heads_per_block, keys, width))
    program.allocate(f"{name}_parts", layout)
    return arguments.matrix(f"{name}_parts", layout)


def _heads_per_block(problem: Problem, own_rows: int) -> int:
    """How many of a group's query heads one block takes: all, unless that leaves too few items to fill the GPU."""
    scores, group = problem.scores, problem.group_size
    items = scores.shape[-3] * arguments.tile_count(problem, own_rows, by_key=True)
    most = items / (_ENOUGH_ITEMS_PER_BLOCK * scores.device.multiprocessors)
    if problem.expected_lengths[0] <= own_rows:  # the parts would cost more to store than to compute
        return group
    return max(count for count in range(1, group + 1) if group % count == 0 and count <= max(most, 1))


def _sum_heads(parts: torch.Tensor, total: torch.Tensor) -> None:
    torch.sum(parts.unflatten(-3, (total.shape[-3], -1)), -3, out=total)


def _add_schedule(
    program: Program,
    problem: Problem,
    staging: Staging,
    own: int,
    step: int,
    by_key: bool = False,
    heads_per_block: int = 1,
) -> tuple[int, tuple[Any, ...]]:
    """The number of blocks, and the `Schedule` by which they share the tiles of `own` rows."""
    scores = problem.scores
    items = scores.shape[-3] // heads_per_block * arguments.tile_count(problem, own, by_key)
    blocks: Any = torch.sym_min(items, scores.device.multiprocessors)
    # Blocks take turns when all items cost the same. Otherwise each claims its next one from a counter.
    counter = NO_COUNTER
    if (scores.variant.limits or scores.variant.masking or problem.ragged) and items > blocks:
        counter = program.allocate("claimed", Layout.packed(torch.int32, ()))
        if not scores.variant.masking:
            program.launches.append(Launch(HostCall(driver.clear), 1, (counter,)))
    finale = _finale(problem, own, by_key, heads_per_block, _FINAL_ITEMS_PER_BLOCK * blocks if counter.tensor else 0)
    if problem.has("cu_seqlens_q"):
        items += math.prod(finale)
    # A mask is read only in mixed tiles, but one that differs from head to head is most likely a bias.
    biases = [node for node, load in staging.loads.items() if load.rows > 1 and (load.when_clear or HEAD in node.args)]
    batches_first = not problem.ragged and any(BATCH not in node.args for node in biases)
    lists = add_tile_lists(program, problem, own, step, by_key, counter)
    return blocks, (lists, counter, items, finale, heads_per_block, batches_first)


def _finale(problem: Problem, own: int, by_key: bool, heads_per_block: int, wanted: int) -> tuple[Any, Any, Any]:
    """schedule.cuh's `Finale`, of about `wanted` items."""
    shape = problem.scores.shape
    sequences: Any = 1
    heads, tiles = math.prod(shape[:-2]) // heads_per_block, ceil_div(shape[-1 if by_key else -2], own)
    if problem.has("cu_seqlens_q"):
        heads, tiles = (
            shape[1] // heads_per_block,
            ceil_div((problem.key if by_key else problem.query).shape[-2], shape[0] * own),
        )
        sequences = torch.sym_min(ceil_div(wanted, tiles), shape[0])
    each = torch.sym_max(sequences * tiles, 1)
    return sequences, torch.sym_min(torch.sym_max((wanted + each // 2) // each, 1), heads), tiles


def _tensor_map(problem: Problem, name: str, layout: Layout, rows: int) -> TensorMap:
    if layout.dtype == FP8:  # see `stored_columns` in forward.cuh
        *leading, width = layout.shape
        layout = Layout(torch.int16, (*leading, width // 2), (*(stride // 2 for stride in layout.strides[:-1]), 1))
    if not problem.ragged:
        return TensorMap(name, layout, rows, SLAB_COLUMNS)
    # See `corner_in` in corners.cuh. Every packed sequence finds the same rows.
    (batch, heads, length, width), strides = layout.shape, layout.broadcast_strides
    is_packed = problem.has("cu_seqlens_k" if name in ("key", "value") else "cu_seqlens_q")
    sizes = length + 1, problem.scores.shape[0] if is_packed else batch, heads, WINDOW_ROWS, width
    windows = Layout(layout.dtype, sizes, (strides[2], *strides))
    return TensorMap(name, windows, rows, SLAB_COLUMNS, -WINDOW_ROWS * strides[2] * 2)
