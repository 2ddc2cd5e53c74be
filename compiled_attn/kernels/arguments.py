"""The structs that GPU kernels take. Triton reads them by these names; hopper/arguments.cuh declares them for CUDA.

On the host their fields hold a launch description's leaves, and inside a Triton kernel the values of those.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from compiled_attn.kernels.dropout import keep_scale, keep_threshold
from compiled_attn.kernels.launch import Constant, Integer, Pointer
from compiled_attn.kernels.problem import ALIGNMENT, Layout, Problem, Scores, padded_shape
from compiled_attn.variant.expression import KEY, QUERY
from compiled_attn.variant.spelling import to_float32

# Offsets inside a tile of up to 256 rows are computed in 32 bits.
MAX_ROW_STRIDE = 2**22
# What the backward keeps for each query; see triton/rows.py.
ROW_VECTORS = 4


class Matrix(NamedTuple):
    """A tensor of shape (outer, batch, head, row, column) whose columns are adjacent."""

    data: Any
    outer_stride: Any
    batch_stride: Any
    head_stride: Any
    row_stride: Any


class Sizes(NamedTuple):
    outer: Any
    batch: Any
    heads: Any
    queries: Any
    keys: Any
    band_low: Any
    band_high: Any
    group_size: Any
    heads_per_section: Any


class Dropout(NamedTuple):
    seed: Any
    keep_threshold: Any
    keep_scale: Any


class Scoring(NamedTuple):
    """Everything that turns q·k products into weights."""

    sizes: Any
    scale: Any
    dropout: Any
    operands: Any


class Strided(NamedTuple):
    data: Any
    strides: Any
    sizes: Any


class Operands(NamedTuple):
    """What the variant reads, by slot."""

    tensors: Any
    ints: Any
    floats: Any


NO_MATRIX = Matrix(Pointer(None, torch.int32), Integer(0, 64), Integer(0, 64), Integer(0, 64), Integer(0))


def matrix(name: str, layout: Layout, aligned: bool = True) -> Matrix:
    """Without `aligned`, promises nothing: for a tensor whose alignment would change with the lengths."""
    outer, batch, head, row, _ = layout.padded_strides
    aligned = aligned and layout.has_aligned_rows
    multiple = ALIGNMENT // layout.dtype.itemsize if aligned else 1
    leading = (Integer(stride, 64, multiple) for stride in (outer, batch, head))
    return Matrix._make([Pointer(name, layout.dtype, aligned), *leading, Integer(row, 32, multiple)])


def sizes(scores: Scores, group_size: int = 1, heads_per_section: int = 1) -> Sizes:
    outer, batch, heads, queries, keys = padded_shape(scores.shape)
    return Sizes(outer, batch, heads, queries, keys, *scores.band, group_size, heads_per_section)


def scoring(problem: Problem) -> Scoring:
    seed = Pointer("seed" if problem.dropout_p else None, torch.int64)
    return Scoring(
        sizes(problem.scores, problem.group_size, problem.heads_per_section),
        to_float32(problem.scale),
        Dropout(seed, keep_threshold(problem.dropout_p), keep_scale(problem.dropout_p)),
        operands(problem.scores),
    )


def sinks(problem: Problem) -> Pointer:
    return Pointer("sinks" if problem.has_sinks else None, torch.float32)


def operands(scores: Scores) -> Operands:
    tensors = [() if layout is None else _strided(scores, slot, layout) for slot, layout in enumerate(scores.tensors)]
    return Operands(tuple(tensors), scores.ints, tuple(map(to_float32, scores.floats)))


def _is_read_in_vectors(scores: Scores, slot: int) -> bool:
    """Whether a tensor is as large as the scores, and so laid out that its rows can be read in aligned pieces."""
    layout = scores.tensors[slot]
    loads = [node for node in scores.variant.loads if node.value == slot]
    return (
        layout is not None
        and any(QUERY in node.args and node.args[-1] is KEY for node in loads)
        and layout.strides[-1] == 1
        and layout.has_aligned_rows
        and layout.shape[-1] * layout.dtype.itemsize % ALIGNMENT == 0
    )


def _strided(scores: Scores, slot: int, layout: Layout) -> Strided:
    # Promises about other tensors would gain little, and cost a compilation whenever a length broke them.
    vectors = _is_read_in_vectors(scores, slot)
    multiple = ALIGNMENT // layout.dtype.itemsize if vectors else 1
    strides: list[Integer | Constant] = [Integer(stride, 64, multiple) for stride in layout.broadcast_strides]
    lengths = [Integer(size) for size in layout.shape]
    if layout.strides[-1:] == (1,):
        strides[-1], lengths[-1] = Constant(1), Integer(layout.shape[-1], 32, multiple)
    return Strided(Pointer(f"tensor{slot}", layout.dtype, vectors), tuple(strides), tuple(lengths))
