"""Checks and prepares each model that takes our name. transformers lets any model take any registered name."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedModel

from compiled_attn.transformers import introspection, towers
from compiled_attn.transformers.attention import NO_WEIGHTS
from compiled_attn.transformers.introspection import NAME
from compiled_attn.transformers.packing_hooks import PackingHooks


def watch_models() -> None:
    """A model takes the name when it is built or switched, and transformers has a hook for neither."""
    post_init, set_attn_implementation = PreTrainedModel.post_init, PreTrainedModel.set_attn_implementation

    @functools.wraps(post_init)
    def checked_post_init(self: PreTrainedModel) -> None:
        if self.config._attn_implementation == NAME:
            if not _is_built_as_a_part(self):  # a tower may keep its own attention beside a language model
                _check_uses_interface(self)
            _prepare(self)
        post_init(self)

    @functools.wraps(set_attn_implementation)
    def checked_switch(self: PreTrainedModel, attn_implementation: Any, *args: Any, **options: Any) -> None:
        if _asks_for_us(attn_implementation):
            _check_uses_interface(self)
            _prepare(self)
        set_attn_implementation(self, attn_implementation, *args, **options)

    PreTrainedModel.post_init = checked_post_init  # type: ignore[method-assign]
    PreTrainedModel.set_attn_implementation = checked_switch  # type: ignore[method-assign]


def _asks_for_us(request: Any) -> bool:
    return any(map(_asks_for_us, request.values())) if isinstance(request, Mapping) else request == NAME


def _is_built_as_a_part(model: PreTrainedModel) -> bool:
    """Nothing but the stack tells, as a part is attached only after it is built."""
    frame = inspect.currentframe()
    while frame is not None:
        builder = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(builder, PreTrainedModel) and builder is not model:
            return True
        frame = frame.f_back
    return False


def _check_uses_interface(model: PreTrainedModel) -> None:
    if not any(map(introspection.calls_interface, model.modules())):
        raise ValueError(
            f"{type(model).__name__} would ignore attn_implementation={NAME!r}: none of its layers uses transformers' "
            "attention interface. Choose 'eager', whose attention torch.compile fuses after `import compiled_attn`"
        )


def _prepare(whole: PreTrainedModel) -> None:
    towers.let_pack(whole)
    for model in whole.modules():
        if isinstance(model, PreTrainedModel) and not PackingHooks.are_watched_in(model):
            introspection.mark_encoder_layers(model)
            PackingHooks.watch(model)
            if introspection.has_layers_of_its_own(model):
                model.register_forward_pre_hook(_refuse_to_record_weights, with_kwargs=True)


def _refuse_to_record_weights(model: PreTrainedModel, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    """Many models record weights by hooks and never tell their layers, so they would give an empty tuple."""
    is_asked = keywords.get("output_attentions", getattr(model.config, "output_attentions", False))
    if is_asked and model.config._attn_implementation == NAME:
        raise NotImplementedError(NO_WEIGHTS)
