"""`flash` on jagged nested tensors, which are packed sequences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths

from compiled_attn.ops import ragged_composite


def has_any(args: Sequence[Any]) -> bool:
    return args[0].is_nested or args[1].is_nested or args[2].is_nested


def attend(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """(out, lse), nested as `query` is."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.layout != torch.jagged or tensor.ndim != 4 or tensor._ragged_idx != 2:
            raise ValueError(f"{name} must be a jagged tensor of shape (batch, heads, length, dim), as the others are")
    if key.shape[2] != value.shape[2]:
        raise ValueError("key and value must share their offsets, got two jagged lengths")
    if any(isinstance(x, Tensor) and x.is_nested for x in (attn_mask, *options.values())):
        raise ValueError("masks and biases must be dense, and as large as the longest sequence, got a nested one")
    out, row_max, log_sum = ragged_composite.varlen(
        *(x.transpose(1, 2).values() for x in (query, key, value)),
        query.offsets(),
        key.offsets(),
        seqused_q=query.lengths(),
        seqused_k=key.lengths(),
        max_seqlen_q=query._maybe_max_seqlen,
        max_seqlen_k=key._maybe_max_seqlen,
        attn_mask=attn_mask,
        dropout_p=dropout_p,
        is_causal=is_causal,
        **options,
    )
    extremes = {"min_seqlen": query._maybe_min_seqlen, "max_seqlen": query._maybe_max_seqlen}

    def like_query(packed: Tensor) -> Tensor:
        """`nested_tensor_from_jagged` refuses to be traced."""
        return nested_view_from_values_offsets_lengths(packed, query.offsets(), query.lengths(), **extremes).transpose(
            1, 2
        )

    return like_query(out), like_query((row_max + log_sum).mT)
