// What the CUDA spellings of the primitives call.
#pragma once
#include "types.cuh"

template <typename T>
INLINE T read(const T* address) {
  if constexpr (requires { address->bits; }) {
    return {read(&address->bits)};
  } else {
    return __ldg(address);
  }
}

template <typename Int>
INLINE Int floor_remainder(Int a, Int b) {
  const Int rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <typename Int>
INLINE Int floor_divide(Int a, Int b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

// As in torch, and unlike fminf and fmaxf, NaN wins.
template <typename T>
INLINE T minimum(T a, T b) {
  return a < b || a != a ? a : b;
}

template <typename T>
INLINE T maximum(T a, T b) {
  return a > b || a != a ? a : b;
}

template <typename Int>
INLINE int clamp_index(Int index, int size) {
  return min(max(index, Int(0)), Int(size - 1));
}

// The hardware's sine is accurate only near zero, and `sinf`, once per score, takes a minute to compile.
INLINE float within_a_turn(float angle) {
  const float turns = rintf(angle * 0.159154943f);
  return fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, angle));  // 2π as the sum of two floats
}

// Good to 2 ulp. The exact ones branch to a subroutine, so the compiler repeats them for each score of a tile.
INLINE float fast_divide(float a, float b) {
  float y;
  asm("div.full.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

INLINE float fast_sqrt(float x) {
  float y;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Good to 11 bits, which is all that a 16-bit score has.
INLINE float fast_tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

INLINE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
