"""The public ops on packed sequences and caches, as typed, documented functions."""

from __future__ import annotations

from numbers import Integral
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias

from compiled_attn.ops.public import causal_bias, packed_masks, ragged_composite
from compiled_attn.ops.public.packed_masks import Side
from compiled_attn.problem.call import Cache, Packed, Sequences
from compiled_attn.problem.ragged_validation import is_expanded
from compiled_attn.problem.records import output_dtype
from compiled_attn.torch_internals import eager


def flash_varlen(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    bias: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    window_left: int | None = None,
    window_right: int | None = None,
    chunk_size: int | None = None,
    align: Literal["top_left", "bottom_right"] = "top_left",
    deterministic: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    sm_margin: int = 0,
    return_lse: bool = False,
) -> Any:
    """`flash` on `B` sequences that are packed one after another. Positions count from each sequence's start.

    Options that are not listed mean what they do in `flash`, or from `qv` on in `flash_kvcache`.

    Args:
        query: `(total_q, H, D)`.
        key: `(total_k, Hkv, D)`.
        value: `(total_k, Hkv, Dv)`.
        cu_seqlens_q: `(B + 1,)`: the row at which each sequence starts, and the end of the last.
        cu_seqlens_k: Likewise.
        seqused_q: `(B,)`: how many of each sequence's rows are in use.
        seqused_k: Likewise.
        max_seqlen_q: A hint: the most queries of a sequence. If it is low, tiles are smaller.
        max_seqlen_k: A hint: the most keys of a sequence.
        attn_mask: Broadcasts to `(B, H, longest queries, longest keys)`, as `bias` does. Each sequence reads it from
            position 0, so it may be larger. One that spans all packed rows needs their number as the hint.
        deterministic: Makes this call's gradients bit-equal from run to run.

    Returns:
        `(total_q, H, Dv)`, and with `return_lse` also `(H, total_q)`. Rows that no sequence uses are never read. They
        give zeros, a log-sum-exp of `-inf` and zero gradients.
    """
    if attn_mask is not None or bias is not None:
        sides = Side(query, cu_seqlens_q, max_seqlen_q), Side(key, cu_seqlens_k, max_seqlen_k)
        packed_masks.refuse_any_in({"attn_mask": attn_mask, "bias": bias}, *sides)
    return (ragged_composite.flash_varlen_with_lse if return_lse else ragged_composite.flash_varlen)(
        query, key, value, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, max_seqlen_q, max_seqlen_k, attn_mask,
        dropout_p, is_causal, scale, enable_gqa, bias, softcap, alibi_slopes, sinks, window_left, window_right,
        chunk_size, align, deterministic, qv, q_descale, k_descale, v_descale, num_splits, sm_margin,
    )  # fmt: skip


def flash_kvcache(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cache_seqlens: Tensor | int | None,
    *,
    key: Tensor | None = None,
    value: Tensor | None = None,
    page_table: Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_seqlens: Tensor | None = None,
    rotary_interleaved: bool = True,
    rotary_per_query: bool = True,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    bias: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    window_left: int | None = None,
    window_right: int | None = None,
    chunk_size: int | None = None,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    sm_margin: int = 0,
    out: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Appends `key` and `value` to a cache in place, and attends to it, aligned bottom right.

    It has no backward: one that reaches its result raises.
    Options that are not listed mean what they do in `flash`.

    Args:
        query: `(B, H, L, D)`, or `(total, H, D)` with `cu_seqlens_q`.
        key_cache: `(B, Hkv, S, D)`, or `(pages, Hkv, page_size, D)` with `page_table`. It has the query's dtype, or is
            FP8 or int8. Any strides work.
        value_cache: Likewise, with `Dv`.
        cache_seqlens: `(B,)`, or one for all: the lengths before appending, which the caller advances. None is `S`.
        key: `(B, Hkv, N, D)`, or packed by `cu_seqlens_k_new`, which defaults to `cu_seqlens_q`. For an 8-bit cache,
            wider keys are divided by `k_descale` and rounded.
        value: Likewise.
        page_table: `(B, pages per sequence)`.
        cache_batch_idx: `(B,)`: each sequence's row of the cache, or of `page_table`.
        cache_leftpad: `(B,)`: slots to ignore at each sequence's start. `cache_seqlens` counts them, positions do not.
        max_seqlen_q: A hint: the most queries of a packed sequence. If it is low, tiles are smaller.
        rotary_cos: `(positions, pairs)`. Turns the first `2 * pairs` columns of `query` and `key`.
        rotary_sin: Likewise.
        rotary_seqlens: `(B,)`: the first new token's row of `rotary_cos`; `cache_seqlens` by default.
        rotary_interleaved: Whether a pair is two neighbours, or one column of each half.
        rotary_per_query: If false, all of a sequence's queries take its first one's angles.
        attn_mask: Broadcasts to `(B, H, L, longest keys)`, as `bias` does.
        qv: Like `query`, with `Dv`. Products are then `q·k + qv·v`, and `scale` defaults to `1 / sqrt(D + Dv)`.
        q_descale: `(B, Hkv)`, float32 and not negative: what an FP8 query stands for when multiplied by it.
        k_descale: Likewise, for an 8-bit cache.
        v_descale: Likewise.
        scheduler_metadata: From `flash_attn.get_scheduler_metadata`. It can save a launch, and changes only rounding.
        num_splits: The number of splits of each sequence's keys. 0 chooses by their lengths, and 1 is
            `batch_invariant` for this call.
        sm_margin: How many multiprocessors to leave to other kernels.
        out: Receives the result.

    Returns:
        The query's shape with `Dv`, in bfloat16 if that is FP8. With `return_lse`, also `(B, H, L)` or `(H, total)`.
    """
    if not (cache_seqlens is None or isinstance(cache_seqlens, Tensor)):
        cache_seqlens = _for_every_sequence(cache_seqlens, query, key_cache, key, page_table, cu_seqlens_q)
    args = (
        query, key_cache, value_cache, cache_seqlens, key, value, page_table, cache_batch_idx, cache_leftpad,
        cu_seqlens_q, cu_seqlens_k_new, max_seqlen_q, rotary_cos, rotary_sin, rotary_seqlens, rotary_interleaved,
        rotary_per_query, attn_mask, is_causal, scale, enable_gqa, bias, softcap, alibi_slopes, sinks, window_left,
        window_right, chunk_size, qv, q_descale, k_descale, v_descale, scheduler_metadata, num_splits, sm_margin,
    )  # fmt: skip
    op = ragged_composite.flash_kvcache_with_lse if return_lse else ragged_composite.flash_kvcache
    if attn_mask is not None or bias is not None:
        if type(attn_mask) is CausalBias or type(bias) is CausalBias:
            causal_bias.refuse_for_sequences()
        packed_masks.refuse_any_in({"attn_mask": attn_mask, "bias": bias}, Side(query, cu_seqlens_q, max_seqlen_q))
    if out is None:
        return op(*args)
    _check_out(out, query, value_cache)
    results = op(*args, out=out)
    result = results[0] if return_lse else results
    if result is not out:
        out.copy_(result)
    return (out, results[1]) if return_lse else out


def _for_every_sequence(
    length: int, query: Tensor, cache: Tensor, key: Tensor | None, pages: Tensor | None, starts: Tensor | None
) -> Tensor:
    if not isinstance(length, (int, Integral, torch.SymInt)):
        raise TypeError(f"cache_seqlens must be a tensor, an integer or None, got a {type(length).__name__}")
    for name, given, rank in (("key_cache", cache, 4), ("page_table", pages, 2), ("cu_seqlens_q", starts, 1)):
        if given is not None and not (isinstance(given, Tensor) and given.ndim == rank):
            found = f"shape {tuple(given.shape)}" if isinstance(given, Tensor) else f"a {type(given).__name__}"
            raise ValueError(f"{name} must be a tensor of rank {rank}, got {found}")
    sequences = Sequences(None if starts is None else Packed(starts), Cache(pages=pages))
    most = sequences.capacity(cache) - (key.shape[2] if key is not None and key.ndim == 4 else 0)
    if not 0 <= length <= most:
        raise ValueError(f"cache_seqlens must be between 0 and {most}, which leaves room to append, got {length}")
    return torch.full((sequences.count(query),), length, dtype=torch.int32, device=query.device)


def _check_out(out: Tensor, query: Tensor, value_cache: Tensor) -> None:
    expected = (*query.shape[:-1], value_cache.shape[-1]), output_dtype(query.dtype), query.device
    if (given := (tuple(out.shape), out.dtype, out.device)) != expected:
        raise ValueError(f"out must have the shape, dtype and device {expected}, got {given}")
    # torch would refuse these too, but only after the append.
    if is_expanded(out):
        raise ValueError(f"out must not be expanded, got strides {out.stride()}")
    if torch.compiler.is_compiling():
        return
    if out.requires_grad and torch.is_grad_enabled() and eager.base_of(out).is_leaf:
        raise ValueError("out must not be a leaf that needs a gradient, or a view of one, unless gradients are off")
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("out was made in inference mode, and can be written to only there")
