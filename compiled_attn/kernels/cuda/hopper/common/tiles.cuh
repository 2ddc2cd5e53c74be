// Tiles in shared memory, and the copies that fill them.
#pragma once
#include "channel.cuh"
#include "corners.cuh"
#include "fragments.cuh"

// The widest row that TMA can swizzle, which permutes its chunks.
constexpr int SLAB_COLUMNS = 64, SLAB_ROW_BYTES = 128, CHUNK_BYTES = 16;

// Copies the tensor map's box at (row, column). What lies past the tensor's end arrives as zeros.
INLINE void load_box(void* target, const TensorMap& tensor, Head at, int row, int column, Barrier& loaded) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(shared_address(target)),
      "l"(&tensor), "r"(column), "r"(row), "r"(at.head), "r"(at.batch), "r"(at.outer), "r"(shared_address(&loaded))
      : "memory");
}

INLINE void add_atomically(void* total, float4 terms) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(total), "f"(terms.x), "f"(terms.y), "f"(terms.z),
               "f"(terms.w)
               : "memory");
}

// The swizzle repeats every 8 rows of a slab, and must start on such a boundary.
template <int ROWS, int COLUMNS>
struct alignas(1024) SharedTile {
  static constexpr int SLABS = ceil_div(COLUMNS, SLAB_COLUMNS);
  Element slabs[SLABS][ROWS][SLAB_COLUMNS];

  // `loaded` must expect the tile's bytes. The tensor map's boxes fill it from `row` on.
  INLINE void load(const TensorMap& tensor, Corner corner, Barrier& loaded, int row = 0, int first_column = 0) {
    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      load_box(slabs[slab][row], tensor, corner.head, corner.row, first_column + slab * SLAB_COLUMNS, loaded);
    }
  }

  // Into the L2 cache, for a tile whose slot is not free yet.
  static INLINE void prefetch(const TensorMap& tensor, Corner corner) {
    const auto [at, first_row] = corner;
    UNROLL for (int column = 0; column < COLUMNS; column += SLAB_COLUMNS) {
      asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&tensor), "r"(column),
                   "r"(first_row), "r"(at.head), "r"(at.batch), "r"(at.outer));
    }
  }

  // One warp zeroes the first rows of a tile that has arrived. The swizzle stays within a row.
  INLINE void clear_rows(int rows) const {
    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      NO_UNROLL for (int chunk = threadIdx.x % 32; chunk < rows * 8; chunk += 32) {
        asm volatile("st.shared.v4.u32 [%0], {0, 0, 0, 0};" ::"r"(shared_address(slabs[slab]) + chunk * 16) : "memory");
      }
    }
    __syncwarp();
    share_with_async_units();
  }

  // A warpgroup writes 64 rows.
  template <int COUNT>
  INLINE void store(int first_row, const PackedFragment<COUNT>& fragment, u32 first_column = 0) {
    UNROLL for (int column = 0; column < COUNT; column += MMA_DEPTH) {
      const u32(&pairs)[4] = fragment.pairs[column / MMA_DEPTH];
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       lane_address(first_row, first_column + column)),
                   "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                   : "memory");
    }
  }

  // A warpgroup reads 64 rows.
  INLINE void read(int first_row, PackedFragment<COLUMNS>& fragment) const {
    UNROLL for (int column = 0; column < COLUMNS; column += MMA_DEPTH) {
      u32(&pairs)[4] = fragment.pairs[column / MMA_DEPTH];
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                   : "r"(lane_address(first_row, column))
                   : "memory");
    }
  }

  // The 16 bytes that this lane names when its warp moves 16 rows by 16 columns, swizzled as TMA does.
  INLINE u32 lane_address(int first_row, int column) const {
    const int lane = threadIdx.x % 32, row = first_row + threadIdx.x / 32 % 4 * 16 + lane % 16;
    const int chunk = (column % SLAB_COLUMNS / 8 + lane / 16) ^ lane % 8;
    return shared_address(&slabs[column / SLAB_COLUMNS][row][chunk * 8]);
  }

  // A wgmma's view of the tile from (row, column) on. Its address and strides are in units of 16 bytes.
  INLINE u64 descriptor(int row = 0, int column = 0) const {
    constexpr u64 SWIZZLE_128_BYTES = 1ull << 62;
    u32 start = shared_address(this) % (1 << 18) / 16 + offset(row, column);
    asm volatile("" : "+r"(start));  // or else every descriptor derived from it is kept in registers across loops
    return SWIZZLE_128_BYTES | u64(offset(8, 0)) << 32 | ROWS * offset(1, 0) << 16 | start;
  }

  // What moves a descriptor on by so many rows and columns.
  static constexpr u32 offset(u32 rows, u32 columns) {
    return ((columns / SLAB_COLUMNS * ROWS + rows) * SLAB_COLUMNS + columns % SLAB_COLUMNS) * sizeof(Element) / 16;
  }
};
