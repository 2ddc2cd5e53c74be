"""Importing this lets transformers take `attn_implementation="compiled_attn"`. See docs/transformers.md."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

from compiled_attn.transformers import dense
from compiled_attn.transformers.documents import Packing
from compiled_attn.transformers.mask import LazyMask, make_mask

__all__: list[str] = []

_NAME = "compiled_attn"
# These choose the keys in a way that only the model's own kernels know.
_UNSUPPORTED = ("block_indices", "cache")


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
    _check_options(module, query.shape[-2], options)
    sinks = next((options[name] for name in ("s_aux", "sinks") if options.get(name) is not None), None)
    scoring: dict[str, Any] = {
        "dropout_p": dropout if module.training else 0.0,
        "scale": scaling,
        "softcap": options.get("softcap"),
        "bias": options.get("position_bias"),
        "sinks": sinks,
    }
    mask, packing = attention_mask, Packing.read(options, query, key)
    is_causal = mask is None and bool(options.get("is_causal"))
    if (indices := options.get("indices")) is not None:
        mask = dense.narrowed(mask, dense.selected(indices, key.shape[-2]))
    elif mask is None and packing is not None:  # an encoder without padding: the documents need a mask to be lazy in
        batch, _, length, _ = query.shape
        function = causal_mask_function if is_causal else bidirectional_mask_function
        mask = make_mask(
            batch_size=batch, q_length=length, kv_length=length, mask_function=function, device=query.device
        )

    if isinstance(mask, LazyMask):
        out = mask.attend(query, key, value, packing, **scoring)
    else:
        out = dense.attend(query, key, value, mask, packing, is_causal=is_causal, align="bottom_right", **scoring)
    return out.transpose(1, 2).contiguous(), None


def _check_options(module: torch.nn.Module, length: int, options: dict[str, Any]) -> None:
    if options.get("output_attentions"):
        raise NotImplementedError(
            f"attn_implementation={_NAME!r} never forms the weights that output_attentions=True asks for. "
            "Call model.set_attn_implementation('eager') first"
        )
    for name in _UNSUPPORTED:
        if options.get(name) is not None:
            raise NotImplementedError(f"attn_implementation={_NAME!r} cannot take {type(module).__name__}'s `{name}`")
    if (indices := options.get("indices")) is not None and indices.ndim != 3:
        raise NotImplementedError(f"`indices` must have shape (batch, length, count), got {tuple(indices.shape)}")
    if options.get("cu_seq_lens_q") is not None:
        chunk_size = getattr(getattr(module, "config", None), "attention_chunk_size", None)
        if indices is not None or (chunk_size is not None and chunk_size < length):
            raise NotImplementedError(
                f"{type(module).__name__} chooses its keys or chunks with no regard to cu_seq_lens_q. Leave that out "
                "and pack by position_ids, with use_cache=False"
            )


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, make_mask)
