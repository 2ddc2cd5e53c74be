// Tiles whose rows each have an address of their own. A loader warp copies them 16 bytes at a time.
#pragma once
#include "tiles.cuh"

// Each lane finds some of the rows. With FILLS, those from `count` on arrive as zeros.
template <int ROWS, bool FILLS = false>
class GatheredRows {
 public:
  template <typename RowAt>
  INLINE GatheredRows(RowAt row_at, int count = ROWS) : count_(count) {
    UNROLL for (int first = 0; first < ROWS; first += 32) starts_[first / 32] = u64(row_at(first + threadIdx.x % 32));
  }

  // Of WIDTH columns from `first_column` on. A shuffle takes long beside the consumers, so many go at once.
  template <int WIDTH>
  INLINE void start_copies(u32 tile, int first_column = 0) const {
    const int own_row = threadIdx.x % 32 / LANES, rows_left = count_ - own_row;
    u32 targets[2];  // with the swizzle of either half of 8 rows
    UNROLL for (int half = 0; half < 2; ++half) {
      targets[half] = tile + own_row * SLAB_ROW_BYTES + (own_chunk() ^ own_row ^ half * ROWS_AT_ONCE) * CHUNK_BYTES;
      asm volatile("" : "+r"(targets[half]));  // or else every address that follows is kept in a register across loops
    }
    UNROLL for (int first = 0; first < ROWS; first += 32) {
      u64 starts[TURNS];
      UNROLL for (int turn = 0; turn < TURNS; ++turn) {
        starts[turn] = __shfl_sync(WHOLE_WARP, starts_[first / 32], own_row + turn * ROWS_AT_ONCE);
      }
      UNROLL for (int turn = 0; turn < TURNS; ++turn) {
        const int rows = first + turn * ROWS_AT_ONCE;
        if (rows >= ROWS) continue;
        start_row<WIDTH>(targets[turn % 2] + rows * SLAB_ROW_BYTES,
                         reinterpret_cast<const Query*>(starts[turn]) + first_column, !FILLS || rows < rows_left);
      }
    }
  }

 private:
  static constexpr int LANES = SLAB_ROW_BYTES / CHUNK_BYTES, ROWS_AT_ONCE = 32 / LANES;  // LANES take one row
  static constexpr int TURNS = 32 / ROWS_AT_ONCE;  // for the rows that the lanes found at once

  static INLINE u32 own_chunk() { return threadIdx.x % LANES; }

  template <int WIDTH>
  static INLINE void start_row(u32 target, const Query* row, bool exists) {
    constexpr int CHUNKS = WIDTH * sizeof(Query) / CHUNK_BYTES;
    const uint4* const source = reinterpret_cast<const uint4*>(row) + own_chunk();
    UNROLL for (int first = 0; first < CHUNKS; first += LANES) {
      const bool is_inside = first + LANES <= CHUNKS || first + own_chunk() < CHUNKS;
      start_copy(target + first / LANES * ROWS * SLAB_ROW_BYTES, source + first, exists & is_inside);
    }
  }

  int count_;
  u64 starts_[ceil_div(ROWS, 32)];
};
