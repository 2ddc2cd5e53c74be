// Tiles in shared memory and in registers, and the copies between them.
#pragma once
#include "channel.cuh"
#include "corners.cuh"

constexpr int WARPGROUP_THREADS = 128;
constexpr int WARPGROUP_ROWS = 64;  // the height of every wgmma
constexpr int MMA_DEPTH = 16;
constexpr int SLAB_COLUMNS = 64;  // 128 bytes, the widest row that TMA can swizzle

// Head dims as the products see them. TMA fills the extra columns with zeros.
constexpr int HEAD_COLUMNS = round_up(HEAD_DIM, MMA_DEPTH), VALUE_COLUMNS = round_up(VALUE_DIM, MMA_DEPTH);

template <int COLUMNS>
struct PackedFragment;

// Copies the tensor map's box at (row, column). What lies past the tensor's end arrives as zeros.
INLINE void load_box(void* target, const TensorMap& tensor, Head at, int row, int column, Barrier& loaded) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(shared_address(target)),
      "l"(&tensor), "r"(column), "r"(row), "r"(at.head), "r"(at.batch), "r"(at.outer), "r"(shared_address(&loaded))
      : "memory");
}

// The swizzle repeats every 8 rows of a slab, and must start on such a boundary.
template <int ROWS, int COLUMNS>
struct alignas(1024) SharedTile {
  static constexpr int SLABS = ceil_div(COLUMNS, SLAB_COLUMNS);
  Element slabs[SLABS][ROWS][SLAB_COLUMNS];

  // `loaded` must expect the tile's bytes. The tensor map's boxes fill it from `row` on.
  INLINE void load(const TensorMap& tensor, Corner corner, Barrier& loaded, int row = 0) {
    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      load_box(slabs[slab][row], tensor, corner.head, corner.row, slab * SLAB_COLUMNS, loaded);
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
  INLINE void store(int first_row, const PackedFragment<COLUMNS>& fragment) {
    UNROLL for (int column = 0; column < COLUMNS; column += MMA_DEPTH) {
      const u32(&pairs)[4] = fragment.pairs[column / MMA_DEPTH];
      asm volatile(
          "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(lane_address(first_row, column)),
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

// A thread's share of a warpgroup's 64-row accumulator: in two rows that lie 8 apart, two of every 8 columns.
template <int COLUMNS>
struct Fragment {
  static constexpr int ROWS = 2, PER_ROW = COLUMNS / 4;
  float values[ROWS * PER_ROW];

  // Element (r, c) is at row `thread_row() + row_offset(r)`, and likewise for its column.
  static INLINE int thread_row() { return threadIdx.x % WARPGROUP_THREADS / 32 * 16 + threadIdx.x % 32 / 4; }
  static INLINE int thread_column() { return threadIdx.x % 4 * 2; }
  static constexpr int row_offset(int r) { return 8 * r; }
  static constexpr int column_offset(int c) { return c / 2 * 8 + c % 2; }

  INLINE float& operator()(int r, int c) { return values[c / 2 * 4 + r * 2 + c % 2]; }

  INLINE void scale_rows(const float (&factors)[ROWS]) {
    UNROLL for (int r = 0; r < ROWS; ++r) {
      UNROLL for (int c = 0; c < PER_ROW; ++c) (*this)(r, c) *= factors[r];
    }
  }

  // The compiler does not know that wgmmas are asynchronous. This keeps it from moving accesses past one.
  INLINE void pin() {
    UNROLL for (float& value : values) asm volatile("" : "+f"(value)::"memory");
  }

  // Writes `factor` times row r to `row`, up to `width`. Neighbours trade pairs first, so that each stores 8 bytes.
  INLINE void store_row(int r, float factor, Element* row, int width, bool exists) {
    const bool is_odd = threadIdx.x % 2;
    Element* const start = row + (is_odd ? thread_column() + 6 : thread_column());
    UNROLL for (int c = 0; c < PER_ROW; c += 4) {
      const u32 left = Element::pack((*this)(r, c) * factor, (*this)(r, c + 1) * factor);
      const u32 right = Element::pack((*this)(r, c + 2) * factor, (*this)(r, c + 3) * factor);
      const u32 traded = __shfl_xor_sync(WHOLE_WARP, is_odd ? left : right, 1);
      const uint2 piece = is_odd ? make_uint2(traded, right) : make_uint2(left, traded);
      const int room = width - column_offset(c);
      if (exists && (room > 8 || (room > 0 && !is_odd))) *reinterpret_cast<uint2*>(start + column_offset(c)) = piece;
    }
    __syncwarp();  // unless it knows that the warp has converged, ptxas gives up on uniform registers
  }
};

// A fragment rounded to 16 bits, as the left operand of a product.
template <int COLUMNS>
struct PackedFragment {
  u32 pairs[COLUMNS / MMA_DEPTH][4];

  INLINE void assign(const Fragment<COLUMNS>& fragment) {
    UNROLL for (int pair = 0; pair < COLUMNS / 4; ++pair) {
      pairs[pair / 4][pair % 4] = Element::pack(fragment.values[2 * pair], fragment.values[2 * pair + 1]);
    }
  }

  INLINE void pin() {
    UNROLL for (int pair = 0; pair < COLUMNS / 4; ++pair) asm volatile("" : "+r"(pairs[pair / 4][pair % 4]));
  }
};

// The four threads that share a row combine their values.
template <typename Combine>
INLINE float across_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(WHOLE_WARP, value, 1));
  return combine(value, __shfl_xor_sync(WHOLE_WARP, value, 2));
}
