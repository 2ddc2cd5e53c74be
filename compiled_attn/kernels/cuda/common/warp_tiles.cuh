// Tiles that one warp holds in registers, and their products. In each, a lane has one of 8 rows and a quarter of it.
#pragma once
#include "generated.cuh"

constexpr int WARP_KEYS = 16, WARP_ROWS = 8;  // of one product

INLINE int lane_row() { return threadIdx.x % 32 / 4; }
INLINE int lane_quarter() { return threadIdx.x % 4; }

// A product may take columns in any order. In this one, a lane's share of a cached row is whole 16-byte loads.
constexpr int LOAD_COLUMNS = 16 / sizeof(Cached), STEPS_PER_LOAD = LOAD_COLUMNS / 4;
constexpr int loads_for(int dim) { return ceil_div(dim, 4 * LOAD_COLUMNS); }
constexpr int steps_for(int dim) { return loads_for(dim) * STEPS_PER_LOAD; }

// The first of a quarter's four columns in one step of a product.
//
// Its loads lie side by side in pairs. The first of a pair then fetches a whole line of 128 bytes, and the second finds
// that in the L1 cache. Requests for half lines cannot keep up with an H200's memory.
template <int DIM>
INLINE int first_column(int step, int quarter) {
  const int load = step / STEPS_PER_LOAD;
  const bool is_paired = (load | 1) < loads_for(DIM);
  const int piece = is_paired ? load / 2 * 8 + 2 * quarter + load % 2 : load * 4 + quarter;
  return piece * LOAD_COLUMNS + step % STEPS_PER_LOAD * 4;
}

// Of an 8 by 8 matrix of 16 bits.
INLINE u32 transposed(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// 16 keys or values, straight from global memory.
template <int DIM>
class CachedTile {
 public:
  // This lane's row in one half of the tile. Zeros unless it `exists`.
  INLINE void load(int half, const Cached* row, bool exists) {
    UNROLL for (int index = 0; index < loads_for(DIM); ++index) {
      const int column = first_column<DIM>(index * STEPS_PER_LOAD, lane_quarter());
      u32(&words)[4] = words_[half][index];
      words[0] = words[1] = words[2] = words[3] = 0;
      // A cache is read once, so it should not push anything else out of the L2 cache.
      asm volatile(
          "{ .reg .pred go; .reg .b64 once; setp.ne.u32 go, %5, 0;"
          " createpolicy.fractional.L2::evict_first.b64 once, 1.0;"
          " @go ld.global.nc.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], once; }"
          : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
          : "l"(row + column), "r"(u32(exists & (DIM % (4 * LOAD_COLUMNS) == 0 || column < DIM))));
    }
  }

  // The left operand of one step.
  INLINE uint4 operand(int step) const {
    const uint2 top = four_columns(0, step), bottom = four_columns(1, step);
    return {top.x, bottom.x, top.y, bottom.y};
  }

  INLINE uint4 transposed_operand(int step) const {
    const uint4 plain = operand(step);
    return {transposed(plain.x), transposed(plain.z), transposed(plain.y), transposed(plain.w)};
  }

 private:
  template <typename T = Cached>
  INLINE uint2 four_columns(int half, int step) const {
    const u32* const words = words_[half][step / STEPS_PER_LOAD] + step % STEPS_PER_LOAD * sizeof(T);
    if constexpr (sizeof(T) == 1) {
      return T::to_float16(words[0]);
    } else {
      return {words[0], words[1]};
    }
  }

  u32 words_[2][loads_for(DIM)][4];
};

// 8 queries, as the right operand of a product.
struct QueryTile {
  // Beside an 8-bit cache, products are in float16. A power of two brings each bfloat16 query into that range.
  static constexpr bool IS_SCALED = sizeof(Cached) == 1 && IS_BFLOAT16;

  uint2 operands[steps_for(HEAD_DIM)];
  float inverse_scales[2] = {1.f, 1.f};  // of the two queries whose scores this lane gets

  INLINE void load(const Query* row) {
    float scale = 1.f;
    if constexpr (IS_SCALED) {
      float largest = 0x1p-100f;
      UNROLL for (int step = 0; step < steps_for(HEAD_DIM); ++step) {
        UNROLL for (const float value : read(row, step).values) largest = fmaxf(largest, fabsf(value));
      }
      UNROLL for (int distance = 1; distance < 4; distance *= 2) {
        largest = fmaxf(largest, __shfl_xor_sync(WHOLE_WARP, largest, distance));
      }
      const float inverse = __uint_as_float(__float_as_uint(largest) & 0x7f800000) * 0x1p-14f;
      scale = __frcp_rn(inverse);
      UNROLL for (int q = 0; q < 2; ++q) {
        inverse_scales[q] = __shfl_sync(WHOLE_WARP, inverse, 8 * lane_quarter() + 4 * q);
      }
    }
    UNROLL for (int step = 0; step < steps_for(HEAD_DIM); ++step) {
      const auto [a, b, c, d] = read(row, step).values;
      operands[step] = {Factor::pack(a * scale, b * scale), Factor::pack(c * scale, d * scale)};
    }
  }

 private:
  struct alignas(4 * sizeof(Query)) Four {
    Query values[4];
  };

  static INLINE Four read(const Query* row, int step) {
    const int column = first_column<HEAD_DIM>(step, lane_quarter());
    return column < HEAD_DIM ? *reinterpret_cast<const Four*>(row + column) : Four{};
  }
};

// The 16 by 8 result of a product. A lane has rows `lane_row()` and 8 more, of columns `2 * lane_quarter()` and 1 more.
struct Product {
  float values[2][2] = {};

  INLINE void add(uint4 left, uint2 right) {
    warp_mma(values[0][0], values[0][1], values[1][0], values[1][1], left, right);
  }

  // Rounded, with its 16 rows as the depth of a product.
  INLINE uint2 as_right_operand() const {
    return {transposed(Factor::pack(values[0][0], values[0][1])), transposed(Factor::pack(values[1][0], values[1][1]))};
  }
};

// The eight lanes that share a column combine their values.
template <typename Combine>
INLINE float across_column(float value, Combine combine) {
  UNROLL for (int distance = 4; distance < 32; distance *= 2) {
    value = combine(value, __shfl_xor_sync(WHOLE_WARP, value, distance));
  }
  return value;
}
