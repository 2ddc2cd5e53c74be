"""Attention within documents, as one call of `flash_varlen`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from compiled_attn import flash_varlen
from compiled_attn.transformers.mask_tracing import Operands, loads_by_token
from compiled_attn.transformers.packing import Packing, Spans
from compiled_attn.transformers.scoring import Scoring, are_per_query
from compiled_attn.variant.band import Limit, evaluate_band, required_conditions, split_band
from compiled_attn.variant.expression import BATCH, HIDDEN, KEY, QUERY, SCORE, Expr, load, substitute, walk
from compiled_attn.variant.primitives import Kind


class Attention(NamedTuple):
    """A query sees the keys of its document, as far as the window goes. None is no limit."""

    spans: Spans
    left: int | None
    right: int | None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Tensors are `(batch, heads, length, dim)`, and so is the result."""
        starts, longest = self.spans
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
        out = flash_varlen(
            q, k, v, starts, starts, max_seqlen_q=longest, max_seqlen_k=longest,
            is_causal=self.right == 0, window_left=self.left, window_right=self.right or None, **scoring,
        )  # fmt: skip
        return out.unflatten(0, (query.shape[0], query.shape[2])).transpose(1, 2)


def can_take(query: Tensor, scoring: Scoring) -> bool:
    """A bias, or a sink for each query, is indexed by places in the row, and not in the document."""
    return type(query) is Tensor and scoring["bias"] is None and not are_per_query(scoring["sinks"])


def from_mask(visible: Expr, operands: Operands, packing: Packing, query: Tensor) -> Attention | None:
    """If the mask hides no more of a document than a window does. Judging its tables waits for the GPU."""
    if visible.is_constant(False) or (spans := packing.spans(query)) is None:
        return None
    length, goes_on = query.shape[2], packing.documents(query).diff() == 0
    limits: list[Limit] = []
    for condition in required_conditions(visible.where(SCORE, HIDDEN)):
        if (found := _limits_within_documents(condition, operands, goes_on)) is None:
            return None
        limits += found
    low, high = evaluate_band(limits, [0] * operands.FIRST_INT + operands.ints, length, length)
    if not low <= 0 <= high:
        return None
    return Attention(spans, -low if -low < length else None, high if high < length else None)


def _limits_within_documents(condition: Expr, operands: Operands, goes_on: Tensor) -> Sequence[Limit] | None:
    """None if it is no band there. `goes_on` is true between two tokens of one document."""
    slots = {node.value for node in walk(condition) if node.op == "load"}
    if not slots:
        return _limits(condition)
    table = operands.tensors[(slot := slots.pop()) - operands.FIRST_TENSOR]
    if slots or table.shape != (goes_on.shape[0], goes_on.shape[1] + 1):
        return None
    if table.dtype == torch.bool:  # padding
        return () if condition is load(slot, Kind.BOOL, [BATCH, KEY]) and table.all() else None
    of_query, of_key = loads_by_token(slot)
    if condition is of_query.apply("eq", of_key):  # the documents that transformers has read from the positions
        return None if (goes_on & (table.diff() != 0)).any() else ()
    # It may also count tokens from their document's start, which changes no distance within one.
    if any(not {QUERY, KEY}.isdisjoint(node.args) for node in walk(condition) if node.op != "load"):
        return None
    if (goes_on & (table.diff() != 1)).any() or table.min() < 0:
        return None
    return () if condition is (of_query >= 0) else _limits(substitute(condition, {of_query: QUERY, of_key: KEY}))


def _limits(condition: Expr) -> Sequence[Limit] | None:
    limits, rest = split_band(condition.where(SCORE, HIDDEN))
    return limits if rest is SCORE else None
