"""Looks up a problem's tiles: on Hopper in the table of tuned.py, and elsewhere in one that fits every GPU."""

from __future__ import annotations

import torch

from compiled_attn.kernels.triton_common import tuned
from compiled_attn.kernels.triton_common.config import TritonConfig, TritonTiles
from compiled_attn.kernels.workload import has_many_tiny_sequences, next_width, workload
from compiled_attn.problem.records import Problem

_T = TritonTiles
# By bytes per element and head dim. Not timed: sized to fit the 64 KiB of shared memory that every supported GPU has.
# Triton 3.6 cannot compile a pipelined forward of 32 by 32 with a mask and a bias for AMD.
UNTUNED = {
    (2, 64): TritonConfig(_T(128, 64, 4, 2), _T(64, 64, 4, 2), _T(64, 64, 4, 2), _T(64, 64, 4, 2)),
    (2, 128): TritonConfig(_T(64, 64, 4, 2), _T(64, 32, 4, 2), _T(32, 64, 4, 2), _T(64, 64, 4, 2)),
    (2, 256): TritonConfig(_T(64, 32, 4, 2), _T(32, 16, 4, 1), _T(16, 32, 4, 1), _T(32, 32, 4, 1)),
    (2, 512): TritonConfig(_T(16, 16, 4, 1), _T(16, 16, 4, 1), _T(16, 16, 8, 1), _T(16, 16, 4, 1)),
    (4, 64): TritonConfig(_T(64, 32, 4, 2), _T(32, 32, 4, 1), _T(32, 32, 4, 1), _T(32, 32, 4, 1)),
    (4, 128): TritonConfig(_T(32, 16, 4, 1), _T(16, 16, 4, 1), _T(16, 16, 4, 1), _T(16, 16, 4, 1)),
    (4, 256): TritonConfig(_T(16, 16, 4, 1), _T(16, 16, 4, 1), _T(16, 16, 4, 1), _T(16, 16, 4, 1)),
}


def config_for(problem: Problem) -> TritonConfig:
    size, width = max(problem.dtype.itemsize, 2), next_width(problem.width, 32)
    if problem.scores.device.arch != "sm90":
        config = UNTUNED[size, max(width, 64)]
    else:
        config = tuned.CONFIGS[size, width, "heavy" if workload(problem) in ("heavy", "biased") else "plain"]
    if not has_many_tiny_sequences(problem):
        return config
    side = _side_for(torch.sym_max(*problem.expected_lengths))
    return TritonConfig._make(_fitted(min(x.queries, side), min(x.keys, side), width) for x in config)


def tangent_tiles(problem: Problem) -> TritonTiles:
    """It streams twice as many tiles as the queries' gradient does."""
    if problem.scores.device.arch == "sm90" and problem.dtype.itemsize == 2 and problem.width <= 128:
        return TritonTiles(128, 64 if problem.width <= 64 else 32, 8, 2)
    return config_for(problem).query_gradient._replace(stages=1)


def single_pass_tiles(problem: Problem) -> TritonTiles:
    """For a backward whose problem `has_few_keys`."""
    width, (queries, keys) = problem.width, map(_side_for, problem.scores.shape[-2:])
    tiles = _fitted(min(queries, 64 if width <= 64 else 32 if width <= 128 else 16), keys, width)
    is_pipelined = problem.scores.device.arch == "sm90" and queries > tiles.queries
    return tiles._replace(stages=2 if is_pipelined else 1)


def tiny_tiles(problem: Problem) -> TritonTiles:
    """One holds a whole sequence."""
    queries, keys = map(_side_for, problem.scores.shape[-2:])
    return _fitted(queries, keys, problem.width)._replace(stages=3 if problem.scores.device.is_nvidia else 1)


def _side_for(length: int) -> int:
    return next((side for side in (16, 32, 64) if length <= side), 128)


def _fitted(queries: int, keys: int, width: int) -> TritonTiles:
    return TritonTiles(queries, keys, min(max(queries, keys) // 16 * next_width(width, 64) // 64, 8), 1)
