"""The dropout mask that every kernel draws, forward and backward.

Philox4x32 is keyed by the seed and counts `(j & ~9, i & ~8, flat batch and head index, 0)`. Its 128 bits are eight
16-bit draws: bit 3 of `i` and bit 3 of `j` pick the word, and bit 0 of `j` the half. Those eight scores sit in one
thread of a tensor-core fragment, and four of them still do when the fragment is transposed.
"""

from __future__ import annotations

PHILOX_ROUNDS = 7  # the fewest that pass BigCrush
_DRAWS = 2**16


def keep_threshold(dropout_p: float) -> int:
    """A weight is kept if its draw is at least this."""
    return min(round(dropout_p * _DRAWS), _DRAWS - 1)


def keep_scale(dropout_p: float) -> float:
    return 1 / (1 - dropout_p) if dropout_p < 1 else 0.0
