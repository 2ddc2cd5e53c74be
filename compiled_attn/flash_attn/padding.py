"""`flash_attn.bert_padding`: between padded batches and packed tokens."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return input.index_select(0, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """The other rows are zeros."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """`(tokens, indices, cu_seqlens, max_seqlen, seqused)`. Tokens in `unused_mask` are kept, but not in `seqused`."""
    is_used = attention_mask.bool()
    is_kept = is_used if unused_mask is None else is_used | unused_mask.bool()
    return *_packed(hidden_states, is_kept, is_kept.sum(-1)), is_used.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """`(tokens, indices, cu_seqlens, max_seqlen)`. Each row of the mask lists its sequences' lengths, then zeros."""
    lengths = attention_mask_in_length
    is_kept = torch.arange(lengths.shape[-1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _packed(hidden_states, is_kept, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def _packed(padded: Tensor, is_kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    if padded.shape[:2] != is_kept.shape:
        raise ValueError(f"the mask must have shape {tuple(padded.shape[:2])}, got {tuple(is_kept.shape)}")
    indices = is_kept.flatten().nonzero().flatten()
    lengths = F.pad(lengths, (1, 0))
    longest: int = lengths.max().item()  # type: ignore[assignment]
    return index_first_axis(padded.flatten(0, 1), indices), indices, lengths.cumsum(0, dtype=torch.int32), longest
