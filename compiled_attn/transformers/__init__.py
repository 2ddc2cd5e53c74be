"""Importing this lets transformers take `attn_implementation="compiled_attn"`. See docs/transformers.md."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from compiled_attn import flash
from compiled_attn.transformers.mask import LazyMask, make_mask, same_document

__all__: list[str] = []

_NAME = "compiled_attn"
# These choose the keys in a way that only the model's own kernels know.
_UNSUPPORTED = ("indices", "block_indices", "cache")


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """As the model's eager attention, except that it gives no weights."""
    for name in _UNSUPPORTED:
        if options.get(name) is not None:
            raise NotImplementedError(f"attn_implementation={_NAME!r} cannot take {type(module).__name__}'s `{name}`")
    sinks = next((options[name] for name in ("s_aux", "sinks") if options.get(name) is not None), None)
    scoring = {
        "scale": scaling,
        "softcap": options.get("softcap"),
        "bias": options.get("position_bias"),
        "sinks": sinks,
    }
    starts = options.get("cu_seq_lens_q") if query.shape[-2] == key.shape[-2] else None
    if isinstance(attention_mask, LazyMask):
        return attention_mask.attend(query, key, value, dropout, starts, **scoring).transpose(1, 2).contiguous(), None

    is_causal = attention_mask is None and bool(options.get("is_causal"))
    mask = same_document(starts, query, attention_mask)
    out = flash(query, key, value, mask, dropout, is_causal, align="bottom_right", **scoring)
    return out.transpose(1, 2).contiguous(), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, make_mask)
