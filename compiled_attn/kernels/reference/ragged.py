"""A ragged call as a dense one, on copies of its sequences that are padded to the longest."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compiled_attn.kernels import table_values
from compiled_attn.kernels.reference import attention, differentiable, whole
from compiled_attn.kernels.reference.dropout import dropped
from compiled_attn.kernels.reference.spans import (
    Spans,
    cache_places,
    first_seen_keys,
    spans_of,
    with_lengths,
    within_sequences,
)
from compiled_attn.kernels.reference.tile_map import make_tile_map
from compiled_attn.problem.call import (
    Cache,
    Call,
    Saved,
    layouts_of,
    map_tensors,
)
from compiled_attn.problem.layout import Layout
from compiled_attn.problem.records import Problem, statistic_dtype
from compiled_attn.runtime import faults
from compiled_attn.torch_internals import eager


class _Side:
    """Moves rows between a tensor's own arrangement and (sequence, head, row)."""

    def __init__(self, spans: Spans, longest: int, is_packed: bool, tighten: bool, first_seen: Any = 0) -> None:
        self.spans, self.is_packed = spans._replace(lengths=spans.lengths.clamp(max=longest)), is_packed
        self.longest = int(self.spans.lengths.max()) if tighten and len(spans.lengths) else longest
        place = torch.arange(self.longest, device=spans.starts.device)
        self.sequences = torch.arange(spans.starts.shape[0], device=place.device)[:, None]
        self.rows = spans.starts[:, None] + place
        self.exists = (place >= first_seen) & (place < self.spans.lengths[:, None])

    def pad(self, tensor: Tensor, dtype: torch.dtype, cache: Cache[Tensor] | None = None) -> Tensor:
        """What lies outside a sequence may be NaN, so it is replaced."""
        first, row, _ = cache_places(cache or Cache(), tensor, self.sequences * (not self.is_packed), self.rows)
        return tensor[first, :, row].to(dtype).masked_fill(~self.exists[..., None, None], 0).transpose(1, 2)

    def unpad(self, padded: Tensor, layout: Layout, fill: float = 0) -> Tensor:
        """Without a write in place, which a decomposition may not make."""
        result = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=padded.device)
        return torch.ops.aten.copy(result, self.gather(padded, layout.shape, fill))

    def gather(self, padded: Tensor, shape: Sequence[int], fill: float = 0) -> Tensor:
        """`unpad`, with any strides."""
        if 0 in padded.shape:
            return padded.new_full(shape, fill)
        if self.is_packed:
            sequence, place, is_used = self.spans.owners(shape[2])
            rows = padded[sequence, :, place.clamp(0, self.longest - 1)]
            padded = rows.masked_fill(~is_used[:, None, None], fill).transpose(0, 1)[None]
        return padded.reshape(shape)


class _Padded:
    def __init__(self, problem: Problem, call: Call[Tensor], tighten: bool) -> None:
        sequences, (batch, heads, max_queries, max_keys) = call.sequences, problem.scores.shape
        assert sequences is not None
        query_spans, key_spans = spans_of(call)
        self.queries = _Side(query_spans, max_queries, sequences.queries is not None, tighten)
        first_seen = first_seen_keys(problem, query_spans, key_spans)[:, None]
        self.keys = _Side(key_spans, max_keys, sequences.packed_keys is not None, tighten, first_seen)
        self.dtype, descales = statistic_dtype(problem.dtype), sequences.descales

        def descaled(tensor: Tensor, side: _Side, descale: Tensor | None) -> Tensor:
            padded = side.pad(tensor, self.dtype, sequences.cache if side is self.keys else None)
            if descale is None:
                return padded
            return padded * descale.repeat_interleave(padded.shape[1] // problem.key.shape[1], 1)[..., None, None]

        query = descaled(call.query, self.queries, descales.query)
        key, value = descaled(call.key, self.keys, descales.key), descaled(call.value, self.keys, descales.value)
        if sequences.qv is not None:
            query = torch.cat([query, descaled(sequences.qv, self.queries, descales.query)], -1)
            key = torch.cat([key, value], -1)
        tensors = with_lengths(call.tensors, self.queries.spans.lengths, self.keys.spans.lengths)
        self.call = call._replace(query=query, key=key, value=value, tile_map=None, tensors=tensors, sequences=None)
        scores = problem.scores._replace(
            variant=within_sequences(problem.scores.variant, sequences.aligns_ends),
            shape=(batch, heads, self.queries.longest, self.keys.longest),
            tensors=layouts_of(tensors),
            sequences=None,
        )
        self.problem = problem._replace(call=layouts_of(self.call), scores=scores)

    def with_tile_map(self) -> Call[Tensor]:
        states = make_tile_map(self.problem.scores, self.call.tensors, self.call.query.device)
        return self.call._replace(tile_map=states)

    def results(self, problem: Problem, out: Tensor, row_max: Tensor, log_sum: Tensor) -> tuple[Tensor, ...]:
        return (
            self.queries.unpad(out, problem.out),
            self.queries.unpad(row_max[..., None], problem.row_statistic),
            self.queries.unpad(log_sum[..., None], problem.row_statistic, -math.inf),
        )

    def poisoned(self, results: tuple[Tensor, ...], found: Tensor) -> tuple[Tensor, ...]:
        """With NaN in the rows of each sequence that has a fault."""
        if found.shape[0] == 0:
            return results
        is_faulty = (found != 0)[:, None, None]
        if self.queries.is_packed:
            is_faulty = (found != 0)[self.queries.spans.owners(results[0].shape[2])[0]]
        pairs = zip(results, (is_faulty[..., None], is_faulty, is_faulty), strict=True)
        return tuple(torch.ops.aten.copy(result, result.masked_fill(mask, math.nan)) for result, mask in pairs)


def forward(problem: Problem, call: Call[Tensor]) -> tuple[Tensor, ...]:
    padded = _Padded(problem, call, _is_worth_tightening(problem, call.query.device))
    results = padded.results(problem, *attention.forward(padded.problem, padded.with_tile_map()))
    if table_values.are_checked(call.query.device):
        return results
    faults.report(found := faults_in(problem, call))
    return padded.poisoned(results, found)


def faults_in(problem: Problem, call: Call[Tensor]) -> Tensor:
    rules = table_values.attention_rules(problem, call)
    return table_values.faults_of(rules, problem.scores.shape[0], call.query.device)


def _is_worth_tightening(problem: Problem, device: torch.device) -> bool:
    """Reading the longest lengths stalls a GPU's host. But where the hints are right, padding would cost far more."""
    if device.type != "cuda":
        return device.type != "meta"
    is_hinted = any(map(operator.lt, problem.expected_lengths, problem.scores.shape[-2:]))
    return is_hinted and not torch.cuda.is_current_stream_capturing()


def whole_forward(problem: Problem, call: Call[Tensor]) -> tuple[Tensor, ...]:
    """As `whole.forward`."""
    padded = _Padded(problem, call, tighten=False)
    results = padded.results(problem, *whole.forward(padded.problem, padded.call))
    return padded.poisoned(results, faults_in(problem, call))


def differentiable_forward(problem: Problem, call: Call[Tensor]) -> tuple[Tensor, Tensor]:
    """As `differentiable.forward`. Unless traced, it reads the longest length, which stalls a GPU's host."""
    padded = _Padded(problem, call, tighten=eager.detect_fake_mode() is None)
    out, log_sum = differentiable.forward(padded.problem, padded.call)
    gather = padded.queries.gather
    return gather(out, problem.out.shape).to(problem.out.dtype), gather(log_sum[..., None], problem.row_statistic.shape)


def signed_weights(problem: Problem, call: Call[Tensor]) -> Tensor:
    """The softmax of the padded scores, without a sink, and negated where dropout drops.

    It is as large as the expected lengths. Unless traced, it reads the longest ones, which stalls a GPU's host.
    """
    padded = _Padded(problem, call, tighten=eager.detect_fake_mode() is None)
    everything = whole.everything(padded.problem)
    scores = whole.scores_of(padded.problem, padded.call, everything)
    weights = scores.softmax(-1).masked_fill((scores == -math.inf).all(-1, keepdim=True), 0)
    if call.dropout_p:
        weights = torch.where(dropped(padded.problem, call.seed, everything), -weights, weights)
    (queries, keys), (expected_queries, expected_keys) = weights.shape[-2:], problem.expected_lengths
    return F.pad(weights[0], (0, expected_keys - keys, 0, expected_queries - queries))


def backward(problem: Problem, call: Call[Tensor], saved: Saved[Tensor]) -> tuple[Tensor | None, ...]:
    padded = _Padded(problem, call, _is_worth_tightening(problem, call.query.device))

    def pad(rows: Tensor) -> Tensor:
        return pad(rows[..., None])[..., 0] if rows.ndim == 3 else padded.queries.pad(rows, padded.dtype)

    grads: Any = attention.backward(padded.problem, padded.with_tile_map(), map_tensors(pad, saved))
    sides = (padded.queries, problem.query), (padded.keys, problem.key), (padded.keys, problem.value)
    of_inputs = (
        side.unpad(grad, Layout.packed(problem.dtype, layout.shape, call.heads_inner))
        for grad, (side, layout) in zip(grads, sides, strict=False)
    )
    return *of_inputs, padded.queries.unpad(grads[3][..., None], problem.row_statistic), *grads[4:]
