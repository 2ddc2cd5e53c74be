"""torch's `CausalBias` objects as `attn_mask`. They are tensors in name only: their elements are never initialised."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.nn.attention.bias import CausalBias, CausalVariant

from compiled_attn.ops.registration import COMPOSITES
from compiled_attn.torch_internals import eager

# `align` moves these too.
_BY_POSITION = ("alibi_slopes", "window_left", "window_right", "chunk_size")


def as_options(named: Mapping[str, Any]) -> dict[str, Any]:
    """`flash`'s arguments, with the object replaced by what it means to SDPA."""
    mask, query, key = named.get("attn_mask"), named["query"], named.get("key")
    for name, argument in named.items():
        if isinstance(argument, CausalBias) and name != "attn_mask":
            raise TypeError(f"{name} must be a tensor with elements, got a CausalBias; pass that as attn_mask")
    if not isinstance(mask, CausalBias):
        return dict(named)
    if key is None or "cu_seqlens_q" in named or "key_cache" in named or query.is_nested:
        refuse_for_sequences()
    if named.get("is_causal"):
        raise ValueError("is_causal must be False beside a CausalBias, as for SDPA, got True")
    lengths = query.shape[-2] * named.get("ranks", 1), key.shape[-2] * named.get("ranks", 1)
    is_lower_right = mask.variant == CausalVariant.LOWER_RIGHT and mask.seq_len_q != mask.seq_len_kv
    if is_lower_right and (mask.seq_len_q, mask.seq_len_kv) != lengths:
        raise ValueError(
            f"attn_mask must be for lengths {lengths}, got a CausalBias for {mask.seq_len_q, mask.seq_len_kv}"
        )
    align, given = "bottom_right" if is_lower_right else "top_left", named.get("align", "top_left")
    is_free = given in ("top_left", "bottom_right") and all(named.get(name) is None for name in _BY_POSITION)
    if align == given or is_free:
        return {**named, "attn_mask": None, "is_causal": True, "align": align}
    everything = torch.ones(lengths, dtype=torch.bool, device=query.device)
    return {**named, "attn_mask": everything.tril(lengths[1] - lengths[0] if is_lower_right else 0)}


def refuse_for_sequences() -> NoReturn:
    raise TypeError(
        "a CausalBias has one pair of lengths, and packed or cached sequences each have their own; pass is_causal=True"
    )


def _call(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    names = eager.argument_names(op)
    return op(**as_options({**dict(zip(names, args, strict=False)), **kwargs}))


_theirs = CausalBias.__torch_function__.__func__  # type: ignore[attr-defined]


def _torch_function(cls: type, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
    """It has its turn before an op does, and torch's own would make the op's result a `CausalBias` too."""
    op = getattr(func, "default", None) if isinstance(func, eager.OpOverloadPacket) else func
    if isinstance(op, eager.OpOverload) and op in COMPOSITES:
        return _call(op, args, kwargs or {})
    return _theirs(cls, func, types, args, kwargs)


CausalBias.__torch_function__ = classmethod(_torch_function)  # type: ignore[assignment, method-assign]
