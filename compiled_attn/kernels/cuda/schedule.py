"""The order in which a CUDA kernel's blocks take their items; see common/work.cuh."""

from __future__ import annotations

import math
from typing import Any

import torch

from compiled_attn.kernels.arguments import tile_count
from compiled_attn.kernels.cuda.arguments import Finale
from compiled_attn.problem.layout import ceil_div
from compiled_attn.problem.records import Problem

# With fewer, blocks stand idle while the longest items finish.
_ENOUGH_ITEMS_PER_BLOCK = 1.5
# Enough short items to even out the blocks, from few enough heads to fit the L2 cache.
FINAL_ITEMS_PER_BLOCK = 2


def query_heads_per_block(problem: Problem, stationary_rows: int) -> int:
    """How many of a group's query heads one block takes: all, unless that leaves too few items to fill the GPU."""
    scores, group = problem.scores, problem.group_size
    items = scores.shape[-3] * tile_count(problem, stationary_rows, by_key=True)
    most = items / (_ENOUGH_ITEMS_PER_BLOCK * scores.device.multiprocessors)
    if problem.expected_lengths[0] <= stationary_rows:  # partial sums would cost more to store than to compute
        return group
    return max(count for count in range(1, group + 1) if group % count == 0 and count <= max(most, 1))


def finale_of(problem: Problem, stationary: int, by_key: bool, heads_per_block: int, wanted: int) -> Finale:
    """Of about `wanted` items."""
    shape = problem.scores.shape
    sequences: Any = 1
    heads, tiles = math.prod(shape[:-2]) // heads_per_block, ceil_div(shape[-1 if by_key else -2], stationary)
    if problem.sequences.queries:
        heads, tiles = (
            shape[1] // heads_per_block,
            ceil_div((problem.key if by_key else problem.query).shape[-2], shape[0] * stationary),
        )
        sequences = torch.sym_min(ceil_div(wanted, tiles), shape[0])
    each = torch.sym_max(sequences * tiles, 1)
    return Finale(sequences, torch.sym_min(torch.sym_max((wanted + each // 2) // each, 1), heads), tiles)
