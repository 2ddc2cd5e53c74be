"""Autograd's history of what was appended to each cache, so that a gradient for it reaches the calls that read it.

It is kept beside the cache, since autograd cannot record a write to every kind of view. As after torch's own write in
place, it lasts as long as the cache.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from compiled_attn.ops.core import forward_only
from compiled_attn.torch_internals import eager

# For each owner of memory, an empty tensor that depends on all that went into a span of it. Layers may share an owner.
_histories = WeakIdKeyDictionary()


def extend(caches: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Notes that these caches now hold what was computed from `sources`, which need a gradient."""
    (history,) = forward_only.depending_on([*sources, *of(caches)], [torch.empty(0, device=caches[0].device)])
    for owner, span in map(_place, caches):
        _histories.setdefault(owner, {})[span] = history


def of(caches: Iterable[Tensor]) -> list[Tensor]:
    return [
        history
        for owner, (start, end) in map(_place, caches if _histories else ())
        for (first, last), history in _histories.get(owner, {}).items()
        if first < end and start < last
    ]


def is_any_kept() -> bool:
    return len(_histories) > 0


def refuse_any_in(*caches: Tensor) -> None:
    """For a graph that was compiled with no backward, whose results cannot be linked to a history."""
    if of(caches):
        raise NotImplementedError(
            "compiled_attn has no backward for a cache, and this one holds keys or values that need a gradient. "
            "Make this call under torch.no_grad(), or detach them when they are appended"
        )


def _place(cache: Tensor) -> tuple[Any, tuple[int, int]]:
    """Its memory and its span of bytes there. While it is traced, all of its base counts."""
    if type(cache) not in (Tensor, torch.nn.Parameter) or not eager.has_storage(cache):
        return eager.base_of(cache), (0, 1)
    reach = sum((size - 1) * stride for size, stride in zip(cache.shape, cache.stride(), strict=True))
    start = cache.storage_offset()
    return cache.untyped_storage(), (int(start) * cache.itemsize, int(start + reach + 1) * cache.itemsize)
