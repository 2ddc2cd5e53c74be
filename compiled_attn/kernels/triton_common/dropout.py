"""The dropout mask of kernels/dropout.py, for a tile either way round."""

import triton
import triton.language as tl

from compiled_attn.kernels.arguments import Scoring
from compiled_attn.kernels.dropout import PHILOX_ROUNDS
from compiled_attn.kernels.triton_common.tiles import Head, Position, flat_index

_ROUNDS = tl.constexpr(PHILOX_ROUNDS)


@triton.jit
def keep_mask(at: Position, first_query: tl.tensor, first_key: tl.tensor, scoring: Scoring) -> tl.tensor:
    """Written per score. Counters built from offsets in the tile let LLVM see which of a thread's calls are equal."""
    row, column = at.i - first_query, at.j - first_key
    i, j = tl.broadcast(first_query + (row & ~8), first_key + (column & ~9))
    head = flat_index(Head(at.outer, at.batch, at.head), scoring.sizes)
    w0, w1, w2, w3 = _philox(tl.load(scoring.dropout.seed), j, i, head)
    word = tl.where(row & 8 == 0, tl.where(column & 8 == 0, w0, w1), tl.where(column & 8 == 0, w2, w3))
    return tl.where(column & 1 == 0, word << 16, word) >= scoring.dropout.keep_threshold.to(tl.uint32) << 16


@triton.jit
def _philox(seed: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tuple[tl.tensor, ...]:
    """As `tl.philox`, which spends two multiplications on each 64-bit product."""
    key_low, key_high = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    a, b, c, d = first.to(tl.uint32), second.to(tl.uint32), third.to(tl.uint32), tl.zeros(first.shape, tl.uint32)
    for _ in tl.static_range(_ROUNDS):
        left, right = a.to(tl.uint64) * 0xD2511F53, c.to(tl.uint64) * 0xCD9E8D57
        a, c = (right >> 32).to(tl.uint32) ^ b ^ key_low, (left >> 32).to(tl.uint32) ^ d ^ key_high
        b, d = right.to(tl.uint32), left.to(tl.uint32)
        key_low, key_high = key_low + 0x9E3779B9, key_high + 0xBB67AE85
    return a, b, c, d
