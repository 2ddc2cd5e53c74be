"""Checks of the lengths and page numbers themselves. Kernels only clamp them, since reading one stalls a GPU's host."""

from __future__ import annotations

import torch
from torch import Tensor

from compiled_attn import settings
from compiled_attn.kernels.launch import Tensors
from compiled_attn.kernels.problem import capacity


def are_checked(device: torch.device) -> bool:
    if device.type != "cuda":
        return device.type == "cpu"
    return settings.is_checking() and not torch.cuda.is_current_stream_capturing()


def check_attention(tensors: Tensors, max_queries: int, max_keys: int, added: Tensor | int = 0) -> None:
    """`added` counts the keys that are yet to be appended."""
    queries = _lengths(tensors, tensors["query"].shape[-2], "cu_seqlens_q", "seqused_q")
    _within("the queries' lengths", queries, max_queries, "max_seqlen_q, or the size of a mask or bias")
    if "cu_seqlens_k" in tensors:
        keys = _lengths(tensors, tensors["key"].shape[-2], "cu_seqlens_k", "seqused_k")
    else:
        keys = _check_cache(tensors, tensors["key"], added)
    _within("the keys' lengths", keys, max_keys, "max_seqlen_k, or the size of a mask or bias")
    for name in ("q_descale", "k_descale", "v_descale"):
        if name in tensors:
            _within(name, tensors[name], torch.finfo(torch.float32).max, "the largest float")
    if "scheduler_metadata" in tensors and (tensors["scheduler_metadata"].diff() < 0).any():
        raise ValueError("scheduler_metadata must come from get_scheduler_metadata, got one that falls")


def new_keys(tensors: Tensors) -> Tensor:
    return _lengths(tensors, tensors["key"].shape[-2], "cu_seqlens_k_new")


def check_append(tensors: Tensors, rotary_per_query: bool) -> None:
    added = new_keys(tensors)
    queries = _lengths(tensors, tensors["query"].shape[-2], "cu_seqlens_q")
    _check_cache(tensors, tensors["key_cache"], added)
    if "rotary_cos" in tensors:
        name = "rotary_seqlens" if "rotary_seqlens" in tensors else "cache_seqlens"
        used = torch.maximum(added, queries if rotary_per_query else queries.clamp(max=1))
        _within(name, tensors[name], len(tensors["rotary_cos"]) - used, "the rows of rotary_cos, less the new tokens")


def _lengths(tensors: Tensors, rows: int, starts: str, used: str = "") -> Tensor:
    if starts not in tensors:
        return torch.full((), rows, device=tensors["query"].device)
    _within(starts, tensors[starts], rows, "the packed rows")
    if ((lengths := tensors[starts].diff()) < 0).any():
        index = int((lengths < 0).nonzero()[0])
        raise ValueError(f"{starts} must never fall, got {tensors[starts][index : index + 2].tolist()} at {index}")
    if used in tensors:
        _within(used, tensors[used], lengths, f"the sequence's rows in {starts}")
    return tensors.get(used, lengths)


def _check_cache(tensors: Tensors, cache: Tensor, added: Tensor | int) -> Tensor:
    """Returns the keys that each sequence has afterwards."""
    pages, page_size = tensors.get("page_table"), cache.shape[-2]
    room = capacity(tensors, cache)
    lengths = tensors.get("cache_seqlens", torch.full((), room, device=cache.device))
    _within("cache_seqlens", lengths, room - added, "the cache's length, less the new keys")
    skips, ends = tensors.get("cache_leftpad", torch.zeros_like(lengths)), lengths + added
    _within("cache_leftpad", skips, lengths, "cache_seqlens")
    if (rows := tensors.get("cache_batch_idx")) is not None:
        _within("cache_batch_idx", rows, len(cache if pages is None else pages) - 1, "the last row")
    if pages is not None:
        firsts = torch.arange(pages.shape[-1], device=cache.device) * page_size
        is_used = (firsts < ends[..., None]) & (firsts + page_size > skips[..., None])
        _within("page_table", (pages if rows is None else pages[rows]) * is_used, len(cache) - 1, "the last page")
    return ends - skips


def _within(name: str, values: Tensor, most: Tensor | float, meaning: str) -> None:
    values, bounds = torch.broadcast_tensors(torch.atleast_1d(values), torch.as_tensor(most, device=values.device))
    if len(wrong := (~((values >= 0) & (values <= bounds))).nonzero()):
        at = tuple(wrong[0].tolist())
        raise ValueError(
            f"{name} must be between 0 and {bounds[at]:.10g} ({meaning}), got {values[at]:.10g} at {list(at)}"
        )
