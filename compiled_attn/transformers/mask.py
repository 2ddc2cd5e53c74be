"""transformers' masks, kept as expressions for our kernels to evaluate."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import causal_mask_function, eager_mask, prepare_padding_mask

from compiled_attn import flash
from compiled_attn.kernels.calls import Inputs
from compiled_attn.ops import checks, composite, core
from compiled_attn.ops.arguments import autocast, draw_seed, has_heads_inner, in_slots_for, read_options
from compiled_attn.ops.slots import flatten
from compiled_attn.transformers.tracing import Operands, Traced
from compiled_attn.variant.expression import BATCH, HIDDEN, KEY, QUERY, ZERO, Expr, load
from compiled_attn.variant.primitives import Kind
from compiled_attn.variant.variant import Variant


def make_mask(**given: Any) -> Tensor | None:
    """Takes the arguments of transformers' `eager_mask`, and gives what that would wherever it cannot be lazy."""
    offsets = given.get("q_offset", 0), given.get("kv_offset", 0)
    # A static cache counts in tensors, and its steps are compiled.
    if torch.compiler.is_compiling() or not all(isinstance(offset, int) for offset in offsets):
        return eager_mask(**given)
    operands = Operands(torch.empty(0, device=given.get("device", "cpu")).device)
    indices = BATCH, ZERO, QUERY + operands.read(offsets[0]), KEY + operands.read(offsets[1])
    shape = given["batch_size"], 1, given["q_length"], given["kv_length"]
    try:
        visible = operands.read(
            given.get("mask_function", causal_mask_function)(*(Traced(x, operands) for x in indices))
        )
        if (padding := prepare_padding_mask(given.get("attention_mask"), shape[-1], offsets[1])) is not None:
            visible &= operands.load(padding[:, offsets[1] : offsets[1] + shape[-1]], [BATCH, KEY])
    except Exception:  # a real fault shows again, in transformers' own words
        return eager_mask(**given)
    if visible.kind is not Kind.BOOL:
        return eager_mask(**given)
    if visible.is_constant(True) and given.get("allow_is_bidirectional_skip"):
        return None
    store = functools.partial(eager_mask, **given | {"allow_is_bidirectional_skip": False})
    return LazyMask(shape, given.get("dtype", torch.float32), visible, operands, store)


class LazyMask(Tensor):
    """An additive mask that is stored only if the model computes with it. From then on, the stored one counts."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, shape: tuple[int, ...], dtype: torch.dtype, visible: Expr, operands: Operands, store: Any) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=operands.device)

    def __init__(
        self, shape: tuple[int, ...], dtype: torch.dtype, visible: Expr, operands: Operands, store: Callable[[], Tensor]
    ) -> None:
        self.visible, self.operands, self.store = visible, operands, store
        self.stored: Tensor | None = None
        self._tile_maps: dict[Any, tuple[Tensor | None, Tensor | None]] = {}  # shared by all layers

    def __repr__(self, **_: Any) -> str:
        return f"LazyMask({self.visible!r}, size={tuple(self.shape)})"

    def dense(self) -> Tensor:
        if self.stored is None:
            self.stored = self.store().contiguous()
        return self.stored

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return op(*args, **kwargs)

    @torch.compiler.disable
    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, dropout_p: float, starts: Tensor | None, **scoring: Any
    ) -> Tensor:
        """`flash` under this mask. `starts` are those of packed documents."""
        shape = *query.shape[:-1], key.shape[-2]
        if self.stored is not None or (shape[0], 1, *shape[2:]) != self.shape or type(query) is not Tensor:
            return flash(query, key, value, same_document(starts, query, self.dense()), dropout_p, **scoring)
        query, key, value = composite.broadcast(*autocast(query, key, value))
        scale, softcap = scoring["scale"], scoring["softcap"]
        checks.check_numbers(dropout_p, scale, softcap, None, None, None, "top_left")
        named = {name: x for name, x in (scoring | {"query": query}).items() if isinstance(x, Tensor)}
        variant, ints, floats = read_options(named, shape, 0, False, softcap, None, None, None)
        visible, tensors = self.visible, [*in_slots_for(named), *self.operands.tensors]
        if starts is not None:
            visible &= load(len(tensors), Kind.INT, [BATCH, QUERY]).apply(
                "eq", load(len(tensors), Kind.INT, [BATCH, KEY])
            )
            tensors.append(_documents(starts, query))
        seed, scale = (
            draw_seed(query.device) if dropout_p else None,
            query.shape[-1] ** -0.5 if scale is None else scale,
        )
        numbers = ints + self.operands.ints, floats, scale, dropout_p, has_heads_inner(query), _masked(variant, visible)
        inputs = Inputs(query, key, value, scoring["sinks"], seed, None, tensors, *numbers)
        if (use := (visible, id(starts))) not in self._tile_maps:
            self._tile_maps[use] = core.with_tile_map(inputs).tile_map, starts  # which keeps its id taken
        return core.attention_forward(*flatten(inputs._replace(tile_map=self._tile_maps[use][0])))[0]


@functools.lru_cache(maxsize=256)
def _masked(variant: Variant, visible: Expr) -> str:
    return Variant.of(visible.where(variant.score, HIDDEN)).text


def same_document(starts: Tensor | None, query: Tensor, mask: Tensor | None) -> Tensor | None:
    """`mask`, which also keeps packed documents apart."""
    if starts is None:
        return mask
    documents = _documents(starts, query)[:, None]
    is_same = documents[..., None] == documents[..., None, :]
    if mask is None:
        return is_same
    return mask & is_same if mask.dtype == torch.bool else mask.where(is_same, -math.inf)


def _documents(starts: Tensor, query: Tensor) -> Tensor:
    """Each token's document, as (batch, length)."""
    batch, _, length, _ = query.shape
    tokens = torch.arange(batch * length, device=query.device, dtype=starts.dtype)
    return torch.searchsorted(starts.to(query.device), tokens, right=True, out_int32=True).view(batch, length)
