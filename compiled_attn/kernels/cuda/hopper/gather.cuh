// Tiles whose rows each have an address of their own. A loader warp copies them 16 bytes at a time.
#pragma once
#include "warpgroups.cuh"

// A lane's share of a tile. Eight lanes take one row.
template <int ROWS, bool WIDENS>
struct OwnChunks {
  static constexpr int ROWS_AT_ONCE = 4, LANES = 8;

  static INLINE u32 first_row() { return threadIdx.x % 32 / LANES; }
  static INLINE u32 first_chunk() { return threadIdx.x % LANES; }

  // A chunk of eight bits waits in the place of one of the two that it becomes. Neighbours choose so that they cover
  // all banks.
  INLINE explicit OwnChunks(u32 tile) {
    const u32 place = WIDENS ? 2 * first_chunk() + first_chunk() / 4 : first_chunk();
    UNROLL for (int half = 0; half < 2; ++half) {
      const u32 chunk = place % LANES ^ first_row() ^ half * ROWS_AT_ONCE;
      firsts[half] = tile + (place / LANES * ROWS + first_row()) * SLAB_ROW_BYTES + chunk * CHUNK_BYTES;
      asm volatile("" : "+r"(firsts[half]));  // or else every address that follows is kept in a register across loops
    }
  }

  // Of the chunk that is so many `rows` and `chunks` past the lane's first.
  INLINE u32 address(u32 rows, u32 chunks) const {
    return firsts[rows / ROWS_AT_ONCE % 2] + ((1 + WIDENS) * chunks / LANES * ROWS + rows) * SLAB_ROW_BYTES;
  }

  u32 firsts[2];  // with the swizzle of either half of 8 rows
};

// With FILLS, rows from `count` on arrive as zeros.
template <typename T, int ROWS, bool FILLS = false>
class GatheredRows {
 public:
  template <typename RowAt>
  INLINE GatheredRows(RowAt row_at, int count = ROWS) : count_(count) {
    UNROLL for (int first = 0; first < ROWS; first += 32) starts_[first / 32] = u64(row_at(first + threadIdx.x % 32));
  }

  // Of WIDTH columns from `first_column` on. A shuffle takes long beside the consumers, so many go at once.
  template <int WIDTH>
  INLINE void start_copies(u32 tile, int first_column = 0) const {
    constexpr int BATCH = 32 / Own::ROWS_AT_ONCE;
    const Own own(tile);
    const int own_row = Own::first_row(), rows_left = count_ - own_row;
    UNROLL for (int first = 0; first < ROWS; first += 32) {
      u64 starts[BATCH];
      UNROLL for (int rows = 0; rows < min(32, ROWS - first); rows += Own::ROWS_AT_ONCE) {
        starts[rows / Own::ROWS_AT_ONCE] = __shfl_sync(WHOLE_WARP, starts_[first / 32], own_row + rows);
      }
      UNROLL for (int rows = 0; rows < min(32, ROWS - first); rows += Own::ROWS_AT_ONCE) {
        const T* const start = reinterpret_cast<const T*>(starts[rows / Own::ROWS_AT_ONCE]) + first_column;
        start_row<WIDTH>(own, first + rows, start, !FILLS || first + rows < rows_left);
      }
    }
  }

 private:
  static constexpr bool WIDENS = sizeof(T) < sizeof(Query);
  using Own = OwnChunks<ROWS, WIDENS>;

  template <int WIDTH>
  static INLINE void start_row(const Own& own, int rows, const T* row, bool exists) {
    constexpr int CHUNKS = WIDTH * sizeof(T) / CHUNK_BYTES;
    const uint4* const source = reinterpret_cast<const uint4*>(row) + Own::first_chunk();
    UNROLL for (int chunks = 0; chunks < CHUNKS; chunks += Own::LANES) {
      const bool is_inside = chunks + Own::LANES <= CHUNKS || chunks + Own::first_chunk() < CHUNKS;
      if (is_inside || !WIDENS) start_copy(own.address(rows, chunks), source + chunks, exists & is_inside);
    }
  }

  int count_;
  u64 starts_[ceil_div(ROWS, 32)];
};

// Brings gathered tiles from eight bits to the queries' dtype, which holds each value exactly. A lane does that to its
// own chunks, in place, while those of the next tile are on their way.
template <typename T>
class Widener {
 public:
  // For a tile whose copies have just been started. Each lane arrives at `loaded` when it is done.
  INLINE void add(u32 tile, int width, Barrier& loaded) {
    asm volatile("cp.async.commit_group;" ::: "memory");
    asm volatile("cp.async.wait_group %0;" ::"n"(1) : "memory");
    widen();
    tile_ = tile, chunks_ = width / CHUNK_BYTES, loaded_ = &loaded;
  }

  INLINE void finish() {
    await_copies();
    widen();
    loaded_ = nullptr;
  }

 private:
  using Own = OwnChunks<TILE_KEYS, true>;

  INLINE void widen() const {
    if (!loaded_) return;
    const Own chunks_of_tile(tile_);
    NO_UNROLL for (u32 chunks = 0; chunks + Own::first_chunk() < chunks_; chunks += Own::LANES) {
      NO_UNROLL for (u32 eights = 0; eights < TILE_KEYS; eights += 8) {
        UNROLL for (u32 rows = 0; rows < 8; rows += Own::ROWS_AT_ONCE) {
          const u32 own = chunks_of_tile.address(rows, chunks) + eights * SLAB_ROW_BYTES;
          const uint4 bytes = chunk_at(own);
          const bool has_second = Own::first_chunk() >= 4;
          chunk_at(own) = widened(has_second ? bytes.z : bytes.x, has_second ? bytes.w : bytes.y);
          chunk_at(own ^ CHUNK_BYTES) = widened(has_second ? bytes.x : bytes.z, has_second ? bytes.y : bytes.w);
        }
      }
    }
    share_with_async_units();
    loaded_->arrive_if(true);
  }

  static INLINE uint4& chunk_at(u32 address) { return *static_cast<uint4*>(__cvta_shared_to_generic(address)); }

  static INLINE uint4 widened(u32 first_four, u32 second_four) {
    const auto converted = [](u32 pair) {
      return IS_BFLOAT16 ? Bfloat16::pack(Float16{(unsigned short)pair}, Float16{(unsigned short)(pair >> 16)}) : pair;
    };
    const uint2 first = T::to_float16(first_four), second = T::to_float16(second_four);
    return {converted(first.x), converted(first.y), converted(second.x), converted(second.y)};
  }

  u32 tile_ = 0, chunks_ = 0;
  Barrier* loaded_ = nullptr;
};
