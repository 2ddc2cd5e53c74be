"""`torch.ops.compiled_attn.flash_varlen` and `flash_kvcache`, each also `_with_lse`, as calls of the ragged ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import get_base
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils.weak import WeakIdKeyDictionary

from compiled_attn.kernels import dispatch
from compiled_attn.ops import checks, forward_only, ragged
from compiled_attn.ops.arguments import are_concrete, autocast, draw_seed, has_heads_inner, in_slots_for, read_options
from compiled_attn.ops.registration import define_composite, is_inductor_tracing, would_reach_kernel
from compiled_attn.ops.transforms import refuse_forward_mode
from compiled_attn.problem.calls import RaggedOptions, traced_layouts
from compiled_attn.problem.layout import ALIGNMENT, Layout, Tensors
from compiled_attn.problem.memo import by_layouts
from compiled_attn.problem.ragged_validation import check_append, check_ragged
from compiled_attn.problem.records import capacity, sequence_count
from compiled_attn.problem.validation import check_devices

_SHARED = (
    "SymInt? max_seqlen_q=None, Tensor? attn_mask=None, bool is_causal=False, float? scale=None, "
    "bool enable_gqa=False, Tensor? bias=None, float? softcap=None, Tensor? alibi_slopes=None, Tensor? sinks=None, "
    "SymInt? window_left=None, SymInt? window_right=None, SymInt? chunk_size=None, Tensor? qv=None, "
    "Tensor? q_descale=None, Tensor? k_descale=None, Tensor? v_descale=None, int num_splits=0, int sm_margin=0"
)
VARLEN = (
    "Tensor query, Tensor key, Tensor value, Tensor cu_seqlens_q, Tensor cu_seqlens_k, *, Tensor? seqused_q=None, "
    'Tensor? seqused_k=None, SymInt? max_seqlen_k=None, float dropout_p=0.0, str align="top_left", '
    f"bool deterministic=False, {_SHARED}"
)
_KVCACHE = (
    "Tensor query, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor? cache_seqlens, *, Tensor? key=None, "
    "Tensor? value=None, Tensor? page_table=None, Tensor? cache_batch_idx=None, Tensor? cache_leftpad=None, "
    "Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k_new=None, Tensor? rotary_cos=None, Tensor? rotary_sin=None, "
    "Tensor? rotary_seqlens=None, bool rotary_interleaved=True, bool rotary_per_query=True, "
    f"Tensor? scheduler_metadata=None, {_SHARED}"
)
_NUMBERS = {
    "max_seqlen_q": None,
    "max_seqlen_k": None,
    "dropout_p": 0.0,
    "is_causal": False,
    "scale": None,
    "softcap": None,
    "window_left": None,
    "window_right": None,
    "chunk_size": None,
    "align": "top_left",
    "num_splits": 0,
    "sm_margin": 0,
    "deterministic": False,
}
_ONLY_WITH_KEY = ("value", "cu_seqlens_k_new", "rotary_cos", "rotary_sin", "rotary_seqlens")

Results = tuple[Tensor, Tensor, Tensor]

# For the tensor that holds a cache, the last keys or values appended that need a gradient. Autograd cannot record a
# write to every kind of view.
_awaiting_gradients = WeakIdKeyDictionary()


def varlen(*args: Any, **given: Any) -> Results:
    """(out, row_max, log_sum)."""
    return attend(*varlen_arguments(*args, **given))


def varlen_arguments(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, **given: Any
) -> tuple[tuple[Any, ...], bool]:
    """The forward op's, and whether the dispatcher may be skipped."""
    given.update(zip(("query", "key", "value"), autocast(query, key, value), strict=True))
    tensors = _tensors_in(given) | {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    _unpack(tensors, ("query", "qv", "key", "value"), is_packed=True)
    options, is_direct = _work_out(tensors, given)
    return _flatten(tensors, options), is_direct


def kvcache(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cache_seqlens: Tensor | None,
    out: Tensor | None = None,
    append: Callable[..., Any] = ragged.cache_append,
    **given: Any,
) -> Results:
    """Likewise. The result is `out` if a kernel can write there, and otherwise a new tensor."""
    refuse_forward_mode("flash_kvcache")
    given.update(query=query, key_cache=key_cache, value_cache=value_cache, cache_seqlens=cache_seqlens)
    tensors = _tensors_in(given)
    sources = _gradient_sources(tensors) if torch.is_grad_enabled() else []
    if out is not None and (sources or out.requires_grad):
        out = None  # the caller's copy is a write that autograd sees
    tensors = {name: x.detach() if x.requires_grad else x for name, x in tensors.items()}
    if "key" in tensors and tensors["key"].ndim == 3 and "cu_seqlens_q" in tensors:
        tensors.setdefault("cu_seqlens_k_new", tensors["cu_seqlens_q"])
    _unpack(tensors, ("query", "qv"), "cu_seqlens_q" in tensors)
    _unpack(tensors, ("key", "value"), "cu_seqlens_k_new" in tensors)
    options, is_direct = _work_out(tensors, given | {"align": "bottom_right"})
    caches = {"key": tensors["key_cache"], "value": tensors["value_cache"]}
    if "key" in tensors:
        if are_concrete(tensors, ()):
            dispatch.check_forward_after_append(*ragged.separate(_flatten(tensors | caches, options)), tensors)
        switches = given.get("rotary_interleaved", True), given.get("rotary_per_query", True)
        append = ragged.run_append if is_direct else _append_to_copies if _would_fix_offsets(caches) else append
        rotated, tensors["cache_seqlens"] = append(*map(tensors.get, ragged.APPENDED), *switches)
        if "rotary_cos" in tensors:
            tensors["query"] = rotated
    results = attend(_flatten(tensors | caches, options), is_direct, out)
    return forward_only.depending_on(sources, results) if sources else results


def _gradient_sources(tensors: Tensors) -> list[Tensor]:
    """What needs a gradient through this call, or was appended to its caches by an earlier one."""
    sources = {name: x for name, x in tensors.items() if x.requires_grad}
    if not (sources or _awaiting_gradients):
        return []
    for name in ("key", "value"):
        cache = tensors[f"{name}_cache"]
        owner = cache if cache._base is None else cache._base
        if name in sources:
            _awaiting_gradients[owner] = sources[name]
        elif owner in _awaiting_gradients:
            sources[name] = _awaiting_gradients[owner]
    return list(sources.values())


def _would_fix_offsets(caches: Tensors) -> bool:
    """Back ends other than Inductor write to a view at the offset that it was traced with. They copy a cache anyway."""
    is_view = any(isinstance(x, FunctionalTensor) and get_base(x) is not None for x in caches.values())
    return is_view and torch._guards.CompileContext.try_get() is not None and not is_inductor_tracing()


def _append_to_copies(key_cache: Any, value_cache: Any, *args: Any) -> Any:
    keys, values = key_cache.clone(), value_cache.clone()
    results = ragged.cache_append(keys, values, *args)
    key_cache.copy_(keys)
    value_cache.copy_(values)
    return results


def _tensors_in(given: Mapping[str, Any]) -> Tensors:
    return {name: x for name, x in given.items() if isinstance(x, Tensor)}


def _unpack(tensors: Tensors, names: Sequence[str], is_packed: bool) -> None:
    """Gives these tensors the axes that the ragged ops take."""
    for name in filter(tensors.__contains__, names):
        if tensors[name].ndim != (3 if is_packed else 4):
            expected = "(tokens, heads, dim), as it is packed" if is_packed else "(batch, heads, length, dim)"
            raise ValueError(f"{name} must have shape {expected}, got {tuple(tensors[name].shape)}")
        if is_packed:
            tensors[name] = tensors[name].transpose(0, 1).unsqueeze(0)


def _work_out(tensors: Tensors, given: Mapping[str, Any]) -> tuple[RaggedOptions, bool]:
    """The forward's options, and whether the dispatcher may be skipped."""
    numbers = [given.get(name, default) for name, default in _NUMBERS.items()]
    if not are_concrete(tensors, numbers):
        return _checked_options(tensors, *numbers), False
    return _remembered_options(tensors, *numbers), would_reach_kernel(tensors.values())


def _checked_options(tensors: Tensors, *numbers: Any) -> RaggedOptions:
    max_seqlen_q, max_seqlen_k, dropout_p, is_causal, scale, softcap, left, right, chunk, align, *scheduling = numbers
    checks.check_numbers(dropout_p, scale, softcap, left, right, chunk, align)
    checks.check_counts(
        max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k, num_splits=scheduling[0], sm_margin=scheduling[1]
    )
    layouts, query = traced_layouts(tensors), tensors["query"]
    check_devices(tensors, query.device)
    key = _check_layouts(layouts, dropout_p)

    is_packed = "cu_seqlens_q" in tensors
    queries = _longest(tensors, -2, max_seqlen_q, query.shape[2]) if is_packed else query.shape[2]
    keys = _longest(tensors, -1, max_seqlen_k, capacity(layouts, key))
    shape = sequence_count(layouts, layouts["query"]), query.shape[1], queries, keys
    if chunk is not None:  # without a tile map, only a window lets tiles be skipped
        left, right = (chunk - 1 if size is None else torch.sym_min(size, chunk - 1) for size in (left, right))
    variant, ints, floats = read_options(tensors, shape, 0, is_causal, softcap, left, right, chunk)
    width = query.shape[-1] + (tensors["qv"].shape[-1] if "qv" in tensors else 0)
    switches = is_packed or has_heads_inner(query), align == "bottom_right"
    scale = 1 / math.sqrt(width) if scale is None else scale
    return RaggedOptions._make(
        [ints, floats, queries, keys, scale, dropout_p, *switches, *scheduling, variant.text, False]
    )


_remembered_options = by_layouts(_checked_options)


def _check_layouts(layouts: Mapping[str, Layout], dropout_p: float) -> Layout:
    """Returns the keys that are attended to."""
    if layouts["query"].shape[-1] == 0:
        raise ValueError("query must have a head dim of at least 1, got 0")
    if "key_cache" not in layouts:
        check_ragged(layouts, dropout_p)
        return layouts["key"]
    if "key" in layouts and "value" not in layouts:
        raise ValueError("key and value are appended together, got no value")
    if "key" in layouts:
        check_append(layouts)
        added, room = layouts["key"].shape[2], capacity(layouts, layouts["key_cache"])
        if "cu_seqlens_k_new" not in layouts and added > room:
            raise ValueError(f"key must fit into a cache of {room}, got {added} rows")
    elif given := [name for name in _ONLY_WITH_KEY if name in layouts]:
        raise ValueError(f"{given[0]} is for appending, got no key")
    else:
        check_ragged(layouts, 0, "key_cache", "value_cache")
    return layouts["key_cache"]


def _longest(tensors: Tensors, axis: int, given: int | None, rows: int) -> Any:
    """A bound on the sequences' lengths. No sequence is longer than a mask or a bias."""
    for name in ("attn_mask", "bias"):
        if name in tensors and tensors[name].ndim >= -axis and tensors[name].shape[axis] != 1:
            return tensors[name].shape[axis]
    return rows if given is None else torch.sym_min(given, rows)


def _flatten(tensors: Tensors, options: RaggedOptions) -> tuple[Any, ...]:
    if options.dropout_p:
        tensors["seed"] = draw_seed(tensors["query"].device)
    return *map(tensors.get, ragged.TENSORS[: -ragged.SLOTS]), *in_slots_for(tensors), None, *options[:-1]


def attend(args: Sequence[Any], is_direct: bool, out: Tensor | None = None) -> Results:
    """Runs the forward op, and gives its results the public axes."""
    is_packed = args[ragged.TENSORS.index("cu_seqlens_q")] is not None
    if is_direct and out is not None:
        results = _attend_into(out.transpose(0, 1).unsqueeze(0) if is_packed else out, args)
    else:
        results = (ragged.run_forward if is_direct else ragged.ragged_forward)(*args)
    if not is_packed:
        return results
    out, row_max, log_sum = (result.squeeze(0) for result in results)  # the backward of an index would copy
    return out.transpose(0, 1), row_max, log_sum


def _attend_into(out: Tensor, args: Sequence[Any]) -> Results:
    tensors, options = ragged.separate(args)
    expected = Layout.packed(out.dtype, out.shape, options.heads_inner)
    if Layout.of(out).broadcast_strides == expected.broadcast_strides and out.data_ptr() % ALIGNMENT == 0:
        tensors["out"] = out
        torch.autograd.graph.increment_version(out)
    return dispatch.forward(tensors, options)


def _define(name: str, arguments: str, run: Callable[..., Results]) -> None:
    def with_lse(*args: Any, **options: Any) -> tuple[Tensor, Tensor]:
        out, row_max, log_sum = run(*args, **options)
        return out, row_max + log_sum

    define_composite(name, f"({arguments}) -> Tensor", lambda *args, **options: run(*args, **options)[0])
    define_composite(f"{name}_with_lse", f"({arguments}) -> (Tensor, Tensor)", with_lse)


_define("flash_varlen", VARLEN, varlen)
_define("flash_kvcache", _KVCACHE, kvcache)
