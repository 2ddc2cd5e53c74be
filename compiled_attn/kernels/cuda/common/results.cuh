// What a forward makes of its scores: their weights and, at the end, its results.
#pragma once
#include "dropout.cuh"
#include "softmax.cuh"

using Output = Fragment<VALUE_COLUMNS>;

// Returns this thread's sums before dropout. The scores stay as they are, in case the weights have to be taken again.
template <bool SCALE_IS_PENDING>
INLINE RowValues take_weights(PackedScores& rounded, Scores& scores, const OnlineSoftmax& softmax, Position corner,
                              const Scoring& call) {
  Scores weights;
  const RowValues sums = softmax.weigh<SCALE_IS_PENDING>(scores, call.scale, weights);
  const Philox philox(corner, call);
  UNROLL for (int first = 0; first < Scores::PER_ROW; first += Draws::COLUMNS) {
    const Draws draws(philox, corner, Scores::column_offset(first), call);
    UNROLL for (int r = 0; r < Scores::ROWS; ++r) {
      UNROLL for (int c = 0; c < Draws::COLUMNS; ++c) {
        if (!draws.keeps(r, c)) weights(r, first + c) = 0.f;
      }
    }
  }
  rounded.assign(weights);
  rounded.pin();  // or the compiler rounds them only after the sums are judged, and holds twice the registers
  return sums;
}

// A thread's two rows of the results.
struct ResultRows {
  const Arguments& args;
  const Work& work;
  int first_row;  // the fragment's, in the tile of queries

  // Returns what the output must be multiplied by.
  INLINE RowValues store_statistics(const OnlineSoftmax& softmax) const {
    const Scoring& call = args.scoring;
    const float factor = HAS_DESCALES ? work.sequence.value_descale : call.dropout.keep_scale;
    RowValues normalisers;
    UNROLL for (int r = 0; r < Output::ROWS; ++r) {
      const float sum = softmax.row_sum(r);
      normalisers.of[r] = sum == 0.f ? 0.f : __fdividef(factor, sum);
      if (exists(r) && Output::thread_column() == 0) {
        const i64 index = stored_index(call.addressing, call.sizes, work.head) * call.addressing.query.rows + row(r);
        args.results.row_max[index] = softmax.row_max(r);
        args.results.log_sum[index] = __logf(sum);
      }
    }
    return normalisers;
  }

  INLINE void store_output(Output& out, RowValues normalisers) const {
    UNROLL for (int r = 0; r < Output::ROWS; ++r) {
      out.store_row(r, normalisers.of[r], row_address(args.results.out, work.head, row(r)), VALUE_DIM, exists(r));
    }
  }

  INLINE int query(int r) const { return work.first_row + first_row + Output::thread_row() + Output::row_offset(r); }
  INLINE int row(int r) const { return work.sequence.query_row(query(r)); }
  INLINE bool exists(int r) const { return query(r) < localised(args.scoring, work.sequence).sizes.queries; }
};
