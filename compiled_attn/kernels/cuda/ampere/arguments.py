"""The structs that the Ampere kernels take."""

from __future__ import annotations

from typing import Annotated, Any, NamedTuple

from compiled_attn.kernels.arguments import Scoring
from compiled_attn.kernels.cuda.arguments import FinalResults, Gradient, Schedule, Sinks

Input = Annotated[Any, "Matrix<const Element>"]


class ForwardArguments(NamedTuple):
    query: Input
    key: Input
    value: Input
    results: FinalResults
    sinks: Sinks
    schedule: Schedule
    scoring: Scoring


class BackwardArguments(NamedTuple):
    query: Input
    key: Input
    value: Input
    grad_out: Input
    rows: Annotated[Any, "Matrix<const float>"]  # per head, the vectors of `RowStatistics`, padded to whole tiles
    grad_scored: Gradient  # of the stationary side's keys or queries
    grad_values: Gradient
    query_sums: Annotated[Any, "struct SumPiece*"]
    schedule: Schedule
    scoring: Scoring
