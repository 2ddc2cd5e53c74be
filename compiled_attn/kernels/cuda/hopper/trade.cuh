// Where two consumers share their rows, each computes one of a tile's two products, and they trade those here.
#pragma once
#include "scores.cuh"

struct Trade {
  static constexpr int QUADS = sizeof(Scores) / sizeof(float4);

  float4 quads[2][QUADS][WARPGROUP_THREADS];

  // A consumer may be a tile ahead of the other, so successive tiles need different trades.
  INLINE void exchange(int consumer, const Scores& own, Scores& first, Scores& second) {
    const int thread = threadIdx.x % WARPGROUP_THREADS;
    UNROLL for (int quad = 0; quad < QUADS; ++quad) {
      const float* const values = own.values + 4 * quad;
      quads[consumer][quad][thread] = make_float4(values[0], values[1], values[2], values[3]);
    }
    asm volatile("bar.sync 1, %0;" ::"n"(2 * WARPGROUP_THREADS) : "memory");
    read(0, thread, first);
    read(1, thread, second);
  }

 private:
  INLINE void read(int consumer, int thread, Scores& products) const {
    UNROLL for (int quad = 0; quad < QUADS; ++quad) {
      const float4 loaded = quads[consumer][quad][thread];
      float* const values = products.values + 4 * quad;
      values[0] = loaded.x, values[1] = loaded.y, values[2] = loaded.z, values[3] = loaded.w;
    }
  }
};
