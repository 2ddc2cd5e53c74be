// The mask of kernels/dropout.py.
#pragma once
#include "tiles.cuh"

INLINE uint4 philox(u64 seed, uint4 counter) {
  u32 key_low = seed, key_high = seed >> 32;
  UNROLL for (int round = 0; round < PHILOX_ROUNDS; ++round) {
    const u64 first = u64(counter.x) * 0xD2511F53u, second = u64(counter.z) * 0xCD9E8D57u;
    counter.x = u32(second >> 32) ^ counter.y ^ key_low;
    counter.y = second;
    counter.z = u32(first >> 32) ^ counter.w ^ key_high;
    counter.w = first;
    key_low += 0x9E3779B9u;
    key_high += 0xBB67AE85u;
  }
  return counter;
}

// One Philox call covers a thread's eight weights in 16 keys.
INLINE void drop_weights(Fragment<TILE_KEYS>& weights, Position corner, const Scoring& scoring) {
  using Scores = Fragment<TILE_KEYS>;
  const u64 seed = __ldg(scoring.dropout.seed);
  const u32 head = scoring.sizes.flat_index({corner.outer, corner.batch, corner.head});
  const u32 threshold = scoring.dropout.keep_threshold << 16;
  UNROLL for (int c = 0; c < Scores::PER_ROW; c += 4) {
    const uint4 bits = philox(seed, make_uint4(corner.j + Scores::column_offset(c), corner.i, head, 0));
    const u32 words[Scores::ROWS][2] = {{bits.x, bits.y}, {bits.z, bits.w}};
    UNROLL for (int r = 0; r < Scores::ROWS; ++r) {
      UNROLL for (int pair = 0; pair < 2; ++pair) {
        if (words[r][pair] << 16 < threshold) weights(r, c + 2 * pair) = 0.f;
        if (words[r][pair] < threshold) weights(r, c + 2 * pair + 1) = 0.f;
      }
    }
  }
}

// For a thread's two keys and its four of 16 queries, in a transposed tile. Two threads whose keys are neighbours need
// the same two Philox calls, so each makes one and they trade.
class TransposedDraws {
 public:
  static constexpr int COLUMNS = 4;

  INLINE TransposedDraws(Position corner, int query_offset, const Scoring& scoring)
      : threshold_(scoring.dropout.keep_threshold << 16) {
    if constexpr (!HAS_DROPOUT) return;
    const bool is_odd = threadIdx.x / 4 % 2;  // this thread's keys, and the queries that it draws for
    const u32 head = scoring.sizes.flat_index({corner.outer, corner.batch, corner.head});
    const uint4 counter = make_uint4(corner.j & ~1, corner.i + query_offset + is_odd, head, 0);
    const uint4 bits = philox(__ldg(scoring.dropout.seed), counter);
    const u32 words[2][2] = {{bits.x, bits.y}, {bits.z, bits.w}};
    constexpr u32 LOW_HALVES = 0x5410, HIGH_HALVES = 0x7632;
    UNROLL for (int half = 0; half < 2; ++half) {
      const u32 even = __byte_perm(words[half][0], words[half][1], LOW_HALVES);
      const u32 odd = __byte_perm(words[half][0], words[half][1], HIGH_HALVES);
      const u32 traded = __shfl_xor_sync(WHOLE_WARP, is_odd ? even : odd, 4);
      draws_[2 * half] = is_odd ? traded : even;
      draws_[2 * half + 1] = is_odd ? odd : traded;
    }
  }

  INLINE bool keeps(int r, int c) const { return !HAS_DROPOUT || (r ? draws_[c] : draws_[c] << 16) >= threshold_; }

 private:
  u32 threshold_;
  u32 draws_[COLUMNS];  // the first key's in the low half
};
