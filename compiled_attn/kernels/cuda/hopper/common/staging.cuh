// The variant's masks and biases, which TMA brings into shared memory a tile at a time.
#pragma once
#include "schedule.cuh"
#include "scores.cuh"

using StagedMaps = Array<TensorMap, STAGED_LOADS>;

// The bytes that arrive for a tile. A clear one does without the masks.
constexpr int staged_bytes(bool is_mixed) {
  int bytes = 0;
  for (int index = 0; index < STAGED_LOADS; ++index) {
    const StagedLoad load = staged_load(index);
    if (is_mixed || load.when_clear) bytes += load.slabs * load.rows * SLAB_ROW_BYTES;
  }
  return bytes;
}

template <bool MIXED>
constexpr int STAGED_BYTES = staged_bytes(MIXED);

struct alignas(1024) StagedTiles {
  char bytes[STAGED_LOADS > 0 ? staged_load(STAGED_LOADS).offset : 1];

  template <bool MIXED, int INDEX = 0>
  INLINE void load(const StagedMaps& maps, Head at, int first_query, int first_key, Barrier& loaded) {
    if constexpr (INDEX < STAGED_LOADS) {
      constexpr StagedLoad LOAD = staged_load(INDEX);
      UNROLL for (int slab = 0; slab < (MIXED || LOAD.when_clear ? LOAD.slabs : 0); ++slab) {
        load_box(bytes + LOAD.offset + slab * LOAD.slab_bytes, maps.data()[INDEX], at, LOAD.rows > 1 ? first_query : 0,
                 first_key + slab * SLAB_ROW_BYTES / LOAD.element_bytes, loaded);
      }
      load<MIXED, INDEX + 1>(maps, at, first_query, first_key, loaded);
    }
  }
};

using StagedSlots = Array<StagedTiles, (STAGED_LOADS > 0 ? STAGED_STAGES : 0)>;
using StagedChannel = Channel<StagedTiles, STAGED_STAGES>;

// The stager's part.
INLINE void stage_loads(const StagedMaps& maps, WorkChannel work_channel, StagedChannel channel) {
  const auto send = [&]<bool MIXED>(const Work& work, int iteration) {
    const int streamed = work.first_row_of(iteration);
    StagedTiles& slot = channel.reserve();
    fence_async_proxy();  // a consumer may release the slot while its last reads are still under way
    slot.load<MIXED>(maps, work.head, KV_STATIONARY ? streamed : work.first_row,
                     KV_STATIONARY ? work.first_row : streamed,
                     channel.publish().arrive_expecting(STAGED_BYTES<MIXED>));
  };
  while (true) {
    const Work work = work_channel.receive();
    work_channel.release(true);
    if (work.iterations == Work::NONE_LEFT) return;
    work.iterate(0, [&]<bool MIXED>(int iteration) {
      if constexpr (STAGED_BYTES<MIXED> > 0) send.operator()<MIXED>(work, iteration);
    });
  }
}

// What a consumer thread reads for its score (r, c). The compiler merges the loads that neighbours share.
struct StagedScore {
  u32 tiles;      // the address of the `StagedTiles`
  int first_row;  // the consumer's, in the stationary tile
  int r, c;

  template <typename T, int INDEX>
  INLINE T read() const {
    constexpr StagedLoad LOAD = staged_load(INDEX);
    const int row = first_row + Scores::thread_row() + Scores::row_offset(r);
    if constexpr (sizeof(T) == 2 && LOAD.rows > 1) {
      return read_by_matrices<T, INDEX>();
    } else if constexpr (KV_STATIONARY) {
      return element_at<T>(address<INDEX>(Scores::thread_column() + c % 2, row) + c / 2 * 8 * SLAB_ROW_BYTES);
    } else {
      const int key = Scores::thread_column() + Scores::column_offset(c & ~1);
      return one_of_pair<T>(address<INDEX>(LOAD.rows > 1 ? row : 0, key));
    }
  }

 private:
  template <int INDEX>
  INLINE u32 address(u32 query, u32 key) const {
    constexpr StagedLoad LOAD = staged_load(INDEX);
    const u32 byte = key * LOAD.element_bytes, swizzled = byte % SLAB_ROW_BYTES ^ query % 8 * CHUNK_BYTES;
    return tiles + LOAD.offset + byte / SLAB_ROW_BYTES * LOAD.slab_bytes + query * SLAB_ROW_BYTES + swizzled;
  }

  template <typename T>
  static INLINE T element_at(u32 address) {
    return *static_cast<const T*>(__cvta_shared_to_generic(address));
  }

  template <typename T>
  INLINE T one_of_pair(u32 address) const {
    struct alignas(2 * sizeof(T)) Pair {
      T values[2];
    };
    if constexpr (sizeof(T) == 1) {
      return element_at<unsigned short>(address) >> c % 2 * 8;  // the compiler would split a pair of bytes
    } else {
      return element_at<Pair>(address).values[c % 2];
    }
  }

  // One instruction reads a thread's eight scores in 16 columns.
  template <typename T, int INDEX>
  INLINE T read_by_matrices() const {
    const u32 lane = threadIdx.x % 32, row = first_row + threadIdx.x / 32 % 4 * 16, column = c / 4 * 16;
    u32 pairs[4];
    if constexpr (KV_STATIONARY) {
      asm("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
          : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
          : "r"(address<INDEX>(lane / 16 * 8 + lane % 8, row + (lane & 8)) + column * SLAB_ROW_BYTES));
    } else {
      asm("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
          : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
          : "r"(address<INDEX>(row + lane % 16, column + lane / 16 * 8)));
    }
    const u32 pair = pairs[c % 4 / 2 * 2 + r];
    const unsigned short bits = c % 2 ? pair >> 16 : pair;
    return reinterpret_cast<const T&>(bits);
  }
};

// A consumer's hold on a tile's staged loads. It waits for them, and `release` must give them back.
template <bool MIXED>
class StagedLoads {
 public:
  INLINE StagedLoads(StagedChannel& staged, int first_row) : staged_(staged), first_row_(first_row) {
    if constexpr (STAGED_BYTES<MIXED> > 0) {
      tiles_ = shared_address(&staged.receive());
      asm volatile("" : "+r"(tiles_));  // keeps the reads behind the wait
    }
  }

  INLINE StagedScore at(int r, int c) const { return {tiles_, first_row_, r, c}; }

  // `results` must depend on every read.
  INLINE void release(Scores& results) {
    if constexpr (STAGED_BYTES<MIXED> > 0) {
      results.pin();
      __syncwarp();
      staged_.release(leads_warp());
    }
  }

 private:
  StagedChannel& staged_;
  const int first_row_;
  u32 tiles_ = 0;
};

template <bool MIXED>
using ScoreTile = ScoreTileWith<MIXED, StagedLoads<MIXED>>;

// Turns a consumer's products into scores, and returns the position of this thread's first.
template <bool MIXED>
INLINE Position apply_variant(Scores& scores, const Scoring& scoring, const Work& work, int first_row, int first_key,
                              StagedChannel& staged) {
  ScoreTile<MIXED> tile(scoring, work, first_row, first_key, staged);
  tile.apply_to(scores);
  return tile.corner;
}
