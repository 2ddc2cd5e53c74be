"""Sorts a problem into the workloads by which back ends look up their tiles."""

from __future__ import annotations

import math

import torch

from compiled_attn.problem.layout import ceil_div
from compiled_attn.problem.records import Problem
from compiled_attn.variant.band import evaluate_band
from compiled_attn.variant.expression import SCORE

# A band is narrow if its average query sees no more keys than this.
_NARROW_KEYS = {"forward": 1024, "backward": 768}
_TINY_LENGTH, _MANY_PER_MULTIPROCESSOR = 64, 8


def has_many_tiny_sequences(problem: Problem) -> bool:
    """Such as an image's windows. Small tiles then pay, several to a multiprocessor."""
    scores, longest = problem.scores, torch.sym_max(*problem.expected_lengths)
    # A package for longer sequences too would take more than twice as long to build.
    if problem.reads_cache or getattr(longest, "upper_bound", longest) > _TINY_LENGTH:
        return False
    return math.prod(scores.shape[:-2]) >= _MANY_PER_MULTIPROCESSOR * scores.device.multiprocessors


def has_few_keys(problem: Problem) -> bool:
    """Whether one block's registers hold the gradients of all keys and values, so that it needs no other's sums."""
    if problem.is_ragged or problem.dtype.itemsize != 2 or problem.width > 256:
        return False
    most = 128 if problem.scores.device.arch == "sm90" else 64
    return problem.key.shape[-2] <= most * 64 // next_width(problem.width, 64)


def next_width(width: int, least: int) -> int:
    return max(1 << (width - 1).bit_length(), least)


def workload(problem: Problem, direction: str = "forward") -> str:
    if problem.is_batch_invariant:  # every call must have the same tiles of keys
        return "plain"
    variant, (queries, keys) = problem.scores.variant, problem.expected_lengths
    if problem.sequences.packed_keys:  # most may be far shorter than the longest
        queries, keys = (ceil_div(x.shape[-2], problem.scores.shape[0]) for x in (problem.query, problem.key))
    band = evaluate_band(variant.limits, problem.scores.ints, queries, keys)
    if problem.call.dropout_p:
        return "heavy"
    if variant.matrix_biases:
        return "biased"
    if variant.clear_score is not SCORE:
        return "heavy"
    if variant.masking:
        return "masked"
    if queries <= 512:
        return "short"
    is_banded = band.low > -queries or band.high < keys
    width = torch.sym_min(keys, band.high - band.low)
    mean_width = width - width * width // (2 * keys)  # the band is cut off in a corner
    return "narrow" if is_banded and mean_width <= _NARROW_KEYS[direction] else "plain"
