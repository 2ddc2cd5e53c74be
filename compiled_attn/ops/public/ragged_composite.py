"""`torch.ops.compiled_attn.flash_varlen` and `flash_kvcache`, each also `_with_lse`, as calls of the core ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from compiled_attn.ops import core
from compiled_attn.ops.core import cache_history, forward_only
from compiled_attn.ops.core.signature import rotary_of
from compiled_attn.ops.public import appending
from compiled_attn.ops.public.arguments import Options, Terms, draw_seed
from compiled_attn.ops.public.op import PublicOp
from compiled_attn.ops.public.request import Request, call_for
from compiled_attn.ops.transforms import refuse_forward_mode
from compiled_attn.problem.call import Append, Cache, Call, Descales, Packed, Sequences, map_tensors, tensors_in
from compiled_attn.torch_internals import eager
from compiled_attn.variant.bounds import MAX_SIZE

VARLEN = (
    "Tensor query, Tensor key, Tensor value, Tensor cu_seqlens_q, Tensor cu_seqlens_k, *, Tensor? seqused_q=None, "
    "Tensor? seqused_k=None, SymInt? max_seqlen_q=None, SymInt? max_seqlen_k=None, Tensor? attn_mask=None, "
    "float dropout_p=0.0, bool is_causal=False, float? scale=None, bool enable_gqa=False, Tensor? bias=None, "
    "float? softcap=None, Tensor? alibi_slopes=None, Tensor? sinks=None, SymInt? window_left=None, "
    'SymInt? window_right=None, SymInt? chunk_size=None, str align="top_left", bool deterministic=False, '
    "Tensor? qv=None, Tensor? q_descale=None, Tensor? k_descale=None, Tensor? v_descale=None, int num_splits=0, "
    "int sm_margin=0"
)
_KVCACHE = (
    "Tensor query, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor? cache_seqlens, *, Tensor? key=None, "
    "Tensor? value=None, Tensor? page_table=None, Tensor? cache_batch_idx=None, Tensor? cache_leftpad=None, "
    "Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k_new=None, SymInt? max_seqlen_q=None, Tensor? rotary_cos=None, "
    "Tensor? rotary_sin=None, Tensor? rotary_seqlens=None, bool rotary_interleaved=True, bool rotary_per_query=True, "
    "Tensor? attn_mask=None, bool is_causal=False, float? scale=None, bool enable_gqa=False, Tensor? bias=None, "
    "float? softcap=None, Tensor? alibi_slopes=None, Tensor? sinks=None, SymInt? window_left=None, "
    "SymInt? window_right=None, SymInt? chunk_size=None, Tensor? qv=None, Tensor? q_descale=None, "
    "Tensor? k_descale=None, Tensor? v_descale=None, Tensor? scheduler_metadata=None, int num_splits=0, "
    "int sm_margin=0"
)
_ONLY_WITH_KEY = ("value", "cu_seqlens_k_new", "rotary_cos", "rotary_sin", "rotary_seqlens")


def read_varlen(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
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
    align: str = "top_left",
    deterministic: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    sm_margin: int = 0,
) -> Request:
    terms, descales = Terms(attn_mask, bias, alibi_slopes, sinks), Descales(q_descale, k_descale, v_descale)
    options = Options(dropout_p, is_causal, scale, softcap, window_left, window_right, chunk_size, align)
    queries, keys = Packed(cu_seqlens_q, seqused_q), Packed(cu_seqlens_k, seqused_k)
    query, key, value, qv = map(_with_batch, ("query", "key", "value", "qv"), (query, key, value, qv), [True] * 4)
    hints, aligns_ends = (_hint(max_seqlen_q), _hint(max_seqlen_k)), align == "bottom_right"
    sequences = Sequences(queries, keys, qv, descales, *hints, aligns_ends, num_splits, sm_margin, deterministic)
    return Request(query, key, value, terms, options, sequences)


def varlen_call(request: Request) -> Call[Tensor]:
    call = call_for(request, eager.are_ordinary(tensors_in(request)))
    return call._replace(seed=draw_seed(call.query.device)) if call.dropout_p else call


def attend_varlen(request: Request) -> Sequence[Tensor]:
    return request.with_public_axes(core.attend(varlen_call(request)))


def read_kvcache(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cache_seqlens: Tensor | None,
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
) -> Request:
    terms, descales = Terms(attn_mask, bias, alibi_slopes, sinks), Descales(q_descale, k_descale, v_descale)
    options = Options(0.0, is_causal, scale, softcap, window_left, window_right, chunk_size, "bottom_right")
    cache = Cache(cache_seqlens, cache_batch_idx, cache_leftpad, page_table, scheduler_metadata)
    new = key, value, cu_seqlens_k_new, rotary_cos, rotary_sin, rotary_seqlens
    is_packed = cu_seqlens_q is not None
    query, qv = _with_batch("query", query, is_packed), _with_batch("qv", qv, is_packed)
    queries = None if cu_seqlens_q is None else Packed(cu_seqlens_q)
    sequences = Sequences(queries, cache, qv, descales, _hint(max_seqlen_q), MAX_SIZE, True, num_splits, sm_margin)
    append = _append_of(query, key_cache, value_cache, sequences, rotary_interleaved, rotary_per_query, *new)
    return Request(query, key_cache, value_cache, terms, options, sequences, append)


def attend_kvcache(request: Request, append_op: Callable[..., Any] = core.cache_append) -> Sequence[Tensor]:
    refuse_forward_mode("flash_kvcache")
    tensors, caches = list(tensors_in(request)), (request.key, request.value)
    appended = (request.append.key, request.append.value) if request.append else ()  # before they are detached
    if sources := appending.gradient_sources(tensors, caches):
        request = map_tensors(lambda x: x.detach() if x.requires_grad else x, request)
    is_ordinary = eager.are_ordinary(tensors)
    call = call_for(request, is_ordinary)
    if request.append is not None:
        call = appending.after(request.append, call, is_ordinary, append_op)
    if not sources:
        return request.with_public_axes(core.attend(call if is_ordinary else appending.without_sources(call)))
    if new := [x for x in appended if x.requires_grad]:
        cache_history.extend(caches, new)
    out, row_max, log_sum = request.with_public_axes(core.attend(call))
    out, log_sum = forward_only.depending_on(sources, (out, log_sum))
    return out, row_max, log_sum


def _with_batch(name: str, tensor: Any, is_packed: bool) -> Any:
    """With the axes that the core ops take."""
    if tensor is None:
        return None
    if tensor.ndim != (3 if is_packed else 4):
        expected = "(tokens, heads, dim), as it is packed" if is_packed else "(batch, heads, length, dim)"
        raise ValueError(f"{name} must have shape {expected}, got {tuple(tensor.shape)}")
    return tensor.transpose(0, 1).unsqueeze(0) if is_packed else tensor


def _hint(longest: int | None) -> int:
    return MAX_SIZE if longest is None else longest


def _append_of(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    sequences: Sequences[Tensor],
    interleaved: bool,
    per_query: bool,
    key: Tensor | None,
    *others: Any,
) -> Append[Tensor] | None:
    if key is None:
        for name, given in zip(_ONLY_WITH_KEY, others, strict=True):
            if given is not None:
                raise ValueError(f"{name} is for appending, got no key")
        return None
    value, starts, cos, sin, offsets = others
    if value is None:
        raise ValueError("key and value are appended together, got no value")
    packed = Packed(starts) if starts is not None else sequences.queries if key.ndim == 3 else None
    key, value = _with_batch("key", key, packed is not None), _with_batch("value", value, packed is not None)
    rotary = rotary_of(cos, sin, offsets, interleaved, per_query)
    return Append(key_cache, value_cache, query, key, value, sequences, packed, rotary)


flash_varlen, flash_varlen_with_lse = (
    PublicOp("flash_varlen", VARLEN, read_varlen, attend_varlen, with_lse) for with_lse in (False, True)
)
flash_kvcache, flash_kvcache_with_lse = (
    PublicOp("flash_kvcache", _KVCACHE, read_kvcache, attend_kvcache, with_lse) for with_lse in (False, True)
)
