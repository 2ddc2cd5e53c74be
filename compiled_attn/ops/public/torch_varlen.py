"""`flash_varlen` with the arguments and the results of the op behind `torch.nn.attention.varlen.varlen_attn`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_attn.ops.public.ragged_composite import read_varlen
from compiled_attn.ops.public.ragged_functional import flash_varlen
from compiled_attn.ops.public.request import Request
from compiled_attn.ops.registration import CompositeOp
from compiled_attn.torch_internals import eager

_REQUIRED = ("query", "key", "value", "cu_seq_q", "cu_seq_k", "max_q", "max_k")


def why_not_ours(named: Mapping[str, Any]) -> str | None:
    """Of the arguments of torch's op."""
    if named.get("block_table") is not None or named.get("seqused_k") is not None or named["cu_seq_k"] is None:
        return "the keys lie in a cache"
    return "`num_splits` is given" if named.get("num_splits") is not None else None


def arguments_in(named: Mapping[str, Any]) -> tuple[Any, ...]:
    """Our op's, among those of torch's."""
    options = named.get("is_causal", False), named.get("scale"), named.get("window_size")
    return *(named[name] for name in _REQUIRED), *options


def request_of(*args: Any) -> Request:
    return read_varlen(*args[:5], **_options(*args[5:]))


def _options(max_q: int, max_k: int, is_causal: bool, scale: float | None, window: Sequence[int] | None) -> Any:
    left, right = (None if size < 0 else size for size in window or (-1, -1))
    is_causal = is_causal or right == 0
    lengths = {"max_seqlen_q": max_q, "max_seqlen_k": max_k, "window_left": left}
    return lengths | {
        "window_right": None if is_causal else right,
        "is_causal": is_causal,
        "scale": scale,
        "align": "bottom_right",
    }


def _attend(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The last result stands for torch's state of a dropout that it never has."""
    with eager.without_autocast():
        out, lse = flash_varlen(*args[:5], **_options(*args[5:]), return_lse=True)
    return out, lse, out.new_empty(2, dtype=torch.uint64)


torch_varlen = CompositeOp(
    "torch_varlen",
    "(Tensor query, Tensor key, Tensor value, Tensor cu_seq_q, Tensor cu_seq_k, SymInt max_q, SymInt max_k, "
    "bool is_causal, float? scale, SymInt[]? window_size) -> (Tensor, Tensor, Tensor)",
    _attend,
)
