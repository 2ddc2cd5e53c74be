"""What a model's layers do, read from their code. transformers has no flag that says it for every model."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType

from torch import nn
from transformers import AttentionInterface, PreTrainedModel

NAME = "compiled_attn"
# Marks the layers of a model whose masks all look both ways. Some of those call themselves causal.
_IN_AN_ENCODER = "_compiled_attn_in_an_encoder"
_INTERFACE = "ALL_ATTENTION_FUNCTIONS"
_MASK_MAKER = re.compile(r"create_\w*mask\w*")
_LAYERS_WITH_STATE = re.compile("conv|linear|mamba|recurrent|hybrid|compressed")
_N_GRAMS = re.compile("(n|bi|tri)_?gram")
_POSITION_EMBEDDING = re.compile(r"(?!\w*(Rel|Rotary))\w*Positional(Embedding|Encoding)")


def calls_interface(layer: nn.Module) -> bool:
    """Whether it asks transformers which function computes its attention."""
    return not isinstance(layer, PreTrainedModel) and _INTERFACE in names_used_by(layer)


def has_layers_of_its_own(model: PreTrainedModel) -> bool:
    """That call the interface, apart from those of the models inside it."""
    return any(map(calls_interface, _own_modules(model)))


def is_causal_layer(module: nn.Module) -> bool:
    return bool(getattr(module, "is_causal", False)) and not getattr(module, _IN_AN_ENCODER, False)


def mark_encoder_layers(model: PreTrainedModel) -> None:
    """So that `is_causal_layer` is false for them, if the model makes only bidirectional masks."""
    makers = _mask_makers(_own_modules(model))
    if makers and all("bidirectional" in name for name in makers):
        for layer in filter(calls_interface, _own_modules(model)):
            setattr(layer, _IN_AN_ENCODER, True)


def names_used_by(layer: nn.Module) -> frozenset[str]:
    kind: type = type(layer)
    return _names_used(kind)


def passes_cu_seq_lens(layer: nn.Module) -> bool:
    """Whether its `forward` itself gives `cu_seq_lens_q` to something."""
    constants = getattr(getattr(inspect.unwrap(type(layer).forward), "__code__", None), "co_consts", ())
    return any("cu_seq_lens_q" in (x if isinstance(x, tuple) else (x,)) for x in constants)


def makes_causal_masks(model: PreTrainedModel) -> bool:
    """With transformers' own functions, which read positions that start again."""
    return any("causal" in name for name in _mask_makers(model.modules()))


def mixes_tokens_outside_attention(model: PreTrainedModel) -> bool:
    """By a recurrence, a convolution, the pooling of keys, or embeddings of n-grams."""
    return (
        getattr(model, "_is_stateful", False)
        or any(map(_LAYERS_WITH_STATE.search, getattr(model.config, "layer_types", None) or ()))
        or any(_N_GRAMS.match(name) and value for name, value in vars(model.config).items())
        or any(isinstance(module, nn.Conv1d) and module.kernel_size != (1,) for module in _own_modules(model))
    )


def embeds_positions(model: PreTrainedModel) -> bool:
    """Absolute ones, unlike rotary embeddings and relative biases."""
    return any(_POSITION_EMBEDDING.fullmatch(type(module).__name__) for module in _own_modules(model))


def _own_modules(model: nn.Module) -> Iterator[nn.Module]:
    """Without those of the models inside it."""
    yield model
    for child in model.children():
        if not isinstance(child, PreTrainedModel):
            yield from _own_modules(child)


def _mask_makers(modules: Iterable[nn.Module]) -> set[str]:
    return {name for kind in set(map(type, modules)) for name in _names_used(kind) if _MASK_MAKER.fullmatch(name)}


@functools.cache
def _names_used(layer_type: type[nn.Module]) -> frozenset[str]:
    """By `forward`, and by the methods and the functions of its file that it reaches."""
    names: set[str] = set()
    seen: set[FunctionType] = set()
    pending: list[object] = [layer_type.forward]
    while pending:
        function = pending.pop()
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        if hasattr(function, "__wrapped__"):
            pending.append(function.__wrapped__)
            continue
        pending += inspect.getclosurevars(function).nonlocals.values()  # a decorator may not say what it wraps
        for name in _names_in(function.__code__):
            value = function.__globals__.get(name)
            names.add(_INTERFACE if isinstance(value, AttentionInterface) else name)
            if isinstance(value, FunctionType) and value.__module__ == function.__module__:
                pending.append(value)
            pending += (vars(base).get(name) for base in layer_type.__mro__ if base not in PreTrainedModel.__mro__)
    return frozenset(names)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
