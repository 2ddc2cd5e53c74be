"""The functions of flash-attn 2, with FlashAttention-3's further keywords. See docs/flash_attn.md.

Tensors are `(batch, length, heads, dim)`, or packed as `(tokens, heads, dim)`. Masks are aligned bottom right.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compiled_attn import flash, flash_kvcache, flash_varlen, merge
from compiled_attn.flash_attn.conventions import (
    Window,
    as_in_flash_attn,
    by_batch,
    cache_capacity,
    chunk_limit,
    length_hint,
    scoring_options,
    window_limit,
)
from compiled_attn.kernels.arguments import SCHEDULE_BITS
from compiled_attn.kernels.backend import MAX_NARROW_HEAD_DIM
from compiled_attn.ops.public.arguments import with_floats
from compiled_attn.ops.public.probabilities import varlen_with_probabilities

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


@as_in_flash_attn
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    attention_chunk: int = 0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    s_aux: Tensor | None = None,
) -> Any:
    """The output, or with `return_attn_probs` `(out, lse, probabilities)`. Without dropout, the last is empty."""
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor.ndim != 4 or tensor.shape[0] != q.shape[0]:
            raise ValueError(f"{name} must have shape (q's batch, length, heads, dim), got {tuple(tensor.shape)}")
    if k.shape[2] != v.shape[2] or k.shape[2] > q.shape[2]:  # `flash` would broadcast a lone head
        heads = f"{k.shape[2]} and {v.shape[2]}"
        raise ValueError(f"k and v must have one number of heads, which divides q's, {q.shape[2]}, got {heads}")
    is_ordinary = qv is None and k.itemsize > 1 and v.shape[-1] <= MAX_NARROW_HEAD_DIM
    if is_ordinary and not (deterministic or return_attn_probs or num_splits > 1 or sm_margin):
        scoring = scoring_options(softmax_scale, causal, window_size, softcap, alibi_slopes, attention_chunk, s_aux)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return flash(q, k, v, dropout_p=dropout_p, align="bottom_right", **scoring).transpose(1, 2).contiguous()

    (batch, queries), keys = q.shape[:2], k.shape[1]
    starts = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    results = flash_attn_varlen_func(
        q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), starts * queries, starts * keys, queries, keys,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
        qv=None if qv is None else qv.flatten(0, 1), q_descale=q_descale, k_descale=k_descale, v_descale=v_descale,
        attention_chunk=attention_chunk, num_splits=num_splits, sm_margin=sm_margin, s_aux=s_aux,
    )  # fmt: skip
    if not return_attn_probs:
        return results.unflatten(0, (batch, queries))
    out, lse, probabilities = results
    return out.unflatten(0, (batch, queries)), by_batch(lse, q), probabilities


@as_in_flash_attn
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor | None,
    max_seqlen_k: int | Tensor | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    attention_chunk: int = 0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    s_aux: Tensor | None = None,
) -> Any:
    """Likewise, packed. With `block_table`, `k` and `v` are a paged cache, and there is no backward."""
    options = scoring_options(softmax_scale, causal, window_size, softcap, alibi_slopes, attention_chunk, s_aux)
    options |= _descales(q, k, q_descale, k_descale, v_descale)
    options |= {"qv": qv, "max_seqlen_q": length_hint(max_seqlen_q), "sm_margin": sm_margin}
    options["num_splits"] = num_splits if num_splits > 1 else 0  # 1 is their default, which nobody means
    if block_table is not None:
        if dropout_p or seqused_q is not None:
            raise ValueError("block_table goes with neither dropout_p nor seqused_q")
        lengths = cu_seqlens_k.diff() if seqused_k is None else seqused_k
        caches = _heads_first(k), _heads_first(v)
        options |= {"page_table": block_table, "cu_seqlens_q": cu_seqlens_q}
        results = flash_kvcache(q, *caches, lengths, return_lse=return_attn_probs, **options)
    else:
        options |= {"seqused_q": seqused_q, "seqused_k": seqused_k, "max_seqlen_k": length_hint(max_seqlen_k)}
        options |= {"dropout_p": dropout_p, "align": "bottom_right", "deterministic": deterministic}
        if return_attn_probs and dropout_p:
            results = varlen_with_probabilities(q, k, v, cu_seqlens_q, cu_seqlens_k, **with_floats(options))
            return tuple(x.contiguous() for x in results)
        results = flash_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, return_lse=return_attn_probs, **options)
    if not return_attn_probs:
        return results.contiguous()
    out, lse = results
    return out.contiguous(), lse.contiguous(), out.new_empty(0)


@as_in_flash_attn
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **keywords: Any,
) -> Any:
    """`qkv` is `(batch, length, 3, heads, dim)`."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = _unbind("qkv", qkv, 3)
    return flash_attn_func(q, k, v, *options, **keywords)


@as_in_flash_attn
def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **keywords: Any,
) -> Any:
    """`kv` is `(batch, length, 2, key heads, dim)`."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = _unbind("kv", kv, 2)
    return flash_attn_func(q, k, v, *options, **keywords)


@as_in_flash_attn
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **keywords: Any,
) -> Any:
    """`qkv` is `(tokens, 3, heads, dim)`."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = _unbind("qkv", qkv, 3)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options, **keywords)


@as_in_flash_attn
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor | None,
    max_seqlen_k: int | Tensor | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **keywords: Any,
) -> Any:
    """`kv` is `(tokens, 2, key heads, dim)`."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = _unbind("kv", kv, 2)
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options, **keywords)


@as_in_flash_attn
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    rotary_seqlens: Tensor | None = None,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    attention_chunk: int = 0,
    scheduler_metadata: Tensor | None = None,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    out: Tensor | None = None,
    s_aux: Tensor | None = None,
) -> Any:
    """The output, or with `return_softmax_lse` `(out, lse)`. Unmasked, all queries take the first one's angles."""
    if block_table is not None and page_table is not None:
        raise ValueError("block_table and page_table are two names for one argument, got both")
    if k is None:  # servers pass these in every call, and FlashAttention-3 does not look at them
        cu_seqlens_k_new = None
    if rotary_cos is None:
        rotary_seqlens = None
    scoring = scoring_options(softmax_scale, causal, window_size, softcap, alibi_slopes, attention_chunk, s_aux)
    page_table = page_table if block_table is None else block_table
    rotary_per_query = causal or scoring["chunk_size"] is not None
    if rotary_cos is not None and not rotary_per_query:  # a window as wide as the cache counts as none
        sides, slots = (scoring["window_left"], scoring["window_right"]), cache_capacity(k_cache, page_table)
        rotary_per_query = any(side is not None and side < slots for side in sides)
    results = flash_kvcache(
        _heads_first(q), _heads_first(k_cache), _heads_first(v_cache), cache_seqlens,
        key=_heads_first(k), value=_heads_first(v), qv=_heads_first(qv), out=_heads_first(out),
        page_table=page_table, cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad,
        cu_seqlens_q=cu_seqlens_q, cu_seqlens_k_new=cu_seqlens_k_new, max_seqlen_q=length_hint(max_seqlen_q),
        rotary_cos=rotary_cos, rotary_sin=rotary_sin, rotary_seqlens=rotary_seqlens,
        rotary_interleaved=rotary_interleaved, rotary_per_query=rotary_per_query,
        scheduler_metadata=scheduler_metadata, num_splits=max(num_splits, 0), sm_margin=sm_margin,
        return_lse=return_softmax_lse, **scoring, **_descales(q, k_cache, q_descale, k_descale, v_descale),
    )  # fmt: skip
    result = _heads_first(results[0] if return_softmax_lse else results).contiguous() if out is None else out
    return (result, results[1].contiguous()) if return_softmax_lse else result


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """How to share out the GPU among sequences of these lengths. It serves any layer, whatever its heads."""
    if cache_seqlens.shape != (batch_size,):
        raise ValueError(f"cache_seqlens must have shape ({batch_size},), got {tuple(cache_seqlens.shape)}")
    keys = cache_seqlens + (max_seqlen_k_new if cu_seqlens_k_new is None else cu_seqlens_k_new.diff())
    keys = keys if cache_leftpad is None else keys - cache_leftpad
    for reach in (window_limit(window_size[0]), chunk_limit(attention_chunk)):
        keys = keys if reach is None else keys.clamp(max=reach + max_seqlen_q)
    total = (keys := keys.long().clamp(min=0)).sum() + 1
    claims = (keys + total * -5 // (4 * max(batch_size, 1))).clamp(min=0)  # as `SplitKV` defines them
    return (F.pad(claims, (1, 0)).cumsum(0) * 2**SCHEDULE_BITS // total).int()


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """`compiled_attn.merge`."""
    merged, lse = merge(out_partial, lse_partial, out_dtype=out_dtype if out is None else out.dtype)
    return merged.contiguous() if out is None else out.copy_(merged), lse


def _descales(q: Tensor, k: Tensor, *descales: Tensor | None) -> dict[str, Any]:
    """FlashAttention-3 ignores them beside 16 bits."""
    named = zip(("q_descale", "k_descale", "v_descale"), (q, k, k), descales, strict=True)
    return {name: descale for name, tensor, descale in named if tensor.itemsize == 1}


def _heads_first(tensor: Any) -> Any:
    """And back. Packed tensors stay as they are."""
    return tensor.transpose(1, 2) if tensor is not None and tensor.ndim == 4 else tensor


def _unbind(name: str, packed: Tensor, count: int) -> tuple[Tensor, ...]:
    if packed.ndim < 4 or packed.shape[-3] != count:
        raise ValueError(f"{name} must have shape (..., {count}, heads, dim), got {tuple(packed.shape)}")
    return packed.unbind(-3)
