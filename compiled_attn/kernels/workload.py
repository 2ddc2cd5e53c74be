"""Sorts a problem into the workloads by which back ends look up their tiles."""

from __future__ import annotations

import torch

from compiled_attn.problem.layout import ceil_div
from compiled_attn.problem.records import Problem
from compiled_attn.variant.band import evaluate_band
from compiled_attn.variant.expression import KEY, QUERY, SCORE

# A band is narrow if its average query sees no more keys than this.
_NARROW_KEYS = {"forward": 1024, "backward": 768}


def workload(problem: Problem, direction: str = "forward") -> str:
    variant, (queries, keys) = problem.scores.variant, problem.expected_lengths
    if problem.sequences.packed_keys:  # most may be far shorter than the longest
        queries, keys = (ceil_div(x.shape[-2], problem.scores.shape[0]) for x in (problem.query, problem.key))
    band = evaluate_band(variant.limits, problem.scores.ints, queries, keys)
    if problem.call.dropout_p:
        return "heavy"
    if any(node.op == "load" and {QUERY, KEY} <= node.sources for node in variant.clear_score.sources):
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
