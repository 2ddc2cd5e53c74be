"""FlashAttention-3's `flash_attn_interface`: the same functions, in its order of arguments and with its results.

transformers passes only what a signature names, so these also take `dropout_p` and `s_aux`, which it would drop.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from compiled_attn import flash_attn
from compiled_attn.flash_attn import flash_attn_combine, get_scheduler_metadata, passes
from compiled_attn.flash_attn.conventions import (
    Window,
    as_packed,
    by_batch,
    cache_capacity,
    length_hint,
    places_in_qkv,
    scoring_options,
)

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


# fmt: off
def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None = None, causal: bool = False, qv: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None, v_descale: Tensor | None = None,
    window_size: Window = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0, num_splits: int = 1,
    pack_gqa: bool | None = None, deterministic: bool = False, sm_margin: int = 0, return_attn_probs: bool = False,
    *, dropout_p: float = 0.0, s_aux: Tensor | None = None,
) -> Any:
    """The output, or with `return_attn_probs` `(out, lse)`."""
    results = flash_attn.flash_attn_func(
        q, k, v, dropout_p=dropout_p, softmax_scale=softmax_scale, causal=causal, window_size=window_size,
        softcap=softcap, deterministic=deterministic, return_attn_probs=return_attn_probs, qv=qv, q_descale=q_descale,
        k_descale=k_descale, v_descale=v_descale, attention_chunk=attention_chunk, num_splits=num_splits,
        sm_margin=sm_margin, s_aux=s_aux,
    )
    return results[:2] if return_attn_probs else results


def flash_attn_qkvpacked_func(
    qkv: Tensor, softmax_scale: float | None = None, causal: bool = False, q_descale: Tensor | None = None,
    k_descale: Tensor | None = None, v_descale: Tensor | None = None, window_size: Window = (-1, -1),
    attention_chunk: int = 0, softcap: float = 0.0, deterministic: bool = False, num_heads_q: int | None = None,
    sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:
    """`qkv` is `(batch, length, 3, heads, dim)`, or with `num_heads_q` has all heads side by side."""
    q, k, v = (qkv[index] for index in places_in_qkv(qkv, num_heads_q))
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap,
        deterministic=deterministic, sm_margin=sm_margin, return_attn_probs=return_attn_probs,
    )


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int | Tensor | None,
    max_seqlen_k: int | Tensor | None, seqused_q: Tensor | None = None, seqused_k: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, qv: Tensor | None = None, q_descale: Tensor | None = None,
    k_descale: Tensor | None = None, v_descale: Tensor | None = None, window_size: Window = (-1, -1),
    attention_chunk: int = 0, softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None,
    deterministic: bool = False, sm_margin: int = 0, return_attn_probs: bool = False,
    *, dropout_p: float = 0.0, s_aux: Tensor | None = None,
) -> Any:
    """Where its `cu_seqlens` is None, a tensor has a row of the batch for each sequence."""
    (queries, query_starts), (keys, key_starts) = as_packed(q, cu_seqlens_q), as_packed(k, cu_seqlens_k)
    results = flash_attn.flash_attn_varlen_func(
        queries, keys, v.flatten(0, -3), query_starts, key_starts, max_seqlen_q, max_seqlen_k, dropout_p=dropout_p,
        softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap,
        deterministic=deterministic, return_attn_probs=return_attn_probs, seqused_q=seqused_q, seqused_k=seqused_k,
        qv=None if qv is None else qv.flatten(0, -3), q_descale=q_descale, k_descale=k_descale, v_descale=v_descale,
        attention_chunk=attention_chunk, num_splits=num_splits, sm_margin=sm_margin, s_aux=s_aux,
    )
    out = results[0] if return_attn_probs else results
    out = out if q.ndim == 3 else out.unflatten(0, q.shape[:2])
    return (out, by_batch(results[1], q)) if return_attn_probs else out


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    qv: Tensor | None = None, rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None, cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None, page_table: Tensor | None = None, cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None, max_seqlen_q: int | Tensor | None = None,
    rotary_seqlens: Tensor | None = None, q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, softmax_scale: float | None = None, causal: bool = False,
    window_size: Window = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0, rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None, num_splits: int = 0, pack_gqa: bool | None = None, sm_margin: int = 0,
    return_softmax_lse: bool = False, *, s_aux: Tensor | None = None,
) -> Any:
    """The output, or with `return_softmax_lse` `(out, lse, _, _)`."""
    if rotary_cos is not None and not causal:
        queries = q.shape[1] if cu_seqlens_q is None else length_hint(max_seqlen_q)
        window_size = _without_idle_sides(window_size, queries, cache_capacity(k_cache, page_table))
    results = flash_attn.flash_attn_with_kvcache(
        q, k_cache, v_cache, k=k, v=v, qv=qv, rotary_cos=rotary_cos, rotary_sin=rotary_sin, cache_seqlens=cache_seqlens,
        cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad, page_table=page_table, cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k_new=cu_seqlens_k_new, max_seqlen_q=max_seqlen_q, rotary_seqlens=rotary_seqlens,
        q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, softmax_scale=softmax_scale, causal=causal,
        window_size=window_size, attention_chunk=attention_chunk, softcap=softcap,
        rotary_interleaved=rotary_interleaved, scheduler_metadata=scheduler_metadata, num_splits=num_splits,
        sm_margin=sm_margin, return_softmax_lse=return_softmax_lse, s_aux=s_aux,
    )
    return _with_no_partial_results(*results) if return_softmax_lse else results


def _flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, k_new: Tensor | None = None, v_new: Tensor | None = None, qv: Tensor | None = None,
    out_: Tensor | None = None, cu_seqlens_q: Any = None, cu_seqlens_k: Any = None,
    cu_seqlens_k_new: Tensor | None = None, seqused_q: Tensor | None = None, seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None, max_seqlen_k: int | None = None, page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None, leftpad_k: Tensor | None = None, rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None, seqlens_rotary: Tensor | None = None, q_descale: Tensor | None = None,
    k_descale: Tensor | None = None, v_descale: Tensor | None = None, softmax_scale: float | None = None,
    causal: bool = False, window_size_left: int = -1, window_size_right: int = -1, attention_chunk: int = 0,
    softcap: float = 0.0, rotary_interleaved: bool = True, scheduler_metadata: Tensor | None = None,
    num_splits: int = 1, pack_gqa: bool | None = None, sm_margin: int = 0,
) -> tuple[Tensor, ...]:
    """`(out, lse, _, _)`, of any kind of call."""
    window = window_size_left, window_size_right
    if all(x is None for x in (k_new, v_new, page_table, kv_batch_idx, leftpad_k, rotary_cos)):
        out, lse = flash_attn_varlen_func(
            q, k, v, cu_seqlens_q, cu_seqlens_k, q.shape[1] if cu_seqlens_q is None else max_seqlen_q,
            k.shape[1] if cu_seqlens_k is None else max_seqlen_k, seqused_q, seqused_k, softmax_scale, causal, qv,
            q_descale, k_descale, v_descale, window, attention_chunk, softcap, num_splits, pack_gqa, False, sm_margin,
            True,
        )
    elif cu_seqlens_k is not None or seqused_q is not None:
        raise NotImplementedError("a cache goes with neither cu_seqlens_k nor seqused_q")
    else:
        out, lse, *_ = flash_attn_with_kvcache(
            q, k, v, k_new, v_new, qv, rotary_cos, rotary_sin, seqused_k, kv_batch_idx, leftpad_k, page_table,
            cu_seqlens_q, cu_seqlens_k_new, max_seqlen_q, seqlens_rotary, q_descale, k_descale, v_descale,
            softmax_scale, causal, window, attention_chunk, softcap, rotary_interleaved, scheduler_metadata, num_splits,
            pack_gqa, sm_margin, True,
        )
    return _with_no_partial_results(out if out_ is None else out_.copy_(out), lse)


def _flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None, sequed_q: Tensor | None = None, sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None, max_seqlen_k: int | None = None, dq: Tensor | None = None,
    dk: Tensor | None = None, dv: Tensor | None = None, softmax_scale: float | None = None, is_causal: bool = False,
    window_size_left: int = -1, window_size_right: int = -1, softcap: float = 0.0, deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """Fills `dq`, `dk` and `dv`, and gives each row's `dout · out`. `sequed` is FlashAttention-3's spelling."""
    return passes.backward(
        dout, (q, k, v), out, softmax_lse, (dq, dk, dv), (cu_seqlens_q, cu_seqlens_k), None, seqused_q=sequed_q,
        seqused_k=sequed_k, max_seqlen_q=length_hint(max_seqlen_q), max_seqlen_k=length_hint(max_seqlen_k),
        dropout_p=0.0, deterministic=deterministic, sm_margin=sm_margin,
        **scoring_options(softmax_scale, is_causal, (window_size_left, window_size_right), softcap, None),
    )[3]
# fmt: on


def _without_idle_sides(window: Window, queries: int | None, keys: int) -> Window:
    """FlashAttention-3 drops a side that can hide no key. Without a window, all queries take the first one's angles."""
    left, right = (int(side) for side in window) if isinstance(window, Tensor) else window
    return -1 if left >= keys - 1 else left, -1 if queries is not None and right >= queries - 1 else right


def _with_no_partial_results(out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
    """FlashAttention-3 adds those of its splits, which are empty when it does not split."""
    return out, lse, lse.new_empty(0), lse.new_empty(0)
