"""The structs that the CUDA back ends share. Each kernel gets the one that it takes printed as `Arguments`."""

from __future__ import annotations

from typing import Annotated, Any, NamedTuple

from compiled_attn.kernels.arguments import Addressing, Float, Int, Scoring, Sizes, SplitKV, Unsigned
from compiled_attn.runtime.launch import NULL

Sinks = Annotated[Any, "const float*"]
Gradient = Annotated[Any, "Matrix<Element>"]
FinalResults = Annotated[Any, "Results<Element>"]


class Finale(NamedTuple):
    """The last tiles of the last heads, which go together so that all blocks end at once; see work.cuh."""

    sequences: Int  # if they are packed; otherwise all heads count as one sequence's
    heads: Int
    tiles: Int


class PartialResults(NamedTuple):
    """By split, head and query."""

    out: Annotated[Any, "float*"]
    row_max: Annotated[Any, "float*"]
    log_sum: Annotated[Any, "float*"]


class Serving(NamedTuple):
    """In a kernel that serves, this has the items instead; see Hopper's serving_schedule.cu."""

    entries: Annotated[Any, "struct ServingEntry*"] = NULL
    partial: PartialResults = PartialResults(NULL, NULL, NULL)
    partial_width: Int = 0


class Schedule(NamedTuple):
    tile_lists: Annotated[Any, "Matrix<const int>"]
    claimed: Annotated[Any, "u32*"]  # counts the items taken after each block's first; if null, blocks take turns
    items: Unsigned
    finale: Finale
    heads_per_block: Int  # the query heads of a group that one block takes in a row, for one tile of keys
    batches_first: Int  # whether a head's batches follow each other, because they read the same bias
    serving: Serving = Serving()


class DecodeArguments(NamedTuple):
    query: Annotated[Any, "Matrix<const Query>"]
    key: Annotated[Any, "Matrix<const Cached>"]
    value: Annotated[Any, "Matrix<const Cached>"]
    results: FinalResults
    partial: PartialResults
    sinks: Sinks
    split_kv: SplitKV
    unmade_schedule: Annotated[Any, "int*"]  # that of `split_kv`, if it is for this kernel to make
    scoring: Scoring


class QueryGradientArguments(NamedTuple):
    query_sums: Annotated[Any, "const struct SumPiece*"]
    grad_query: Gradient
    sizes: Sizes
    addressing: Addressing
    padded_queries: Unsigned
    scale: Float
