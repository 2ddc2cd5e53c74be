"""Which of Hopper's forwards serve, and how those read their inputs.

One that serves takes any mix of lengths: its tiles pack the query heads of a group, and a schedule that is made on the
GPU splits each sequence's keys. The others read everything through TMA, one head at a time.
"""

from __future__ import annotations

import operator

from compiled_attn.kernels.cuda.hopper.config import HopperTiles
from compiled_attn.kernels.decoding import has_few_queries
from compiled_attn.problem.layout import FP8
from compiled_attn.problem.records import Problem

_SWIZZLE_ROWS = 8
_FEWEST_STAGED_QUERIES = 64


def serves(problem: Problem) -> bool:
    return problem.reads_cache or problem.sequences.qv is not None or has_few_queries(problem)


def gathers_keys(problem: Problem) -> bool:
    """TMA's boxes must fill swizzle patterns."""
    cache = problem.sequences.cache
    return cache.pages is not None and (problem.key.shape[-2] % _SWIZZLE_ROWS != 0 or cache.left_padding is not None)


def loaders(problem: Problem) -> int:
    """One warp cannot keep up with pages. FP8 has other work for the second."""
    return 2 if problem.sequences.cache.pages is not None and problem.dtype != FP8 else 1


def packed_heads(problem: Problem) -> int:
    """A mask or a bias can be staged only for a tile of one head, and with many queries that is worth more."""
    if not serves(problem) or (problem.scores.variant.reads_matrix and problem.mean_queries >= _FEWEST_STAGED_QUERIES):
        return 1
    return operator.index(problem.group_size)


def paged_rows(problem: Problem, tiles: HopperTiles) -> int:
    """The most keys that always lie in one page and one tile; all of them, unless TMA reads pages."""
    if problem.sequences.cache.pages is None or gathers_keys(problem):
        return tiles.keys
    heights = range(tiles.keys, 0, -_SWIZZLE_ROWS)
    return next(rows for rows in heights if tiles.keys % rows == 0 and problem.key.shape[-2] % rows == 0)
