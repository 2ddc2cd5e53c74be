"""Remembers which caches hold keys or values that need a gradient, for calls that autograd cannot link to those.

A compiled graph is traced on other tensors than it runs on, so it cannot tell what another graph has appended, or will
read. The ops can, and so refuse a call whose share of a gradient a backward would leave out.
"""

from __future__ import annotations

import weakref

import torch
from torch import Tensor

# The spans of bytes in each storage, since the caches of all layers may share one.
_spans: weakref.WeakKeyDictionary[torch.UntypedStorage, set[tuple[int, int]]] = weakref.WeakKeyDictionary()


def note(*caches: Tensor) -> None:
    for cache in caches:
        _spans.setdefault(cache.untyped_storage(), set()).add(_span(cache))


def are_any() -> bool:
    return len(_spans) > 0


def refuse_any_in(*caches: Tensor) -> None:
    for cache in caches if _spans else ():
        start, end = _span(cache)
        if any(first < end and start < last for first, last in _spans.get(cache.untyped_storage(), ())):
            raise NotImplementedError(
                "compiled_attn has no backward for a cache, and this one holds keys or values that need a gradient. "
                "Make this call under torch.no_grad(), or detach them when they are appended"
            )


def _span(cache: Tensor) -> tuple[int, int]:
    reach = sum((size - 1) * stride for size, stride in zip(cache.shape, cache.stride(), strict=True))
    return cache.data_ptr(), cache.data_ptr() + (reach + 1) * cache.itemsize
