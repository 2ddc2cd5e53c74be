"""The structs that GPU kernels take. Triton reads them by these names, and cuda/common/arguments.cuh mirrors them.

On the host their fields hold a launch description's leaves, and inside a Triton kernel the values of those.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from compiled_attn.kernels.dropout import keep_scale, keep_threshold
from compiled_attn.problem.layout import ALIGNMENT, Layout, ceil_div, padded_shape
from compiled_attn.problem.records import Problem, Scores, capacity
from compiled_attn.runtime.faults import FAULT_WORD
from compiled_attn.runtime.launch import Constant, Integer, Pointer, Program
from compiled_attn.variant.bounds import is_wide
from compiled_attn.variant.expression import KEY, QUERY
from compiled_attn.variant.spelling import to_float32

# What the backward keeps for each query; see triton/rows.py.
ROW_VECTORS = 4
# In the backward's scratch, each packed sequence starts at a multiple of this many rows.
PADDED_ROWS = 128
SCHEDULE_BITS = 16
# The largest row maximum for which `Problem.folds_scale` holds. Its rounding then changes a weight by 2^-11 at most.
LARGEST_FOLDED_MAX = 4096
# Two orders of summing q·k differ by less than 2^-PRODUCT_BITS of it.
PRODUCT_BITS = 20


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
    band_low: Any = 0
    band_high: Any = 0
    group_size: Any = 1
    heads_per_section: Any = 1


class Dropout(NamedTuple):
    seed: Any
    keep_threshold: Any
    keep_scale: Any


class Side(NamedTuple):
    """Where each sequence's queries, or its keys, lie among `rows`. Any of the tables may be absent."""

    starts: Any  # of packed sequences, and the end of the last
    lengths: Any
    skips: Any  # left padding, which the lengths count
    rows: Any


class Table(NamedTuple):
    data: Any
    row_stride: Any
    column_stride: Any


class Addressing(NamedTuple):
    query: Any
    key: Any
    key_rows: Any  # each sequence's row of the cache, or of `pages`
    pages: Any
    query_descale: Any
    key_descale: Any
    value_descale: Any
    fault_word: Any  # see faults.py
    cache_rows: Any
    page_count: Any
    page_size: Any
    spare_slots: Any  # of `PADDED_ROWS`, after each sequence
    chunk_size: Any  # 0 without chunks
    aligns_ends: Any


class Parts(NamedTuple):
    """How decoding splits the keys. Every sequence has `each` parts, and long ones get some of the `spare` too.

    `schedule` is the running sum of their claims on those, in units of `2 ** -SCHEDULE_BITS`. A sequence claims its
    share of all keys, less 1.25 times the mean share. A sequence that has one part writes its results itself.

    Parts have room for so many `queries`. The blocks of a sequence that has more share out its queries instead.
    """

    schedule: Any
    each: Any
    spare: Any
    queries: Any


class Results(NamedTuple):
    out: Any
    row_max: Any
    log_sum: Any


class Scoring(NamedTuple):
    """Everything that turns q·k products into weights."""

    sizes: Any
    scale: Any
    dropout: Any
    addressing: Any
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


def scoring(problem: Problem, spare_slots: int = 1) -> Scoring:
    scores, seed = problem.scores, Pointer("seed" if problem.dropout_p else None, torch.int64)
    known = sizes(scores, problem.group_size, problem.heads_per_section)
    if problem.ragged:
        low, high = problem.ragged_band
        known = known._replace(band_low=low, band_high=high)
    aligns_ends = problem.ragged is not None and problem.ragged.aligns_ends
    places = addressing(problem.tables, problem.query, problem.key)._replace(
        spare_slots=spare_slots, chunk_size=problem.chunk_size, aligns_ends=Constant(int(aligns_ends))
    )
    return Scoring(
        known,
        to_float32(problem.scale),
        Dropout(seed, keep_threshold(problem.dropout_p), keep_scale(problem.dropout_p)),
        places,
        operands(scores),
    )


def addressing(tables: Mapping[str, Layout], query: Layout, key: Layout) -> Addressing:
    lengths = "cache_seqlens" if "cache_seqlens" in tables else "seqused_k"
    key_batch = padded_shape(key.shape)[1]
    return Addressing(
        query=side(tables, query.shape[-2], "cu_seqlens_q", "seqused_q"),
        key=side(tables, capacity(tables, key), "cu_seqlens_k", lengths, "cache_leftpad"),
        key_rows=optional(tables, "cache_batch_idx"),
        pages=table(tables, "page_table"),
        query_descale=table(tables, "q_descale"),
        key_descale=table(tables, "k_descale"),
        value_descale=table(tables, "v_descale"),
        fault_word=Pointer(FAULT_WORD if tables else None, torch.int32),
        cache_rows=tables["page_table"].shape[0] if "page_table" in tables else key_batch,
        page_count=key_batch,
        page_size=key.shape[-2],
        spare_slots=1,
        chunk_size=0,
        aligns_ends=Constant(0),
    )


def side(tables: Mapping[str, Layout], rows: int, starts: str, lengths: str = "", skips: str = "") -> Side:
    return Side._make([*(optional(tables, name) for name in (starts, lengths, skips)), rows])


def optional(tables: Mapping[str, Layout], name: str) -> Pointer:
    return Pointer(name, tables[name].dtype) if name in tables else Pointer(None, torch.int32)


def table(tables: Mapping[str, Layout], name: str) -> Table:
    return Table._make([optional(tables, name), *(tables[name].broadcast_strides if name in tables else (0, 0))])


def add_results(program: Program, problem: Problem) -> Results:
    program.allocate("out", problem.out)
    statistics = (program.allocate(name, problem.row_statistic) for name in ("row_max", "log_sum"))
    return Results._make([matrix("out", problem.out), *statistics])


def slot_count(problem: Problem, layout: Layout, rows: int, spare: int = 1) -> int:
    """Enough tiles of `rows` for one head of `layout`, whatever the lengths of the sequences that are packed in it."""
    return layout.shape[-2] // rows + problem.scores.shape[0] * spare


def tile_count(problem: Problem, rows: int, by_key: bool = False) -> int:
    """For one head of every sequence."""
    if problem.has("cu_seqlens_k" if by_key else "cu_seqlens_q"):
        return slot_count(problem, problem.key if by_key else problem.query, rows)
    return math.prod(problem.scores.shape[:-3]) * ceil_div(problem.scores.shape[-1 if by_key else -2], rows)


def sinks(problem: Problem) -> Pointer:
    return Pointer("sinks" if problem.has_sinks else None, torch.float32)


def operands(scores: Scores) -> Operands:
    tensors = [() if layout is None else _strided(scores, slot, layout) for slot, layout in enumerate(scores.tensors)]
    ints = (0 if is_wide(x) else x for x in scores.ints)  # no kernel reads those
    return Operands(tuple(tensors), tuple(ints), tuple(map(to_float32, scores.floats)))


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
