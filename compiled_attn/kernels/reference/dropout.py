"""The dropout mask of kernels/dropout.py, in integer tensor arithmetic."""

from __future__ import annotations

import torch

from compiled_attn.kernels.dropout import PHILOX_ROUNDS, keep_threshold
from compiled_attn.kernels.reference.blocks import Block
from compiled_attn.problem.layout import ceil_div, padded_shape
from compiled_attn.problem.records import Problem
from compiled_attn.variant.expression import BATCH, HEAD, OUTER

_WORD = 0xFFFFFFFF


def philox(seed: torch.Tensor, counter: list[torch.Tensor], rounds: int = PHILOX_ROUNDS) -> list[torch.Tensor]:
    """Philox4x32 (Salmon et al., 2011), on 32-bit words held in int64."""
    key_low, key_high = seed & _WORD, seed >> 32 & _WORD
    a, b, c, d = counter
    for _ in range(rounds):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (second >> 32 ^ b ^ key_low) & _WORD, second, (first >> 32 ^ d ^ key_high) & _WORD, first
        key_low, key_high = key_low + 0x9E3779B9, key_high + 0xBB67AE85
    return [a, b & _WORD, c, d & _WORD]


def dropped(problem: Problem, seed: torch.Tensor | None, block: Block) -> torch.Tensor:
    """Which of the block's weights are dropped."""
    assert seed is not None
    _, batch_size, head_count, _, _ = padded_shape(problem.scores.shape)
    outer, batch, head = (block.positions(axis, seed.device) for axis in (OUTER, BATCH, HEAD))
    flat_head = ((outer * batch_size + batch) * head_count + head)[..., None, None]

    def counters(span: slice, step: int) -> torch.Tensor:
        starts = torch.arange(span.start // 16, ceil_div(span.stop, 16), device=seed.device) * 16
        return starts[:, None] + torch.arange(0, 8, step, device=seed.device)

    i, j = counters(block.queries, 1)[..., None, None], counters(block.keys, 2)
    words = philox(seed, [j, i, flat_head & _WORD, torch.zeros_like(seed)])
    threshold = keep_threshold(problem.call.dropout_p)
    # Each word is (..., i // 16, i % 8, j // 16, j % 8 // 2); the stacks insert j % 2, j & 8 and i & 8.
    halves = [torch.stack([word & 0xFFFF < threshold, word >> 16 < threshold], -1).flatten(-2) for word in words]
    rows = [torch.stack(halves[first : first + 2], -2).flatten(-3) for first in (0, 2)]
    mask = torch.stack(rows, -3).flatten(-4, -2)
    *_, queries, keys = block.shape
    return mask.narrow(-2, block.queries.start % 16, queries).narrow(-1, block.keys.start % 16, keys)
