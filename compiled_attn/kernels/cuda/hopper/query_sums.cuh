// The queries' gradient while it is being added up: float32, in pieces of 64 rows that keep their threads' order.
#pragma once
#include "tiles.cuh"

constexpr int PIECES_ACROSS = ceil_div(HEAD_COLUMNS, PIECE_COLUMNS);
constexpr int PIECES_PER_TILE = ceil_div(TILE_QUERIES, WARPGROUP_ROWS) * PIECES_ACROSS;

INLINE int piece_row(int piece) { return piece / PIECES_ACROSS * WARPGROUP_ROWS; }
INLINE int piece_column(int piece) { return piece % PIECES_ACROSS * PIECE_COLUMNS; }

struct SumPiece {
  using Registers = Fragment<PIECE_COLUMNS>;
  static constexpr int QUADS = sizeof(Registers) / sizeof(float4);

  float4 quads[WARPGROUP_THREADS / 32][QUADS][32];

  // Adds `piece` to `total`, which is in global memory, by way of this one in shared memory. Each warp sends its part.
  INLINE void add_to(SumPiece& total, const Registers& piece) {
    const int warp = uniform(threadIdx.x / 32 % 4), lane = threadIdx.x % 32;
    wait_until_read();
    UNROLL for (int quad = 0; quad < QUADS; ++quad) {
      const float* const values = piece.values + 4 * quad;
      quads[warp][quad][lane] = make_float4(values[0], values[1], values[2], values[3]);
    }
    share_with_async_units();
    asm volatile(
        "{ .reg .pred leads; elect.sync _|leads, 0xffffffff;"
        " @leads cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
        " cp.async.bulk.commit_group; }" ::"l"(total.quads[warp]),
        "r"(shared_address(quads[warp])), "n"(sizeof(quads[0]))
        : "memory");
  }

  static INLINE void wait_until_read() {
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
    __syncwarp();
  }

  INLINE Registers read() const {
    Registers piece;
    UNROLL for (int quad = 0; quad < QUADS; ++quad) {
      const float4 loaded = __ldcs(&quads[threadIdx.x / 32 % 4][quad][threadIdx.x % 32]);
      float* const values = piece.values + 4 * quad;
      values[0] = loaded.x, values[1] = loaded.y, values[2] = loaded.z, values[3] = loaded.w;
    }
    return piece;
  }
};
