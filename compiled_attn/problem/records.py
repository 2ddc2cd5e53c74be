"""One call, without its data: everything that choosing and describing a launch depends on."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from compiled_attn.problem.device import Device
from compiled_attn.problem.layout import FP8, Layout, padded_shape
from compiled_attn.variant.band import Band, evaluate_band
from compiled_attn.variant.expression import AXES, SCORE, Expr, is_direct
from compiled_attn.variant.masking import largest_safe_product
from compiled_attn.variant.options import chunk_size_of
from compiled_attn.variant.variant import Variant


class Scores(NamedTuple):
    """The (..., heads, queries, keys) matrix that is never stored, and the variant that shapes it."""

    variant: Variant
    shape: tuple[int, ...]
    tensors: tuple[Layout | None, ...]
    ints: tuple[int, ...]
    floats: tuple[float, ...]
    device: Device

    @property
    def band(self) -> Band:
        return evaluate_band(self.variant.limits, self.ints, *self.shape[-2:])

    @property
    def largest_product(self) -> float:
        """The size of scale·q·k beyond which the tile map hides too much."""
        return (
            largest_safe_product(self.variant.mixed_score, self.floats) if self.variant.hides_near_fills else math.inf
        )

    def view(self, node: Expr) -> Layout | None:
        """What a load reads, with the scores' axes and size 1 where it is broadcast. None for anything else."""
        if node.op != "load" or not is_direct(node) or (layout := self.tensors[node.value]) is None:
            return None
        by_axis = dict(zip(node.args, layout.broadcast_strides, strict=True))
        strides = tuple(by_axis.get(axis, 0) for axis in AXES)
        shape = tuple(size if stride else 1 for size, stride in zip(padded_shape(self.shape), strides, strict=True))
        return layout._replace(shape=shape, strides=strides)


class Ragged(NamedTuple):
    """What a call adds if its sequences are packed, or lie in a cache. The scores' shape then only bounds theirs.

    Packed tensors have a batch of 1, and a paged cache has its pages for a batch.
    """

    tensors: Mapping[str, Layout]  # the op's, by name
    aligns_ends: bool  # each sequence adds its count of keys less that of queries to the variant's first int
    splits: int  # of each sequence's keys; 0 leaves it to the plan
    expected_lengths: tuple[int, ...]  # of the longest queries and keys. The result is right even if these are wrong.


class Problem(NamedTuple):
    scores: Scores
    query: Layout
    key: Layout
    value: Layout
    scale: float
    dropout_p: float
    has_sinks: bool
    heads_inner: bool  # the layout of the output and the gradients
    allow_tf32: bool
    ragged: Ragged | None = None
    # In a backward whose products may differ from the forward's in their last bits. Large scores magnify those.
    sums_differently: bool = False

    @property
    def tables(self) -> Mapping[str, Layout]:
        """A ragged call's tensors, by name."""
        return self.ragged.tensors if self.ragged else {}

    def has(self, name: str) -> bool:
        return name in self.tables

    @property
    def expected_lengths(self) -> tuple[int, ...]:
        """The queries and the keys to plan for."""
        return self.ragged.expected_lengths if self.ragged else self.scores.shape[-2:]

    @property
    def ragged_band(self) -> Band:
        """So wide that no sequence's shift brings an open end into view."""
        reach = self.scores.shape[-2] + self.scores.shape[-1]
        return evaluate_band(self.scores.variant.limits, self.scores.ints, reach, reach)

    @property
    def chunk_size(self) -> int:
        """Of a cache that is read in chunks, and otherwise 0."""
        return chunk_size_of(self.scores.variant, self.scores.ints) if self.skips_first_keys else 0

    @property
    def skips_first_keys(self) -> bool:
        """Whether a cache may begin with keys that no query sees, whose slots may then hold anything."""
        reads_cache = self.ragged is not None and not self.has("cu_seqlens_k")
        return reads_cache and any(limit.direction < 0 for limit in self.scores.variant.limits)

    @property
    def dtype(self) -> torch.dtype:
        return self.query.dtype

    @property
    def head_dim(self) -> int:
        return self.query.shape[-1]

    @property
    def value_dim(self) -> int:
        return self.value.shape[-1]

    @property
    def group_size(self) -> int:
        """Query heads per key head."""
        return self.query.shape[-3] // max(self.key.shape[-3], 1)

    @property
    def out(self) -> Layout:
        return Layout.packed(output_dtype(self.dtype), (*self.query.shape[:-1], self.value_dim), self.heads_inner)

    @property
    def row_statistic(self) -> Layout:
        return Layout.packed(statistic_dtype(self.dtype), self.query.shape[:-1])

    @property
    def folds_scale(self) -> bool:
        """Whether clear tiles may take exp2(q·k * c - max * c) in one multiply-add.

        That rounds the maximum's product, so a row with a large maximum has it subtracted first. The scale must keep
        the scores' order.
        """
        return self.scores.variant.clear_score is SCORE and self.scale > 0 and not self.sums_differently

    @property
    def heads_per_section(self) -> Any:
        """How many query heads to work on at once, so that their keys and values stay in half of the L2 cache."""
        key_head_bytes = self.expected_lengths[1] * (self.head_dim + self.value_dim) * self.dtype.itemsize
        return torch.sym_max(self.scores.device.l2_cache // 2 // key_head_bytes, 1) * self.group_size


class BackwardProblem(NamedTuple):
    forward: Problem
    out: Layout
    grad_out: Layout
    has_grad_lse: bool
    grad_slots: tuple[int, ...]  # the variant's tensors that need a gradient
    deterministic: bool = False


def capacity(tables: Mapping[str, Layout | torch.Tensor], cache: Layout | torch.Tensor) -> int:
    """How many keys a sequence has room for."""
    return cache.shape[-2] * (tables["page_table"].shape[-1] if "page_table" in tables else 1)


def sequence_count(tables: Mapping[str, Layout], tensor: Layout, starts: str = "cu_seqlens_q") -> int:
    return tables[starts].shape[0] - 1 if starts in tables else tensor.shape[0]


def output_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if dtype == FP8 else dtype


def statistic_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


class AppendProblem(NamedTuple):
    """Writing new keys and values into a cache, after rotating those keys and the queries."""

    tensors: Mapping[str, Layout]  # the op's, by name
    rotary_interleaved: bool
    rotary_per_query: bool
    device: Device

    @property
    def batch(self) -> int:
        return self.tensors["cache_seqlens"].shape[0]

    @property
    def results(self) -> dict[str, Layout]:
        """Without rotary embedding, "rotated" is empty."""
        query = self.tensors["query"]
        shape = query.shape if "rotary_cos" in self.tensors else (0, 1, 1, 1)
        return {"rotated": Layout.packed(query.dtype, shape), "lengths": Layout.packed(torch.int32, (self.batch,))}
