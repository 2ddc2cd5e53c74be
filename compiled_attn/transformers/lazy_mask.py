"""transformers' masks, kept as expressions for our kernels to evaluate."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, eager_mask, sdpa_mask

from compiled_attn.ops import core
from compiled_attn.ops.public.arguments import Options, Terms, draw_seed
from compiled_attn.ops.public.direct import DirectPath
from compiled_attn.ops.public.request import Condition, Request, call_for
from compiled_attn.problem.call import Call, tensors_in
from compiled_attn.torch_internals import eager
from compiled_attn.torch_internals.compiler import hidden_from_dynamo
from compiled_attn.torch_internals.eager import tree_map_only
from compiled_attn.transformers import dense, varlen
from compiled_attn.transformers.mask_tracing import Operands, loads_by_token, trace_mask
from compiled_attn.transformers.packing import Packing
from compiled_attn.transformers.scoring import Scoring, are_per_query, with_sinks

# These take any mask for a boolean one, and so would invert an additive one.
_MODELS_OF_BOOLEAN_MASKS = ("nemotron_asr_streaming_encoder",)
_DEFAULTS: dict[str, Any] = {
    "q_offset": 0,
    "kv_offset": 0,
    "mask_function": causal_mask_function,
    "dtype": torch.float32,
}
_NO_TERMS = Terms()


def make_mask(**given: Any) -> Tensor | None:
    """Takes the arguments of transformers' `eager_mask`, and gives what that would wherever it cannot be lazy."""
    if getattr(given.get("config"), "model_type", None) in _MODELS_OF_BOOLEAN_MASKS:
        given["allow_is_causal_skip"] = False
        return sdpa_mask(**given)
    given = _DEFAULTS | given
    # A decoder that is told to look both ways may not tell its layers, which are causal without a mask.
    if getattr(given.get("config"), "is_causal", None) is False:
        given["allow_is_bidirectional_skip"] = False
    counts_in_tensors = not (isinstance(given["q_offset"], int) and isinstance(given["kv_offset"], int))
    if torch.compiler.is_compiling() or counts_in_tensors:
        return eager_mask(**given)
    may_skip = given.get("allow_is_causal_skip", True) or given.get("allow_is_bidirectional_skip")
    # This marks a step over a static cache. generate() compiles those, and a lazy mask would break the graph.
    if given["q_length"] == 1 and not may_skip:
        return eager_mask(**given)
    if (padding := given.get("attention_mask")) is not None:  # the caller may refill its own before this is read
        given["attention_mask"] = padding.clone()
    try:
        mask = LazyMask(given)
    except Exception:  # a real fault shows again, in transformers' own words
        return eager_mask(**given)
    return None if mask.visible.is_constant(True) and given.get("allow_is_bidirectional_skip") else mask


class LazyMask(Tensor):
    """An additive mask that is stored only if the model computes with it. If it writes to it, the stored one counts."""

    __torch_function__ = eager.disabled_torch_function  # type: ignore[assignment]

    def __new__(cls, given: dict[str, Any], whole: LazyMask | None = None) -> Any:
        shape = given["batch_size"], 1, given["q_length"], given["kv_length"]
        device = torch.empty(0, device=given.get("device", "cpu")).device  # with its index
        strides = None if whole is None else whole.stride()
        return eager.make_wrapper_subclass(cls, shape, strides, dtype=given["dtype"], device=device)

    def __init__(self, given: dict[str, Any], whole: LazyMask | None = None) -> None:
        """`given` are the arguments of `eager_mask`. With `whole`, this is a view of some of its rows."""
        self._given, self._whole, self._operands = given, whole, Operands(self.device)
        self.visible = trace_mask(given, self._operands)
        self._condition = Condition(self.visible, self._operands.tensors, self._operands.ints)
        self._stored: Tensor | None = None
        self._is_detached = False
        # Shared by all layers, by the ids of a packing's fields. An entry holds the packing, so those stay taken.
        self._tile_maps: dict[Any, Tensor | None] = {}
        self._conditions: dict[Any, tuple[Condition, Packing]] = {}
        self._varlen: dict[Any, tuple[varlen.Attention | None, Packing]] = {}

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"LazyMask({self.visible!r}, size={tuple(self.shape)})"

    def stored(self) -> Tensor:
        if self._whole is not None:
            return self._whole.stored().narrow(
                2, self._given["q_offset"] - self._whole._given["q_offset"], self.size(2)
            )
        if self._stored is None:
            given: dict[str, Any] = self._given | {"allow_is_bidirectional_skip": False}
            self._stored = eager_mask(**given).contiguous()
        return self._stored

    def _may_have_changed(self) -> bool:
        """Reading does not count: a checkpointed layer must run again as it did, whatever later layers have read."""
        if self._whole is not None:
            return self._whole._may_have_changed()
        # Writes through views count in `_version`, but not those through `.data` or in inference mode.
        return self._stored is not None and (self._is_detached or self.is_inference() or eager.version_of(self) > 0)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is torch.ops.aten.slice.Tensor and (rows := args[0]._sliced(*args[1:])) is not None:
            return rows
        if op is torch.ops.aten.detach.default:
            (args[0] if args[0]._whole is None else args[0]._whole)._is_detached = True
        args, kwargs = tree_map_only(cls, cls.stored, (args, kwargs or {}))
        return op(*args, **kwargs)

    def _sliced(self, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor | None:
        """A run of rows stays lazy: a model may keep only the last queries for its last layers."""
        kept = range(self.size(dim))[start:end:step]
        rows = kept if dim % self.ndim == 2 else range(self.size(2))
        if step != 1 or (dim % self.ndim != 2 and len(kept) != self.size(dim)):
            return None
        given = self._given | {"q_offset": self._given["q_offset"] + rows.start, "q_length": len(rows)}
        return LazyMask(given, self if self._whole is None else self._whole)

    @hidden_from_dynamo
    def decode(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor | None:
        """A short way to `attend` and to transpose, for one query without options or gradient. Others get None."""
        batch, _, queries, _ = query.shape
        if queries != 1 or (batch, 1, 1, key.shape[2]) != self.shape or torch.is_grad_enabled():
            return None
        args = query, key, value, _NO_TERMS, _scaled_by(scale), None, None, self._condition
        return None if self._may_have_changed() else _decode(args)

    @torch.compiler.disable(reason="this mask was made outside the compiled code; compile with fullgraph=False")
    def attend(self, query: Tensor, key: Tensor, value: Tensor, packing: Packing | None, scoring: Scoring) -> Tensor:
        """`flash` under this mask."""
        shape = *query.shape[:-1], key.shape[-2]
        if self._may_have_changed() or (shape[0], 1, *shape[2:]) != self.shape or type(query) is not Tensor:
            return dense.attend(query, key, value, self.stored(), packing, **scoring)
        if packing is not None and varlen.can_take(query, scoring) and (attention := self._as_varlen(packing, query)):
            return attention.attend(query, key, value, scoring)
        sinks = scoring["sinks"]
        terms = Terms(bias=scoring["bias"], sinks=None if are_per_query(sinks) else sinks)
        options = Options(scoring["dropout_p"], scale=scoring["scale"], softcap=scoring["softcap"])
        condition = self._condition if packing is None else self._within_documents(packing, query)
        request = Request(query, key, value, terms, options, condition=condition)
        is_inference = terms.sinks is sinks and not torch.is_grad_enabled()
        # One query needs no tile map, so the layers have none to share.
        if is_inference and shape[2] == 1 and (out := _direct(request)) is not None:
            return out
        if (ids := tuple(map(id, packing or ()))) not in self._tile_maps:
            self._tile_maps[ids] = core.with_tile_map(_call_for(request)).tile_map
        request = request._replace(condition=condition._replace(tile_map=self._tile_maps[ids]))
        if is_inference and (out := _direct(request)) is not None:
            return out
        call = _call_for(request)
        out, row_max, log_sum = core.attend(call._replace(seed=draw_seed(query.device) if call.dropout_p else None))
        return with_sinks(out, row_max + log_sum, sinks) if are_per_query(sinks) else out

    def _as_varlen(self, packing: Packing, query: Tensor) -> varlen.Attention | None:
        if (ids := tuple(map(id, packing))) not in self._varlen:
            self._varlen[ids] = varlen.from_mask(self.visible, self._operands, packing, query), packing
        return self._varlen[ids][0]

    def _within_documents(self, packing: Packing, query: Tensor) -> Condition:
        """This mask, which also hides the keys of other documents."""
        if (ids := tuple(map(id, packing))) not in self._conditions:
            visible, tensors, ints, _ = self._condition
            of_query, of_key = loads_by_token(Operands.FIRST_TENSOR + len(tensors))
            condition = Condition(visible & of_query.apply("eq", of_key), (*tensors, packing.documents(query)), ints)
            self._conditions[ids] = condition, packing
        return self._conditions[ids][0]


def _call_for(request: Request) -> Call[Tensor]:
    return call_for(request, eager.are_ordinary(tensors_in(request)))


def _has_plain_options(args: Sequence[Any]) -> bool:
    return not any(isinstance(option, Tensor) for option in Request(*args).options)


class _TransposingRequest(Request):
    def with_public_axes(self, results: Sequence[Any]) -> Sequence[Any]:
        return [result.transpose(1, 2) for result in results]


@functools.lru_cache(maxsize=16, typed=True)
def _scaled_by(scale: float | None) -> Options:
    return Options(scale=scale)


_direct, _decode = (
    DirectPath(read, _has_plain_options, with_lse=False, has_tables=False) for read in (Request, _TransposingRequest)
)
