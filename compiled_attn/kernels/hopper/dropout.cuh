// The mask of kernels/dropout.py. One Philox call covers a thread's eight weights in 16 keys.
#pragma once
#include "scores.cuh"

INLINE uint4 philox(u64 seed, uint4 counter) {
  u32 key_low = seed, key_high = seed >> 32;
  UNROLL for (int round = 0; round < PHILOX_ROUNDS; ++round) {
    const u64 first = u64(counter.x) * 0xD2511F53u, second = u64(counter.z) * 0xCD9E8D57u;
    counter = make_uint4(u32(second >> 32) ^ counter.y ^ key_low, second, u32(first >> 32) ^ counter.w ^ key_high, first);
    key_low += 0x9E3779B9u;
    key_high += 0xBB67AE85u;
  }
  return counter;
}

INLINE void drop_weights(Scores& weights, Position corner, const Scoring& scoring) {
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
