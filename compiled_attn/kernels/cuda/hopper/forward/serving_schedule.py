"""The launch descriptions of serving_schedule.cu."""

from __future__ import annotations

import math
from typing import Annotated, Any, NamedTuple

import torch

from compiled_attn.kernels import arguments
from compiled_attn.kernels.arguments import NO_MATRIX, Int, Results, Side, Sizes
from compiled_attn.kernels.cuda.arguments import Finale, FinalResults, PartialResults, Schedule, Serving
from compiled_attn.kernels.cuda.compiler import Source
from compiled_attn.kernels.cuda.generate import call_constants, header
from compiled_attn.kernels.cuda.hopper.common.value_pieces import ValuePiece
from compiled_attn.kernels.cuda.hopper.config import ARCHITECTURE, HopperTiles
from compiled_attn.kernels.cuda.hopper.forward import serving
from compiled_attn.kernels.cuda.kernel import CudaKernel
from compiled_attn.kernels.cuda.structs import arguments_struct
from compiled_attn.kernels.steps.split_kv import (
    FEWEST_KEYS_IN_SPLIT,
    FEWEST_KEYS_TO_SPLIT,
    NO_PARTIAL,
    add_partial_results,
)
from compiled_attn.problem.layout import Layout, ceil_div
from compiled_attn.problem.records import Problem
from compiled_attn.runtime.driver import Clear
from compiled_attn.runtime.launch import Pointer, Program

_SOURCE = Source("hopper", "serving_schedule.cu", ARCHITECTURE)
_ENTRY_INTS, _SCHEDULE_WARPS, _MERGE_WARPS = 5, 32, 4
_SHARED_BYTES = 4 * _SCHEDULE_WARPS * (1 + 32 * 3)
_PARTIAL_TILES_PER_BLOCK, _MERGES_PER_BLOCK = 2, 8


class ServingArguments(NamedTuple):
    """Of the launches before and after a forward that serves."""

    serving: Serving
    claimed: Annotated[Any, "u32*"]
    results: FinalResults
    queries: Side
    keys: Side
    sizes: Sizes
    blocks: Int  # of the forward
    splits: Int  # 0 to choose them
    partial_rows: Int


class ServingSchedule:
    """Adds its launch to `program`. The forward follows with so many `blocks`, and then `add_merge`."""

    def __init__(self, program: Program, problem: Problem, tiles: HopperTiles, results: Results) -> None:
        sequences, scoring = math.prod(problem.scores.shape[:-3]), arguments.scoring(problem)
        self.program, self.blocks = program, program.device.multiprocessors
        self.entries = program.allocate("entries", Layout.packed(torch.int32, (sequences + 1, _ENTRY_INTS)))
        self._claimed = program.allocate("claimed", Layout.packed(torch.int32, ()))
        partial = NO_PARTIAL
        partial_rows: Any = 0
        if problem.splits > 1 or (problem.splits == 0 and problem.expected_lengths[1] >= FEWEST_KEYS_TO_SPLIT):
            asked_for = problem.splits * math.prod(problem.query.shape[:-1])
            partial_rows = torch.sym_max(asked_for, _PARTIAL_TILES_PER_BLOCK * self.blocks * tiles.queries)
            partial = add_partial_results(program, partial_rows, problem.value_dim)
        self._args = ServingArguments(
            serving=Serving(Pointer(self.entries), PartialResults._make(partial), problem.value_dim),
            claimed=Pointer(self._claimed),
            results=results,
            queries=scoring.addressing.query,
            keys=scoring.addressing.key,
            sizes=scoring.sizes,
            blocks=self.blocks,
            splits=problem.splits,
            partial_rows=partial_rows,
        )
        constants = call_constants(problem) | {
            "TILE_QUERIES": tiles.queries,
            "TILE_KEYS": tiles.keys,
            "PACKED_HEADS": serving.packed_heads(problem),
            "FEWEST_STEPS": ceil_div(FEWEST_KEYS_IN_SPLIT, tiles.keys),
            "SCHEDULE_WARPS": _SCHEDULE_WARPS,
            "SHARED_BYTES": _SHARED_BYTES,
            "MERGE_WARPS": _MERGE_WARPS,
        }
        self._generated = header(problem.out.dtype, constants, arguments_struct(ServingArguments))
        self._launch("schedule", ceil_div(sequences + 1, _SCHEDULE_WARPS), _SCHEDULE_WARPS, _SHARED_BYTES)

    def of_piece(self, piece: ValuePiece) -> Schedule:
        """For that one's launch, which must be the next."""
        if piece.first:  # the last piece's has counted
            self.program.steps.append(Clear(self._claimed))
        own = self._args.serving
        own = own._replace(partial=own.partial._replace(out=piece.move_pointer(own.partial.out)))
        return Schedule(NO_MATRIX, Pointer(self._claimed), 0, Finale(0, 0, 0), 1, 0, own)

    def add_merge(self) -> None:
        if self._args.serving.partial.out.tensor:
            self._launch("merge", _MERGES_PER_BLOCK * self.blocks, _MERGE_WARPS)

    def _launch(self, name: str, blocks: int, warps: int, shared_bytes: int = 0) -> None:
        kernel = CudaKernel(_SOURCE, f"hopper_serving_{name}", self._generated, 32 * warps, shared_bytes)
        self.program.launch(kernel, blocks, self._args)
