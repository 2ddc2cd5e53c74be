"""The format of a tile map: one byte per block of scores, saying what the variant's masks do to that block."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from compiled_attn.problem.layout import ceil_div, padded_shape
from compiled_attn.variant.expression import AXES, BATCH
from compiled_attn.variant.variant import Variant

# One map serves every kernel. A tile whose sides are no multiples of this takes on the states of the blocks it touches.
BLOCK = 64
# Along queries and keys. torch guards on whether a size is 1, which would compile a second graph for short lengths.
MIN_BLOCKS = 2

# A tile's state is the bitwise or of its blocks' states.
HIDDEN = 1  # no weight for any row
CLEAR = 2  # inside the band, and no mask touches it
MIXED = HIDDEN | CLEAR


def tile_map_shape(variant: Variant, scores_shape: Sequence[int], is_packed: bool = False) -> tuple[Any, ...]:
    """(outer, batch, head, query block, key block), of size 1 along each leading axis that the masks ignore.

    Packed sequences differ in their lengths, so each has a map of its own.
    """
    *leading, queries, keys = padded_shape(scores_shape)
    sources = variant.mask_sources | {BATCH} if is_packed else variant.mask_sources
    kept = [size if axis in sources else 1 for axis, size in zip(AXES, leading, strict=False)]
    return (*kept, *(torch.sym_max(ceil_div(length, BLOCK), MIN_BLOCKS) for length in (queries, keys)))
