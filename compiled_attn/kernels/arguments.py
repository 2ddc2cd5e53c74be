"""The structs that GPU kernels take. Triton reads them by these names, and cuda/structs.py prints them for CUDA.

On the host their fields hold a launch description's leaves, and inside a Triton kernel the values of those.
A field's annotation has its type in CUDA, where a `T` makes the struct a template.
"""

from __future__ import annotations

import math
from typing import Annotated, Any, NamedTuple

from compiled_attn.kernels.dropout import keep_scale, keep_threshold
from compiled_attn.problem.call import Packed, Sequences
from compiled_attn.problem.layout import ALIGNMENT, Layout, ceil_div, padded_shape
from compiled_attn.problem.records import WITHOUT_TABLES, Problem, Scores
from compiled_attn.runtime.faults import FAULT_WORD
from compiled_attn.runtime.launch import NULL, Constant, Integer, Pointer, Program
from compiled_attn.runtime.tracing import at_run_time
from compiled_attn.variant.bounds import is_wide
from compiled_attn.variant.expression import KEY, QUERY
from compiled_attn.variant.spelling import to_float32

# What the backward keeps for each query; see steps/pre_pass.py.
ROW_VECTORS = 4
# In the backward's scratch, each packed sequence starts at a multiple of this many rows.
PADDED_ROWS = 128
SCHEDULE_BITS = 16
# The largest row maximum for which `Problem.folds_scale` holds. Its rounding then changes a weight by 2^-11 at most.
LARGEST_FOLDED_MAX = 4096
# Two orders of summing q·k differ by less than 2^-PRODUCT_BITS of it.
PRODUCT_BITS = 20

Int = Annotated[Any, "int"]
Int64 = Annotated[Any, "i64"]
Unsigned = Annotated[Any, "u32"]
Float = Annotated[Any, "float"]
Ints = Annotated[Any, "const int*"]
Descale = Annotated[Any, "Table<float>"]


class Matrix(NamedTuple):
    """A tensor of shape (outer, batch, head, row, column) whose columns are adjacent."""

    data: Annotated[Any, "T*"]
    outer_stride: Int64
    batch_stride: Int64
    head_stride: Int64
    row_stride: Int


class Sizes(NamedTuple):
    outer: Int
    batch: Int
    heads: Int
    queries: Int
    keys: Int
    band_low: Int = 0
    band_high: Int = 0
    group_size: Int = 1
    heads_per_section: Int = 1


class Dropout(NamedTuple):
    seed: Annotated[Any, "const u64*"]
    keep_threshold: Unsigned
    keep_scale: Float


class Side(NamedTuple):
    """Where each sequence's queries, or its keys, lie among `rows`. Any of the tables may be absent."""

    starts: Ints  # of packed sequences, and the end of the last
    lengths: Ints
    skips: Ints  # left padding, which the lengths count
    rows: Int


class Table(NamedTuple):
    data: Annotated[Any, "const T*"]
    row_stride: Int
    column_stride: Int


class Addressing(NamedTuple):
    query: Side
    key: Side
    key_rows: Ints  # each sequence's row of the cache, or of `pages`
    pages: Annotated[Any, "Table<int>"]
    query_descale: Descale
    key_descale: Descale
    value_descale: Descale
    fault_word: Annotated[Any, "volatile int*"]  # see faults.py
    cache_rows: Int
    page_count: Int
    page_size: Int
    spare_slots: Int  # of `PADDED_ROWS`, after each sequence
    chunk_size: Int  # 0 without chunks
    aligns_ends: Int64


class SplitKV(NamedTuple):
    """How decoding splits the keys. Every sequence has `each` splits, and long ones get some of the `spare` too.

    `schedule` is the running sum of their claims on those, in units of `2 ** -SCHEDULE_BITS`. A sequence claims its
    share of all keys, less 1.25 times the mean share. A sequence that has one split writes its results itself.

    Partial results have room for so many `queries`. A sequence that has more shares out its queries instead.
    """

    schedule: Ints
    each: Int
    spare: Int
    queries: Int


class Results(NamedTuple):
    out: Annotated[Any, "Matrix<T>"]
    row_max: Annotated[Any, "float*"]
    log_sum: Annotated[Any, "float*"]


class Scoring(NamedTuple):
    """Everything that turns q·k products into weights."""

    sizes: Sizes
    scale: Float
    dropout: Annotated[Any, "Dropout"]
    addressing: Addressing
    operands: Annotated[Any, "T"]


class Strided(NamedTuple):
    data: Any
    strides: Any
    sizes: Any


class Operands(NamedTuple):
    """What the variant reads, by slot."""

    tensors: Any
    ints: Any
    floats: Any


NO_MATRIX = Matrix(NULL, Integer(0, 64), Integer(0, 64), Integer(0, 64), Integer(0))


def matrix(layout: Layout | None, aligned: bool = True) -> Matrix:
    """Without `aligned`, promises nothing: for a tensor whose alignment would change with the lengths."""
    if layout is None:
        return NO_MATRIX
    outer, batch, head, row, _ = layout.padded_strides
    aligned = aligned and layout.has_aligned_rows
    multiple = ALIGNMENT // layout.dtype.itemsize if aligned else 1
    leading = (Integer(stride, 64, multiple) for stride in (outer, batch, head))
    return Matrix._make([Pointer(layout, aligned), *leading, Integer(row, 32, multiple)])


def strided_cache(layout: Layout) -> Strided:
    """With any strides."""
    *leading, column = layout.padded_strides
    is_aligned = column == 1 and layout.has_aligned_rows
    strides = [Integer(stride, 64, ALIGNMENT // layout.dtype.itemsize if is_aligned else 1) for stride in leading]
    return Strided(Pointer(layout, is_aligned), (*strides, Constant(1) if column == 1 else Integer(column, 64)), ())


def sizes(scores: Scores, group_size: int = 1, heads_per_section: int = 1) -> Sizes:
    outer, batch, heads, queries, keys = padded_shape(scores.shape)
    return Sizes(outer, batch, heads, queries, keys, *scores.band, group_size, heads_per_section)


def scoring(problem: Problem, spare_slots: int = 1) -> Scoring:
    call, scores, dropout_p = problem.call, problem.scores, problem.call.dropout_p
    places = addressing(call.sequences, problem.query, problem.key)
    return Scoring(
        sizes(scores, problem.group_size, problem.heads_per_section),
        at_run_time(to_float32, call.scale),
        Dropout(
            Pointer(call.seed if dropout_p else None),
            at_run_time(keep_threshold, dropout_p),
            at_run_time(keep_scale, dropout_p),
        ),
        places._replace(spare_slots=spare_slots, chunk_size=problem.chunk_size),
        operands(scores),
    )


def addressing(given: Sequences[Layout] | None, query: Layout, key: Layout) -> Addressing:
    sequences = given or WITHOUT_TABLES
    cache, key_batch, capacity = sequences.cache, padded_shape(key.shape)[1], sequences.capacity(key)
    in_cache = Side(NULL, Pointer(cache.lengths), Pointer(cache.left_padding), capacity)
    return Addressing(
        query=side(sequences.queries, query.shape[-2]),
        key=side(sequences.packed_keys, capacity) if sequences.packed_keys else in_cache,
        key_rows=Pointer(cache.rows),
        pages=table(cache.pages),
        query_descale=table(sequences.descales.query),
        key_descale=table(sequences.descales.key),
        value_descale=table(sequences.descales.value),
        fault_word=Pointer(FAULT_WORD if given else None),
        cache_rows=cache.pages.shape[0] if cache.pages else key_batch,
        page_count=key_batch,
        page_size=key.shape[-2],
        spare_slots=1,
        chunk_size=0,
        aligns_ends=Constant(int(sequences.aligns_ends)),
    )


def side(packed: Packed[Layout] | None, rows: int) -> Side:
    starts, used = packed or (None, None)
    return Side(Pointer(starts), Pointer(used), NULL, rows)


def table(layout: Layout | None) -> Table:
    return Table._make([Pointer(layout), *(layout.broadcast_strides if layout else (0, 0))])


def add_results(program: Program, problem: Problem) -> Results:
    """A forward's."""
    statistics = [program.allocate(name, problem.row_statistic) for name in ("row_max", "log_sum")]
    program.results = program.allocate("out", problem.out), *statistics
    return Results._make([matrix(program.results[0]), *(Pointer(each, aligned=True) for each in statistics)])


def slot_count(problem: Problem, layout: Layout, rows: int, spare: int = 1) -> int:
    """Enough tiles of `rows` for one head of `layout`, whatever the lengths of the sequences that are packed in it."""
    return layout.shape[-2] // rows + problem.scores.shape[0] * spare


def tile_count(problem: Problem, rows: int, by_key: bool = False) -> int:
    """For one head of every sequence."""
    if problem.sequences.packed_keys if by_key else problem.sequences.queries:
        return slot_count(problem, problem.key if by_key else problem.query, rows)
    return math.prod(problem.scores.shape[:-3]) * ceil_div(problem.scores.shape[-1 if by_key else -2], rows)


def operands(scores: Scores) -> Operands:
    tensors = [() if layout is None else _strided(scores, slot, layout) for slot, layout in enumerate(scores.tensors)]
    ints = (0 if is_wide(x) else x for x in scores.ints)  # no kernel reads those
    return Operands(tuple(tensors), tuple(ints), tuple(at_run_time(to_float32, x) for x in scores.floats))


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
    return Strided(Pointer(layout, vectors), tuple(strides), tuple(lengths))
