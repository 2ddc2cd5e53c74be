// Tiles whose rows each have an address of their own. The loader warps copy them 16 bytes at a time.
#pragma once
#include "warpgroups.cuh"

// A lane's share of a tile. Loaders take equal stretches of its rows, and eight lanes take one row.
template <int ROWS, bool WIDENS>
struct OwnChunks {
  static constexpr int LOADER_ROWS = ROWS / LOADERS, ROWS_AT_ONCE = 4, LANES = 8;

  static INLINE u32 first_row() { return loader_index() * LOADER_ROWS + threadIdx.x % 32 / LANES; }
  static INLINE u32 first_chunk() { return threadIdx.x % LANES; }

  // Of the chunk that is so many `rows` and `chunks` past the lane's first. One of eight bits waits in the place of
  // one of the two that it becomes, and neighbours choose so that they cover all banks.
  static INLINE u32 address(u32 tile, u32 rows, u32 chunks) {
    const u32 place = WIDENS ? 2 * first_chunk() + first_chunk() / 4 : first_chunk();
    const u32 slab = place / LANES + (1 + WIDENS) * chunks / LANES, chunk = place % LANES ^ first_row() % 4 ^ rows % 8;
    return tile + (slab * ROWS + first_row() + rows) * SLAB_ROW_BYTES + chunk * CHUNK_BYTES;
  }
};

template <typename T, int ROWS>
class GatheredRows {
 public:
  // Rows outside of `existing` arrive as zeros. `row_at` must take any of the tile's.
  template <typename RowAt>
  INLINE GatheredRows(Span existing, RowAt row_at) : existing_(existing) {
    UNROLL for (int first = 0; first < Own::LOADER_ROWS; first += 32) {
      starts_[first / 32] = u64(row_at(loader_index() * Own::LOADER_ROWS + first + threadIdx.x % 32));
    }
  }

  // Of WIDTH columns from `first_column` on. The loop stays rolled, since a loader has few registers.
  template <int WIDTH>
  INLINE void start_copies(u32 tile, int first_column = 0) const {
    UNROLL for (int first = 0; first < Own::LOADER_ROWS; first += 32) {
      NO_UNROLL for (int eights = first; eights < min(first + 32, Own::LOADER_ROWS); eights += 8) {
        UNROLL for (int rows = 0; rows < 8; rows += Own::ROWS_AT_ONCE) {
          const u64 start = __shfl_sync(WHOLE_WARP, starts_[first / 32], eights + rows + threadIdx.x % 32 / Own::LANES);
          const bool exists = Own::first_row() + eights + rows - existing_.start < existing_.length;
          start_row<WIDTH>(tile + eights * SLAB_ROW_BYTES, rows, reinterpret_cast<const T*>(start) + first_column, exists);
        }
      }
    }
  }

 private:
  static constexpr bool WIDENS = sizeof(T) < sizeof(Query);
  using Own = OwnChunks<ROWS, WIDENS>;

  template <int WIDTH>
  static INLINE void start_row(u32 tile, int rows, const T* row, bool exists) {
    constexpr int CHUNKS = WIDTH * sizeof(T) / CHUNK_BYTES;
    const uint4* const source = reinterpret_cast<const uint4*>(row) + Own::first_chunk();
    UNROLL for (int chunks = 0; chunks < CHUNKS; chunks += Own::LANES) {
      const bool is_inside = chunks + Own::LANES <= CHUNKS || chunks + Own::first_chunk() < CHUNKS;
      if (is_inside || !WIDENS) start_copy(Own::address(tile, rows, chunks), source + chunks, exists & is_inside);
    }
  }

  Span existing_;
  u64 starts_[ceil_div(Own::LOADER_ROWS, 32)];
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
    NO_UNROLL for (u32 chunks = 0; chunks + Own::first_chunk() < chunks_; chunks += Own::LANES) {
      NO_UNROLL for (u32 eights = 0; eights < Own::LOADER_ROWS; eights += 8) {
        UNROLL for (u32 rows = 0; rows < 8; rows += Own::ROWS_AT_ONCE) {
          const u32 own = Own::address(tile_ + eights * SLAB_ROW_BYTES, rows, chunks);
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
