"""Attention under a mask that is stored."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from compiled_attn import flash, flash_with_lse
from compiled_attn.transformers.packing import Packing, same_document
from compiled_attn.transformers.scoring import are_per_query, with_sinks


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    packing: Packing | None,
    sinks: Tensor | None,
    **options: Any,
) -> Tensor:
    if packing is not None:
        mask = narrowed(mask, same_document(packing, query))
    if are_per_query(sinks):
        return with_sinks(*flash_with_lse(query, key, value, mask, **options), sinks)
    return flash(query, key, value, mask, sinks=sinks, **options)


def narrowed(mask: Tensor | None, visible: Tensor) -> Tensor:
    """`mask`, boolean or additive, which also hides what is not `visible`."""
    if mask is None:
        return visible
    return mask & visible if mask.dtype == torch.bool else mask.where(visible, -math.inf)


def selected(indices: Tensor, key_count: int) -> Tensor:
    """The keys that `indices`, (batch, length, count), name for each query. Those out of range fill unused places."""
    places = indices.where((indices >= 0) & (indices < key_count), key_count).long()
    visible = indices.new_zeros((*indices.shape[:-1], key_count + 1), dtype=torch.bool)
    return visible.scatter(-1, places, True)[:, None, :, :-1]
