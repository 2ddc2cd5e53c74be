"""What each Hopper kernel is compiled for: its constants, and how it shares out its shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from compiled_attn.kernels import arguments
from compiled_attn.kernels.arguments import ROW_VECTORS
from compiled_attn.kernels.cuda.compiler import Source
from compiled_attn.kernels.cuda.generate import (
    TYPE_NAMES,
    gradient_constants,
    header,
    operands_struct,
    score_constants,
    variant_functions,
)
from compiled_attn.kernels.cuda.hopper import generate, serving
from compiled_attn.kernels.cuda.hopper.arguments import BackwardArguments, ForwardArguments
from compiled_attn.kernels.cuda.hopper.config import ARCHITECTURE, HopperPass, HopperTiles
from compiled_attn.kernels.cuda.hopper.staging import SLAB_ROW_BYTES, SWIZZLE_BYTES, Staging, plan_staging
from compiled_attn.kernels.cuda.kernel import CudaKernel
from compiled_attn.kernels.cuda.structs import arguments_struct
from compiled_attn.problem.layout import FP8, ceil_div, round_up
from compiled_attn.problem.records import Problem

SLAB_COLUMNS = SLAB_ROW_BYTES // 2
WARPGROUP_ROWS = 64
WINDOW_ROWS = 256  # of a ragged call's tensor maps: the highest box that TMA copies
_WARPGROUP_THREADS, _MMA_DEPTH = 128, 16
_BARRIER_BYTES = SWIZZLE_BYTES
_WIDEST_PIECE, _WIDEST_OUTPUT_PIECE = 96, 128


class _Rings(NamedTuple):
    """A kernel's tiles of queries, keys and values."""

    kv_stationary: bool
    stationary_rows: int
    stationary_bytes: int
    streamed_rows: int
    streamed_bytes: int
    streamed_stages: int
    other_bytes: int = 0
    consumers_per_row: int = 1
    stages_loads: bool = True


def fit_forward(problem: Problem, tiles: HopperTiles) -> HopperTiles:
    """`tiles`, or narrower ones if only those leave room to stage every load, which is worth a factor of two."""
    if problem.is_batch_invariant or not _stages_loads(problem):
        return tiles
    choices = (tiles._replace(keys=keys) for keys in range(tiles.keys, _MMA_DEPTH, -_MMA_DEPTH))
    return next((choice for choice in choices if forward_kernel(problem, choice)[1].is_complete), tiles)


def fit_backward(problem: Problem, config: HopperPass) -> HopperPass:
    """Likewise."""
    step = WARPGROUP_ROWS if config.sums_queries else _MMA_DEPTH
    choices = (config._replace(streamed_rows=rows) for rows in range(config.streamed_rows, _MMA_DEPTH, -step))
    return next((choice for choice in choices if backward_kernel(problem, choice)[1].is_complete), config)


def _stages_loads(problem: Problem) -> bool:
    """In a forward."""
    return problem.dtype != FP8 and problem.sequences.qv is None and serving.packed_heads(problem) == 1


def _forward_rings(problem: Problem, tiles: HopperTiles) -> _Rings:
    key_columns, value_columns = (dim * problem.dtype.itemsize // 2 for dim in (problem.head_dim, problem.value_dim))
    streamed_bytes = _tile_bytes(tiles.keys, key_columns) + _tile_bytes(tiles.keys, value_columns)
    streamed_bytes += (problem.dtype == FP8) * tiles.keys * problem.value_dim  # the transposed values
    query_bytes = _tile_bytes(tiles.queries, key_columns)
    rings = _Rings(
        False, tiles.queries, query_bytes, tiles.keys, streamed_bytes, 2, stages_loads=_stages_loads(problem)
    )
    if problem.sequences.qv is None:
        return rings
    # The queries count among the other bytes, since they never get a second stage.
    query_bytes += _tile_bytes(tiles.queries, value_columns)
    handover_bytes = _tile_bytes(tiles.queries, tiles.keys) + _WARPGROUP_THREADS * 2 * 4
    return rings._replace(stationary_bytes=0, other_bytes=query_bytes + handover_bytes, consumers_per_row=2)


def forward_kernel(problem: Problem, tiles: HopperTiles) -> tuple[CudaKernel, Staging]:
    rings, gathers_keys = _forward_rings(problem, tiles), serving.gathers_keys(problem)
    name = "latent_forward" if problem.sequences.qv else "fp8_forward" if problem.dtype == FP8 else "forward"
    constants = {
        "HOLDS_QUERIES": tiles.holds_queries,
        "PIECE_COLUMNS": _output_piece_columns(problem),
        "SERVES": serving.serves(problem),
        "PACKED_HEADS": serving.packed_heads(problem),
        "LOADERS": serving.loaders(problem),
        "GATHERS_KEYS": gathers_keys,
        "PAGED_ROWS": serving.paged_rows(problem, tiles),
    }
    definitions = (
        f"using Query = {TYPE_NAMES[problem.dtype]};  // and keys and values",
        f"using QuerySource = {'Matrix<const Query>' if constants['SERVES'] else 'TensorMap'};",
        f"using KeySource = {'Matrix<const Query>' if gathers_keys else 'TensorMap'};",
        arguments_struct(ForwardArguments),
    )
    return _attention_kernel(
        name, problem, rings, constants, [problem.value_dim // rings.consumers_per_row], definitions
    )


def _output_piece_columns(problem: Problem) -> int:
    """An FP8 forward adds to its output in equal pieces, as wide as its spare registers allow."""
    columns = round_up(problem.value_dim, _MMA_DEPTH)
    return next(width for width in range(_WIDEST_OUTPUT_PIECE, 0, -_MMA_DEPTH) if columns % width == 0)


def backward_kernel(problem: Problem, config: HopperPass, sums_bias: bool = False) -> tuple[CudaKernel, Staging]:
    def side_bytes(rows: int, is_keys: bool, has_paired: bool) -> int:
        statistics = 0 if is_keys else round_up(rows * ROW_VECTORS * 4, SWIZZLE_BYTES)
        return _tile_bytes(rows, problem.head_dim) + has_paired * _tile_bytes(rows, problem.value_dim) + statistics

    rings = _Rings(
        config.kv_stationary,
        config.stationary_rows,
        side_bytes(config.stationary_rows, config.kv_stationary, config.differentiates_scores),
        config.streamed_rows,
        side_bytes(config.streamed_rows, not config.kv_stationary, True),
        config.stages,
        _exchanged_bytes(problem, config),
        1 + config.shares_rows,
    )
    constants = gradient_constants(problem) | {
        "DIFFERENTIATES_SCORES": config.differentiates_scores,
        "DIFFERENTIATES_VALUES": config.differentiates_values,
        "SUMS_QUERIES": config.sums_queries,
        "HAS_ALL_KEYS": has_all_keys(problem, config),
        "SUMS_BIAS": sums_bias,
        "SHARES_ROWS": config.shares_rows,
        "OWN_COLUMNS": _own_columns(problem, config),
        "PIECE_COLUMNS": piece_columns(problem),
    }
    widths = [_own_columns(problem, config)] * config.differentiates_scores
    widths += [problem.value_dim] * config.differentiates_values
    name = "wide_backward" if config.gradients == "qk" else "backward"
    return _attention_kernel(name, problem, rings, constants, widths, [arguments_struct(BackwardArguments)])


def _exchanged_bytes(problem: Problem, config: HopperPass) -> int:
    """What a pass's consumers hand to each other, and to TMA."""
    score_gradients = _tile_bytes(config.stationary_rows, config.streamed_rows)  # a slab has room for two low tiles
    if config.gradients == "qkv":
        return 2 * score_gradients + config.stationary_rows * piece_columns(problem) * 4
    trades = 2 * 2 * WARPGROUP_ROWS * config.streamed_rows * 4
    return score_gradients if config.sums_queries else trades * config.shares_rows


def has_all_keys(problem: Problem, config: HopperPass) -> bool:
    """Whether the pass has the whole of the queries' gradient in one block, and so needs no sums."""
    return config.gradients == "qkv" and not problem.is_ragged and bool(problem.key.shape[-2] <= config.stationary_rows)


def _own_columns(problem: Problem, config: HopperPass) -> int:
    """Of the gradient of the keys or the queries, in one consumer."""
    if config.shares_rows:
        return round_up(problem.head_dim // 2, SLAB_COLUMNS)
    return round_up(problem.head_dim, _MMA_DEPTH)


def piece_columns(problem: Problem) -> int:
    """The width of a piece of the queries' sums: the whole head if that fits in registers."""
    return round_up(problem.head_dim, _MMA_DEPTH) if problem.head_dim <= _WIDEST_PIECE else SLAB_COLUMNS


def _attention_kernel(
    direction: str,
    problem: Problem,
    rings: _Rings,
    constants: dict[str, int],
    sum_widths: Sequence[int],
    definitions: Sequence[str],
) -> tuple[CudaKernel, Staging]:
    """`sum_widths` are the columns of a consumer's accumulators. `definitions` end with that of `Arguments`."""
    scores = problem.scores
    queries, keys = (
        (rings.streamed_rows, rings.stationary_rows)
        if rings.kv_stationary
        else (rings.stationary_rows, rings.streamed_rows)
    )
    used = rings.stationary_bytes + rings.streamed_stages * rings.streamed_bytes + rings.other_bytes + _BARRIER_BYTES
    room = scores.device.shared_memory - used if rings.stages_loads else 0
    staging = plan_staging(scores, queries, keys, rings.kv_stationary, room)
    used += staging.stages * staging.stage_bytes
    stationary_stages = 2 if used + rings.stationary_bytes <= scores.device.shared_memory else 1
    used += (stationary_stages - 1) * rings.stationary_bytes
    consumers = rings.stationary_rows // WARPGROUP_ROWS * rings.consumers_per_row
    common = score_constants(problem, rings.kv_stationary, rings.stationary_rows, rings.streamed_rows) | {
        "CONSUMERS": consumers,
        "LOADERS": 1,
        "ROW_WARPS": _WARPGROUP_THREADS // 32,
        "SCORE_COLUMNS": rings.streamed_rows,
        "IS_FP8": problem.dtype == FP8,
        "STATIONARY_STAGES": stationary_stages,
        "STREAMED_STAGES": rings.streamed_stages,
        "STAGED_LOADS": len(staging.loads),
        "STAGED_STAGES": staging.stages,
        "SHARED_BYTES": used,
        "WINDOW_ROWS": WINDOW_ROWS,
    }
    widths = rings.streamed_rows, *sum_widths, constants["PIECE_COLUMNS"]
    generated = header(
        problem.out.dtype,
        common | constants,
        operands_struct(arguments.operands(scores)),
        *definitions,
        generate.staged_loads(staging),
        *variant_functions(scores, staging.loads),
        *(generate.mma_functions(problem.dtype, width) for width in sorted({round_up(x, _MMA_DEPTH) for x in widths})),
    )
    source = Source("hopper", f"{direction}.cu", ARCHITECTURE, contracts=not problem.is_batch_invariant)
    threads = (1 + consumers) * _WARPGROUP_THREADS
    return CudaKernel(source, f"hopper_attention_{direction}", generated, threads, used), staging


def _tile_bytes(rows: int, columns: int) -> int:
    return rows * ceil_div(columns, SLAB_COLUMNS) * SLAB_ROW_BYTES
