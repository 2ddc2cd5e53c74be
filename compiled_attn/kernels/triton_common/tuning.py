"""Looks up a problem's tiles: on Hopper in the table of tuned.py, and elsewhere in one that fits every GPU."""

from __future__ import annotations

from compiled_attn.kernels.triton_common import tuned
from compiled_attn.kernels.triton_common.config import TritonConfig, TritonTiles
from compiled_attn.kernels.workload import workload
from compiled_attn.problem.records import Problem

_T = TritonTiles
# By bytes per element and head dim. Not timed: sized to fit the 64 KiB of shared memory that every supported GPU has.
# Triton 3.6 cannot compile a pipelined forward of 32 by 32 with a mask and a bias for AMD.
UNTUNED = {
    (2, 64): TritonConfig(_T(128, 64, 4, 2), _T(64, 64, 4, 2), _T(64, 64, 4, 2), _T(64, 64, 4, 2)),
    (2, 128): TritonConfig(_T(64, 64, 4, 2), _T(64, 32, 4, 2), _T(32, 64, 4, 2), _T(64, 64, 4, 2)),
    (2, 256): TritonConfig(_T(64, 32, 4, 2), _T(32, 16, 4, 1), _T(16, 32, 4, 1), _T(32, 32, 4, 1)),
    (4, 64): TritonConfig(_T(64, 32, 4, 2), _T(32, 32, 4, 1), _T(32, 32, 4, 1), _T(32, 32, 4, 1)),
    (4, 128): TritonConfig(_T(32, 16, 4, 1), _T(16, 16, 4, 1), _T(16, 16, 4, 1), _T(16, 16, 4, 1)),
    (4, 256): TritonConfig(_T(16, 16, 4, 1), _T(16, 16, 4, 1), _T(16, 16, 4, 1), _T(16, 16, 4, 1)),
}


def config_for(problem: Problem) -> TritonConfig:
    size, width = max(problem.dtype.itemsize, 2), min(max(problem.head_dim, problem.value_dim), 256)
    if problem.scores.device.arch != "sm90":
        return UNTUNED[size, next_width(width, 64)]
    return tuned.CONFIGS[size, next_width(width, 32), "heavy" if workload(problem) in ("heavy", "biased") else "plain"]


def tangent_tiles(problem: Problem) -> TritonTiles:
    """It streams twice as many tiles as the queries' gradient does."""
    width = max(problem.head_dim, problem.value_dim)
    if problem.scores.device.arch == "sm90" and problem.dtype.itemsize == 2 and width <= 128:
        return TritonTiles(128, 64, 8, 2)
    return config_for(problem).query_gradient._replace(stages=1)


def next_width(width: int, least: int) -> int:
    return max(1 << (width - 1).bit_length(), least)
