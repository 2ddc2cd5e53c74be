"""Where a program is better left with the attention that it has. `benchmarks/never_slower.py` checks these rules."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from compiled_attn.kernels.backend import MAX_NARROW_HEAD_DIM
from compiled_attn.kernels.decoding import MIN_QUERIES, has_few_queries
from compiled_attn.kernels.plan import BACKENDS, defaults_on, why_no_gpu_kernel
from compiled_attn.problem.records import Problem
from compiled_attn.variant.expression import KEY, QUERY

SDPA_BACKENDS = {
    "CUDNN_ATTENTION": torch.backends.cuda.cudnn_sdp_enabled,
    "FLASH_ATTENTION": torch.backends.cuda.flash_sdp_enabled,
    "EFFICIENT_ATTENTION": torch.backends.cuda.mem_efficient_sdp_enabled,
    "MATH": torch.backends.cuda.math_sdp_enabled,
}
# A training step adds more host time than it adds work, so a call that is alone must be so much larger.
TRAINING_FACTOR = 2.5


class Peer(NamedTuple):
    """What runs a program's attention without us, and how large a call must be for our kernels to beat it."""

    name: str
    least_length: int = 0  # of queries and of keys; shorter ones leave most of a tile empty
    least_operations: float = 0  # of the forward; with fewer, the launches around the kernel take what it gains
    least_operations_alone: float = 0

    def alone(self, is_training: bool) -> Peer:
        """For a call that is not compiled with a model. Its own kernels must then hide our longer host time."""
        return self._replace(least_operations=self.least_operations_alone * (TRAINING_FACTOR if is_training else 1))

    def with_visible(self, share: float) -> Peer:
        """For a peer that skips the other scores too."""
        return self._replace(
            least_operations=self.least_operations / share, least_operations_alone=self.least_operations_alone / share
        )


WRITTEN_OUT = Peer("the attention as it is written")
SDPA = Peer("SDPA", 192, 8e9, 80e9)
MASKED_SDPA = Peer("SDPA with a mask", 128, 2e9, 60e9)  # which visits every tile
VARLEN = Peer("varlen_attn", 128, 8e9, 48e9)
FLEX = Peer("FlexAttention", 128, 8e9, 48e9)
# On a CPU, the reference kernel gains only by skipping tiles, or by not storing very many scores.
_MIN_CPU_SCORES_IF_SKIPPING, _MIN_CPU_SCORES = 2**23, 2**26
_WIDEST_UNTUNED = 128  # heads that get large tiles on every GPU
_HALF_A_TILE = 64  # by which the visited tiles overhang each edge of a band, on average


def is_backend_chosen() -> bool:
    """Whether an `sdpa_kernel` block leaves only one. A longer list is a preference, which libraries often set."""
    return sum(is_enabled() for is_enabled in SDPA_BACKENDS.values()) < 2


def why_peer_wins(peer: Peer, problem: Problem) -> str | None:
    """The reason to expect it to be faster than our kernels, if there is one."""
    if peer.name == WRITTEN_OUT.name:
        return _why_unfused_wins(problem)
    reasons = {name: backend.refusal(problem) for name, backend in BACKENDS.items() if backend.outruns_sdpa}
    if all(reasons.values()) and not (peer.name == MASKED_SDPA.name and _gains_untuned(problem)):
        needs = "; ".join(map(str, reasons.values()))
        reason = f"{peer.name} is replaced only on the {' or '.join(reasons)} kernel, and {needs}"
        return f"{reason}; nor does its mask hide enough tiles" if peer.name == MASKED_SDPA.name else reason
    if any(length < peer.least_length for length in _mean_lengths(problem)):
        return f"{peer.name} is as fast with fewer than {peer.least_length} queries or keys"
    if has_few_queries(problem):
        return f"{peer.name} is faster for few queries on many keys"
    if _operations(problem) < peer.least_operations:
        return f"{peer.name} is as fast below {peer.least_operations / 1e9:.0f} GFLOP"
    return None


def _gains_untuned(problem: Problem) -> bool:
    """Whether so many tiles are sure to be skipped that even untuned ones beat a peer which visits them all."""
    (queries, keys), (low, high) = problem.scores.shape[-2:], problem.scores.band
    if problem.scores.device.type != "cuda" or problem.dtype.itemsize != 2 or problem.width > _WIDEST_UNTUNED:
        return False
    visited = _scores_before(high + _HALF_A_TILE, queries, keys) - _scores_before(low - _HALF_A_TILE, queries, keys)
    shares = [each.surely_gains_within for each in defaults_on(problem.scores.device) if not each.refusal(problem)]
    return visited <= max(shares) * queries * keys


def _scores_before(distance: int, queries: int, keys: int) -> int:
    """How many have `j - i < distance`."""

    def triangle(side: int) -> int:
        return max(side, 0) * (side + 1) // 2

    last = distance + queries - 1  # the count of the last query, if keys never ran out
    return triangle(last) - triangle(distance - 1) - triangle(last - keys) + triangle(distance - 1 - keys)


def _operations(problem: Problem) -> Any:
    """Those of a forward, roughly. A band is taken to be causal."""
    queries, keys = _mean_lengths(problem)
    pairs = queries * keys
    if problem.scores.variant.limits:
        pairs = pairs // 2 if queries >= keys or problem.is_ragged else queries * queries // 2
    return 2 * math.prod(problem.scores.shape[:-2]) * pairs * (problem.head_dim + problem.value_dim)


def _mean_lengths(problem: Problem) -> list[Any]:
    count = problem.scores.shape[0] if problem.is_ragged else 1
    return [x.shape[-2] // torch.sym_max(count, 1) for x in (problem.query, problem.key)]


def _why_unfused_wins(problem: Problem) -> str | None:
    scores = problem.scores
    if scores.shape[-2] < MIN_QUERIES:
        return f"there are fewer than {MIN_QUERIES} queries"
    if scores.device.type == "cpu":
        skips_tiles = scores.variant.limits or {QUERY, KEY} <= scores.variant.mask_sources
        needed = _MIN_CPU_SCORES_IF_SKIPPING if skips_tiles else _MIN_CPU_SCORES
        return f"on a CPU, fewer than {needed:,} scores are faster stored" if math.prod(scores.shape) < needed else None
    if problem.width > MAX_NARROW_HEAD_DIM:
        return f"with head dims over {MAX_NARROW_HEAD_DIM}, storing the scores costs less than computing them again"
    return why_no_gpu_kernel(problem)
