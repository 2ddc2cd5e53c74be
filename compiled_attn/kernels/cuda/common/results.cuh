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

// Adds a tile's weights to the softmax. It looks for new maxima only if the last ones do not serve, and then calls
// `rescale` with what the output must be multiplied by.
template <bool SCALE_IS_PENDING, bool MAY_LACK_MAXIMA = true, typename Rescale>
INLINE void add_weights(PackedScores& weights, Scores& scores, OnlineSoftmax& softmax, Position corner,
                        const Scoring& call, Rescale rescale) {
  if (!NEEDS_EXACT_MAX && (!MAY_LACK_MAXIMA || softmax.allows<SCALE_IS_PENDING>())) {
    const RowValues sums = take_weights<SCALE_IS_PENDING>(weights, scores, softmax, corner, call);
    if (softmax.allows<SCALE_IS_PENDING>(sums)) return softmax.add(sums);
  }
  scores.pin();
  rescale(softmax.raise_maxima<SCALE_IS_PENDING>(scores, call.scale));
  softmax.add(take_weights<SCALE_IS_PENDING>(weights, scores, softmax, corner, call));
}

// A thread's two rows of the results, or of the partial results of a split.
struct ResultRows {
  const Arguments& args;
  const Work& work;
  int first_row;  // the fragment's, in the tile of queries

  INLINE OnlineSoftmax begin_softmax() const {
    if (!args.sinks || (SERVES && work.is_later_split)) return OnlineSoftmax();
    return OnlineSoftmax({args.sinks[head(0).head], args.sinks[head(1).head]});
  }

  // Returns what the output must be multiplied by.
  INLINE RowValues store_statistics(const OnlineSoftmax& softmax) const {
    const Scoring& call = args.scoring;
    const PartialResults& partial = args.schedule.serving.partial;
    const float factor = HAS_DESCALES ? work.sequence.value_descale : call.dropout.keep_scale;
    RowValues normalisers;
    UNROLL for (int r = 0; r < Output::ROWS; ++r) {
      const float sum = softmax.row_sum(r);
      normalisers.of[r] = sum == 0.f ? 0.f : __fdividef(factor, sum);
      if (exists(r) && Output::thread_column() == 0) {
        const i64 index =
            is_split() ? partial_row(r)
                       : stored_index(call.addressing, call.sizes, head(r)) * call.addressing.query.rows + row(r);
        (is_split() ? partial.row_max : args.results.row_max)[index] = softmax.row_max(r);
        (is_split() ? partial.log_sum : args.results.log_sum)[index] = __logf(sum);
      }
    }
    return normalisers;
  }

  template <int COLUMNS>
  INLINE void store_output(Fragment<COLUMNS>& out, RowValues normalisers, int first_column = 0) const {
    const int width = min(VALUE_DIM, COLUMNS);
    if (is_split()) {
      const Serving& serving = args.schedule.serving;
      UNROLL for (int r = 0; r < Output::ROWS; ++r) {
        out.store_row(r, normalisers.of[r], serving.partial.out + partial_row(r) * serving.partial_width + first_column,
                      width, exists(r));
      }
    } else {
      UNROLL for (int r = 0; r < Output::ROWS; ++r) {
        out.store_row(r, normalisers.of[r], row_address(args.results.out, head(r), row(r)) + first_column, width,
                      exists(r));
      }
    }
  }

  INLINE int packed_row(int r) const {
    return work.first_row + first_row + Output::thread_row() + Output::row_offset(r);
  }
  INLINE Head head(int r) const { return {work.head.outer, work.head.batch, work.head.head + head_in(packed_row(r))}; }
  INLINE int query(int r) const { return query_in(packed_row(r)); }
  INLINE int queries() const { return localised(args.scoring, work.sequence).sizes.queries; }
  INLINE int row(int r) const { return work.sequence.query_row(query(r)); }
  INLINE bool exists(int r) const { return query(r) < queries(); }
  INLINE bool is_split() const { return SERVES && work.first_partial >= 0; }
  INLINE i64 partial_row(int r) const { return work.first_partial + head(r).head * queries() + query(r); }
};
