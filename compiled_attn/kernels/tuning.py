"""Looks up a problem's tiles in the tables of tuned.py."""

from __future__ import annotations

import math

import torch

from compiled_attn.kernels import tuned
from compiled_attn.kernels.problem import BackwardProblem, Problem, ceil_div
from compiled_attn.kernels.tiles import HopperPass, HopperTiles, TritonConfig, TritonTiles
from compiled_attn.variant.expression import KEY, QUERY, SCORE

# A row of a table serves head dims and value dims up to these.
WIDTHS = ((32, 32), (64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256))
# A band is narrow if its average query sees no more keys than this.
_NARROW_KEYS = {"forward": 1024, "backward": 768, "deterministic": 768}

_T = TritonTiles
# By bytes per element and head dim. Not timed: sized to fit the 64 KiB of shared memory that every supported GPU has.
TRITON_ELSEWHERE = {
    (2, 64): TritonConfig(_T(128, 64, 4, 2), _T(64, 64, 4, 2), _T(64, 64, 4, 2), _T(64, 64, 4, 2)),
    (2, 128): TritonConfig(_T(64, 64, 4, 2), _T(64, 32, 4, 2), _T(32, 64, 4, 2), _T(64, 64, 4, 2)),
    (2, 256): TritonConfig(_T(32, 32, 4, 2), _T(32, 16, 4, 1), _T(16, 32, 4, 1), _T(32, 32, 4, 1)),
    (4, 64): TritonConfig(_T(32, 32, 4, 2), _T(32, 32, 4, 1), _T(32, 32, 4, 1), _T(32, 32, 4, 1)),
    (4, 128): TritonConfig(_T(32, 16, 4, 1), _T(16, 16, 4, 1), _T(16, 16, 4, 1), _T(16, 16, 4, 1)),
    (4, 256): TritonConfig(_T(16, 16, 4, 1), _T(16, 16, 4, 1), _T(16, 16, 4, 1), _T(16, 16, 4, 1)),
}


def workload(problem: Problem, direction: str = "forward") -> str:
    variant, band = problem.scores.variant, problem.scores.band
    queries, keys = problem.scores.shape[-2:]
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
    tiles, scores = tuned.HOPPER_FORWARD[hopper_row(problem)], problem.scores

    def cost(rows: int) -> int:
        waves = ceil_div(math.prod(scores.shape[:-2]) * ceil_div(scores.shape[-2], rows), scores.device.multiprocessors)
        return waves * (rows + 48)  # a tile of 64 rows takes about two thirds as long as one of 128

    return tiles._replace(queries=min(range(tiles.queries, 0, -64), key=cost))


def hopper_backward(task: BackwardProblem) -> tuple[HopperPass, ...]:
    # With very few queries, the float32 sums of a single pass would be mostly padding.
    avoids_sums = task.deterministic or task.forward.query.shape[-2] <= 32
    return (tuned.HOPPER_DETERMINISTIC if avoids_sums else tuned.HOPPER_BACKWARD)[hopper_row(task.forward, "backward")]


def triton_config(problem: Problem) -> TritonConfig:
    size, width = problem.dtype.itemsize, max(problem.head_dim, problem.value_dim)
    if problem.scores.device.arch != "sm90":
        return TRITON_ELSEWHERE[size, _next_width(width, 64)]
    return tuned.TRITON[size, _next_width(width, 32), "heavy" if workload(problem) in ("heavy", "biased") else "plain"]


def _next_width(width: int, least: int) -> int:
    return max(1 << (width - 1).bit_length(), least)
