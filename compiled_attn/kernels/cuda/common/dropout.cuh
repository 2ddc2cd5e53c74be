// The mask of kernels/dropout.py.
#pragma once
#include "generated.cuh"

// Philox for one head of one call.
class Philox {
 public:
  INLINE Philox(Position at, const Scoring& scoring) {
    if constexpr (!HAS_DROPOUT) return;
    const u64 seed = __ldg(scoring.dropout.seed);
    head_ = flat_index(scoring.sizes, {at.outer, at.batch, at.head});
    UNROLL for (int round = 0; round < PHILOX_ROUNDS; ++round) {
      // `uniform` also keeps ptxas from working each key out again at every use.
      keys_[round] = {uniform(u32(seed) + round * 0x9E3779B9u), uniform(u32(seed >> 32) + round * 0xBB67AE85u)};
    }
  }

  INLINE uint4 operator()(u32 key, u32 query) const {
    uint4 counter = {key, query, head_, 0};
    UNROLL for (const uint2 keys : keys_) {
      const u64 first = u64(counter.x) * 0xD2511F53u, second = u64(counter.z) * 0xCD9E8D57u;
      counter.x = u32(second >> 32) ^ counter.y ^ keys.x;
      counter.y = second;
      counter.z = u32(first >> 32) ^ counter.w ^ keys.y;
      counter.w = first;
    }
    return counter;
  }

 private:
  u32 head_;
  uint2 keys_[PHILOX_ROUNDS];
};

// Which of a thread's eight weights in 16 columns are kept. One Philox call covers them.
class Draws {
 public:
  static constexpr int COLUMNS = 4;

  INLINE Draws(const Philox& philox, Position corner, int column_offset, const Scoring& scoring)
      : threshold_(scoring.dropout.keep_threshold << 16) {
    if constexpr (!HAS_DROPOUT) return;
    if constexpr (KV_STATIONARY) {
      // Two threads whose keys are neighbours need the same two calls, so each makes one and they trade.
      const bool is_odd = threadIdx.x / 4 % 2;  // this thread's keys, and the queries that it draws for
      const uint4 bits = philox(corner.j & ~1, corner.i + column_offset + is_odd);
      trade(bits.x, bits.y, is_odd, words_[0], words_[1]);
      trade(bits.z, bits.w, is_odd, words_[2], words_[3]);
    } else {
      const uint4 bits = philox(corner.j + column_offset, corner.i);
      words_[0] = bits.x, words_[1] = bits.y, words_[2] = bits.z, words_[3] = bits.w;
    }
  }

  INLINE bool keeps(int r, int c) const {
    if constexpr (!HAS_DROPOUT) return true;
    const u32 word = words_[KV_STATIONARY ? c : 2 * r + c / 2];
    const bool is_high_half = KV_STATIONARY ? r : c % 2;
    return (is_high_half ? word : word << 16) >= threshold_;
  }

 private:
  static INLINE void trade(u32 near_keys, u32 far_keys, bool is_odd, u32& even_query, u32& odd_query) {
    constexpr u32 LOW_HALVES = 0x5410, HIGH_HALVES = 0x7632;
    const u32 even = __byte_perm(near_keys, far_keys, LOW_HALVES), odd = __byte_perm(near_keys, far_keys, HIGH_HALVES);
    const u32 traded = __shfl_xor_sync(WHOLE_WARP, is_odd ? even : odd, 4);
    even_query = is_odd ? traded : even;
    odd_query = is_odd ? odd : traded;
  }

  u32 threshold_;
  u32 words_[4];
};
