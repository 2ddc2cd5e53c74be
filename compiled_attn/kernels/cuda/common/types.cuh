// Scalar types. NVRTC has no standard library, and the kernels need no CUDA headers either.
#pragma once

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define INF __int_as_float(0x7f800000)

using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr u32 WHOLE_WARP = 0xffffffff;
constexpr float LOG2_E = 1.4426950408889634f;

// Tells the compiler that the whole warp agrees on `value`, which can then live in a uniform register.
INLINE u32 uniform(u32 value) { return __shfl_sync(WHOLE_WARP, value, 0); }

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// An array that may be empty, and then takes one byte. NVRTC 13.0 miscompiles [[no_unique_address]].
template <typename T, int COUNT>
struct Array {
  T items[COUNT];

  INLINE T* data() { return items; }
  INLINE const T* data() const { return items; }
};

template <typename T>
struct Array<T, 0> {
  INLINE T* data() const { return nullptr; }
};

struct Float16 {
  unsigned short bits;

  INLINE operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }

  static INLINE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
};

struct Float8 {  // e4m3
  unsigned char bits;

  static INLINE uint2 to_float16(u32 four) {
    uint2 pairs;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(four));
    return pairs;
  }

  INLINE operator float() const { return Float16{(unsigned short)to_float16(bits).x}; }

  static INLINE u32 pack(float a, float b, float c, float d) {
    u32 four;
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
        " mov.b32 %0, {low, high}; }"
        : "=r"(four)
        : "f"(a), "f"(b), "f"(c), "f"(d));
    return four;
  }
};

struct Int8 {
  signed char value;

  // A byte under the exponent of 1024 adds to that, so no conversion is needed.
  static INLINE uint2 to_float16(u32 four) {
    constexpr u32 EXPONENTS = 0x64646464, PAIR_OF_1152 = 0x64806480;  // 1024, and the 128 that makes bytes unsigned
    const u32 bytes = four ^ 0x80808080;
    uint2 pairs = {__byte_perm(bytes, EXPONENTS, 0x4140), __byte_perm(bytes, EXPONENTS, 0x4342)};
    asm("sub.f16x2 %0, %0, %2; sub.f16x2 %1, %1, %2;" : "+r"(pairs.x), "+r"(pairs.y) : "r"(PAIR_OF_1152));
    return pairs;
  }
};

struct Bfloat16 {
  unsigned short bits;

  INLINE operator float() const { return __uint_as_float(u32(bits) << 16); }

  static INLINE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
};
