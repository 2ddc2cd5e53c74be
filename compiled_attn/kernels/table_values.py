"""The rules for the lengths and page numbers themselves, in torch's ops. GPU kernels apply them too; see faults.py.

A sequence without queries, or without keys, is padding, and nothing else about it matters.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from compiled_attn import settings
from compiled_attn.kernels.reference.spans import Spans, first_seen_keys, spans_of
from compiled_attn.problem.layout import Tensors
from compiled_attn.problem.records import AppendProblem, Problem, capacity
from compiled_attn.runtime.faults import REPORTED_LENGTH, RULES, Fault


class Rule(NamedTuple):
    """Where it `matters`, each value is between 0 and `most`. The tensors broadcast, and have a row per sequence."""

    fault: Fault
    name: str
    values: Tensor
    most: Tensor | float
    meaning: str  # of `most`
    matters: Tensor | bool = True
    misleads_all: bool = False  # if broken, no sequence's rows can be found

    def is_broken(self) -> Tensor:
        return ~((self.values >= 0) & (self.values <= self.most)) & self.matters


def are_checked(device: torch.device) -> bool:
    """Whether a call raises at once. On a GPU, that waits for it."""
    if device.type != "cuda":
        return device.type != "meta"
    return settings.is_checking() and not torch.cuda.is_current_stream_capturing()


def check(rules: Iterable[Rule]) -> None:
    for rule in rules:
        if len(wrong := rule.is_broken().nonzero()):
            values, most = torch.broadcast_tensors(rule.values, torch.as_tensor(rule.most, device=wrong.device))
            at = tuple(wrong[0].tolist())
            limits = f"between 0 and {most[at]:.10g}" if most[at] else "0"
            raise ValueError(f"{rule.name} must be {limits} ({rule.meaning}), got {values[at]:.10g} at {list(at)}")


def assert_in_graph(rules: Iterable[Rule]) -> None:
    """For a runtime that has only torch's ops. A GPU then fails as it does for an index of torch's own."""
    for rule in rules:
        broken, message = rule.is_broken().sum(), RULES[rule.fault]
        if broken.is_cpu:  # there the other assertion may throw inside a parallel loop, which ends the process
            torch.ops.aten._assert_scalar(broken.item() == 0, message)
        else:
            torch._assert_async(broken == 0, message)


def faults_of(rules: Iterable[Rule], batch: int, device: torch.device) -> Tensor:
    """For each sequence, the first `Fault` or 0. The host reads no value."""
    faults = torch.zeros(batch, dtype=torch.int32, device=device)
    is_misled = torch.zeros((), dtype=torch.bool, device=device)
    for rule in rules:
        is_broken = broken.any(-1) if (broken := rule.is_broken()).ndim > 1 else broken
        faults = torch.where((faults == 0) & is_broken, rule.fault.value, faults)
        if rule.misleads_all:
            is_misled = is_misled | is_broken.any()
    return torch.where((faults == 0) & is_misled, Fault.REPORTED.value, faults)


def attention_rules(problem: Problem, tensors: Tensors) -> Iterator[Rule]:
    queries, keys = spans_of(problem, tensors)
    has_queries, (max_queries, max_keys) = queries.lengths > 0, problem.scores.shape[-2:]
    yield from _packing_rules(tensors, "cu_seqlens_q", problem.query.shape[-2], "seqused_q")
    yield from _packing_rules(tensors, "cu_seqlens_k", problem.key.shape[-2], "seqused_k", has_queries)
    if "cache_seqlens" in tensors:
        is_reported = tensors["cache_seqlens"] == REPORTED_LENGTH
        yield Rule(Fault.REPORTED, "the faults of the append", is_reported.int(), 0, "none", has_queries)
    if "cu_seqlens_k" not in tensors:
        yield from _length_rules(tensors, tensors["key"], torch.zeros_like(keys.lengths), has_queries)
    meaning = "the size of attn_mask or bias"
    yield Rule(Fault.MASK_SIZE, "the queries' lengths", queries.lengths, max_queries, meaning)
    yield Rule(Fault.MASK_SIZE, "the keys' lengths", keys.lengths, max_keys, meaning, has_queries)
    unseen = first_seen_keys(problem, queries, keys)
    yield from _cache_rules(tensors, tensors["key"], Spans(keys.starts + unseen, (keys.lengths - unseen) * has_queries))
    if "scheduler_metadata" in tensors:
        steps, meaning = tensors["scheduler_metadata"].diff(), "it must come from get_scheduler_metadata"
        yield Rule(Fault.SCHEDULE, "the steps of scheduler_metadata", steps, 2**31 - 1, meaning, misleads_all=True)


def append_rules(task: AppendProblem, tensors: Tensors) -> Iterator[Rule]:
    query_rows, added = tensors["query"].shape[-2], new_keys(task.batch, tensors)
    yield from _packing_rules(tensors, "cu_seqlens_q", query_rows)
    yield from _packing_rules(tensors, "cu_seqlens_k_new", tensors["key"].shape[-2])
    yield from _length_rules(tensors, tensors["key_cache"], added, added > 0)
    yield from _cache_rules(tensors, tensors["key_cache"], Spans(tensors["cache_seqlens"], added))
    if "rotary_cos" in tensors:
        name = "rotary_seqlens" if "rotary_seqlens" in tensors else "cache_seqlens"
        queries = Spans.of(tensors, task.batch, query_rows, "cu_seqlens_q").lengths
        used = torch.maximum(added, queries if task.rotary_per_query else queries.clamp(max=1))
        most, meaning = tensors["rotary_cos"].shape[0] - used, "the rows of rotary_cos, less the new tokens"
        yield Rule(Fault.ROTARY, name, tensors[name], most, meaning, used > 0)


def new_keys(batch: int, tensors: Tensors) -> Tensor:
    return Spans.of(tensors, batch, tensors["key"].shape[-2], "cu_seqlens_k_new").lengths


def _packing_rules(
    tensors: Tensors, name: str, rows: int, used: str = "", use_matters: Tensor | bool = True
) -> Iterator[Rule]:
    if name not in tensors:
        return
    fault, starts, ends = Fault[name.upper()], tensors[name][:-1].long(), tensors[name][1:].long()
    yield Rule(fault, name, torch.stack([starts, ends], -1), rows, "the packed rows")
    falls = (starts - ends).clamp(min=0)
    yield Rule(fault, f"the falls of {name}", falls, 0, "it must never fall", misleads_all=True)
    if used in tensors:
        meaning = f"the sequence's rows in {name}"
        yield Rule(Fault[used.upper()], used, tensors[used], ends - starts, meaning, use_matters)


def _length_rules(tensors: Tensors, cache: Tensor, added: Tensor, matters: Tensor) -> Iterator[Rule]:
    """For sequences that are about to get `added` more keys."""
    most = capacity(tensors, cache) - added
    lengths = tensors.get("cache_seqlens", most)
    yield Rule(Fault.CACHE_SEQLENS, "cache_seqlens", lengths, most, "the cache's length, less the new keys", matters)
    if "cache_leftpad" in tensors:
        matters = matters & (lengths + added > 0)
        yield Rule(Fault.CACHE_LEFTPAD, "cache_leftpad", tensors["cache_leftpad"], lengths, "cache_seqlens", matters)


def _cache_rules(tensors: Tensors, cache: Tensor, slots: Spans) -> Iterator[Rule]:
    """For what reading or writing these slots needs."""
    pages, is_used = tensors.get("page_table"), slots.lengths > 0
    if (rows := tensors.get("cache_batch_idx")) is not None:
        last = (cache if pages is None else pages).shape[0] - 1
        yield Rule(Fault.CACHE_BATCH_IDX, "cache_batch_idx", rows, last, "the last row", is_used)
        pages = None if pages is None else pages[rows.clamp(0, last)]
    if pages is not None:
        firsts = torch.arange(pages.shape[-1], device=cache.device) * cache.shape[-2] - slots.starts[:, None]
        is_needed = is_used[:, None] & (firsts < slots.lengths[:, None]) & (firsts + cache.shape[-2] > 0)
        yield Rule(Fault.PAGE_TABLE, "page_table", pages, cache.shape[0] - 1, "the last page", is_needed)
    for name in ("q_descale", "k_descale", "v_descale"):
        if name in tensors:
            most = torch.finfo(torch.float32).max
            yield Rule(Fault.DESCALE, name, tensors[name], most, "the largest float", is_used[:, None])
