"""Launch descriptions for decoding, appending and merging. The Hopper kernel for decoding shares their parts."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from compiled_attn.kernels import arguments
from compiled_attn.kernels.arguments import NO_MATRIX, Parts, Results, Scoring, Side, Sizes, Strided, matrix
from compiled_attn.kernels.decoding import DecodeTiles
from compiled_attn.kernels.triton.append import Copy, Rotary, triton_cache_append
from compiled_attn.kernels.triton.config import TritonTiles
from compiled_attn.kernels.triton.decode import triton_attention_decode
from compiled_attn.kernels.triton.describe import add_launch
from compiled_attn.kernels.triton.finish import finish_results
from compiled_attn.kernels.triton.parts import triton_merge, triton_schedule
from compiled_attn.kernels.triton.runtime import TritonKernel
from compiled_attn.kernels.triton.spec import Spec
from compiled_attn.problem.device import Device
from compiled_attn.problem.layout import ALIGNMENT, Layout, ceil_div
from compiled_attn.problem.records import AppendProblem, Problem
from compiled_attn.runtime.faults import FAULT_WORD
from compiled_attn.runtime.launch import Constant, Integer, Launch, Pointer, Program

# A shorter part costs more to start and to merge than it gains.
_FEWEST_KEYS_IN_PART = 256
NO_SCHEDULE, UNMADE_SCHEDULE = Pointer(None, torch.int32), Pointer("schedule", torch.int32, aligned=True)
_GIVEN_SCHEDULE = Pointer("scheduler_metadata", torch.int32)
_NO_ROW_MAX = Pointer(None, torch.float32)
_NO_PARTIAL = Results._make([Pointer(None, torch.float32)] * 3)

# Adds a kernel's launch, given the program, the number of blocks, the results, the partial ones, and the parts.
# It sees to an unmade schedule.
AddKernel = Callable[[Program, int, Results, Results, Parts], None]


def decode(problem: Problem, tiles: DecodeTiles) -> Program:
    tables, splits = problem.tables, problem.ragged.splits if problem.ragged else 0
    # Tiles for the longest sequence would be mostly empty in the others.
    by_slots = "cu_seqlens_q" in tables and splits < 2 and problem.expected_lengths[0] >= tiles.rows

    def add_kernel(program: Program, blocks: int, results: Results, partial: Results, parts: Parts) -> None:
        if parts.schedule == UNMADE_SCHEDULE:
            add_schedule(program, problem)
        value_query = matrix("qv", tables["qv"]) if "qv" in tables else NO_MATRIX
        caches = _cache("key", problem.key), _cache("value", problem.value)
        args = matrix("query", problem.query), value_query, *caches, results, partial, arguments.sinks(problem), parts
        shape = TritonTiles(tiles.rows, tiles.keys, tiles.warps, tiles.stages)
        add_launch(program, triton_attention_decode, problem, shape, blocks, args, by_slots=by_slots)

    if by_slots:
        program, whole = Program(problem.scores.device), Parts(NO_SCHEDULE, 1, 0, problem.scores.shape[-2])
        blocks = problem.query.shape[1] * arguments.tile_count(problem, tiles.rows)
        add_kernel(program, blocks, arguments.add_results(program, problem), _NO_PARTIAL, whole)
    else:
        program = in_parts(problem, tiles, add_kernel)
    finish_results(program, problem)
    return program


def in_parts(problem: Problem, tiles: DecodeTiles, add_kernel: AddKernel) -> Program:
    """Splits the keys until blocks fill the GPU, and merges what those give."""
    (*leading, heads, _, _), (queries, _) = problem.scores.shape, problem.expected_lengths
    program, sequences = Program(problem.scores.device), math.prod(leading)
    results, scoring = arguments.add_results(program, problem), arguments.scoring(problem)
    blocks_per_part = problem.key.shape[-3] * ceil_div(queries * problem.group_size, tiles.rows)
    parts = _add_parts(program, problem, scoring, program.device.multiprocessors * tiles.residents // blocks_per_part)
    count = sequences * parts.each + parts.spare
    if parts.schedule.tensor or parts.each >= 2:
        shapes = (count, heads, queries, problem.value_dim), (count, heads, queries), (count, heads, queries)
        named = zip(Results._fields, shapes, strict=True)
        partial = Results._make(program.allocate(f"partial_{x}", Layout.packed(torch.float32, to)) for x, to in named)
        add_kernel(program, count * blocks_per_part, results, partial, parts)
        side, sizes = scoring.addressing.query, scoring.sizes
        _add_merge(program, partial, results, parts, side, sizes, problem.value_dim, are_many=parts.each >= 8)
    else:
        add_kernel(program, count * blocks_per_part, results, _NO_PARTIAL, parts)
    return program


def _add_parts(program: Program, problem: Problem, scoring: Scoring, wanted: int) -> Parts:
    """`wanted` parts would fill the GPU."""
    queries, keys = problem.expected_lengths
    if problem.ragged and problem.ragged.splits > 0:
        return Parts(NO_SCHEDULE, problem.ragged.splits, 0, queries)
    side, sequences = scoring.addressing.key, math.prod(problem.scores.shape[:-3])
    most = _visible_keys(scoring.sizes._replace(queries=queries, keys=keys)) // _FEWEST_KEYS_IN_PART
    each = torch.sym_max(torch.sym_min(wanted // sequences, most), 1)
    if not (side.starts.tensor or side.lengths.tensor) or sequences < 2 or most < 2:
        return Parts(NO_SCHEDULE, each, 0, queries)
    if problem.has("scheduler_metadata"):
        return Parts(_GIVEN_SCHEDULE, each, wanted, queries)
    return Parts(program.allocate("schedule", Layout.packed(torch.int32, (sequences + 1,))), each, wanted, queries)


def add_schedule(program: Program, problem: Problem) -> None:
    scoring = arguments.scoring(problem)
    args = UNMADE_SCHEDULE, scoring.addressing.key, scoring.sizes.batch, _visible_keys(scoring.sizes)
    program.launches.append(Launch(TritonKernel(triton_schedule), 1, (*args, Constant(Spec(chunk=256)))))


def _visible_keys(sizes: Sizes) -> int:
    return torch.sym_min(sizes.keys, sizes.queries + sizes.band_high - sizes.band_low)


def merge(outs: Layout, out_dtype: torch.dtype, device: Device) -> Program:
    """For contiguous "outs" and "lses"."""
    count, *shape, width = outs.shape
    program, rows = Program(device), math.prod(shape)
    program.allocate("out", Layout.packed(out_dtype, (*shape, width)))
    out = matrix("out", Layout.packed(out_dtype, (rows, width)))
    results = Results(out, _NO_ROW_MAX, program.allocate("lse", Layout.packed(torch.float32, shape)))
    partial = Results(Pointer("outs", outs.dtype, outs.starts_aligned), _NO_ROW_MAX, Pointer("lses", torch.float32))
    sizes = Sizes(outer=1, batch=1, heads=1, queries=rows, keys=0)
    parts = Parts(NO_SCHEDULE, count, 0, rows)
    _add_merge(program, partial, results, parts, arguments.side({}, rows, ""), sizes, width, are_many=False)
    return program


def _add_merge(
    program: Program,
    partial: Results,
    results: Results,
    parts: Parts,
    queries: Side,
    sizes: Sizes,
    width: int,
    are_many: bool,
) -> None:
    """With many parts for each sequence there are few rows, and a program reads all of one's parts at once."""
    at_once, rows, columns = (64, 1, 32) if are_many else (4, 4, 64 if width <= 64 else 128)
    blocks = sizes.outer * sizes.batch * ceil_div(sizes.heads * parts.queries, rows) * ceil_div(width, columns)
    spec = Spec(width=width, parts=at_once, rows=rows, columns=columns)
    word = Pointer(FAULT_WORD if parts.schedule == _GIVEN_SCHEDULE else None, torch.int32)
    args = partial, results, parts, queries, sizes, word, Constant(spec)
    program.launches.append(Launch(TritonKernel(triton_merge), blocks, args))


def append(task: AppendProblem) -> Program:
    tensors, program = task.tensors, Program(task.device, task.results)
    query, key, cache = tensors["query"], tensors["key"], tensors["key_cache"]
    positions, pairs = tensors["rotary_cos"].shape if "rotary_cos" in tensors else (0, 0)
    offsets = arguments.optional(tensors, "rotary_seqlens" if "rotary_seqlens" in tensors else "cache_seqlens")
    queries, keys = query.shape[0] * query.shape[2] if pairs else 0, key.shape[0] * key.shape[2]
    spec = Spec(
        heads=8,
        head_dim=cache.shape[-1],
        value_dim=tensors["value"].shape[-1],
        pairs=pairs,
        interleaved=task.rotary_interleaved,
        per_query=int(task.rotary_per_query),
    )
    args = (
        Copy(matrix("query", query), matrix("rotated", task.results["rotated"])),
        *(Copy(matrix(x, tensors[x]), _cache(f"{x}_cache", tensors[f"{x}_cache"])) for x in ("key", "value")),
        Pointer("lengths", torch.int32),
        arguments.side(tensors, key.shape[2], "cu_seqlens_k_new"),
        Rotary(arguments.table(tensors, "rotary_cos"), arguments.table(tensors, "rotary_sin"), offsets, positions),
        arguments.addressing(tensors, query, cache),
        Sizes(1, task.batch, query.shape[1], queries, keys, group_size=query.shape[1] // cache.shape[1]),
        Constant(spec),
    )
    blocks: Any = torch.sym_max(torch.sym_max(queries, keys), task.batch)
    program.launches.append(Launch(TritonKernel(triton_cache_append), blocks, args))
    return program


def _cache(name: str, layout: Layout) -> Strided:
    """With any strides."""
    *leading, column = layout.padded_strides
    is_aligned = column == 1 and layout.has_aligned_rows
    strides = [Integer(stride, 64, ALIGNMENT // layout.dtype.itemsize if is_aligned else 1) for stride in leading]
    return Strided(
        Pointer(name, layout.dtype, is_aligned), (*strides, Constant(1) if column == 1 else Integer(column, 64)), ()
    )
