// Asynchronous matrix products on the tensor cores, each by a whole warpgroup.
#pragma once
#include "tiles.cuh"

INLINE void begin_product() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_product() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Starts result = left[first_row : first_row + 64] · rightᵀ.
template <int LEFT_ROWS, int COLUMNS, int DEPTH>
INLINE void start_product(Fragment<COLUMNS>& result, const SharedTile<LEFT_ROWS, DEPTH>& left, int first_row,
                          const SharedTile<COLUMNS, DEPTH>& right) {
  const u64 a = left.descriptor(first_row), b = right.descriptor();
  begin_product();
  mma<false>(result.values, a, b);
  UNROLL for (int k = MMA_DEPTH; k < DEPTH; k += MMA_DEPTH) {
    mma<true>(result.values, a + left.offset(0, k), b + right.offset(0, k));
  }
  commit_product();
}

// Starts result = leftᵀ · right, for DEPTH rows of each from `first_row` on, and for columns from the given ones on.
template <int DEPTH, int COLUMNS, typename Left, typename Right>
INLINE void start_transposed_product(Fragment<COLUMNS>& result, int first_row, const Left& left, int left_column,
                                     const Right& right, int right_column) {
  const u64 a = left.descriptor(first_row, left_column), b = right.descriptor(first_row, right_column);
  begin_product();
  mma<false, true>(result.values, a, b);
  UNROLL for (int k = MMA_DEPTH; k < DEPTH; k += MMA_DEPTH) {
    mma<true, true>(result.values, a + left.offset(k, 0), b + right.offset(k, 0));
  }
  commit_product();
}

// Starts sum += left · right.
template <int COLUMNS, int DEPTH>
INLINE void start_accumulation(Fragment<COLUMNS>& sum, const PackedFragment<DEPTH>& left,
                               const SharedTile<DEPTH, COLUMNS>& right) {
  const u64 b = right.descriptor();
  sum.pin();
  begin_product();
  UNROLL for (int k = 0; k < DEPTH; k += MMA_DEPTH) mma(sum.values, left.pairs[k / MMA_DEPTH], b + right.offset(k, 0));
  commit_product();
}

// Waits for the product into `result`, after which LATER more were started.
template <int LATER, int COLUMNS>
INLINE void finish(Fragment<COLUMNS>& result) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATER) : "memory");
  result.pin();
}
