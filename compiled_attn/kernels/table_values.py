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
from compiled_attn.problem.call import (
    Append,
    Cache,
    Call,
    Packed,
    Sequences,
)
from compiled_attn.problem.records import Problem
from compiled_attn.runtime.faults import REPORTED_LENGTH, RULES, Fault
from compiled_attn.torch_internals import eager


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
            eager.assert_scalar(broken.item() == 0, message)
        else:
            eager.assert_async(broken == 0, message)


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


def attention_rules(problem: Problem, call: Call[Tensor]) -> Iterator[Rule]:
    sequences, (queries, keys) = call.sequences, spans_of(call)
    assert sequences is not None
    has_queries, (max_queries, max_keys), cache = queries.lengths > 0, problem.scores.shape[-2:], sequences.cache
    yield from _packing_rules(sequences.queries, "q", call.query.shape[-2])
    yield from _packing_rules(sequences.packed_keys, "k", call.key.shape[-2], has_queries)
    if cache.lengths is not None:
        is_reported = cache.lengths == REPORTED_LENGTH
        yield Rule(Fault.REPORTED, "the faults of the append", is_reported.int(), 0, "none", has_queries)
    if sequences.packed_keys is None:
        yield from _length_rules(cache, call.key, torch.zeros_like(keys.lengths), has_queries)
    meaning = "the size of attn_mask or bias"
    yield Rule(Fault.MASK_SIZE, "the queries' lengths", queries.lengths, max_queries, meaning)
    yield Rule(Fault.MASK_SIZE, "the keys' lengths", keys.lengths, max_keys, meaning, has_queries)
    unseen = first_seen_keys(problem, queries, keys)
    yield from _cache_rules(sequences, call.key, Spans(keys.starts + unseen, (keys.lengths - unseen) * has_queries))
    if cache.schedule is not None:
        steps, meaning = cache.schedule.diff(), "it must come from get_scheduler_metadata"
        yield Rule(Fault.SCHEDULE, "the steps of scheduler_metadata", steps, 2**31 - 1, meaning, misleads_all=True)


def append_rules(append: Append[Tensor]) -> Iterator[Rule]:
    sequences, query_rows, added = append.sequences, append.query.shape[-2], new_keys(append)
    is_padding = _is_marked_as_padding(sequences.cache, append.lengths, added)
    added = added.masked_fill(is_padding, 0)
    yield from _packing_rules(sequences.queries, "q", query_rows)
    yield from _packing_rules(append.new_keys, "k_new", append.key.shape[-2])
    yield from _length_rules(sequences.cache, append.key_cache, added, added > 0)
    yield from _cache_rules(sequences, append.key_cache, Spans(append.lengths, added))
    if rotary := append.rotary:
        name = "cache_seqlens" if rotary.offsets is None else "rotary_seqlens"
        queries = Spans.of(sequences.queries, added.shape[0], query_rows, added.device).lengths
        used = torch.maximum(added, queries if rotary.per_query else queries.clamp(max=1))
        most, meaning = rotary.cos.shape[0] - used, "the rows of rotary_cos, less the new tokens"
        yield Rule(Fault.ROTARY, name, append.rotary_offsets, most, meaning, (used > 0) & ~is_padding)


def _is_marked_as_padding(cache: Cache[Tensor], lengths: Tensor, added: Tensor) -> Tensor:
    """transformers pads a batch with sequences that have no page, and are still empty after their new tokens."""
    if cache.pages is None or cache.rows is not None:
        return torch.zeros_like(added, dtype=torch.bool)
    return (added > 0) & (lengths == -added) & (cache.pages[:, :1] == -1).any(1)


def new_keys(append: Append[Tensor]) -> Tensor:
    return Spans.of(append.new_keys, append.lengths.shape[0], append.key.shape[-2], append.key.device).lengths


def _packing_rules(
    packed: Packed[Tensor] | None, side: str, rows: int, use_matters: Tensor | bool = True
) -> Iterator[Rule]:
    """`side` ends the arguments' names."""
    if packed is None:
        return
    name, used = f"cu_seqlens_{side}", f"seqused_{side}"
    fault, starts, ends = Fault[name.upper()], packed.starts[:-1].long(), packed.starts[1:].long()
    yield Rule(fault, f"each sequence's start in {name}", starts, rows, "the packed rows")
    yield Rule(fault, f"each sequence's end in {name}", ends, rows, "the packed rows")
    lengths, meaning = (ends - starts).clamp(max=rows), "it holds 0, and then the running sum of the lengths"
    yield Rule(fault, f"each sequence's length in {name}", lengths, rows, meaning, misleads_all=True)
    if packed.used is not None:
        yield Rule(Fault[used.upper()], used, packed.used, ends - starts, f"the sequence's rows in {name}", use_matters)


def _length_rules(cache: Cache[Tensor], key: Tensor, added: Tensor, matters: Tensor) -> Iterator[Rule]:
    """For sequences that are about to get `added` more keys."""
    most = cache.capacity(key) - added
    lengths = most if cache.lengths is None else cache.lengths
    yield Rule(Fault.CACHE_SEQLENS, "cache_seqlens", lengths, most, "the cache's length, less the new keys", matters)
    if cache.left_padding is not None:
        matters = matters & (lengths + added > 0)
        yield Rule(Fault.CACHE_LEFTPAD, "cache_leftpad", cache.left_padding, lengths, "cache_seqlens", matters)


def _cache_rules(sequences: Sequences[Tensor], cache: Tensor, slots: Spans) -> Iterator[Rule]:
    """For what reading or writing these slots needs."""
    pages, is_used = sequences.cache.pages, slots.lengths > 0
    if (rows := sequences.cache.rows) is not None:
        last = (cache if pages is None else pages).shape[0] - 1
        yield Rule(Fault.CACHE_BATCH_IDX, "cache_batch_idx", rows, last, "the last row", is_used)
        pages = None if pages is None else pages[rows.clamp(0, last)]
    if pages is not None:
        firsts = torch.arange(pages.shape[-1], device=cache.device) * cache.shape[-2] - slots.starts[:, None]
        is_needed = is_used[:, None] & (firsts < slots.lengths[:, None]) & (firsts + cache.shape[-2] > 0)
        yield Rule(Fault.PAGE_TABLE, "page_table", pages, cache.shape[0] - 1, "the last page", is_needed)
    for name, descale in zip(("q_descale", "k_descale", "v_descale"), sequences.descales, strict=True):
        if descale is not None:
            most = torch.finfo(torch.float32).max
            yield Rule(Fault.DESCALE, name, descale, most, "the largest float", is_used[:, None])
