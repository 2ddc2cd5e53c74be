"""Writes new keys and values into a cache, and rotates them and the queries. A token with a fault is not written."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from compiled_attn.kernels import arguments
from compiled_attn.kernels.arguments import Addressing, Matrix, Side, Sizes, Strided, Table, matrix
from compiled_attn.kernels.triton_common.faults import (
    CACHE_SEQLENS_FAULT,
    CHUNK,
    CU_SEQLENS_K_NEW_FAULT,
    CU_SEQLENS_Q_FAULT,
    REPORTED_LENGTH,
    ROTARY_FAULT,
    cache_fault,
    falls,
    first_of,
    length_fault,
    report,
    starts_fault,
)
from compiled_attn.kernels.triton_common.kernel import TritonKernel
from compiled_attn.kernels.triton_common.sequences import cache_row, clamp, entry, find_slot, is_outside, span
from compiled_attn.kernels.triton_common.spec import Spec
from compiled_attn.kernels.triton_common.tiles import Head, cached_address, padded_width, row_address
from compiled_attn.problem.call import Append
from compiled_attn.problem.device import Device
from compiled_attn.problem.layout import Layout
from compiled_attn.problem.records import append_results
from compiled_attn.runtime.launch import Constant, Pointer, Program


class Rotary(NamedTuple):
    cos: Any
    sin: Any
    offsets: Any  # the position of each sequence's first new token
    positions: Any


class Copy(NamedTuple):
    source: Any
    target: Any


def describe_append(append: Append[Layout], device: Device) -> Program:
    program, query, key, cache, rotary = Program(device), append.query, append.key, append.key_cache, append.rotary
    program.results = rotated, lengths = tuple(map(program.allocate, ("rotated", "lengths"), append_results(append)))
    cos, sin = (rotary.cos, rotary.sin) if rotary else (None, None)
    positions, pairs = cos.shape if cos else (0, 0)
    batch, queries, keys = (
        lengths.shape[0],
        query.shape[0] * query.shape[2] if pairs else 0,
        key.shape[0] * key.shape[2],
    )
    spec = Spec(
        heads=8,
        head_dim=cache.shape[-1],
        value_dim=append.value.shape[-1],
        pairs=pairs,
        interleaved=bool(rotary and rotary.interleaved),
        per_query=int(bool(rotary and rotary.per_query)),
    )
    program.launch(
        TritonKernel(triton_cache_append),
        torch.sym_max(torch.sym_max(queries, keys), batch),
        Copy(matrix(query), matrix(rotated)),
        Copy(matrix(key), arguments.strided_cache(cache)),
        Copy(matrix(append.value), arguments.strided_cache(append.value_cache)),
        Pointer(lengths),
        arguments.side(append.new_keys, key.shape[2]),
        Rotary(arguments.table(cos), arguments.table(sin), Pointer(append.rotary_offsets), positions),
        arguments.addressing(append.sequences._replace(aligns_ends=False), query, cache),
        Sizes(1, batch, query.shape[1], queries, keys, group_size=query.shape[1] // cache.shape[1]),
        Constant(spec),
    )
    return program


@triton.jit
def triton_cache_append(
    queries: Copy,
    keys: Copy,
    values: Copy,
    lengths: tl.tensor,
    new: Side,
    rotary: Rotary,
    addressing: Addressing,
    sizes: Sizes,
    spec: tl.constexpr,
) -> None:
    """Program `n` takes the `n`th length, new key and query, as far as there are so many. `sizes` counts those."""
    index = tl.program_id(0)
    if index < sizes.batch:
        added = span(new, index, new.rows)[1]
        fault = _tokens_fault(index, 0, added, new, rotary, addressing, sizes, CHUNK, spec)
        report(addressing.fault_word, fault, index)
        length = tl.load(addressing.key.lengths + index) + added
        is_misled = falls(new.starts, sizes.batch) | falls(addressing.query.starts, sizes.batch)
        tl.store(lengths + index, tl.where((fault != 0) | is_misled, REPORTED_LENGTH, length))
    if index < sizes.keys:
        _append(keys, values, index, new, rotary, addressing, sizes, spec)
    if index < sizes.queries:
        batch, place, row = _token(addressing.query, index, sizes.batch)
        for first in range(0, sizes.heads, spec.heads):
            head = Head(tl.zeros_like(batch), batch, tl.minimum(first + tl.arange(0, spec.heads), sizes.heads - 1))
            tile = _rotated(queries.source, head, row, rotary, place * spec.per_query, spec.head_dim, spec.pairs, spec)
            column = tl.arange(0, tile.shape[1])[None, :]
            _store(row_address(queries.target, head, row)[:, None] + column, tile, column < spec.head_dim)


@triton.jit
def _tokens_fault(
    batch: tl.tensor,
    place: tl.tensor,
    count: tl.tensor,
    new: Side,
    rotary: Rotary,
    addressing: Addressing,
    sizes: Sizes,
    PAGES_AT_ONCE: tl.constexpr,
    spec: tl.constexpr,
) -> tl.tensor:
    """Of a sequence, but for the pages of only `count` of its new tokens, from `place` on."""
    added, queries = span(new, batch, new.rows)[1], span(addressing.query, batch, addressing.query.rows)[1]
    fault = starts_fault(addressing.query, batch, CU_SEQLENS_Q_FAULT)
    fault = first_of(fault, True, starts_fault(new, batch, CU_SEQLENS_K_NEW_FAULT))
    length = tl.load(addressing.key.lengths + batch)
    is_served = batch >= 0
    if addressing.pages.data is not None and addressing.key_rows is None:  # as in `_is_marked_as_padding`
        is_served = (added <= 0) | (length != -added) | (addressing.key.rows == 0)
        if is_served == 0:
            is_served = entry(addressing.pages, batch, tl.zeros_like(batch)) != -1
    fault = first_of(fault, is_served & (added > 0), length_fault(addressing.key, batch, added, CACHE_SEQLENS_FAULT))
    first = clamp(length, 0, addressing.key.rows) + place
    end = tl.minimum(first + count, addressing.key.rows)
    fault = first_of(fault, is_served, cache_fault(addressing, sizes, batch, first, end, PAGES_AT_ONCE))
    if spec.pairs > 0:
        used = tl.maximum(added, queries if spec.per_query else tl.minimum(queries, 1))
        position = tl.load(rotary.offsets + batch)
        is_beyond = is_outside(position, rotary.positions - used + 1)
        fault = first_of(fault, is_served & (used > 0) & is_beyond, ROTARY_FAULT)
    return fault


@triton.jit
def _token(side: Side, index: tl.tensor, sequences: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its sequence, its place there, and its row in the tensor."""
    if side.starts is None:
        token = index // side.rows, index % side.rows, index % side.rows
    else:
        batch, place = find_slot(side, index, sequences, 1, 0)
        token = batch, place, index
    return token


@triton.jit
def _append(
    keys: Copy,
    values: Copy,
    index: tl.tensor,
    new: Side,
    rotary: Rotary,
    addressing: Addressing,
    sizes: Sizes,
    spec: tl.constexpr,
) -> None:
    batch, place, row = _token(new, index, sizes.batch)
    page, slot = cache_row(addressing, batch), tl.load(addressing.key.lengths + batch).to(tl.int64) + place
    is_dropped = is_outside(place, span(new, batch, new.rows)[1]) | (slot < 0)
    is_dropped |= _tokens_fault(batch, tl.maximum(place, 0), 1, new, rotary, addressing, sizes, 1, spec) != 0
    if addressing.pages.data is not None:  # noqa: SIM102 (Triton settles only the outer test while compiling)
        if is_dropped == 0:
            page, slot = entry(addressing.pages, page, slot // addressing.page_size), slot % addressing.page_size
    key_heads = sizes.heads // sizes.group_size
    for first in range(0, tl.where(is_dropped, 0, key_heads), spec.heads):
        head = Head(tl.zeros_like(batch), batch, tl.minimum(first + tl.arange(0, spec.heads), key_heads - 1))
        tile = _rotated(keys.source, head, row, rotary, place, spec.head_dim, spec.pairs, spec)
        _write(keys, tile, head, page, slot, addressing.key_descale, spec.head_dim)
        tile = _rotated(values.source, head, row, rotary, place, spec.value_dim, 0, spec)
        _write(values, tile, head, page, slot, addressing.value_descale, spec.value_dim)


@triton.jit
def _rotated(
    matrix: Matrix,
    head: Head,
    row: tl.tensor,
    rotary: Rotary,
    place: tl.tensor,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    spec: tl.constexpr,
) -> tl.tensor:
    """One token's heads in float32, with their first `PAIRS` pairs of columns turned."""
    start, column = row_address(matrix, head, row)[:, None], tl.arange(0, padded_width(WIDTH))[None, :]
    tile = tl.load(start + column, column < WIDTH, 0.0).to(tl.float32)
    if PAIRS > 0:
        if spec.interleaved:
            pair, is_second, other = column // 2, column % 2 == 1, column ^ 1
        else:
            pair, is_second, other = column % PAIRS, column >= PAIRS, (column + PAIRS) % (2 * PAIRS)
        position = clamp(tl.load(rotary.offsets + head.batch).to(tl.int64) + place, 0, rotary.positions - 1)
        cos = entry(rotary.cos, position, tl.minimum(pair, PAIRS - 1)).to(tl.float32)
        sin = entry(rotary.sin, position, tl.minimum(pair, PAIRS - 1)).to(tl.float32)
        others = tl.load(start + other, column < 2 * PAIRS, 0.0).to(tl.float32)
        tile = tl.where(column < 2 * PAIRS, tile * cos + others * tl.where(is_second, sin, -sin), tile)
    return tile


@triton.jit
def _write(
    copy: Copy, tile: tl.tensor, head: Head, page: tl.tensor, slot: tl.tensor, descales: Table, WIDTH: tl.constexpr
) -> None:
    cache: Strided = copy.target
    if descales.data is not None and copy.source.data.dtype != cache.data.dtype:
        tile = tl.div_rn(tile, entry(descales, head.batch, head.head)[:, None])
    column = tl.arange(0, tile.shape[1])[None, :]
    _store(cached_address(cache, Head(head.outer, page, head.head), slot, column), tile, column < WIDTH)


@triton.jit
def _store(addresses: tl.tensor, tile: tl.tensor, exists: tl.tensor) -> None:
    """Eight bits saturate."""
    if addresses.dtype.element_ty.is_int8():
        tile = tl.clamp(tile, -128.0, 127.0) + 1.5 * 2**23 - 1.5 * 2**23  # which rounds to the nearest
    elif addresses.dtype.element_ty.is_fp8():
        tile = tl.clamp(tile, -448.0, 448.0, propagate_nan=tl.PropagateNan.ALL)
    tl.store(addresses, tile.to(addresses.dtype.element_ty), exists)
