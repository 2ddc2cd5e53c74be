"""Hooks around a model's forward, so that packed documents are kept apart or the call is refused.

transformers reads positions that start again only without a cache, and only some models show them to their attention.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from compiled_attn.transformers import introspection, towers
from compiled_attn.transformers.introspection import NAME
from compiled_attn.transformers.packing import PACK_BY_POSITIONS, Labels, has_documents_beyond, is_by_token, refuse_if

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_STARTS_AND_LENGTHS = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"
_ONE_A_ROW = "Give each document a row of its own"


@dataclass(frozen=True)
class PackedCall:
    """Travels from a model's call to its attention layers, among the keywords that the model hands down."""

    KEYWORD: ClassVar[str] = "compiled_attn_packed_call"

    model_name: str
    labels: Labels | None  # None where only `cu_seq_lens_q`, which travels beside this, marks the documents
    is_of_a_decoder: bool  # whose cross-attention is over other tokens
    # Under tracing, these two may be tensors.
    is_packed: bool | Tensor
    is_beyond_masks: bool | Tensor  # it has documents that transformers does not read from the positions itself

    def note_arrival(self) -> None:
        _note_arrival(self.model_name)

    def has_arrived(self) -> bool:
        return _has_arrived(self.model_name)


# The keywords that may tell of documents, beside the positions.
_MARKS = frozenset({PackedCall.KEYWORD, "seq_idx", *_STARTS_AND_LENGTHS})
# Whether a model hands its keywords down is a fact about its code, so compiled code need learn it only while it is
# traced. A flag on the call would be a side effect, which Dynamo refuses in a checkpointed layer.
_MODELS_THAT_HAND_DOWN: set[str] = set()


@torch.compiler.assume_constant_result
def _note_arrival(model_name: str) -> None:
    _MODELS_THAT_HAND_DOWN.add(model_name)


@torch.compiler.assume_constant_result
def _has_arrived(model_name: str) -> bool:
    return model_name in _MODELS_THAT_HAND_DOWN


class PackingHooks:
    """Holds what the hooks must know of a model, as they could not find it out under `torch.compile`."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model_name = f"{type(model).__module__}.{type(model).__qualname__}"
        self.parameters = list(inspect.signature(model.forward).parameters)
        self.takes_keywords = inspect.getfullargspec(inspect.unwrap(type(model).forward)).varkw is not None
        self.is_decoder = any(map(introspection.is_causal_layer, model.modules()))
        self.masks_read_positions = introspection.makes_causal_masks(model)
        self.obstacle = None
        if introspection.mixes_tokens_outside_attention(model):
            self.obstacle = "it mixes tokens outside attention too"
        elif "position_ids" not in self.parameters and introspection.embeds_positions(model):
            self.obstacle = "it counts positions from the start of the row"

    @classmethod
    def watch(cls, model: PreTrainedModel) -> None:
        hooks = cls(model)
        model.register_forward_pre_hook(hooks.before, with_kwargs=True)
        model.register_forward_hook(hooks.after, with_kwargs=True)

    @classmethod
    def are_watched_in(cls, model: PreTrainedModel) -> bool:
        return any(isinstance(getattr(hook, "__self__", None), cls) for hook in model._forward_pre_hooks.values())

    def before(self, model: PreTrainedModel, args: tuple[Any, ...], keywords: dict[str, Any]) -> _Arguments | None:
        if not args and _MARKS.isdisjoint(keywords) and not is_by_token(keywords.get("position_ids")):
            return None  # as in each step of `generate`, which waits for the host
        if "input_ids" not in self.parameters:  # a tower, whose tokens are not the text's
            sets_its_own = model.config._attn_implementation == NAME and towers.packs_by_itself(model)
            dropped = PackedCall.KEYWORD, *(_STARTS_AND_LENGTHS if sets_its_own else ())
            return args, {name: value for name, value in keywords.items() if name not in dropped}
        if model.config._attn_implementation != NAME or "decoder_input_ids" in self.parameters:
            return args, keywords  # the parts look for themselves
        arguments = dict(zip(self.parameters, args, strict=False)) | keywords
        call = keywords.get(PackedCall.KEYWORD) or self._read(model, arguments)
        if call is None:
            return args, keywords
        if self.obstacle is not None:
            self._refuse_if(call.is_packed, f"{self.obstacle}. {_ONE_A_ROW}")
        if self.takes_keywords:
            return args, keywords | {PackedCall.KEYWORD: call}
        self._check_arrival(call)
        return args, keywords

    def after(self, model: PreTrainedModel, args: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> None:
        if (call := keywords.get(PackedCall.KEYWORD)) is not None and call.model_name == self.model_name:
            self._check_arrival(call)

    def _read(self, model: PreTrainedModel, arguments: Mapping[str, Any]) -> PackedCall | None:
        labels, starts = Labels.read(arguments), arguments.get("cu_seq_lens_q")
        if starts is not None and len(starts) > 2:
            is_packed: bool | Tensor = True
        elif labels is not None:
            is_packed = labels.is_packed()
        else:
            return None
        positions, is_beyond_masks = arguments.get("position_ids"), is_packed
        is_by_positions = labels is not None and self.masks_read_positions and arguments.get("attention_mask") is None
        if is_by_positions and is_by_token(positions) and not _has_cache(model, arguments):
            is_beyond_masks = has_documents_beyond(positions, arguments)
        return PackedCall(self.model_name, labels, self.is_decoder, is_packed, is_beyond_masks)

    def _check_arrival(self, call: PackedCall) -> None:
        if not call.has_arrived():
            advice = PACK_BY_POSITIONS if self.masks_read_positions else _ONE_A_ROW
            reason = f"it does not hand its keyword arguments down to its attention. {advice}"
            self._refuse_if(call.is_beyond_masks, reason)

    def _refuse_if(self, condition: bool | Tensor, reason: str) -> None:
        refuse_if(condition, f"{self.model_name} cannot keep these packed documents apart: {reason}")


def _has_cache(model: PreTrainedModel, arguments: Mapping[str, Any]) -> bool:
    if any(isinstance(value, Cache) for value in arguments.values()):
        return True
    if (use_cache := arguments.get("use_cache")) is not None:
        return use_cache
    return getattr(model.config.get_text_config(), "use_cache", False)
