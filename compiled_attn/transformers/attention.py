"""The function that transformers' attention layers call."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from compiled_attn.transformers import dense, towers, varlen
from compiled_attn.transformers.introspection import NAME, is_causal_layer
from compiled_attn.transformers.lazy_mask import LazyMask, make_mask
from compiled_attn.transformers.packing import PACK_BY_POSITIONS, Labels, Packing, Starts, refuse_if
from compiled_attn.transformers.packing_hooks import PackedCall
from compiled_attn.transformers.scoring import Scoring

NO_WEIGHTS = (
    f"attn_implementation={NAME!r} never forms the weights that output_attentions=True asks for. "
    "Call model.set_attn_implementation('eager') first"
)
# These choose the keys in a way that only the model's own kernels know.
_UNSUPPORTED = ("block_indices", "cache")
# A call with a mask needs none of these. Looking for the other options would slow `generate` down.
_UNUSED_WITH_A_MASK = frozenset({"cache_position", "is_causal", "position_ids", "sliding_window", "use_cache"})


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """As the model's eager attention, except that it gives no weights. Without a mask, as "flash_attention_2"."""
    if not torch.compiler.is_compiling() and type(attention_mask) is LazyMask:
        is_plain = not dropout and _UNUSED_WITH_A_MASK.issuperset(options)
        if is_plain and (out := attention_mask.decode(query, key, value, scaling)) is not None:
            return out, None
    _check_options(module, options)
    sinks = next((options[name] for name in ("s_aux", "sinks") if options.get(name) is not None), None)
    scoring: Scoring = {
        "dropout_p": dropout if module.training else 0.0,
        "scale": scaling,
        "softcap": options.get("softcap"),
        "bias": options.get("position_bias"),
        "sinks": sinks,
    }
    mask, packing = attention_mask, _packing(module, query, key, attention_mask is not None, options)
    left, right = _window(module, key, options) if mask is None else (None, None)
    if (indices := options.get("indices")) is not None:
        mask = dense.narrowed(mask, dense.selected(indices, key.shape[-2]))
    elif mask is None and packing is not None:
        if varlen.can_take(query, scoring) and (spans := packing.spans(query)) is not None:
            out = varlen.Attention(spans, left, right).attend(query, key, value, scoring)
            return out.transpose(1, 2).contiguous(), None
        mask = _window_mask(query, left, right)  # the documents need a mask to be lazy in

    if isinstance(mask, LazyMask):
        out = mask.attend(query, key, value, packing, scoring)
    else:
        window: dict[str, Any] = {"window_left": left, "window_right": right or None, "is_causal": right == 0}
        out = dense.attend(query, key, value, mask, packing, align="bottom_right", **window, **scoring)
    return out.transpose(1, 2).contiguous(), None


def _is_causal_call(module: nn.Module, options: dict[str, Any]) -> bool:
    return is_causal_layer(module) if options.get("is_causal") is None else bool(options["is_causal"])


def _window(module: nn.Module, key: Tensor, options: dict[str, Any]) -> tuple[int | None, int | None]:
    """How many keys to the left and to the right a query sees in a call without a mask. None is all."""
    size = options.get("sliding_window")
    sides = (-1, -1) if size is None else size if isinstance(size, tuple) else (size - 1, size - 1)
    left, right = (None if side < 0 else side for side in sides)
    if not _is_causal_call(module, options):
        return left, right
    if hasattr(key, "_dynamo_static_input_type"):  # a static cache hands over its whole buffer, which it has marked
        raise ValueError(
            f"{type(module).__name__} needs an attention_mask beside a static cache: nothing else says which slots are "
            "filled. transformers.masking_utils.create_causal_mask makes one"
        )
    return left, 0


def _window_mask(query: Tensor, left: int | None, right: int | None) -> Tensor | None:
    batch, _, length, _ = query.shape

    def is_visible(batch: Any, head: Any, row: Any, column: Any) -> Any:
        visible = row.new_ones((), dtype=torch.bool)
        visible = visible if left is None else visible & (column >= row - left)
        return visible if right is None else visible & (column <= row + right)

    return make_mask(batch_size=batch, q_length=length, kv_length=length, mask_function=is_visible, device=query.device)


def _packing(module: nn.Module, query: Tensor, key: Tensor, has_mask: bool, options: dict[str, Any]) -> Packing | None:
    batch, _, length, _ = query.shape
    call: PackedCall | None = options.get(PackedCall.KEYWORD)
    packing: Packing | None = Starts.read(options, query, key, towers.packs_by_itself(module))
    if packing is None and call is not None and (is_causal_layer(module) or not call.is_of_a_decoder):
        packing = call.labels
    elif packing is None and call is None and not has_mask and _is_causal_call(module, options):
        packing = Labels.read(options)  # the layer was called alone
    if packing is None or (isinstance(packing, Labels) and not packing.are_of(batch, length)):
        return None
    if call is not None:
        call.note_arrival()
    if key.shape[-2] != length:
        reason = "packed documents cannot go into a static cache, or into one that holds tokens"
        refuse_if(packing.is_packed(), f"{reason}. {PACK_BY_POSITIONS}")
        return None
    chunk_size = getattr(getattr(module, "config", None), "attention_chunk_size", None)
    if options.get("indices") is not None or (chunk_size is not None and chunk_size < length):
        given = "cu_seq_lens_q" if isinstance(packing, Starts) else "documents"
        reason = f"{type(module).__name__} chooses its keys or chunks with no regard to {given}"
        refuse_if(packing.is_packed() if call is None else call.is_beyond_masks, f"{reason}. {PACK_BY_POSITIONS}")
    return packing


def _check_options(module: nn.Module, options: dict[str, Any]) -> None:
    if options.get("output_attentions"):
        raise NotImplementedError(NO_WEIGHTS)
    for name in _UNSUPPORTED:
        if options.get(name) is not None:
            raise NotImplementedError(f"attn_implementation={NAME!r} cannot take {type(module).__name__}'s `{name}`")
    if (indices := options.get("indices")) is not None and indices.ndim != 3:
        raise NotImplementedError(f"`indices` must have shape (batch, length, count), got {tuple(indices.shape)}")
