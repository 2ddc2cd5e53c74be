"""A variant: one expression, and the forms of it that kernels need."""

from __future__ import annotations

import copy
import functools

from compiled_attn.variant.band import split_band, where_shown
from compiled_attn.variant.expression import Expr, is_direct, walk
from compiled_attn.variant.masking import split_masks
from compiled_attn.variant.primitives import Kind
from compiled_attn.variant.text import from_text, to_text

# The ops have this many optional tensor arguments for a variant to load from.
TENSOR_SLOTS = 8


class Variant:
    """How a raw score becomes the softmax's input. Get one from `of` or `parse`, which share instances."""

    def __init__(self, score: Expr) -> None:
        if score.kind is not Kind.FLOAT:
            raise ValueError(f"variant must give a float, got {score.kind.value}")
        self.score = score
        self.text = to_text(score)
        self.loads = [node for node in walk(score) if node.op == "load"]
        self.scalars = [node for node in walk(score) if node.op == "scalar"]
        # Kernels apply the band themselves, `mixed_score` in tiles that a mask touches, and `clear_score` in the rest.
        self.limits, self.mixed_score = split_band(score)
        self.masking, self.clear_score = split_masks(self.mixed_score)
        # A score of -inf has no weight, and so no gradient. Derivatives need not look at the masks that cause one.
        self.shown_score = where_shown(self.mixed_score)

    def __repr__(self) -> str:
        return f"Variant({self.text!r})"

    @staticmethod
    def of(score: Expr) -> Variant:
        return Variant.parse(to_text(score))

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def parse(text: str) -> Variant:
        return Variant(from_text(text))

    @functools.cached_property
    def unmapped(self) -> Variant:
        """The same for a call that has no tile map, where masks are arithmetic like any other."""
        variant = copy.copy(self)
        variant.masking, variant.clear_score = None, self.mixed_score
        return variant

    @functools.cached_property
    def mask_sources(self) -> frozenset[Expr]:
        """The axes, scalars and loads on which the tile map depends, apart from the band."""
        conditions = [condition for condition in self.masking or () if condition is not None]
        return frozenset().union(*(condition.sources for condition in conditions))

    @functools.cached_property
    def mask_slots(self) -> frozenset[int]:
        return frozenset(node.value for node in self.mask_sources if node.op == "load")

    def differentiable_load(self, slot: int) -> Expr:
        """The load through which the tensor in `slot` gets its gradient."""
        loads = [node for node in self.loads if node.value == slot]
        if len(loads) != 1 or not is_direct(loads[0]):
            raise NotImplementedError(f"the variant gathers from tensor{slot}, so that tensor can have no gradient")
        return loads[0]
