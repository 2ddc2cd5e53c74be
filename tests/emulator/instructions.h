// The PTX instructions of the kernels' `asm` statements, as NVIDIA's manual defines them.
//
// Each is named after its statement's last opcode, and takes that statement's outputs and then its inputs.
#include "intrinsics.h"

namespace ptx {

using emulator::from_all_lanes;
using u16 = unsigned short;

// The compiler's own conversion is a slow call.
inline float from_f16(u16 bits) {
  const unsigned size = (bits & 0x7fff) << 13;
  return (size >> 23 == 31 ? __uint_as_float(size | 0x7f800000) : __uint_as_float(size) * 0x1p112f) *
         (bits >> 15 ? -1 : 1);
}

inline float from_bf16(u16 bits) { return __uint_as_float(unsigned(bits) << 16); }
inline unsigned to_f16(float value) { return __builtin_bit_cast(u16, _Float16(value)); }

inline unsigned to_bf16(float value) {
  const unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float from_e4m3(unsigned char bits) {
  return (bits & 127) == 127 ? NAN : 256 * from_f16((bits & 128) << 8 | (bits & 127) << 7);
}

// The nearest, and of two the even one.
inline unsigned to_e4m3(float value) {
  const float size = fminf(fabsf(value), 448);
  const int exponent = max(ilogbf(size), -6), bits = (exponent + 6) * 8 + int(rintf(ldexpf(size, 3 - exponent)));
  return value != value ? 127 : bool(signbit(value)) << 7 | bits;
}

inline void nothing(auto&...) {}
inline void cvt_f32_f16(float& y, u16 bits) { y = from_f16(bits); }
inline void cvt_rn_f16x2_f32(unsigned& pair, float high, float low) { pair = to_f16(high) << 16 | to_f16(low); }
inline void cvt_rn_bf16x2_f32(unsigned& pair, float high, float low) { pair = to_bf16(high) << 16 | to_bf16(low); }
inline void div_full_f32(float& y, float a, float b) { y = a / b; }
inline void sqrt_approx_f32(float& y, float x) { y = sqrtf(x); }
inline void tanh_approx_f32(float& y, float x) { y = tanhf(x); }
inline void ex2_approx_ftz_f32(float& y, float x) { y = x < -126 ? 0 : exp2f(x); }

inline void cvt_rn_f16x2_e4m3x2(unsigned& low, unsigned& high, unsigned four) {
  cvt_rn_f16x2_f32(low, from_e4m3(four >> 8), from_e4m3(four));
  cvt_rn_f16x2_f32(high, from_e4m3(four >> 24), from_e4m3(four >> 16));
}

inline void cvt_rn_satfinite_e4m3x2_f32(unsigned& four, float a, float b, float c, float d) {
  four = to_e4m3(a) | to_e4m3(b) << 8 | to_e4m3(c) << 16 | to_e4m3(d) << 24;
}

inline void sub_f16x2(unsigned& first, unsigned& second, unsigned other) {
  const auto subtract = [&](unsigned& pair) {
    cvt_rn_f16x2_f32(pair, from_f16(pair >> 16) - from_f16(other >> 16), from_f16(pair) - from_f16(other));
  };
  subtract(first), subtract(second);
}

inline void ld_global_nc_L2_cache_hint_L2_128B_v4_u32(unsigned& x, unsigned& y, unsigned& z, unsigned& w,
                                                      const void* address, bool go) {
  if (!go) return;
  const uint4 words = __ldg((const uint4*)address);
  x = words.x, y = words.y, z = words.z, w = words.w;
}

inline void red_global_add_f32(float* total, float term) { *emulator::in_a_tensor(total) += term; }

inline void red_global_add_v4_f32(void* total, float x, float y, float z, float w) {
  auto& sums = *emulator::in_a_tensor((float4*)total);
  sums = {sums.x + x, sums.y + y, sums.z + z, sums.w + w};
}

inline void st_shared_v4_u32(unsigned address) { memset(emulator::shared_at(address, 16), 0, 16); }
inline void st_shared_b32(unsigned address, unsigned word) { memcpy(emulator::shared_at(address, 4), &word, 4); }

// A lane has two neighbours in one row of each 8 by 8 matrix.
inline unsigned own_pair(auto element) {
  const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  return element(row, column) | unsigned(element(row, column + 1)) << 16;
}

template <bool TRANSPOSED>
void load_matrices(unsigned& x, unsigned& y, unsigned& z, unsigned& w, unsigned address) {
  const u16* const* rows = from_all_lanes((const u16*)emulator::shared_at(address, 16));
  unsigned banks = 0;
  for (int row = 0; row < 8; ++row) banks |= 1 << size_t(rows[threadIdx.x % 32 / 8 * 8 + row]) / 16 % 8;
  emulator::require(banks == 255, "ldmatrix has a bank conflict");
  const auto matrix = [&](int first) {
    return own_pair([&](int r, int c) { return TRANSPOSED ? rows[first + c][r] : rows[first + r][c]; });
  };
  x = matrix(0), y = matrix(8), z = matrix(16), w = matrix(24);
}

constexpr auto ldmatrix_sync_aligned_m8n8_x4_shared_b16 = load_matrices<false>;
constexpr auto ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16 = load_matrices<true>;

inline void stmatrix_sync_aligned_m8n8_x4_shared_b16(unsigned address, unsigned x, unsigned y, unsigned z, unsigned w) {
  unsigned* const* rows = from_all_lanes((unsigned*)emulator::shared_at(address, 16)) + threadIdx.x % 32 / 4;
  const int pair = threadIdx.x % 4;
  rows[0][pair] = x, rows[8][pair] = y, rows[16][pair] = z, rows[24][pair] = w;
}

inline void movmatrix_sync_aligned_m8n8_trans_b16(unsigned& pair) {
  const u16* const elements = (const u16*)from_all_lanes(pair);
  pair = own_pair([&](int r, int c) { return elements[8 * c + r]; });
}

template <float WIDEN(u16)>
void multiply(float& d0, float& d1, float& d2, float& d3, unsigned a0, unsigned a1, unsigned a2, unsigned a3,
              unsigned b0, unsigned b1) {
  const auto widened = [](unsigned near, unsigned far) {
    return float4{WIDEN(near), WIDEN(near >> 16), WIDEN(far), WIDEN(far >> 16)};
  };
  struct Share {
    float4 top, bottom, right;  // four of the 16 along the depth, for two rows and for one column
  };
  const Share* const lanes = from_all_lanes(Share{widened(a0, a2), widened(a1, a3), widened(b0, b1)});
  const Share *const row = lanes + threadIdx.x % 32 / 4 * 4, *const column = lanes + threadIdx.x % 4 * 8;
  const auto dot = [](float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; };
  for (int k = 0; k < 4; ++k) {
    d0 += dot(row[k].top, column[k].right), d1 += dot(row[k].top, column[k + 4].right);
    d2 += dot(row[k].bottom, column[k].right), d3 += dot(row[k].bottom, column[k + 4].right);
  }
}

constexpr auto mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32 = multiply<from_f16>;
constexpr auto mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32 = multiply<from_bf16>;

}  // namespace ptx
