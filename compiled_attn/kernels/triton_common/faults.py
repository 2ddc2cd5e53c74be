"""Finds the wrong entries of a call's tables, as table_values.py does. Each function gives a `Fault`, or 0."""

import triton
import triton.language as tl

from compiled_attn.kernels.arguments import Addressing, Side, Sizes, Table
from compiled_attn.kernels.triton_common.sequences import cache_row, clamp, entry, is_outside, span
from compiled_attn.runtime import faults
from compiled_attn.runtime.faults import Fault

# Triton reads no enum.
CU_SEQLENS_Q_FAULT = tl.constexpr(Fault.CU_SEQLENS_Q.value)
CU_SEQLENS_K_FAULT = tl.constexpr(Fault.CU_SEQLENS_K.value)
CU_SEQLENS_K_NEW_FAULT = tl.constexpr(Fault.CU_SEQLENS_K_NEW.value)
SEQUSED_Q_FAULT = tl.constexpr(Fault.SEQUSED_Q.value)
SEQUSED_K_FAULT = tl.constexpr(Fault.SEQUSED_K.value)
CACHE_SEQLENS_FAULT = tl.constexpr(Fault.CACHE_SEQLENS.value)
CACHE_LEFTPAD_FAULT = tl.constexpr(Fault.CACHE_LEFTPAD.value)
CACHE_BATCH_IDX_FAULT = tl.constexpr(Fault.CACHE_BATCH_IDX.value)
PAGE_TABLE_FAULT = tl.constexpr(Fault.PAGE_TABLE.value)
ROTARY_FAULT = tl.constexpr(Fault.ROTARY.value)
MASK_SIZE_FAULT = tl.constexpr(Fault.MASK_SIZE.value)
DESCALE_FAULT = tl.constexpr(Fault.DESCALE.value)
SCHEDULE_FAULT = tl.constexpr(Fault.SCHEDULE.value)
INDEX_FAULT = tl.constexpr(Fault.INDEX.value)
REPORTED_FAULT = tl.constexpr(Fault.REPORTED.value)

FAULT_BITS, REPORTED_LENGTH = tl.constexpr(faults.FAULT_BITS), tl.constexpr(faults.REPORTED_LENGTH)
INF = tl.constexpr(float("inf"))
# Entries of a table that are read at once.
CHUNK = tl.constexpr(1024)


@triton.jit
def report(word: tl.tensor, fault: tl.tensor, sequence: tl.tensor) -> None:
    if word is not None:
        tl.store(word, fault | sequence << FAULT_BITS, (fault != 0) & (fault != REPORTED_FAULT))


@triton.jit
def first_of(fault: tl.tensor, is_wrong: tl.tensor, other: tl.tensor) -> tl.tensor:
    """`fault`, or without one `other`, if that `is_wrong`."""
    return tl.where((fault == 0) & is_wrong, other, fault)


@triton.jit
def falls(starts: tl.tensor, sequences: tl.tensor) -> tl.tensor:
    """Whether a running sum falls anywhere. Bisection then goes astray for any sequence."""
    found = tl.zeros([CHUNK], tl.int32)
    if starts is not None:
        for first in range(0, sequences, CHUNK):
            batch = tl.minimum(first + tl.arange(0, CHUNK), sequences - 1)
            found |= (tl.load(starts + batch + 1) < tl.load(starts + batch)).to(tl.int32)
    return tl.max(found) > 0


@triton.jit
def falls_at(side: Side, batch: tl.tensor) -> tl.tensor:
    return batch < 0 if side.starts is None else tl.load(side.starts + batch + 1) < tl.load(side.starts + batch)


@triton.jit
def starts_fault(side: Side, batch: tl.tensor, FAULT: tl.constexpr) -> tl.tensor:
    fault = tl.zeros_like(batch)
    if side.starts is not None:
        start, end = tl.load(side.starts + batch), tl.load(side.starts + batch + 1)
        fault = tl.where((start < 0) | (end < start) | (end > side.rows), FAULT, 0)
    return fault


@triton.jit
def length_fault(side: Side, batch: tl.tensor, added: tl.tensor, FAULT: tl.constexpr) -> tl.tensor:
    """For a sequence that is about to get `added` more rows."""
    fault, length = tl.zeros_like(batch), side.rows
    if side.starts is not None:
        length = tl.load(side.starts + batch + 1) - tl.load(side.starts + batch)
    if side.lengths is not None:
        room, length = length - added, tl.load(side.lengths + batch)
        fault = tl.where((length < 0) | (length > room), tl.where(length == REPORTED_LENGTH, REPORTED_FAULT, FAULT), 0)
    if side.skips is not None:
        skip = tl.load(side.skips + batch)
        fault = first_of(fault, (length + added > 0) & ((skip < 0) | (skip > length)), CACHE_LEFTPAD_FAULT)
    return fault


@triton.jit
def spans_fault(addressing: Addressing, sizes: Sizes, batch: tl.tensor) -> tl.tensor:
    """In the starts and lengths. The keys' lengths do not matter to a sequence without queries."""
    query, key = addressing.query, addressing.key
    queries, keys = span(query, batch, query.rows)[1], span(key, batch, key.rows)[1]
    fault = starts_fault(query, batch, CU_SEQLENS_Q_FAULT)
    fault = first_of(fault, True, starts_fault(key, batch, CU_SEQLENS_K_FAULT))
    fault = first_of(fault, True, length_fault(query, batch, 0, SEQUSED_Q_FAULT))
    LENGTHS: tl.constexpr = CACHE_SEQLENS_FAULT if key.starts is None else SEQUSED_K_FAULT
    fault = first_of(fault, queries > 0, length_fault(key, batch, 0, LENGTHS))
    is_too_long = (queries > sizes.queries) | ((queries > 0) & (keys > sizes.keys))
    return first_of(fault, is_too_long, MASK_SIZE_FAULT)


@triton.jit
def cache_fault(
    addressing: Addressing,
    sizes: Sizes,
    batch: tl.tensor,
    first_slot: tl.tensor,
    end_slot: tl.tensor,
    PAGES_AT_ONCE: tl.constexpr = CHUNK,
) -> tl.tensor:
    """In what reading or writing these slots needs: the cache's row, their pages, and the descales."""
    row = cache_row(addressing, batch)
    fault = tl.zeros_like(batch)
    if addressing.key_rows is not None:
        fault = tl.where(is_outside(row, addressing.cache_rows), CACHE_BATCH_IDX_FAULT, 0)
    if addressing.pages.data is not None:
        row, wrong = clamp(row, 0, addressing.cache_rows - 1), tl.zeros([PAGES_AT_ONCE], tl.int32)
        end = tl.where(first_slot < end_slot, tl.cdiv(end_slot, addressing.page_size), 0)
        for first in range(first_slot // addressing.page_size, end, PAGES_AT_ONCE):
            pages = entry(addressing.pages, row, tl.minimum(first + tl.arange(0, PAGES_AT_ONCE), end - 1))
            wrong |= is_outside(pages, addressing.page_count).to(tl.int32)
        fault = first_of(fault, tl.max(wrong) > 0, PAGE_TABLE_FAULT)
    heads = sizes.heads // sizes.group_size
    fault = _descale_fault(fault, addressing.query_descale, batch, heads)
    fault = _descale_fault(fault, addressing.key_descale, batch, heads)
    fault = _descale_fault(fault, addressing.value_descale, batch, heads)
    return tl.where(first_slot < end_slot, fault, 0)


@triton.jit
def _descale_fault(fault: tl.tensor, descales: Table, batch: tl.tensor, heads: tl.tensor) -> tl.tensor:
    if descales.data is not None:
        for first in range(0, heads, 128):
            values = entry(descales, batch, tl.minimum(first + tl.arange(0, 128), heads - 1))
            fault = first_of(fault, tl.min(((values >= 0) & (values < INF)).to(tl.int32)) == 0, DESCALE_FAULT)
    return fault
