"""The write to a cache that comes before `flash_kvcache`'s attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_attn.kernels import dispatch
from compiled_attn.ops import core
from compiled_attn.ops.core import cache_history
from compiled_attn.ops.core.signature import flatten_append
from compiled_attn.problem.call import Append, Call
from compiled_attn.torch_internals import compiler, eager


def after(append: Append[Tensor], call: Call[Tensor], is_ordinary: bool, op: Callable[..., Any]) -> Call[Tensor]:
    """Appends with `op`, and gives the call that then reads the cache."""
    if is_ordinary or not (
        eager.detect_fake_mode(list(call[:3])) or eager.are_transforms_active() or call.query.is_meta
    ):
        dispatch.check_forward_after(append, call)
    if not is_ordinary and _would_fix_offsets(call.key, call.value):
        op = _append_to_copies
    return call.after(append, *op(*flatten_append(append)))


def gradient_sources(tensors: Sequence[Tensor], caches: Sequence[Tensor]) -> list[Tensor]:
    """What needs a gradient through a call with these `tensors`, or was appended to its caches by an earlier one."""
    return [x for x in tensors if x.requires_grad] + cache_history.of(caches) if torch.is_grad_enabled() else []


def without_sources(call: Call[Tensor]) -> Call[Tensor]:
    """A traced call that has no `gradient_sources`. When it runs, its cache may hold some from another graph."""
    if call.sequences is None or not (torch.is_grad_enabled() and compiler.is_inside_torch_compile()):
        return call
    return call._replace(sequences=call.sequences._replace(has_no_gradient=True))


def _would_fix_offsets(*caches: Tensor) -> bool:
    """Back ends other than Inductor write to a view at the offset that it was traced with. They copy a cache anyway."""
    is_view = any(map(compiler.is_functional_view, caches))
    return is_view and compiler.is_inside_torch_compile() and not compiler.is_inductor_tracing()


def _append_to_copies(key_cache: Any, value_cache: Any, *args: Any) -> Any:
    keys, values = key_cache.clone(), value_cache.clone()
    results = core.cache_append(keys, values, *args)
    key_cache.copy_(keys)
    value_cache.copy_(values)
    return results
