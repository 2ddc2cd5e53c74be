"""`flash` on jagged nested tensors, which are packed sequences."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from compiled_attn.ops.public import ragged_composite
from compiled_attn.ops.public.arguments import Options, Terms
from compiled_attn.torch_internals import eager


def has_any(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return query.is_nested or key.is_nested or value.is_nested


def attend(query: Any, key: Any, value: Any, terms: Terms, options: Options) -> list[Tensor]:
    """(out, row_max, log_sum), nested as `query` is."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.layout != torch.jagged or tensor.ndim != 4 or eager.jagged_dim(tensor) != 2:
            raise ValueError(f"{name} must be a jagged tensor of shape (batch, heads, length, dim), as the others are")
    if key.shape[2] != value.shape[2]:
        raise ValueError("key and value must share their offsets, got two jagged lengths")
    if any(term is not None and term.is_nested for term in terms):
        raise ValueError("masks and biases must be dense, and as large as the longest sequence, got a nested one")
    request = ragged_composite.read_varlen(
        query.transpose(1, 2).values(),
        key.transpose(1, 2).values(),
        value.transpose(1, 2).values(),
        query.offsets(),
        key.offsets(),
        seqused_q=query.lengths(),
        seqused_k=key.lengths(),
        max_seqlen_q=eager.known_longest(query),
        max_seqlen_k=eager.known_longest(key),
        **terms._asdict(),
        **options._asdict(),
    )
    out, row_max, log_sum = ragged_composite.attend_varlen(request)
    return [eager.jagged_like(query, packed).transpose(1, 2) for packed in (out, row_max.mT, log_sum.mT)]
