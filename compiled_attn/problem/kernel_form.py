"""Brings a record's tensors into the form that kernels read, copying only those that lack it. A cache never is."""

from __future__ import annotations

import operator
from typing import Any

import torch

from compiled_attn.problem.call import Append, Call, Saved, Sequences, map_tensors
from compiled_attn.problem.layout import MAX_ROW_STRIDE, Layout
from compiled_attn.problem.records import statistic_dtype
from compiled_attn.problem.tangents import Tangents


def contiguous_as(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A copy. An integer that does not fit stays wrong, where a cast could wrap it into range."""
    if tensor.dtype == torch.int64 and dtype == torch.int32:
        tensor = tensor.clamp(-1, 2**31 - 1)
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)


class KernelForm:
    """For records of tensors. For records of layouts, `copies` lists what a launcher must copy, as (from, to)."""

    def __init__(self) -> None:
        self.copies: list[tuple[Layout, Layout]] = []

    def call(self, call: Call[Any]) -> Call[Any]:
        sequences = call.sequences
        of_keys = self.rows if sequences is None or sequences.packed_keys else with_known_width
        return call._replace(
            query=self.rows(call.query),
            key=of_keys(call.key),
            value=of_keys(call.value),
            sinks=self.contiguous(call.sinks, statistic_dtype(call.query.dtype)),
            tile_map=self.contiguous(call.tile_map),
            sequences=sequences and self.sequences(sequences),
        )

    def saved(self, saved: Saved[Any], value: Layout) -> Saved[Any]:
        grad_out = self.rows(saved.grad_out)
        if value.suits_tma and not grad_out.suits_tma:  # far cheaper than a slower kernel
            grad_out = self._copy(grad_out, grad_out.dtype)
        grad_lse, row_max, log_sum = map(self.contiguous, (saved.grad_lse, saved.row_max, saved.log_sum))
        return Saved(grad_out, grad_lse, self.rows(saved.out), row_max, log_sum, operator.index(saved.grad_slots))

    def tangents(self, given: Tangents[Any]) -> Tangents[Any]:
        out, query, key, value = map_tensors(self.rows, (given.out, given.query, given.key, given.value))
        row_max, log_sum, sinks = (self.contiguous(x, given.row_max.dtype) for x in (*given[1:3], given.sinks))
        return Tangents(out, row_max, log_sum, query, key, value, sinks, given.tensors)

    def append(self, append: Append[Any]) -> Append[Any]:
        if rotary := append.rotary:
            cos, sin = map(with_known_width, (rotary.cos, rotary.sin))
            rotary = rotary._replace(cos=cos, sin=sin, offsets=map_tensors(self._table, rotary.offsets))
        return Append(
            with_known_width(append.key_cache),
            with_known_width(append.value_cache),
            self.rows(append.query),
            self.rows(append.key),
            self.rows(append.value),
            self.sequences(append.sequences),
            map_tensors(self._table, append.new_keys),
            rotary,
        )

    def sequences(self, sequences: Sequences[Any]) -> Sequences[Any]:
        queries, keys = map_tensors(self._table, (sequences.queries, sequences.keys))
        return sequences._replace(queries=queries, keys=keys, qv=map_tensors(self.rows, sequences.qv))

    def rows(self, tensor: Any) -> Any:
        """With adjacent columns, and rows that are not very far apart."""
        tensor = with_known_width(tensor)
        is_plain = tensor.ndim < 2 or (tensor.stride()[-1] == 1 and tensor.stride()[-2] < MAX_ROW_STRIDE)
        return tensor if is_plain else self._copy(tensor, tensor.dtype)

    def contiguous(self, tensor: Any, dtype: torch.dtype | None = None) -> Any:
        if tensor is None or (dtype in (None, tensor.dtype) and tensor.is_contiguous()):
            return tensor
        return self._copy(tensor, dtype or tensor.dtype)

    def _table(self, table: Any) -> Any:
        if table.dtype == torch.int64:
            return self._copy(table, torch.int32)
        return self.contiguous(table) if table.ndim == 1 else table

    def _copy(self, tensor: Any, dtype: torch.dtype) -> Any:
        if not isinstance(tensor, Layout):
            return contiguous_as(tensor, dtype)
        copy = Layout.packed(dtype, tensor.shape)._replace(device=tensor.device, variable=f"copy{len(self.copies)}")
        self.copies.append((tensor, copy))
        return copy


def with_known_width(tensor: Any) -> Any:
    """Kernels are compiled for their head dims, so a launcher cannot read those at run time."""
    if not isinstance(tensor, Layout) or not tensor.ndim:
        return tensor
    return tensor._replace(shape=(*tensor.shape[:-1], operator.index(tensor.shape[-1])))
