"""Appending to a cache, in ops that also trace with dynamic sizes."""

from __future__ import annotations

import torch
from torch import Tensor

from compiled_attn.kernels import table_values
from compiled_attn.kernels.reference.spans import Spans, cache_places
from compiled_attn.problem.call import Append, Packed, Rotary
from compiled_attn.problem.records import append_results, statistic_dtype
from compiled_attn.runtime import faults
from compiled_attn.torch_internals import eager


def append(given: Append[Tensor]) -> tuple[Tensor, Tensor]:
    """A sequence with a fault gets no token."""
    query, lengths, rotary, tables = given.query, given.lengths, given.rotary, given.sequences.cache
    batch, device = lengths.shape[0], query.device
    rotated = append_results(given)[0].empty(device)
    if batch == 0:
        return rotated.zero_(), lengths.to(torch.int32, copy=True)
    if rotary:
        _, sequence, place, _ = _tokens(query, given.sequences.queries, batch)
        turned = _rotate(_by_token(query), rotary, given.rotary_offsets[sequence] + place * rotary.per_query)
        rotated.copy_(_rounded(turned, query.dtype).unflatten(0, (query.shape[0], query.shape[2])).transpose(1, 2))

    found = table_values.faults_of(table_values.append_rules(given), batch, device)
    if eager.detect_fake_mode() is None:
        faults.report(found)
    spans, sequence, place, is_used = _tokens(given.key, given.new_keys, batch)
    if 0 not in (*given.key.shape, *given.key_cache.shape, *(() if tables.pages is None else tables.pages.shape)):
        first, row, is_valid = cache_places(tables, given.key_cache, sequence, lengths[sequence] + place)
        is_valid = is_valid & is_used & (found == 0)[sequence]
        # A token that has no slot repeats one that has, so that the write's size does not depend on any value.
        source = torch.where(is_valid, torch.arange(is_valid.shape[0], device=device), is_valid.int().argmax())
        keys, descales = _by_token(given.key), given.sequences.descales
        if rotary:
            keys = _rotate(keys, rotary, given.rotary_offsets[sequence] + place)
        for cache, new, dtype, descale in (
            (given.key_cache, keys, given.key.dtype, descales.key),
            (given.value_cache, _by_token(given.value), given.value.dtype, descales.value),
        ):
            if dtype != cache.dtype and descale is not None:
                new = new / descale[sequence][..., None]
            index = first[source], slice(None), row[source]
            cache[index] = _rounded(torch.where(is_valid.any(), new[source], cache[index].to(new.dtype)), cache.dtype)
    return rotated, torch.where(found == 0, lengths + spans.lengths, faults.REPORTED_LENGTH).to(torch.int32)


def _tokens(rows: Tensor, packed: Packed[Tensor] | None, batch: int) -> tuple[Spans, Tensor, Tensor, Tensor]:
    """The spans, and what `Spans.owners` gives. A batch counts as packed."""
    spans = Spans.of(packed, batch, rows.shape[2], rows.device)
    if packed is None:
        spans = spans._replace(starts=torch.arange(batch, device=rows.device) * rows.shape[2])
    return spans, *spans.owners(rows.shape[0] * rows.shape[2])


def _by_token(rows: Tensor) -> Tensor:
    return rows.transpose(1, 2).flatten(0, 1).to(statistic_dtype(rows.dtype))


def _rotate(rows: Tensor, rotary: Rotary[Tensor], positions: Tensor) -> Tensor:
    count, pairs = rotary.cos.shape
    cos, sin = (table[positions.clamp(0, count - 1)][:, None].to(rows.dtype) for table in (rotary.cos, rotary.sin))
    shape, axis = ((pairs, 2), -1) if rotary.interleaved else ((2, pairs), -2)
    x, y = rows[..., : 2 * pairs].unflatten(-1, shape).unbind(axis)
    return torch.cat(
        [torch.stack([x * cos - y * sin, x * sin + y * cos], axis).flatten(-2), rows[..., 2 * pairs :]], -1
    )


def _rounded(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Eight bits saturate."""
    if dtype == torch.int8:
        return rows.round().clamp(-128, 127).to(dtype)
    return (rows.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max) if dtype.itemsize == 1 else rows).to(dtype)
