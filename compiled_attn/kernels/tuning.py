"""Looks up a problem's tiles in the tables of tuned.py."""

from __future__ import annotations

import math

import torch

from compiled_attn.kernels import tuned
from compiled_attn.kernels.arguments import tile_count
from compiled_attn.kernels.tiles import DecodeTiles, HopperPass, HopperTiles, TritonConfig, TritonTiles
from compiled_attn.problem.layout import FP8, ceil_div
from compiled_attn.problem.records import BackwardProblem, Problem
from compiled_attn.variant.band import evaluate_band
from compiled_attn.variant.expression import KEY, QUERY, SCORE

# A row of a table serves head dims and value dims up to these.
WIDTHS = ((32, 32), (64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256))
# A band is narrow if its average query sees no more keys than this.
_NARROW_KEYS = {"forward": 1024, "backward": 768, "deterministic": 768}

# For heads up to 128, and wider ones.
_FP8_TILES = HopperTiles(192, 128), HopperTiles(128, 128)

_T = TritonTiles
# By bytes per element and head dim. Not timed: sized to fit the 64 KiB of shared memory that every supported GPU has.
# Triton 3.6 cannot compile a pipelined forward of 32 by 32 with a mask and a bias for AMD.
TRITON_ELSEWHERE = {
    (2, 64): TritonConfig(_T(128, 64, 4, 2), _T(64, 64, 4, 2), _T(64, 64, 4, 2), _T(64, 64, 4, 2)),
    (2, 128): TritonConfig(_T(64, 64, 4, 2), _T(64, 32, 4, 2), _T(32, 64, 4, 2), _T(64, 64, 4, 2)),
    (2, 256): TritonConfig(_T(64, 32, 4, 2), _T(32, 16, 4, 1), _T(16, 32, 4, 1), _T(32, 32, 4, 1)),
    (4, 64): TritonConfig(_T(64, 32, 4, 2), _T(32, 32, 4, 1), _T(32, 32, 4, 1), _T(32, 32, 4, 1)),
    (4, 128): TritonConfig(_T(32, 16, 4, 1), _T(16, 16, 4, 1), _T(16, 16, 4, 1), _T(16, 16, 4, 1)),
    (4, 256): TritonConfig(_T(16, 16, 4, 1), _T(16, 16, 4, 1), _T(16, 16, 4, 1), _T(16, 16, 4, 1)),
}


def workload(problem: Problem, direction: str = "forward") -> str:
    variant, (queries, keys) = problem.scores.variant, problem.expected_lengths
    if problem.has("cu_seqlens_k"):  # most may be far shorter than the longest
        queries, keys = (ceil_div(x.shape[-2], problem.scores.shape[0]) for x in (problem.query, problem.key))
    band = evaluate_band(variant.limits, problem.scores.ints, queries, keys)
    if problem.dropout_p:
        return "heavy"
    if any(node.op == "load" and {QUERY, KEY} <= node.sources for node in variant.clear_score.sources):
        return "biased"
    if variant.clear_score is not SCORE:
        return "heavy"
    if variant.masking:
        return "masked"
    if queries <= 512:
        return "short"
    is_banded = band.low > -queries or band.high < keys
    width = torch.sym_min(keys, band.high - band.low)
    mean_width = width - width * width // (2 * keys)  # the band is cut off in a corner
    return "narrow" if is_banded and mean_width <= _NARROW_KEYS[direction] else "plain"


def hopper_row(problem: Problem, direction: str = "forward") -> tuple[int, int, str]:
    widths = next(pair for pair in WIDTHS if problem.head_dim <= pair[0] and problem.value_dim <= pair[1])
    return *widths, workload(problem, direction)


def hopper_forward(problem: Problem) -> HopperTiles:
    """The table's tiles, or lower ones where those would leave much of the GPU idle."""
    scores, is_wide = problem.scores, max(problem.head_dim, problem.value_dim) > 128
    tiles = _FP8_TILES[is_wide] if problem.dtype == FP8 else tuned.HOPPER_FORWARD[hopper_row(problem)]

    def cost(rows: int) -> int:
        waves = ceil_div(scores.shape[-3] * tile_count(problem, rows), scores.device.multiprocessors)
        return waves * (rows + 48)  # a tile of 64 rows takes about two thirds as long as one of 128

    return tiles._replace(queries=min(range(tiles.queries, 0, -64), key=cost))


def hopper_backward(task: BackwardProblem) -> tuple[HopperPass, ...]:
    # With very few queries, the float32 sums of a single pass would be mostly padding.
    avoids_sums = task.deterministic or task.forward.query.shape[-2] <= 32
    return (tuned.HOPPER_DETERMINISTIC if avoids_sums else tuned.HOPPER_BACKWARD)[hopper_row(task.forward, "backward")]


def triton_config(problem: Problem) -> TritonConfig:
    size, width = max(problem.dtype.itemsize, 2), min(max(problem.head_dim, problem.value_dim), 256)
    if problem.scores.device.arch != "sm90":
        return TRITON_ELSEWHERE[size, _next_width(width, 64)]
    return tuned.TRITON[size, _next_width(width, 32), "heavy" if workload(problem) in ("heavy", "biased") else "plain"]


def decode_rows(problem: Problem) -> int:
    """Of one sequence and key head."""
    return problem.expected_lengths[0] * problem.group_size


def hopper_decode(problem: Problem) -> DecodeTiles:
    """Eight warps to a multiprocessor, each with 8 KiB of loads in flight. More measured slower, except that two
    more cover the wait for a page number.

    They are one block if the call has so few, which saves splits. Otherwise one block starts while others read.
    """
    width = max(problem.head_dim, problem.value_dim)
    rows = 16 if decode_rows(problem) > 8 and width <= 128 else 8
    keys = 32 if width * problem.key.dtype.itemsize <= 128 else 16
    blocks = math.prod(problem.scores.shape[:-2]) // problem.group_size
    multiprocessors = problem.scores.device.multiprocessors
    residents = 1 if blocks <= multiprocessors else 2 if blocks <= 2 * multiprocessors else 4
    has_spare_registers = rows == 8 and width <= 128 and problem.key.dtype.itemsize == 2
    warps = 10 if problem.has("page_table") and residents == 1 and has_spare_registers else 8 // residents
    return DecodeTiles(rows, keys, warps, residents)


def triton_decode(problem: Problem) -> DecodeTiles:
    """Only Hopper has the shared memory for high tiles of wide heads, and nothing else was timed."""
    is_hopper = problem.scores.device.arch == "sm90"
    row_bytes = max(problem.dtype.itemsize, 2) * _next_width(max(problem.head_dim, problem.value_dim), 64)
    copies = 2 if problem.dtype == torch.float32 else 1  # Hopper's high products stage float32 as two TF32 terms
    rows = 64 if decode_rows(problem) > 16 and row_bytes <= (1024 // copies if is_hopper else 256) else 16
    keys = max(min((max(1024 * rows, 32768) if is_hopper else 8192) // row_bytes, 64), 16)
    return DecodeTiles(rows, keys, 8 if rows * row_bytes > 16384 else 4, 1 if row_bytes > 256 else 2, 3)


def _next_width(width: int, least: int) -> int:
    return max(1 << (width - 1).bit_length(), least)
