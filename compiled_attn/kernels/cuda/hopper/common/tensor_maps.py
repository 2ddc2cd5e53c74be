"""How TMA sees the queries, the keys, the values and the output's gradient."""

from __future__ import annotations

import torch

from compiled_attn.problem.layout import FP8, Layout
from compiled_attn.problem.records import Problem
from compiled_attn.runtime.launch import TensorMap

SLAB_ROW_BYTES = 128  # the widest row that TMA can swizzle
SLAB_COLUMNS = SLAB_ROW_BYTES // 2
SWIZZLE_BYTES = 8 * SLAB_ROW_BYTES  # the pattern repeats after this, and a tile must start where it does
WINDOW_ROWS = 256  # of a ragged call's tensor maps: the highest box that TMA copies


def tensor_map(problem: Problem, layout: Layout, rows: int, is_keys: bool) -> TensorMap:
    if layout.dtype == FP8:  # see `stored_columns` in forward.cuh
        *leading, width = layout.shape
        strides = *(stride // 2 for stride in layout.strides[:-1]), 1
        layout = layout.viewed((*leading, width // 2), strides)._replace(dtype=torch.int16)
    if not problem.is_ragged:
        return TensorMap(layout, rows, SLAB_COLUMNS)
    # See `corner_in` in corners.cuh. Every packed sequence finds the same rows.
    (batch, heads, length, width), strides = layout.shape, layout.broadcast_strides
    is_packed = problem.sequences.packed_keys if is_keys else problem.sequences.queries
    sizes = length + 1, problem.scores.shape[0] if is_packed else batch, heads, WINDOW_ROWS, width
    return TensorMap(layout.viewed(sizes, (strides[2], *strides)), rows, SLAB_COLUMNS, -WINDOW_ROWS * strides[2] * 2)
