"""Where a program is better left with the attention that it has. `benchmarks/never_slower.py` checks these rules."""

from __future__ import annotations

import enum
import math
from typing import Any, NamedTuple

import torch

from compiled_attn.kernels.decoding import MIN_QUERIES
from compiled_attn.kernels.plan import BACKENDS, why_no_gpu_kernel
from compiled_attn.problem.records import Problem
from compiled_attn.variant.expression import KEY, QUERY

SDPA_BACKENDS = {
    "CUDNN_ATTENTION": torch.backends.cuda.cudnn_sdp_enabled,
    "FLASH_ATTENTION": torch.backends.cuda.flash_sdp_enabled,
    "EFFICIENT_ATTENTION": torch.backends.cuda.mem_efficient_sdp_enabled,
    "MATH": torch.backends.cuda.math_sdp_enabled,
}


class Peer(enum.Enum):
    """What runs a program's attention without us."""

    WRITTEN_OUT = "the attention as it is written"
    SDPA = "SDPA"
    MASKED_SDPA = "SDPA with a mask"
    VARLEN = "varlen_attn"
    FLEX = "FlexAttention"


class _Least(NamedTuple):
    length: int  # of queries and of keys; shorter ones leave most of a tile empty
    operations: float  # of the forward; with fewer, the launches around the kernel take what it gains


# SDPA visits every tile of a mask, so there the gain is larger and starts earlier.
_LEAST = {
    Peer.SDPA: _Least(192, 8e9),
    Peer.MASKED_SDPA: _Least(128, 2e9),
    Peer.VARLEN: _Least(128, 8e9),
    Peer.FLEX: _Least(128, 16e9),
}
# On a CPU, the reference kernel gains only by skipping tiles, or by not storing very many scores.
_MIN_CPU_SCORES_IF_SKIPPING, _MIN_CPU_SCORES = 2**23, 2**26


def is_backend_chosen() -> bool:
    """Whether an `sdpa_kernel` block leaves only one. A longer list is a preference, which libraries often set."""
    return sum(is_enabled() for is_enabled in SDPA_BACKENDS.values()) < 2


def why_peer_wins(peer: Peer, problem: Problem) -> str | None:
    """The reason to expect it to be faster than our kernels, if there is one."""
    if peer is Peer.WRITTEN_OUT:
        return _why_unfused_wins(problem)
    reasons = {name: backend.refusal(problem) for name, backend in BACKENDS.items() if backend.outruns_sdpa}
    if all(reasons.values()):
        needs = "; ".join(map(str, reasons.values()))
        return f"{peer.value} is replaced only on the {' or '.join(reasons)} kernel, and {needs}"
    least = _LEAST[peer]
    if any(length < least.length for length in _mean_lengths(problem)):
        return f"{peer.value} is as fast with fewer than {least.length} queries or keys"
    if operations(problem) < least.operations:
        return f"{peer.value} is as fast below {least.operations / 1e9:g} GFLOP"
    return None


def operations(problem: Problem) -> Any:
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
    return why_no_gpu_kernel(problem)
