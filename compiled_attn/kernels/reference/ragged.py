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
from compiled_attn.kernels.reference.spans import Spans, cache_places, first_seen_keys, spans_of
from compiled_attn.kernels.reference.tile_map import make_tile_map
from compiled_attn.problem.layout import Layout, Tensors
from compiled_attn.problem.records import BackwardProblem, Problem, statistic_dtype
from compiled_attn.runtime import faults
from compiled_attn.variant.expression import BATCH, HIDDEN, KEY, QUERY, load, substitute
from compiled_attn.variant.options import FIRST_QUERY
from compiled_attn.variant.primitives import Kind
from compiled_attn.variant.variant import TENSOR_SLOTS, Variant

# The ragged ops leave the last slots free for each sequence's counts of queries and keys.
_QUERY_SLOT, _KEY_SLOT = TENSOR_SLOTS - 2, TENSOR_SLOTS - 1


class _Side:
    """Moves rows between a tensor's own arrangement and (sequence, head, row)."""

    def __init__(self, spans: Spans, longest: int, is_packed: bool, tighten: bool, first_seen: Any = 0) -> None:
        self.spans, self.is_packed = spans._replace(lengths=spans.lengths.clamp(max=longest)), is_packed
        self.longest = int(self.spans.lengths.max()) if tighten and len(spans.lengths) else longest
        place = torch.arange(self.longest, device=spans.starts.device)
        self.sequences = torch.arange(spans.starts.shape[0], device=place.device)[:, None]
        self.rows = spans.starts[:, None] + place
        self.exists = (place >= first_seen) & (place < self.spans.lengths[:, None])

    def pad(self, tensor: Tensor, dtype: torch.dtype, tables: Tensors, fill: float = 0) -> Tensor:
        """What lies outside a sequence may be NaN, so it is replaced."""
        first, row, _ = cache_places(tables, tensor, self.sequences * (not self.is_packed), self.rows)
        return tensor[first, :, row].to(dtype).masked_fill(~self.exists[..., None, None], fill).transpose(1, 2)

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
    def __init__(self, problem: Problem, tensors: Tensors, tighten: bool) -> None:
        assert problem.ragged is not None
        batch, heads, max_queries, max_keys = problem.scores.shape
        query_spans, key_spans = spans_of(problem, tensors)
        self.queries = _Side(query_spans, max_queries, problem.has("cu_seqlens_q"), tighten)
        first_seen = first_seen_keys(problem, query_spans, key_spans)[:, None]
        self.keys = _Side(key_spans, max_keys, problem.has("cu_seqlens_k"), tighten, first_seen)
        self.dtype = statistic_dtype(problem.dtype)

        def descaled(name: str, side: _Side, descale: str) -> Tensor:
            padded = side.pad(tensors[name], self.dtype, tensors if side is self.keys else {})
            if descale not in tensors:
                return padded
            return (
                padded * tensors[descale].repeat_interleave(padded.shape[1] // problem.key.shape[1], 1)[..., None, None]
            )

        query = descaled("query", self.queries, "q_descale")
        key, value = descaled("key", self.keys, "k_descale"), descaled("value", self.keys, "v_descale")
        if problem.has("qv"):
            query, key = torch.cat([query, descaled("qv", self.queries, "q_descale")], -1), torch.cat([key, value], -1)
        counts = self.queries.spans.lengths, self.keys.spans.lengths
        self.tensors = tensors | {"query": query, "key": key, "value": value}
        self.tensors |= {f"tensor{_QUERY_SLOT}": counts[0], f"tensor{_KEY_SLOT}": counts[1]}
        scores = problem.scores._replace(
            variant=_within_sequences(problem.scores.variant, problem.ragged.aligns_ends),
            shape=(batch, heads, self.queries.longest, self.keys.longest),
        )
        layouts = (Layout.packed(self.dtype, x.shape) for x in (query, key, value))
        self.problem = Problem._make([scores, *layouts, *problem[4:]])._replace(ragged=None)

    def with_tile_map(self, device: torch.device) -> Tensors:
        return self.tensors | make_tile_map(self.problem.scores, self.tensors, device)

    def results(self, problem: Problem, out: Tensor, row_max: Tensor, log_sum: Tensor) -> Tensors:
        return {
            "out": self.queries.unpad(out, problem.out),
            "row_max": self.queries.unpad(row_max[..., None], problem.row_statistic),
            "log_sum": self.queries.unpad(log_sum[..., None], problem.row_statistic, -math.inf),
        }

    def poisoned(self, results: Tensors, found: Tensor) -> Tensors:
        """With NaN in the rows of each sequence that has a fault."""
        if found.shape[0] == 0:
            return results
        is_faulty = (found != 0)[:, None, None]
        if self.queries.is_packed:
            is_faulty = (found != 0)[self.queries.spans.owners(results["out"].shape[2])[0]]
        masks = {"out": is_faulty[..., None], "row_max": is_faulty, "log_sum": is_faulty}
        return {name: torch.ops.aten.copy(x, x.masked_fill(masks[name], math.nan)) for name, x in results.items()}


def _within_sequences(variant: Variant, aligns_ends: bool) -> Variant:
    queries, keys = (load(slot, Kind.INT, [BATCH]) for slot in (_QUERY_SLOT, _KEY_SLOT))
    score = substitute(variant.score, {FIRST_QUERY: FIRST_QUERY + keys - queries} if aligns_ends else {})
    return Variant.of(((queries > QUERY) & (keys > KEY)).where(score, HIDDEN))


def forward(problem: Problem, tensors: Tensors, device: torch.device) -> Tensors:
    padded = _Padded(problem, tensors, _is_worth_tightening(problem, device))
    results = padded.results(problem, **attention.forward(padded.problem, padded.with_tile_map(device), device))
    if table_values.are_checked(device):
        return results
    faults.report(found := faults_in(problem, tensors))
    return padded.poisoned(results, found)


def faults_in(problem: Problem, tensors: Tensors) -> Tensor:
    rules = table_values.attention_rules(problem, tensors)
    return table_values.faults_of(rules, problem.scores.shape[0], tensors["query"].device)


def _is_worth_tightening(problem: Problem, device: torch.device) -> bool:
    """Reading the longest lengths stalls a GPU's host. But where the hints are right, padding would cost far more."""
    if device.type != "cuda":
        return device.type != "meta"
    is_hinted = any(map(operator.lt, problem.expected_lengths, problem.scores.shape[-2:]))
    return is_hinted and not torch.cuda.is_current_stream_capturing()


def whole_forward(problem: Problem, tensors: Tensors) -> tuple[Tensor, ...]:
    """As `whole.forward`."""
    padded = _Padded(problem, tensors, tighten=False)
    results = padded.results(problem, *whole.forward(padded.problem, padded.tensors))
    return tuple(padded.poisoned(results, faults_in(problem, tensors)).values())


def differentiable_forward(problem: Problem, tensors: Tensors) -> tuple[Tensor, Tensor]:
    """As `differentiable.forward`. Unless traced, it reads the longest length, which stalls a GPU's host."""
    padded = _Padded(problem, tensors, tighten=torch._guards.detect_fake_mode() is None)
    out, log_sum = differentiable.forward(padded.problem, padded.tensors)
    gather = padded.queries.gather
    return gather(out, problem.out.shape).to(problem.out.dtype), gather(log_sum[..., None], problem.row_statistic.shape)


def signed_weights(problem: Problem, tensors: Tensors) -> Tensor:
    """The softmax of the padded scores, without a sink, and negated where dropout drops.

    It is as large as the expected lengths. Unless traced, it reads the longest ones, which stalls a GPU's host.
    """
    padded = _Padded(problem, tensors, tighten=torch._guards.detect_fake_mode() is None)
    everything = whole.everything(padded.problem)
    scores = whole.scores_of(padded.problem, padded.tensors, everything)
    weights = scores.softmax(-1).masked_fill((scores == -math.inf).all(-1, keepdim=True), 0)
    if problem.dropout_p:
        weights = torch.where(dropped(padded.problem, tensors["seed"], everything), -weights, weights)
    (queries, keys), (expected_queries, expected_keys) = weights.shape[-2:], problem.expected_lengths
    return F.pad(weights[0], (0, expected_keys - keys, 0, expected_queries - queries))


def backward(task: BackwardProblem, tensors: Tensors, device: torch.device) -> Tensors:
    problem, padded = task.forward, _Padded(task.forward, tensors, _is_worth_tightening(task.forward, device))
    given = padded.with_tile_map(device)
    given |= {name: padded.queries.pad(tensors[name], padded.dtype, {}) for name in ("out", "grad_out")}
    for name in {"row_max", "log_sum", "grad_lse"} & tensors.keys():
        given[name] = padded.queries.pad(tensors[name][..., None], padded.dtype, {})[..., 0]
    results = attention.backward(task._replace(forward=padded.problem), given, device)
    for name, side in (("query", padded.queries), ("key", padded.keys), ("value", padded.keys)):
        layout = Layout.packed(problem.dtype, getattr(problem, name).shape, problem.heads_inner)
        results[f"grad_{name}"] = side.unpad(results[f"grad_{name}"], layout)
    return results | {"delta": padded.queries.unpad(results["delta"][..., None], problem.row_statistic)}
