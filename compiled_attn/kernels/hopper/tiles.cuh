// Tiles in shared memory and in registers, and the copies and products between them.
#pragma once
#include "channel.cuh"
#include "generated.cuh"

constexpr int WARPGROUP_THREADS = 128;
constexpr int WARPGROUP_ROWS = 64;  // the height of every wgmma
constexpr int MMA_DEPTH = 16;
constexpr int SLAB_COLUMNS = 64;  // 128 bytes, the widest row that TMA can swizzle

// The swizzle repeats every 8 rows of a slab, and must start on such a boundary.
template <int ROWS, int COLUMNS>
struct alignas(1024) SharedTile {
  Element slabs[COLUMNS / SLAB_COLUMNS][ROWS][SLAB_COLUMNS];

  // Rows past the tensor's end arrive as zeros.
  INLINE void load(const TensorMap& tensor, Head at, int first_row, Barrier& loaded) {
    loaded.arrive_expecting(sizeof(slabs));
    UNROLL for (int slab = 0; slab < COLUMNS / SLAB_COLUMNS; ++slab) {
      asm volatile(
          "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(shared_address(slabs[slab])),
          "l"(&tensor), "r"(slab * SLAB_COLUMNS), "r"(first_row), "r"(at.head), "r"(at.batch), "r"(at.outer),
          "r"(shared_address(&loaded))
          : "memory");
    }
  }

  // A wgmma's view of the tile from (row, column) on. Its address and strides are in units of 16 bytes.
  INLINE u64 descriptor(int row, int column) const {
    constexpr u32 SLAB_STRIDE = sizeof(slabs[0]) / 16, ROW_STRIDE = sizeof(slabs[0][0]) / 16;
    constexpr u64 SWIZZLE_128_BYTES = 1ull << 62;
    const u32 offset = column / SLAB_COLUMNS * SLAB_STRIDE + row * ROW_STRIDE + column % SLAB_COLUMNS / 8;
    const u64 start = shared_address(this) % (1 << 18) / 16;
    return (SWIZZLE_128_BYTES | u64(8 * ROW_STRIDE) << 32 | SLAB_STRIDE << 16 | start) + offset;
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

  // Writes row r to `row`. Neighbours trade pairs first, so that each stores 8 adjacent bytes.
  INLINE void store_row(int r, Element* row, bool exists) {
    const bool is_odd = threadIdx.x % 2;
    Element* const start = row + (is_odd ? thread_column() + 6 : thread_column());
    UNROLL for (int c = 0; c < PER_ROW; c += 4) {
      const u32 left = Element::pack((*this)(r, c), (*this)(r, c + 1));
      const u32 right = Element::pack((*this)(r, c + 2), (*this)(r, c + 3));
      const u32 traded = __shfl_xor_sync(WHOLE_WARP, is_odd ? left : right, 1);
      const uint2 piece = is_odd ? make_uint2(traded, right) : make_uint2(left, traded);
      if (exists) *reinterpret_cast<uint2*>(start + column_offset(c)) = piece;
    }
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
};

// The four threads that share a row combine their values.
template <typename Combine>
INLINE float across_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(WHOLE_WARP, value, 1));
  return combine(value, __shfl_xor_sync(WHOLE_WARP, value, 2));
}

INLINE void begin_product() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_product() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Starts result = left[first_row : first_row + 64] · rightᵀ.
template <int LEFT_ROWS, int COLUMNS, int DEPTH>
INLINE void start_product(Fragment<COLUMNS>& result, const SharedTile<LEFT_ROWS, DEPTH>& left, int first_row,
                          const SharedTile<COLUMNS, DEPTH>& right) {
  begin_product();
  mma<false>(result.values, left.descriptor(first_row, 0), right.descriptor(0, 0));
  UNROLL for (int k = MMA_DEPTH; k < DEPTH; k += MMA_DEPTH) {
    mma<true>(result.values, left.descriptor(first_row, k), right.descriptor(0, k));
  }
  commit_product();
}

// Starts sum += left · right.
template <int COLUMNS, int DEPTH>
INLINE void start_accumulation(Fragment<COLUMNS>& sum, const PackedFragment<DEPTH>& left,
                               const SharedTile<DEPTH, COLUMNS>& right) {
  sum.pin();
  begin_product();
  UNROLL for (int k = 0; k < DEPTH; k += MMA_DEPTH) mma(sum.values, left.pairs[k / MMA_DEPTH], right.descriptor(k, 0));
  commit_product();
}

// Waits for the product into `result`, after which LATER more were started.
template <int LATER, int COLUMNS>
INLINE void finish(Fragment<COLUMNS>& result) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATER) : "memory");
  result.pin();
}
