"""From the lists of a FlexAttention `BlockMask` to a state for each of its blocks, and from those to a tile map."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from compiled_attn.ops.registration import CompositeOp
from compiled_attn.problem.tile_map import BLOCK, CLEAR, HIDDEN, MIXED, tile_map_shape
from compiled_attn.variant.variant import Variant


def _block_states(lists: Sequence[Tensor], shape: Sequence[int], has_mask: bool) -> Tensor:
    """`lists` are the counts and the indices of the partial blocks, and perhaps those of the full ones."""
    *leading, rows, columns = shape
    places, states = [], []
    for counts, indices, state in zip(lists[::2], lists[1::2], (MIXED if has_mask else CLEAR, CLEAR), strict=False):
        is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., :rows, None]
        listed = torch.where(is_listed, indices[..., :rows, :].clamp(max=columns), columns)  # a spare column
        places.append(listed.long().expand(*leading, -1, -1))
        states.append(torch.full_like(places[-1], state, dtype=torch.uint8))
    hidden = states[0].new_full((*leading, rows, columns + 1), HIDDEN)
    return hidden.scatter(-1, torch.cat(places, -1), torch.cat(states, -1))[..., :columns]


def _tile_map(states: Tensor, block: Sequence[int], shape: Sequence[int], variant: str) -> Tensor:
    """For scores of `shape`. The sides of a `block` are multiples of those of the map's own."""
    map_shape = tile_map_shape(Variant.parse(variant), shape)
    i, j = (torch.arange(count, device=states.device) * BLOCK for count in map_shape[-2:])
    rows, columns = (
        at.clamp(max=length - 1) // size for at, length, size in zip((i, j), shape[-2:], block, strict=True)
    )
    spread = states[..., rows[:, None], columns]
    return spread.masked_fill((i[:, None] >= shape[-2]) | (j >= shape[-1]), HIDDEN).expand(map_shape).contiguous()


block_states = CompositeOp("block_states", "(Tensor[] lists, SymInt[] shape, bool has_mask) -> Tensor", _block_states)
tile_map_of_blocks = CompositeOp(
    "tile_map_of_blocks", "(Tensor states, int[] block, SymInt[] shape, str variant) -> Tensor", _tile_map
)
