// Where two consumers share their rows, each computes one of a tile's two products, and they trade those here.
#pragma once
#include "scores.cuh"
#include "warpgroups.cuh"

struct Trade {
  static constexpr int QUADS = sizeof(Scores) / sizeof(float4);

  float4 quads[2][QUADS][WARPGROUP_THREADS];

  // A consumer may be a tile ahead of the other, so successive tiles need different trades.
  INLINE void exchange(int consumer, const Scores& own, Scores& first, Scores& second) {
    const int thread = threadIdx.x % WARPGROUP_THREADS;
    UNROLL for (int quad = 0; quad < QUADS; ++quad) quads[consumer][quad][thread] = own.quad(quad);
    meet_at(1);
    UNROLL for (int quad = 0; quad < QUADS; ++quad) {
      first.set_quad(quad, quads[0][quad][thread]);
      second.set_quad(quad, quads[1][quad][thread]);
    }
  }
};
