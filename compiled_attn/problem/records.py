"""What follows from a call's layouts: everything that choosing and describing a launch depends on."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from compiled_attn.problem.call import Append, Cache, Call, Saved, Sequences
from compiled_attn.problem.device import Device
from compiled_attn.problem.layout import FP8, Layout, ceil_div, padded_shape
from compiled_attn.problem.tile_map import tile_map_shape
from compiled_attn.variant.band import Band, evaluate_band
from compiled_attn.variant.expression import AXES, SCORE, Expr, is_direct
from compiled_attn.variant.masking import largest_safe_product
from compiled_attn.variant.options import chunk_size_of
from compiled_attn.variant.variant import Variant

WITHOUT_TABLES: Sequences[Any] = Sequences(None, Cache())


class Scores(NamedTuple):
    """The (..., heads, queries, keys) matrix that is never stored, and the variant that shapes it."""

    variant: Variant
    shape: tuple[int, ...]
    tensors: tuple[Layout | None, ...]
    ints: tuple[int, ...]
    floats: tuple[float, ...]
    device: Device
    sequences: Sequences[Layout] | None = None

    @property
    def band(self) -> Band:
        """With sequences, it is so wide that no sequence's shift brings an open end into view."""
        lengths = self.shape[-2:] if self.sequences is None else [self.shape[-2] + self.shape[-1]] * 2
        return evaluate_band(self.variant.limits, self.ints, *lengths)

    @property
    def tile_map(self) -> Layout:
        return Layout.packed(torch.uint8, tile_map_shape(self.variant, self.shape, self.sequences is not None))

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
        return layout.viewed(shape, strides)


class Problem(NamedTuple):
    """With packed or cached sequences, the scores' shape only bounds theirs."""

    call: Call[Layout]
    scores: Scores
    allow_tf32: bool = False
    # In a backward whose products may differ from the forward's in their last bits. Large scores magnify those.
    sums_differently: bool = False
    is_batch_invariant: bool = False  # only ever a forward's

    @property
    def query(self) -> Layout:
        return self.call.query

    @property
    def key(self) -> Layout:
        return self.call.key

    @property
    def value(self) -> Layout:
        return self.call.value

    @property
    def is_ragged(self) -> bool:
        return self.call.sequences is not None

    @property
    def sequences(self) -> Sequences[Layout]:
        """For a dense call, ones that have no table."""
        return self.call.sequences or WITHOUT_TABLES

    @property
    def expected_lengths(self) -> tuple[Any, ...]:
        """The longest queries and keys to plan for. The result is right even if these are wrong."""
        if (sequences := self.call.sequences) is None:
            return self.scores.shape[-2:]
        hints = sequences.max_queries if sequences.queries else self.scores.shape[-2], sequences.max_keys
        pairs = zip(hints, self.scores.shape[-2:], strict=True)
        return tuple(torch.sym_max(torch.sym_min(hint, most), 1) for hint, most in pairs)

    @property
    def splits(self) -> int:
        """Of each sequence's keys, or 0 where the back end may choose."""
        return 1 if self.is_batch_invariant else self.sequences.splits

    @property
    def mean_queries(self) -> Any:
        return ceil_div(self.query.shape[-2], self.scores.shape[0]) if self.sequences.queries else self.query.shape[-2]

    @property
    def reads_cache(self) -> bool:
        return self.is_ragged and not self.sequences.packed_keys

    @property
    def without_tile_map(self) -> Problem:
        return self._replace(scores=self.scores._replace(variant=self.scores.variant.unmapped))

    @property
    def chunk_size(self) -> int:
        """Of a cache that is read in chunks, and otherwise 0."""
        return chunk_size_of(self.scores.variant, self.scores.ints) if self.skips_first_keys else 0

    @property
    def skips_first_keys(self) -> bool:
        """Whether a cache may begin with keys that no query sees, whose slots may then hold anything."""
        return self.reads_cache and any(limit.direction < 0 for limit in self.scores.variant.limits)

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
    def width(self) -> int:
        return max(self.head_dim, self.value_dim)

    @property
    def group_size(self) -> int:
        """Query heads per key head."""
        return self.query.shape[-3] // max(self.key.shape[-3], 1)

    @property
    def out(self) -> Layout:
        shape = *self.query.shape[:-1], self.value_dim
        return Layout.packed(output_dtype(self.dtype), shape, self.call.heads_inner)

    @property
    def row_statistic(self) -> Layout:
        return Layout.packed(statistic_dtype(self.dtype), self.query.shape[:-1])

    @property
    def folds_scale(self) -> bool:
        """Whether clear tiles may take exp2(q·k * c - max * c) in one multiply-add.

        That rounds the maximum's product, so a row with a large maximum has it subtracted first. The scale must keep
        the scores' order. Under batch invariance, a mask that hides other keys must not change a row's arithmetic.
        """
        variant = self.scores.variant
        is_plain = (variant.shown_score if self.is_batch_invariant else variant.clear_score) is SCORE
        return is_plain and self.call.scale > 0 and not self.sums_differently

    @property
    def heads_per_section(self) -> Any:
        """How many query heads to work on at once, so that their keys and values stay in half of the L2 cache."""
        key_head_bytes = self.expected_lengths[1] * (self.head_dim + self.value_dim) * self.dtype.itemsize
        return torch.sym_max(self.scores.device.l2_cache // 2 // key_head_bytes, 1) * self.group_size


class BackwardProblem(NamedTuple):
    forward: Problem
    saved: Saved[Layout]
    deterministic: bool = False


def append_results(append: Append[Any]) -> tuple[Layout, Layout]:
    """The rotated queries, which are empty without rotary embedding, and the sequences' new lengths."""
    shape = append.query.shape if append.rotary else (0, 1, 1, 1)
    return Layout.packed(append.query.dtype, shape), Layout.packed(torch.int32, append.lengths.shape)


def output_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if dtype == FP8 else dtype


def statistic_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
