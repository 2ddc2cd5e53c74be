"""FlexAttention variants of the kinds that people publish. Each gives `score_mod`, `mask_mod` and what it learns."""

import math
from typing import NamedTuple

import torch
from torch.nn.attention.flex_attention import and_masks, or_masks

VARIANTS = {}


class Sizes(NamedTuple):
    batch: int
    heads: int
    length: int  # a square
    device: str = "cpu"

    def learned(self, *shape):
        return torch.randn(shape, device=self.device, requires_grad=True)

    def documents(self):
        return (torch.rand(self.batch, self.length, device=self.device) < 6 / self.length).cumsum(1)


def variant(function):
    VARIANTS[function.__name__.replace("_", " ")] = function
    return function


def in_plain_torch(query, key, value, score_mod, mask_mod, scale=None):
    """The output and the scores."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    position = torch.meshgrid(*(torch.arange(size, device=query.device) for size in scores.shape), indexing="ij")
    scores = score_mod(scores, *position) if score_mod else scores
    scores = scores.masked_fill(~mask_mod(*position), -math.inf) if mask_mod else scores
    is_empty = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0).to(value.dtype) @ value, scores


def is_causal(b, h, i, j):
    return j <= i


@variant
def causal(sizes):
    return None, is_causal, ()


@variant
def sliding_window_with_sinks(sizes):
    window = sizes.length // 4
    return None, and_masks(is_causal, or_masks(lambda b, h, i, j: i - j <= window, lambda b, h, i, j: j < 4)), ()


@variant
def prefix_lm(sizes):
    prefix = torch.randint(sizes.length // 2, (sizes.batch,), device=sizes.device)
    return None, lambda b, h, i, j: (j < prefix[b]) | (j <= i), ()


@variant
def documents(sizes):
    document = sizes.documents()
    return None, lambda b, h, i, j: (document[b, i] == document[b, j]) & (j <= i), ()


@variant
def windows_inside_documents(sizes):
    document = sizes.documents()[0]
    starts, window = torch.searchsorted(document, torch.arange(sizes.length, device=sizes.device)), sizes.length // 8

    def mask_mod(b, h, i, j):
        same = document[i] == document[j]
        return same & ((i - starts[document[i]]) // window == (j - starts[document[j]]) // window)

    return None, mask_mod, ()


@variant
def neighbourhoods(sizes):
    side, reach = math.isqrt(sizes.length), 3

    def mask_mod(b, h, i, j):
        rows = (i // side).clamp(reach, side - 1 - reach) - j // side
        columns = (i % side).clamp(reach, side - 1 - reach) - j % side
        return (rows.abs() <= reach) & (columns.abs() <= reach)

    return None, mask_mod, ()


@variant
def dilation(sizes):
    window = sizes.length // 4
    return None, lambda b, h, i, j: ((i - j).abs() <= window) & ((i - j) % 2 == 0), ()


@variant
def block_diffusion(sizes):
    half = sizes.length // 2

    def mask_mod(b, h, i, j):
        row, column = i % half // 8, j % half // 8
        is_clean, sees_clean = i >= half, j >= half
        own = (row == column) & ~(is_clean ^ sees_clean)
        return own | (sees_clean & torch.where(is_clean, row >= column, row > column))

    return None, mask_mod, ()


@variant
def alibi(sizes):
    heads = sizes.heads
    return lambda s, b, h, i, j: s + torch.exp2(-(h + 1) * 8.0 / heads) * (j - i), is_causal, ()


@variant
def learned_slopes(sizes):
    slopes = sizes.learned(sizes.heads)
    return lambda s, b, h, i, j: s - 0.01 * slopes[h].sigmoid() * (i - j).abs(), None, (slopes,)


@variant
def softcap(sizes):
    return lambda s, b, h, i, j: 3 * torch.tanh(s / 3), is_causal, ()


@variant
def relative_table(sizes):
    table, reach = sizes.learned(sizes.heads, 65), 32
    return lambda s, b, h, i, j: s + table[h, (i - j).clamp(-reach, reach) + reach], is_causal, (table,)


@variant
def buckets(sizes):
    table, length = sizes.learned(16, sizes.heads), sizes.length
    bucket = torch.arange(-length, length, device=sizes.device).abs().add(1).log2().long().clamp(max=15)
    return lambda s, b, h, i, j: s + table[bucket[i - j + length], h], None, (table,)


@variant
def part_of_a_larger_bias(sizes):
    bias = sizes.learned(2, sizes.heads, sizes.length + 8, sizes.length + 8)
    return lambda s, b, h, i, j: s + bias[1, h, i, j], None, (bias,)


@variant
def forgetting_gate(sizes):
    decay = sizes.learned(sizes.batch, sizes.heads, sizes.length)
    same = decay.detach().clone().requires_grad_()  # FlexAttention reads a tensor with a gradient only once
    return lambda s, b, h, i, j: s + decay[b, h, i] - same[b, h, j], is_causal, (decay, same)


@variant
def mask_in_the_score(sizes):
    keep = torch.rand(sizes.batch, sizes.length, device=sizes.device) < 0.8
    return lambda s, b, h, i, j: torch.where(keep[b, j], s, -math.inf), is_causal, ()
