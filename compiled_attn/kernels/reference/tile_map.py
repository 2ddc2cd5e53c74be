"""Makes a tile map with plain PyTorch."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from compiled_attn.kernels.reference.blocks import Evaluator, split_scores
from compiled_attn.problem.layout import Tensors, ceil_div
from compiled_attn.problem.records import Scores
from compiled_attn.problem.tile_map import BLOCK, CLEAR, HIDDEN, MIXED, tile_map_shape


def make_tile_map(scores: Scores, tensors: Tensors, device: torch.device) -> Tensors:
    masking = scores.variant.masking
    assert masking is not None
    states = torch.full(tile_map_shape(scores.variant, scores.shape), HIDDEN, dtype=torch.uint8, device=device)
    if 0 in scores.shape:
        return {"tile_map": states}
    # In float32, a float64 mask's minimum would pass for -inf, and its tiny values for zeros.
    has_doubles = any(layout is not None and layout.dtype == torch.float64 for layout in scores.tensors)
    evaluate = Evaluator(scores, tensors, torch.float64 if has_doubles else torch.float32, device)
    for block in split_scores((*states.shape[:3], *scores.shape[-2:]), 1, device):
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
    return {"tile_map": states}


def _in_all(condition: torch.Tensor) -> torch.Tensor:
    """Whether `condition` holds throughout each block. Positions past the edge agree with anything."""
    queries, keys = condition.shape[-2:]
    whole = F.pad(condition.view(torch.uint8), (0, -keys % BLOCK, 0, -queries % BLOCK), value=1)
    return whole.unflatten(-2, (-1, BLOCK)).amin(-2).unflatten(-1, (-1, BLOCK)).amin(-1).bool()
