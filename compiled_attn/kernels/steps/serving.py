"""The schedule of a batch with any mix of lengths, which is made on the GPU, and the merge of its splits.

An item is one tile of rows and one split of its keys, and costs a step for each tile of those. The schedule tries
several limits on an item's steps, and takes the one under which it expects the blocks to finish first. It has a
`ServingEntry` for each sequence, those with the longest items first, and a last one with the totals.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from compiled_attn.kernels import arguments
from compiled_attn.kernels.arguments import Results, ServingEntry, Side, Sizes
from compiled_attn.kernels.steps.split_kv import (
    FEWEST_KEYS_IN_SPLIT,
    FEWEST_KEYS_TO_SPLIT,
    NO_PARTIAL,
    Splits,
    add_partial_results,
    merge_spec,
    merge_tile,
)
from compiled_attn.kernels.triton_common.kernel import TritonKernel
from compiled_attn.kernels.triton_common.sequences import span
from compiled_attn.problem.layout import Layout, ceil_div
from compiled_attn.problem.records import Problem
from compiled_attn.runtime.launch import Constant, Pointer, Program

FIELDS = tl.constexpr(len(ServingEntry._fields))
SEQUENCE, SPLITS, FIRST_ITEM, FIRST_PARTIAL, FIRST_MERGE = map(tl.constexpr, range(FIELDS.value))

# A program ranks so many sequences, against so many others at a time.
OWN, OTHERS = tl.constexpr(32), tl.constexpr(64)
# The first limit is none. The others run from a quarter of a block's mean steps to twice those.
LIMITS, LIMITS_PER_OCTAVE = tl.constexpr(32), tl.constexpr(10)
# In steps: what an item costs beyond its own, and what the merge costs beyond its rows.
ITEM_COST, MERGE_COST = tl.constexpr(2.0), tl.constexpr(1.5)
# A row of partial results is written and read in float32, which takes as long as reading so many keys.
PARTIAL_ROW_COST = tl.constexpr(4.0)
_PARTIAL_TILES_PER_BLOCK, _MERGES_PER_BLOCK = 2, 8


class Batch(NamedTuple):
    """All that a schedule depends on."""

    queries: Side
    keys: Side
    sizes: Sizes
    tile_rows: Any
    tile_keys: Any
    packed_heads: Any
    blocks: Any
    splits: Any  # 0 to choose them
    fewest_steps: Any
    partial_rows: Any
    merge_rows: Any


class ServingSchedule:
    """Adds its launch to `program`. A kernel with a block for each multiprocessor follows, and then `add_merge`."""

    def __init__(self, program: Program, problem: Problem, tile_rows: int, tile_keys: int, packed_heads: int) -> None:
        self.program, self.problem, self.scoring = program, problem, arguments.scoring(problem)
        sequences, blocks = math.prod(problem.scores.shape[:-3]), program.device.multiprocessors
        self.entries = program.allocate("entries", Layout.packed(torch.int32, (sequences + 1, FIELDS.value)))
        self.claimed = program.allocate("claimed", Layout.packed(torch.int32, ()))
        self.partial, partial_rows, rows = NO_PARTIAL, 0, math.prod(problem.query.shape[:-1])
        if problem.splits > 1 or (problem.splits == 0 and problem.expected_lengths[1] >= FEWEST_KEYS_TO_SPLIT):
            partial_rows = torch.sym_max(problem.splits * rows, _PARTIAL_TILES_PER_BLOCK * blocks * tile_rows)
            self.partial = add_partial_results(program, partial_rows, problem.value_dim)
        self.merge_spec = merge_spec(problem.value_dim, are_many=rows <= 2 * blocks)
        addressing, fewest_steps = self.scoring.addressing, ceil_div(FEWEST_KEYS_IN_SPLIT, tile_keys)
        batch = Batch(
            addressing.query, addressing.key, self.scoring.sizes, tile_rows, tile_keys, packed_heads,
            blocks, problem.splits, fewest_steps, partial_rows, self.merge_spec.rows.value,
        )  # fmt: skip
        programs = ceil_div(sequences + 1, OWN.value)
        program.launch(
            TritonKernel(triton_serving_schedule), programs, Pointer(self.entries), Pointer(self.claimed), batch
        )

    def add_merge(self, results: Results) -> None:
        if self.partial is not NO_PARTIAL:
            args = self.partial, results, Pointer(self.entries), self.scoring.addressing.query, self.scoring.sizes
            blocks = _MERGES_PER_BLOCK * self.program.device.multiprocessors
            self.program.launch(TritonKernel(triton_serving_merge), blocks, *args, Constant(self.merge_spec))


@triton.jit
def triton_serving_schedule(entries: tl.tensor, claimed: tl.tensor, batch: Batch) -> None:
    """Every program finds the same limit, and then writes the entries of its own sequences."""
    count, limit = batch.sizes.outer * batch.sizes.batch, _best_limit(batch)
    own = tl.program_id(0) * OWN + tl.arange(0, OWN)
    own_steps = _demand(batch, own)[2]
    own_splits = _splits(batch, own_steps, limit)
    own_length = tl.where(own < count, tl.cdiv(own_steps, own_splits), -1)[:, None]
    rank, first_item = tl.zeros_like(own), tl.zeros_like(own)
    first_partial, first_merge = tl.zeros_like(own), tl.zeros_like(own)
    for first in range(0, count, OTHERS):
        other = first + tl.arange(0, OTHERS)[None, :]
        rows, tiles, steps = _demand(batch, other)
        splits = _splits(batch, steps, limit)
        length, merged_rows = tl.cdiv(steps, splits), tl.where(splits > 1, rows, 0)
        is_before = (other < count) & ((length > own_length) | ((length == own_length) & (other < own[:, None])))
        rank += tl.sum(is_before.to(tl.int32), 1)
        first_item += tl.sum(tl.where(is_before, tiles * splits, 0), 1)
        first_partial += tl.sum(tl.where(is_before, merged_rows * splits, 0), 1)
        first_merge += tl.sum(tl.where(is_before, tl.cdiv(merged_rows, batch.merge_rows), 0), 1)
    fields = own, own_splits, first_item, first_partial, first_merge
    for field in tl.static_range(FIELDS):
        tl.store(entries + rank * FIELDS + field, fields[field], own <= count)
    tl.store(claimed, 0)


@triton.jit
def _demand(batch: Batch, sequence: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A sequence's rows, its tiles of those, and the steps of each. Past the last sequence there are no rows."""
    sizes = batch.sizes
    queries = span(batch.queries, sequence % sizes.batch, sizes.queries)[1]
    queries = tl.where(sequence < sizes.outer * sizes.batch, queries, 0)
    visible = tl.minimum(tl.cdiv(batch.tile_rows, batch.packed_heads) + sizes.band_high - sizes.band_low, sizes.keys)
    keys = span(batch.keys, sequence % sizes.batch, tl.maximum(visible, 0))[1]
    tiles = tl.cdiv(queries * batch.packed_heads, batch.tile_rows) * (sizes.heads // batch.packed_heads)
    return queries * sizes.heads, tiles, tl.where(queries > 0, tl.cdiv(keys, batch.tile_keys), 0)


@triton.jit
def _splits(batch: Batch, steps: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """A limit of 0 is none."""
    wanted = tl.where(batch.splits > 0, batch.splits, tl.cdiv(steps, tl.maximum(limit, batch.fewest_steps)))
    return tl.where(limit > 0, tl.maximum(wanted, 1), 1)


@triton.jit
def _best_limit(batch: Batch) -> tl.tensor:
    """Among those whose partial results fit, which wrong tables could otherwise prevent."""
    count, total = batch.sizes.outer * batch.sizes.batch, tl.zeros([], tl.float32)
    for first in range(0, count, OTHERS):
        _, tiles, steps = _demand(batch, first + tl.arange(0, OTHERS))
        total += tl.sum(tiles.to(tl.float32) * steps)
    index = tl.arange(0, LIMITS)
    limits = total / (4 * batch.blocks) * tl.exp2((index - 1).to(tl.float32) / LIMITS_PER_OCTAVE)
    limits = tl.where(index == 0, 0, tl.minimum(limits, batch.sizes.keys).to(tl.int32) + 1)

    items, longest, partial_rows = tl.zeros_like(index), tl.zeros_like(index), tl.zeros([LIMITS], tl.int64)
    for first in range(0, count, OTHERS):
        rows, own_tiles, own_steps = _demand(batch, first + tl.arange(0, OTHERS)[None, :])
        splits = _splits(batch, own_steps, limits[:, None])
        items += tl.sum(own_tiles * splits, 1)
        longest = tl.maximum(longest, tl.max(tl.cdiv(own_steps, splits), 1))
        partial_rows += tl.sum(tl.where(splits > 1, rows.to(tl.int64) * splits, 0), 1)
    in_waves = tl.cdiv(items, batch.blocks) * (total / tl.maximum(items, 1) + ITEM_COST)
    merging = tl.where(
        partial_rows > 0, MERGE_COST + PARTIAL_ROW_COST * partial_rows / (batch.blocks * batch.tile_keys), 0
    )
    cost = tl.where(batch.splits > 0, (index == 0).to(tl.float32), tl.maximum(longest + ITEM_COST, in_waves) + merging)
    best = tl.argmin(tl.where(partial_rows <= batch.partial_rows, cost, float("inf")), 0)
    return tl.sum(tl.where(index == best, limits, 0))


@triton.jit
def triton_serving_merge(
    partial: Results, results: Results, entries: tl.tensor, queries: Side, sizes: Sizes, spec: tl.constexpr
) -> None:
    count, chunks = sizes.outer * sizes.batch, tl.cdiv(spec.width, spec.columns)
    for tile in range(tl.program_id(0), tl.load(entries + count * FIELDS + FIRST_MERGE) * chunks, tl.num_programs(0)):
        rank = tl.full([], -1, tl.int32)
        for first in range(0, count, OTHERS):
            other = first + tl.arange(0, OTHERS)
            starts = tl.load(entries + other * FIELDS + FIRST_MERGE, other < count)
            rank += tl.sum(((other < count) & (starts <= tile // chunks)).to(tl.int32))
        entry = entries + rank * FIELDS
        sequence = tl.load(entry + SEQUENCE)
        length = span(queries, sequence % sizes.batch, sizes.queries)[1]
        splits = Splits(tl.load(entry + FIRST_PARTIAL), tl.load(entry + SPLITS), length, length < 0)
        merge_tile(
            partial, results, splits, sequence, tile - tl.load(entry + FIRST_MERGE) * chunks, queries, sizes, spec
        )
