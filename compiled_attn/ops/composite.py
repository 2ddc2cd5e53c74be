"""`torch.ops.compiled_attn.flash` and `flash_with_lse`: options become a variant, and the core ops do the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_attn.ops import checks, core, nested, sharded
from compiled_attn.ops.arguments import Numbers, Options, Terms, autocast, draw_seed, read_options
from compiled_attn.ops.registration import CompositeOp
from compiled_attn.ops.transforms import is_differentiated
from compiled_attn.problem.call import Call
from compiled_attn.problem.layout import RANK
from compiled_attn.runtime.launcher import Launchers
from compiled_attn.torch_internals import eager

ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0.0, bool is_causal=False, *, "
    "float? scale=None, bool enable_gqa=False, Tensor? bias=None, float? softcap=None, Tensor? alibi_slopes=None, "
    "Tensor? sinks=None, SymInt? window_left=None, SymInt? window_right=None, SymInt? chunk_size=None, "
    'str align="top_left"'
)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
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
    *,
    shard: int = 0,
) -> Sequence[Tensor]:
    """(out, row_max, log_sum). Each `shard` has a dropout mask of its own, even if the ranks share a seed."""
    terms = Terms(attn_mask, bias, alibi_slopes, sinks)
    options = Options(dropout_p, is_causal, scale, softcap, window_left, window_right, chunk_size, align)
    tensors = query, key, value, *terms
    is_ordinary = eager.are_ordinary(tensors)
    if not is_ordinary and nested.has_any(query, key, value):
        return nested.attend(query, key, value, terms, options)
    call = dense_call(query, key, value, terms, options, is_ordinary)
    is_direct = is_ordinary and not is_differentiated(tensors)

    def run(call: Call[Tensor]) -> Sequence[Tensor]:
        if dropout_p:
            call = call._replace(seed=draw_seed(query.device, shard))
        return sharded.attend(call) if not is_ordinary and sharded.has_any(tensors) else core.attend(call, is_direct)

    results = run(call) if call.query.ndim <= RANK else _over_extra_dims(run, call)
    return results if query.ndim > 2 or key.ndim > 2 or value.ndim > 2 else [result.squeeze(0) for result in results]


def dense_call(
    query: Tensor, key: Tensor, value: Tensor, terms: Terms, options: Options, is_ordinary: bool = False
) -> Call[Tensor]:
    """Checked, but without its seed and its tile map. The checks of ordinary tensors are remembered."""
    read = _remembered_numbers if is_ordinary else _numbers
    query, key, value = autocast(query, key, value)
    if not (numbers := read(query, key, value, terms, options)):
        query, key, value = broadcast(query, key, value)
        numbers = read(query, key, value, terms, options)
    return Call(query, key, value, terms.sinks, None, None, terms.in_slots(), *numbers)


def _numbers(query: Any, key: Any, value: Any, terms: Terms, options: Options) -> Numbers | tuple[()]:
    """Empty if the inputs must be broadcast first."""
    if not _are_broadcast(query, key, value):
        return ()
    checks.check_inputs(query, key, value)
    checks.check_heads(query, key)
    return read_options(query, terms, options, (*query.shape[:-1], key.shape[-2]))


_remembered_numbers = Launchers(_numbers)


def _are_broadcast(query: Any, key: Any, value: Any) -> bool:
    if not (key.ndim == value.ndim == query.ndim > 2 and key.shape[:-2] == value.shape[:-2]):
        return False
    return query.shape[:-3] == key.shape[:-3] and not query.shape[-3] == 1 != key.shape[-3]


def broadcast(*tensors: Tensor) -> Sequence[Tensor]:
    """Query, key and value with a head dimension and the same leading ones, checked."""
    for name, tensor in zip(("query", "key", "value"), tensors, strict=True):
        if tensor.ndim < 2:
            raise ValueError(f"{name} must have shape (..., length, head dim), got {tuple(tensor.shape)}")
    query, key, value = (x.unsqueeze(0) if x.ndim == 2 else x for x in tensors)
    checks.check_inputs(query, key, value)
    if not _are_broadcast(query, key, value):
        try:
            *leading, key_heads = torch.broadcast_shapes((*query.shape[:-3], 1), key.shape[:-2], value.shape[:-2])
        except RuntimeError:
            shapes = ", ".join(str(tuple(x.shape)) for x in tensors)
            raise ValueError(f"the leading dims of query, key and value must broadcast, got shapes {shapes}") from None
        query = query.expand(*leading, key_heads if query.shape[-3] == 1 else -1, -1, -1)
        key, value = (x.expand(*leading, key_heads, -1, -1) for x in (key, value))
    checks.check_heads(query, key)
    return query, key, value


def _over_extra_dims(run: Callable[[Call[Tensor]], Sequence[Tensor]], call: Call[Tensor]) -> Sequence[Tensor]:
    """The kernels index two batch dimensions. Any before those are looped over, so that no mask is expanded."""
    if (rank := call.query.ndim) <= RANK:
        return run(call)

    def at(index: int) -> Call[Tensor]:
        def pick(tensor: Any) -> Any:
            if tensor is None or tensor.ndim < rank:
                return tensor
            return tensor[index] if tensor.shape[0] > index else tensor.sum(0, dtype=tensor.dtype)  # sizes 1 and 0

        query, key, value, *tensors = map(pick, (*call[:3], *call.tensors))
        return call._replace(query=query, key=key, value=value, tensors=tensors)

    count = call.query.shape[0]
    each = [_over_extra_dims(run, at(index)) for index in range(max(count, 1))]
    return [torch.stack(results)[:count] for results in zip(*each, strict=True)]


def _with_lse(*args: Any, **options: Any) -> tuple[Tensor, Tensor]:
    out, row_max, log_sum = attend(*args, **options)
    return out, row_max + log_sum


flash = CompositeOp("flash", f"({ARGUMENTS}) -> Tensor", lambda *args, **options: attend(*args, **options)[0])
flash_with_lse = CompositeOp("flash_with_lse", f"({ARGUMENTS}) -> (Tensor, Tensor)", _with_lse)
