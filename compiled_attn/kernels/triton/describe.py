"""Launch descriptions for the Triton kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from compiled_attn.kernels import arguments
from compiled_attn.kernels.arguments import NO_MATRIX, PADDED_ROWS, ROW_VECTORS, Matrix, Scoring, Sizes, Strided, matrix
from compiled_attn.kernels.triton.backward import (
    Grid,
    Saved,
    triton_attention_key_gradient,
    triton_attention_query_gradient,
    triton_attention_tensor_gradient,
)
from compiled_attn.kernels.triton.config import TritonConfig, TritonTiles
from compiled_attn.kernels.triton.copy import triton_accumulate, triton_aligned_copy
from compiled_attn.kernels.triton.delta import triton_attention_exact_delta
from compiled_attn.kernels.triton.describe_tile_map import add_tile_lists, tile_map_layout
from compiled_attn.kernels.triton.finish import finish_gradients, finish_results
from compiled_attn.kernels.triton.forward import triton_attention_forward
from compiled_attn.kernels.triton.rows import ForwardResults, triton_attention_prepare_rows
from compiled_attn.kernels.triton.runtime import TritonKernel
from compiled_attn.kernels.triton.spec import Spec, jit_expression
from compiled_attn.problem.device import Device
from compiled_attn.problem.layout import ALIGNMENT, Layout, ceil_div, padded_shape, round_up
from compiled_attn.problem.records import BackwardProblem, Problem
from compiled_attn.runtime.launch import Constant, Integer, Launch, Pointer, Program
from compiled_attn.variant.derivative import gradient
from compiled_attn.variant.expression import AXES, BATCH, GRAD, KEY, QUERY, SCORE, Expr

_PREPARED_ROWS = 32
_PROGRAMS_PER_MULTIPROCESSOR = 8


def forward(problem: Problem, tiles: TritonTiles) -> Program:
    program = Program(problem.scores.device)
    args = (
        *_inputs(problem),
        arguments.add_results(program, problem),
        arguments.sinks(problem),
        add_tile_lists(program, problem, tiles.queries, tiles.keys),
    )
    blocks = problem.query.shape[-3] * arguments.tile_count(problem, tiles.queries)
    add_launch(program, triton_attention_forward, problem, tiles, blocks, args)
    finish_results(program, problem)
    return program


def backward(task: BackwardProblem, config: TritonConfig) -> Program:
    problem, scores = task.forward, task.forward.scores
    program = Program(scores.device)
    tiles = config.query_gradient
    saved = add_saved(program, task, [tiles.queries])
    lists = add_tile_lists(program, problem, tiles.queries, tiles.keys)
    args: tuple[Any, ...] = saved, _add_forward_results(program, task), add_gradient(program, problem, "query"), lists
    blocks = problem.query.shape[-3] * arguments.tile_count(problem, tiles.queries)
    add_launch(program, triton_attention_query_gradient, problem, tiles, blocks, args, SCORE)

    tiles = config.key_gradient
    lists = add_tile_lists(program, problem, tiles.keys, tiles.queries, by_key=True)
    args = saved, add_gradient(program, problem, "key"), add_gradient(program, problem, "value"), lists
    blocks = problem.key.shape[-3] * arguments.tile_count(problem, tiles.keys, by_key=True)
    add_launch(program, triton_attention_key_gradient, problem, tiles, blocks, args, SCORE)
    finish_gradients(program, problem)

    add_exact_delta(program, task, config.query_gradient, saved)
    for slot in task.grad_slots:
        add_tensor_gradient(program, problem, config.tensor_gradient, saved, slot)
    return program


def add_aligned_copy(program: Program, source: str, view: Layout, name: str) -> Layout:
    """Copies what `view`, which has the scores' axes, sees of `source`. Rows of the copy start aligned."""
    *leading, queries, keys = view.shape
    alignment = ALIGNMENT // view.dtype.itemsize
    layout = Layout.packed(view.dtype, (*leading, queries, round_up(keys, alignment)))
    if name not in program.buffers:
        program.allocate(name, layout)
        *strides, key_stride = (Integer(stride, 64) for stride in view.strides)
        strided = Strided(
            Pointer(source, view.dtype), (*strides, Constant(1) if key_stride.value == 1 else key_stride), ()
        )
        sizes = Sizes(*view.shape)
        spec = Spec(queries=8, keys=256, alignment=alignment)
        blocks = math.prod(leading) * ceil_div(queries, spec.queries.value) * ceil_div(keys, spec.keys.value)
        args = strided, matrix(name, layout), sizes, Constant(spec)
        program.launches.append(Launch(TritonKernel(triton_aligned_copy), blocks, args))
    return layout._replace(shape=view.shape)


def accumulate(total: Layout, term: Layout, device: Device) -> Program:
    sizes, spec = Sizes(*padded_shape(total.shape)), Spec(rows=16, width=total.shape[-1])
    blocks = math.prod(total.shape[:-2]) * ceil_div(total.shape[-2], spec.rows.value)
    args = matrix("total", total), matrix("term", term), sizes, Constant(spec)
    return Program(device, launches=[Launch(TritonKernel(triton_accumulate), blocks, args)])


def add_saved(program: Program, task: BackwardProblem, query_tiles: Sequence[int]) -> Saved:
    """The rows' vectors are padded for tiles of each of these heights."""
    *leading, queries, _ = task.forward.query.shape
    if task.forward.ragged:
        padded = PADDED_ROWS * arguments.slot_count(
            task.forward, task.forward.query, PADDED_ROWS, spare_slots(query_tiles)
        )
    else:
        padded = round_up(max(round_up(queries, rows) for rows in query_tiles), 64)
    rows = Layout.packed(torch.float32, (*leading, ROW_VECTORS, padded))
    program.allocate("rows", rows)
    return Saved(*_inputs(task.forward), matrix("grad_out", task.grad_out), matrix("rows", rows))


def spare_slots(query_tiles: Sequence[int]) -> int:
    """How many slots after a packed sequence leave room for its last tile."""
    return max(1 if PADDED_ROWS % rows == 0 else 1 + ceil_div(rows, PADDED_ROWS) for rows in query_tiles)


def add_gradient(program: Program, problem: Problem, name: str) -> Matrix:
    layout = Layout.packed(problem.dtype, getattr(problem, name).shape, problem.heads_inner)
    program.allocate(f"grad_{name}", layout)
    return matrix(f"grad_{name}", layout)


def add_row_preparation(
    program: Program, task: BackwardProblem, saved: Saved, query_sums: Pointer, scoring: Scoring
) -> None:
    problem = task.forward
    sum_columns = program.buffers[query_sums.tensor].shape[-1] if query_sums.tensor else 0
    spec = Spec(queries=_PREPARED_ROWS, value_dim=problem.value_dim, sum_columns=sum_columns)
    results, call = _add_forward_results(program, task), scoring._replace(dropout=(), operands=())
    args = saved.rows, results, saved.grad_out, query_sums, call, Constant(spec)
    blocks = math.prod(program.buffers["rows"].shape) // (ROW_VECTORS * _PREPARED_ROWS)
    program.launches.append(Launch(TritonKernel(triton_attention_prepare_rows), blocks, args))


def add_exact_delta(program: Program, task: BackwardProblem, tiles: TritonTiles, saved: Saved, spare: int = 1) -> None:
    """If a tensor that needs a gradient is broadcast along the queries or the keys. A matrix would pay too much."""
    problem, scores = task.forward, task.forward.scores
    if all({QUERY, KEY} <= scores.variant.differentiable_load(slot).sources for slot in task.grad_slots):
        return
    lists = add_tile_lists(program, problem, tiles.queries, tiles.keys)
    args = saved, _add_forward_results(program, task), arguments.sinks(problem), lists
    blocks = problem.query.shape[-3] * arguments.tile_count(problem, tiles.queries)
    add_launch(program, triton_attention_exact_delta, problem, tiles, blocks, args, GRAD, spare)


def add_tensor_gradient(
    program: Program, problem: Problem, tiles: TritonTiles, saved: Saved, slot: int, spare: int = 1
) -> None:
    """Leaves "sums<slot>", with the scores' axes. Summed to the tensor's own shape, that is its gradient."""
    scores = problem.scores
    node, layout = scores.variant.differentiable_load(slot), scores.tensors[slot]
    assert layout is not None
    if QUERY in node.args and KEY in node.args:
        kept, dtype = node.args, layout.dtype
    else:  # a tensor this small would give too few programs, and sums per head are small too
        kept, dtype = (*AXES[:3], KEY if KEY in node.args else QUERY), torch.float32
    *leading, queries, keys = padded_shape(scores.shape)
    # Tiles for the longest possible sequence would be mostly empty, so each program goes on as far as its own has any.
    follows_sequence = problem.ragged is not None and not {QUERY, KEY} <= node.sources
    if follows_sequence and QUERY not in node.args:
        queries = round_up(problem.expected_lengths[0], tiles.queries)
    shape = *leading, queries, keys
    counts = (*leading, ceil_div(queries, tiles.queries), ceil_div(keys, tiles.keys))
    owned = Grid._make(count if axis in kept else 1 for axis, count in zip(AXES, counts, strict=True))
    summed = Grid._make(Constant(1) if axis in kept else count for axis, count in zip(AXES, counts, strict=True))
    sizes = Grid._make(size if axis in kept else 1 for axis, size in zip(AXES, shape, strict=True))
    if BATCH not in kept:  # a small bias has too few tiles to fill the GPU, so programs share out the batch too
        wanted = ceil_div(_PROGRAMS_PER_MULTIPROCESSOR * scores.device.multiprocessors, math.prod(owned))
        shares = min(wanted, summed.batch)
        owned, sizes = owned._replace(batch=shares), sizes._replace(batch=shares)
        dtype = dtype if shares == 1 else torch.float32
    sums = Layout.packed(dtype, sizes)
    program.allocate(f"sums{slot}", sums)
    trusts_map = scores.variant.masking is not None and scores.largest_product == math.inf
    states = matrix("tile_map", tile_map_layout(scores), aligned=False) if trusts_map else NO_MATRIX
    add_launch(
        program,
        triton_attention_tensor_gradient,
        problem,
        tiles,
        math.prod(owned),
        (saved, matrix(f"sums{slot}", sums, aligned=False), owned, summed, states),
        node,
        spare,
        shares_batch=BATCH not in kept,
        follows_sequence=follows_sequence,
        has_sum_for_each_query=not follows_sequence or QUERY in node.args,
        varies_by_query=QUERY in kept,
        varies_by_key=KEY in kept,
    )


def _add_forward_results(program: Program, task: BackwardProblem) -> ForwardResults:
    return ForwardResults(
        matrix("out", task.out),
        Pointer("row_max", torch.float32),
        Pointer("log_sum", torch.float32),
        Pointer("grad_lse" if task.has_grad_lse else None, torch.float32),
        program.allocate("delta", task.forward.row_statistic),
    )


def add_launch(
    program: Program,
    function: Any,
    problem: Problem,
    tiles: TritonTiles,
    blocks: int,
    args: tuple[Any, ...],
    differentiated: Expr | None = None,
    spare: int = 1,
    **switches: bool,
) -> None:
    """Appends the last two arguments of every attention kernel: its `Scoring` and its `Spec`.

    `differentiated` is the score, a load, or `GRAD` for the variant's result.
    """
    variant = problem.scores.variant
    is_nvidia = problem.scores.device.is_nvidia
    nvidia_precision = "tf32x3" if problem.dtype == torch.float32 and not problem.allow_tf32 else "tf32"
    roots = {"mixed_score": variant.mixed_score, "clear_score": variant.clear_score}
    if differentiated is not None:
        for name, root in (("mixed_gradient", variant.shown_score), ("clear_gradient", variant.clear_score)):
            roots[name] = GRAD if differentiated is GRAD else gradient(root, differentiated)
        switches["gradient_is_identity"] = roots["mixed_gradient"] is GRAD
    spec = Spec(
        queries=tiles.queries,
        keys=tiles.keys,
        head_dim=problem.head_dim,
        value_dim=problem.value_dim,
        precision=nvidia_precision if is_nvidia else "ieee",
        sums_differently=problem.sums_differently,
        aligns_ends=problem.ragged is not None and problem.ragged.aligns_ends,
        skips_first_keys=problem.skips_first_keys,
        has_band=bool(variant.limits),
        has_tile_map=variant.masking is not None,
        **switches,
        **{name: jit_expression(root, is_nvidia, problem.dtype.itemsize <= 2) for name, root in roots.items()},
    )
    kernel = TritonKernel(function, tiles.warps, tiles.stages)
    program.launches.append(Launch(kernel, blocks, (*args, arguments.scoring(problem, spare), Constant(spec))))


def _inputs(problem: Problem) -> tuple[Matrix, Matrix, Matrix]:
    return matrix("query", problem.query), matrix("key", problem.key), matrix("value", problem.value)
