"""`torch.ops.compiled_attn.flash_varlen` and `flash_kvcache`, each also `_with_lse`, as calls of the core ops."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compiled_attn.ops import appending, checks, core, forward_only
from compiled_attn.ops.arguments import Numbers, Options, Terms, autocast, draw_seed, read_options
from compiled_attn.ops.registration import CompositeOp
from compiled_attn.ops.signature import rotary_of
from compiled_attn.ops.transforms import is_differentiated, refuse_forward_mode
from compiled_attn.problem.call import Append, Cache, Call, Descales, Packed, Sequences, map_tensors
from compiled_attn.problem.ragged_validation import check_append, check_ragged
from compiled_attn.problem.validation import check_devices
from compiled_attn.runtime.launcher import Launchers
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


def varlen(*args: Any, **given: Any) -> core.Results:
    return attend(*varlen_call(*args, **given))


def varlen_call(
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
) -> tuple[Call[Tensor], bool]:
    """And whether it may go straight to its kernel."""
    terms, descales = Terms(attn_mask, bias, alibi_slopes, sinks), Descales(q_descale, k_descale, v_descale)
    options = Options(dropout_p, is_causal, scale, softcap, window_left, window_right, chunk_size, align)
    queries, keys = Packed(cu_seqlens_q, seqused_q), Packed(cu_seqlens_k, seqused_k)
    tensors = query, key, value, qv, *terms, *descales, *queries, *keys
    inputs = map(_with_batch, ("query", "key", "value", "qv"), (*autocast(query, key, value), qv), [True] * 4)
    query, key, value, qv = inputs
    hints = _hint(max_seqlen_q), _hint(max_seqlen_k)
    sequences = Sequences(
        queries, keys, qv, descales, *hints, align == "bottom_right", num_splits, sm_margin, deterministic
    )
    is_ordinary = eager.are_ordinary(tensors)
    numbers = (_remembered_numbers if is_ordinary else _numbers)(query, key, value, sequences, terms, options)
    seed = draw_seed(query.device) if dropout_p else None
    call: Any = Call._make([query, key, value, sinks, seed, None, terms.in_slots(), *numbers, sequences])
    return call, is_ordinary and not is_differentiated(tensors)


def kvcache(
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
    out: Tensor | None = None,
    append_op: Callable[..., Any] = core.cache_append,
) -> core.Results:
    """The result is `out` if a kernel can write there, and otherwise a new tensor."""
    refuse_forward_mode("flash_kvcache")
    terms, descales = Terms(attn_mask, bias, alibi_slopes, sinks), Descales(q_descale, k_descale, v_descale)
    options = Options(0.0, is_causal, scale, softcap, window_left, window_right, chunk_size, "bottom_right")
    cache = Cache(cache_seqlens, cache_batch_idx, cache_leftpad, page_table, scheduler_metadata)
    new = key, value, cu_seqlens_k_new, rotary_cos, rotary_sin, rotary_seqlens
    tensors = query, key_cache, value_cache, qv, cu_seqlens_q, *new, *terms, *descales, *cache
    sources = appending.gradient_sources(tensors, key_cache, value_cache, key, value)
    if out is not None and (sources or out.requires_grad):
        out = None  # the caller's copy is a write that autograd sees

    is_packed = cu_seqlens_q is not None
    query, qv = _with_batch("query", query, is_packed), _with_batch("qv", qv, is_packed)
    queries = None if cu_seqlens_q is None else Packed(cu_seqlens_q)
    sequences = Sequences(queries, cache, qv, descales, _hint(max_seqlen_q), MAX_SIZE, True, num_splits, sm_margin)
    append = _append_of(query, key_cache, value_cache, sequences, rotary_interleaved, rotary_per_query, *new)
    is_ordinary = eager.are_ordinary(tensors)
    read = _remembered_numbers if is_ordinary else _numbers
    numbers = read(query, key_cache, value_cache, sequences, terms, options, append)
    call: Any = Call._make([query, key_cache, value_cache, sinks, None, None, terms.in_slots(), *numbers, sequences])
    if sources:
        call, append = map_tensors(lambda x: x.detach() if x.requires_grad else x, (call, append))
    if append is not None:
        call = appending.after(append, call, is_ordinary, append_op)
    results = attend(call, is_ordinary, out)
    return forward_only.depending_on(sources, results) if sources else results


def attend(call: Call[Tensor], is_direct: bool, out: Tensor | None = None) -> core.Results:
    """Its results have the public axes."""
    is_packed = call.sequences is not None and call.sequences.queries is not None
    if out is not None and is_direct:
        torch.autograd.graph.increment_version(out)
    results = core.attend(call, is_direct, _with_batch("out", out, is_packed))
    if not is_packed:
        return results
    out, row_max, log_sum = (result.squeeze(0) for result in results)  # the backward of an index would copy
    return out.transpose(0, 1), row_max, log_sum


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


def _numbers(
    query: Any,
    key: Any,
    value: Any,
    sequences: Sequences[Any],
    terms: Terms,
    options: Options,
    append: Append[Any] | None = None,
) -> Numbers:
    """It makes all the checks that need no value, for tensors or their layouts."""
    checks.check_counts(
        max_seqlen_q=sequences.max_queries,
        max_seqlen_k=sequences.max_keys,
        num_splits=sequences.splits,
        sm_margin=sequences.spared_multiprocessors,
    )
    if query.shape[-1] == 0:
        raise ValueError("query must have a head dim of at least 1, got 0")
    call = Call(query, key, value, dropout_p=options.dropout_p, sequences=sequences)
    check_devices(append or call, query.device)
    if append is None:
        check_ragged(call, "" if sequences.packed_keys else "_cache")
    else:
        check_append(append)
        if append.new_keys is None and (added := append.key.shape[2]) > (room := sequences.capacity(key)):
            raise ValueError(f"key must fit into a cache of {room}, got {added} rows")
    queries = _longest(terms, -2, query.shape[2]) if sequences.queries else query.shape[2]
    shape = sequences.count(query), query.shape[1], queries, _longest(terms, -1, sequences.capacity(key))
    numbers = read_options(query, terms, options, shape, is_ragged=True)
    if sequences.qv is not None and options.scale is None:
        numbers = numbers._replace(scale=1 / math.sqrt(query.shape[-1] + sequences.qv.shape[-1]))
    return numbers._replace(heads_inner=True) if sequences.queries else numbers


_remembered_numbers = Launchers(_numbers)


def _longest(terms: Terms, axis: int, rows: int) -> int:
    """A bound on the sequences' lengths. No sequence is longer than a mask or a bias."""
    for tensor in (terms.attn_mask, terms.bias):
        if tensor is not None and tensor.ndim >= -axis and tensor.shape[axis] != 1:
            return tensor.shape[axis]
    return rows


def _define(name: str, arguments: str, run: Callable[..., core.Results]) -> tuple[CompositeOp, CompositeOp]:
    def with_lse(*args: Any, **options: Any) -> tuple[Tensor, Tensor]:
        out, row_max, log_sum = run(*args, **options)
        return out, row_max + log_sum

    return (
        CompositeOp(name, f"({arguments}) -> Tensor", lambda *args, **options: run(*args, **options)[0]),
        CompositeOp(f"{name}_with_lse", f"({arguments}) -> (Tensor, Tensor)", with_lse),
    )


flash_varlen, flash_varlen_with_lse = _define("flash_varlen", VARLEN, varlen)
flash_kvcache, flash_kvcache_with_lse = _define("flash_kvcache", _KVCACHE, kvcache)
