// A piece of the queries' sums. Atomics take one float at a time here, so a warp's lie side by side.
#pragma once
#include "query_pieces.cuh"

struct SumPiece {
  using Registers = Fragment<PIECE_COLUMNS>;
  static constexpr int VALUES = sizeof(Registers) / sizeof(float);

  float strips[WARPGROUP_ROWS / 16][VALUES][32];

  INLINE void add(int strip, const Registers& terms) {
    UNROLL for (int index = 0; index < VALUES; ++index) {
      asm volatile("red.global.add.f32 [%0], %1;" ::"l"(&strips[strip][index][threadIdx.x % 32]),
                   "f"(terms.values[index]));
    }
  }

  INLINE Registers read() const {
    Registers piece;
    UNROLL for (int index = 0; index < VALUES; ++index) {
      piece.values[index] = __ldcs(&strips[threadIdx.x / 32][index][threadIdx.x % 32]);
    }
    return piece;
  }
};
