"""The structs that the Hopper kernels take."""

from __future__ import annotations

from typing import Annotated, Any, NamedTuple

from compiled_attn.kernels.arguments import Int, Scoring, Side, Sizes
from compiled_attn.kernels.cuda.arguments import FinalResults, Gradient, Schedule, Serving, Sinks
from compiled_attn.runtime.launch import TensorMap

StagedMaps = Annotated[Any, "Array<TensorMap, STAGED_LOADS>"]


class ForwardArguments(NamedTuple):
    """A source is a `TensorMap`, or a `Matrix` whose rows are gathered."""

    query: Annotated[Any, "QuerySource"]
    key: Annotated[Any, "KeySource"]
    value: Annotated[Any, "KeySource"]
    value_query: Annotated[Any, "Matrix<const Query>"]
    results: FinalResults
    sinks: Sinks
    schedule: Schedule
    scoring: Scoring
    staged: StagedMaps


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


class SideMaps(NamedTuple):
    """Keys and values, or queries and the output's gradient.

    Two sides' `scored` tiles give the scores, and their `paired` tiles the weights' gradients.
    """

    scored: TensorMap
    paired: TensorMap


class BackwardArguments(NamedTuple):
    stationary: SideMaps
    streamed: SideMaps
    rows: Annotated[Any, "Matrix<const float>"]  # per head, the vectors of `RowStatistics`, padded to whole tiles
    grad_scored: Gradient
    grad_values: Gradient
    grad_query: Gradient  # for a pass that sums it
    query_sums: Annotated[Any, "struct SumPiece*"]
    bias_sums: Annotated[Any, "Matrix<float>"]
    schedule: Schedule
    scoring: Scoring
    staged: StagedMaps
