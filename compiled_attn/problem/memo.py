"""Remembers what was worked out from tensors' layouts, since checking and planning cost more than a short kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

from torch import Tensor

from compiled_attn.problem.layout import ALIGNMENT

_CAPACITY = 1024

_caches: list[dict[Hashable, Any]] = []

Result = TypeVar("Result")


def by_layouts(function: Callable[..., Result]) -> Callable[..., Result]:
    """Caches `function(tensors, *options)`, which must neither read nor keep the tensors. Options are hashable."""
    results: dict[Hashable, Result] = {}
    _caches.append(results)

    @functools.wraps(function)
    def cached(tensors: Mapping[str, Tensor], *options: Any) -> Result:
        layouts = [
            (name, x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % ALIGNMENT) for name, x in tensors.items()
        ]
        key = (*layouts, *options)
        if (result := results.get(key)) is None:
            if len(results) >= _CAPACITY:
                results.clear()
            result = results[key] = function(tensors, *options)
        return result

    return cached


def forget() -> None:
    """For whoever changes the tuning tables."""
    for results in _caches:
        results.clear()
