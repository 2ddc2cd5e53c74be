// Tiles in registers, as the tensor cores lay them out. ROW_WARPS warps hold 16 rows each; four make a warpgroup.
#pragma once
#include "generated.cuh"

constexpr int WARPGROUP_THREADS = 128;
constexpr int WARPGROUP_ROWS = 64;
constexpr int MMA_DEPTH = 16;

// Head dims as the products see them. The extra columns hold zeros.
constexpr int HEAD_COLUMNS = round_up(HEAD_DIM, MMA_DEPTH), VALUE_COLUMNS = round_up(VALUE_DIM, MMA_DEPTH);

// A thread's share of those warps' accumulator: in two rows that lie 8 apart, two of every 8 columns.
template <int COLUMNS>
struct Fragment {
  static constexpr int ROWS = 2, PER_ROW = COLUMNS / 4;
  float values[ROWS * PER_ROW];

  // Element (r, c) is at row `thread_row() + row_offset(r)`, and likewise for its column.
  static INLINE int thread_row() { return threadIdx.x % (32 * ROW_WARPS) / 32 * 16 + threadIdx.x % 32 / 4; }
  static INLINE int thread_column() { return threadIdx.x % 4 * 2; }
  static constexpr int row_offset(int r) { return 8 * r; }
  static constexpr int column_offset(int c) { return c / 2 * 8 + c % 2; }

  INLINE float& operator()(int r, int c) { return values[c / 2 * 4 + r * 2 + c % 2]; }

  // A quad is the thread's four elements in 8 columns.
  INLINE float4 quad(int index) const {
    return make_float4(values[4 * index], values[4 * index + 1], values[4 * index + 2], values[4 * index + 3]);
  }

  INLINE void set_quad(int index, float4 given) {
    float* const first = values + 4 * index;
    first[0] = given.x, first[1] = given.y, first[2] = given.z, first[3] = given.w;
  }

  INLINE void scale_rows(const float (&factors)[ROWS]) {
    UNROLL for (int r = 0; r < ROWS; ++r) { UNROLL for (int c = 0; c < PER_ROW; ++c) (*this)(r, c) *= factors[r]; }
  }

  // The compiler does not know that wgmmas are asynchronous. This keeps it from moving accesses past one.
  INLINE void pin() { UNROLL for (float& value : values) asm volatile("" : "+f"(value)::"memory"); }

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

  INLINE void store_row(int r, float factor, float* row, int width, bool exists) {
    UNROLL for (int c = 0; c < PER_ROW; c += 2) {
      const float2 pair = {(*this)(r, c) * factor, (*this)(r, c + 1) * factor};
      if (exists && column_offset(c) < width)
        *reinterpret_cast<float2*>(row + thread_column() + column_offset(c)) = pair;
    }
    __syncwarp();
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

  // What one product of depth MMA_DEPTH takes.
  INLINE uint4 operand(int step) const {
    return make_uint4(pairs[step][0], pairs[step][1], pairs[step][2], pairs[step][3]);
  }

  INLINE void set_operand(int step, uint4 given) {
    pairs[step][0] = given.x, pairs[step][1] = given.y, pairs[step][2] = given.z, pairs[step][3] = given.w;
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
