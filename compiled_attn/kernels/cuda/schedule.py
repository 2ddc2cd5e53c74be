"""The order in which a CUDA kernel's blocks take their items; see common/work.cuh."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from compiled_attn.kernels.arguments import tile_count
from compiled_attn.kernels.cuda.arguments import Finale, Schedule
from compiled_attn.kernels.steps.tile_lists import add_tile_lists
from compiled_attn.problem.layout import Layout, ceil_div
from compiled_attn.problem.records import Problem
from compiled_attn.runtime.launch import Pointer, Program

# With fewer, blocks stand idle while the longest items finish.
_ENOUGH_ITEMS_PER_BLOCK = 1.5
# Enough short items to even out the blocks, from few enough heads to fit the L2 cache.
FINAL_ITEMS_PER_BLOCK = 2


class Items(NamedTuple):
    """A kernel's work. Each item is one stationary tile, for so many query heads."""

    problem: Problem
    stationary_rows: int
    streamed_rows: int
    kv_stationary: bool = False
    heads_per_block: int = 1

    @classmethod
    def of_pass(cls, problem: Problem, stationary_rows: int, streamed_rows: int, kv_stationary: bool) -> Items:
        heads_per_block = _query_heads_per_block(problem, stationary_rows) if kv_stationary else 1
        return cls(problem, stationary_rows, streamed_rows, kv_stationary, heads_per_block)

    @property
    def total(self) -> int:
        tiles = tile_count(self.problem, self.stationary_rows, self.kv_stationary)
        return self.problem.scores.shape[-3] // self.heads_per_block * tiles

    @property
    def are_unequal(self) -> bool:
        variant = self.problem.scores.variant
        return bool(variant.limits or variant.masking or self.problem.is_ragged)

    @property
    def shares(self) -> int:
        """How many of them add to the same rows of a gradient."""
        return self.problem.group_size // self.heads_per_block if self.kv_stationary else 1

    def add_schedule(
        self, program: Program, final_items: int, batches_share_a_bias: bool, counter: Layout | None = None
    ) -> Schedule:
        problem, finale = self.problem, self._finale(final_items)
        numbered = self.total + math.prod(finale) if problem.sequences.queries else self.total  # see `packed_item`
        lists = add_tile_lists(program, problem, self.stationary_rows, self.streamed_rows, self.kv_stationary, counter)
        batches_first = batches_share_a_bias and not problem.is_ragged
        return Schedule(lists, Pointer(counter), numbered, finale, self.heads_per_block, batches_first)

    def _finale(self, wanted: int) -> Finale:
        """Of about so many items."""
        problem, shape = self.problem, self.problem.scores.shape
        if problem.sequences.queries:
            rows = (problem.key if self.kv_stationary else problem.query).shape[-2]
            heads, tiles = shape[1] // self.heads_per_block, ceil_div(rows, shape[0] * self.stationary_rows)
            sequences: Any = torch.sym_min(ceil_div(wanted, tiles), shape[0])
        else:
            heads = math.prod(shape[:-2]) // self.heads_per_block
            sequences, tiles = 1, ceil_div(shape[-1 if self.kv_stationary else -2], self.stationary_rows)
        each = torch.sym_max(sequences * tiles, 1)
        return Finale(sequences, torch.sym_min(torch.sym_max((wanted + each // 2) // each, 1), heads), tiles)


def _query_heads_per_block(problem: Problem, stationary_rows: int) -> int:
    """How many of a group's query heads one block takes: all, unless that leaves too few items to fill the GPU."""
    scores, group = problem.scores, problem.group_size
    items = scores.shape[-3] * tile_count(problem, stationary_rows, by_key=True)
    most = items / (_ENOUGH_ITEMS_PER_BLOCK * scores.device.multiprocessors)
    if problem.expected_lengths[0] <= stationary_rows:  # partial sums would cost more to store than to compute
        return group
    return max(count for count in range(1, group + 1) if group % count == 0 and count <= max(most, 1))
