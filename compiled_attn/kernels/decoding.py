"""What every kernel for decoding shares: when it runs, and the shape of its tiles."""

from __future__ import annotations

import math
from typing import NamedTuple

from compiled_attn.problem.layout import ceil_div
from compiled_attn.problem.records import Problem

# With fewer queries, a tile of an ordinary forward is mostly padding.
MIN_QUERIES = 16


class DecodeTiles(NamedTuple):
    """A row is one query of one head, and a tile's rows share their key head."""

    rows: int
    keys: int  # of a step, which in the CUDA kernel each warp takes by itself
    warps: int
    residents: int  # blocks that share a multiprocessor
    stages: int = 1


def has_few_queries(problem: Problem) -> bool:
    """Whether it pays to pack heads into one tile and to split the keys."""
    scores = problem.scores
    leading, (queries, keys) = scores.shape[:-2], problem.expected_lengths
    if problem.call.dropout_p:
        return False
    if problem.splits > 1:
        return True
    if keys < 16 * queries:
        return False
    if queries < MIN_QUERIES:
        return True
    return (
        not scores.variant.masking and 2 * math.prod(leading) * ceil_div(queries, 128) <= scores.device.multiprocessors
    )


def decode_rows(problem: Problem) -> int:
    """Of one sequence and key head."""
    return problem.expected_lengths[0] * problem.group_size
