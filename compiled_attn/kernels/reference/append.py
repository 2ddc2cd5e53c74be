"""Appending to a cache, in ops that also trace with dynamic sizes."""

from __future__ import annotations

import torch
from torch import Tensor

from compiled_attn.kernels import table_values
from compiled_attn.kernels.reference.spans import Spans, cache_places
from compiled_attn.problem.layout import Tensors
from compiled_attn.problem.records import AppendProblem, statistic_dtype
from compiled_attn.runtime import faults


def append(task: AppendProblem, tensors: Tensors, device: torch.device) -> Tensors:
    """A sequence with a fault gets no token."""
    query, lengths = tensors["query"], tensors["cache_seqlens"]
    rotated = task.results["rotated"].empty(device)
    if task.batch == 0:
        return {"rotated": rotated.zero_(), "lengths": lengths.to(torch.int32, copy=True)}
    if "rotary_cos" in tensors:
        _, sequence, place, _ = _tokens(task, tensors, query, "cu_seqlens_q")
        turned = _rotate(task, tensors, _by_token(query), sequence, place * task.rotary_per_query)
        rotated.copy_(_rounded(turned, query.dtype).unflatten(0, (query.shape[0], query.shape[2])).transpose(1, 2))

    found = table_values.faults_of(table_values.append_rules(task, tensors), task.batch, device)
    if torch._guards.detect_fake_mode() is None:
        faults.report(found)
    spans, sequence, place, is_used = _tokens(task, tensors, tensors["key"], "cu_seqlens_k_new")
    if 0 not in (*tensors["key"].shape, *tensors["key_cache"].shape, *tensors.get("page_table", query).shape):
        first, row, is_valid = cache_places(tensors, tensors["key_cache"], sequence, lengths[sequence] + place)
        is_valid = is_valid & is_used & (found == 0)[sequence]
        # A token that has no slot repeats one that has, so that the write's size does not depend on any value.
        source = torch.where(is_valid, torch.arange(is_valid.shape[0], device=device), is_valid.int().argmax())
        for name in ("key", "value"):
            cache, new = tensors[f"{name}_cache"], _by_token(tensors[name])
            if name == "key" and "rotary_cos" in tensors:
                new = _rotate(task, tensors, new, sequence, place)
            if tensors[name].dtype != cache.dtype and (descale := tensors.get(f"{name[0]}_descale")) is not None:
                new = new / descale[sequence][..., None]
            index = first[source], slice(None), row[source]
            cache[index] = _rounded(torch.where(is_valid.any(), new[source], cache[index].to(new.dtype)), cache.dtype)
    new_lengths = torch.where(found == 0, lengths + spans.lengths, faults.REPORTED_LENGTH)
    return {"rotated": rotated, "lengths": new_lengths.to(torch.int32)}


def _tokens(task: AppendProblem, tensors: Tensors, rows: Tensor, starts: str) -> tuple[Spans, Tensor, Tensor, Tensor]:
    """The spans, and what `Spans.owners` gives. A batch counts as packed."""
    spans = Spans.of(tensors, task.batch, rows.shape[2], starts)
    if starts not in tensors:
        spans = spans._replace(starts=torch.arange(task.batch, device=rows.device) * rows.shape[2])
    return spans, *spans.owners(rows.shape[0] * rows.shape[2])


def _by_token(rows: Tensor) -> Tensor:
    return rows.transpose(1, 2).flatten(0, 1).to(statistic_dtype(rows.dtype))


def _rotate(task: AppendProblem, tensors: Tensors, rows: Tensor, sequence: Tensor, place: Tensor) -> Tensor:
    count, pairs = tensors["rotary_cos"].shape
    position = (tensors.get("rotary_seqlens", tensors["cache_seqlens"])[sequence] + place).clamp(0, count - 1)
    cos, sin = (tensors[name][position][:, None].to(rows.dtype) for name in ("rotary_cos", "rotary_sin"))
    shape, axis = ((pairs, 2), -1) if task.rotary_interleaved else ((2, pairs), -2)
    x, y = rows[..., : 2 * pairs].unflatten(-1, shape).unbind(axis)
    return torch.cat(
        [torch.stack([x * cos - y * sin, x * sin + y * cos], axis).flatten(-2), rows[..., 2 * pairs :]], -1
    )


def _rounded(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Eight bits saturate."""
    if dtype == torch.int8:
        return rows.round().clamp(-128, 127).to(dtype)
    return (rows.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max) if dtype.itemsize == 1 else rows).to(dtype)
