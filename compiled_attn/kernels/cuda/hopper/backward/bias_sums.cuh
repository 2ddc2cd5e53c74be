// The gradient of a bias that several heads or batches share, while it is being added up in float32.
//
// A row of the sums holds 16 keys. Along it, each 8 queries take 128 floats, in the order of the threads that own them.
#pragma once
#include "staging.cuh"

INLINE void add_to_bias_sums(const Matrix<float>& sums, Head head, Position corner, const Scores& grads) {
  float* const first = row_address(sums, head, corner.j / 16) + corner.i / 8 * 128 + threadIdx.x % 32 * 4;
  UNROLL for (int quad = 0; quad < STREAMED_ROWS / 8; ++quad) add_atomically(first + quad * 128, grads.quad(quad));
}
