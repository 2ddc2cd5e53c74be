"""Makes a tile map with plain PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compiled_attn.kernels.reference.blocks import Evaluator, split_scores
from compiled_attn.kernels.reference.spans import Spans, with_lengths, within_sequences
from compiled_attn.problem.call import (
    Masks,
    layouts_of,
)
from compiled_attn.problem.device import describe_device
from compiled_attn.problem.layout import ceil_div
from compiled_attn.problem.pose import make_scores
from compiled_attn.problem.records import Scores
from compiled_attn.problem.tile_map import BLOCK, CLEAR, HIDDEN, MIXED, tile_map_shape
from compiled_attn.variant.bounds import MAX_SIZE


def tile_map_of(masks: Masks[Tensor]) -> Tensor:
    scores = make_scores(layouts_of(masks), describe_device(masks.device))
    if (sequences := masks.sequences) is None:
        return make_tile_map(scores, masks.tensors, masks.device)
    sides = zip((sequences.queries, sequences.packed_keys), masks.shape[-2:], strict=True)
    lengths = [Spans.of(side, masks.shape[0], MAX_SIZE, masks.device).lengths.clamp(max=most) for side, most in sides]
    dense = scores._replace(variant=within_sequences(scores.variant, sequences.aligns_ends), sequences=None)
    if scores.variant.hides_near_fills:
        dense = dense._replace(variant=dense.variant.with_near_fills)
    states = make_tile_map(dense, with_lengths(masks.tensors, *lengths), masks.device)
    return states.expand(scores.tile_map.shape).contiguous()


def make_tile_map(scores: Scores, tensors: Sequence[Any], device: torch.device) -> Tensor:
    """For dense scores."""
    masking = scores.variant.masking
    assert masking is not None
    states = torch.full(tile_map_shape(scores.variant, scores.shape), HIDDEN, dtype=torch.uint8, device=device)
    if 0 in scores.shape:
        return states
    # In float32, a float64 mask's minimum would pass for -inf, and its tiny values for zeros.
    has_doubles = any(layout is not None and layout.dtype == torch.float64 for layout in scores.tensors)
    evaluate = Evaluator(scores, tensors, torch.float64 if has_doubles else torch.float32, device)
    for block in split_scores((*states.shape[:3], *scores.shape[-2:]), 1, device, BLOCK):
        outside = evaluate.outside_band(block)
        hidden = outside | evaluate(masking.hidden, block, {})
        if masking.filled is not None and masking.kept is not None:
            keeps_a_key = (~outside & evaluate(masking.kept, block, {})).any(-1, keepdim=True)
            hidden = hidden | (keeps_a_key & evaluate(masking.filled, block, {}))
        clear = ~outside & evaluate(masking.clear, block, {})
        rows = slice(block.queries.start // BLOCK, ceil_div(block.queries.stop, BLOCK))
        states[(*block[:3], rows, slice(ceil_div(scores.shape[-1], BLOCK)))] = torch.where(
            _in_all(hidden), HIDDEN, torch.where(_in_all(clear), CLEAR, MIXED)
        )
    return states


def _in_all(condition: torch.Tensor) -> torch.Tensor:
    """Whether `condition` holds throughout each block. Positions past the edge agree with anything."""
    queries, keys = condition.shape[-2:]
    whole = F.pad(condition.view(torch.uint8), (0, -keys % BLOCK, 0, -queries % BLOCK), value=1)
    return whole.unflatten(-2, (-1, BLOCK)).amin(-2).unflatten(-1, (-1, BLOCK)).amin(-1).bool()
