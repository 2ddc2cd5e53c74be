// The online softmax over a thread's two rows.
//
// Weights are taken relative to a maximum that may be out of date, which is exact as long as they do not overflow. So
// most tiles look for no maximum and rescale nothing: their sums tell whether that was safe.
#pragma once
#include "scores.cuh"

struct RowValues {
  float of[Scores::ROWS];
};

// Of this thread's scores in a row.
INLINE float highest_of(Scores& scores, int r) {
  float highest = scores(r, 0);
  UNROLL for (int c = 1; c < Scores::PER_ROW; ++c) highest = fmaxf(highest, scores(r, c));
  return highest;
}

class OnlineSoftmax {
 public:
  // A sink of -inf is no sink.
  INLINE explicit OnlineSoftmax(RowValues sinks = {-INF, -INF}) {
    UNROLL for (int r = 0; r < Scores::ROWS; ++r) {
      max_[r] = sinks.of[r];
      sum_[r] = sinks.of[r] == -INF ? 0.f : 0.25f;  // four threads share the row
    }
  }

  // Brings the maxima up to date. Returns what everything summed so far must be multiplied by.
  // With PENDING_SCALE, a large one is taken out of the scores here, since `weigh` would round it.
  template <bool PENDING_SCALE>
  INLINE RowValues raise_maxima(Scores& scores, float scale) {
    return raise_maxima<PENDING_SCALE>(scores, scale, 0.f, [&](int r) { return highest_of(scores, r); });
  }

  // With `headroom` the maxima stay that far below the scores, or less where float32 is too coarse.
  template <bool PENDING_SCALE, typename Highest>
  INLINE RowValues raise_maxima(Scores& scores, float scale, float headroom, Highest highest_in_row) {
    RowValues correction;
    UNROLL for (int r = 0; r < Scores::ROWS; ++r) {
      float highest = across_row(highest_in_row(r), [](float a, float b) { return fmaxf(a, b); });
      const float old_max = max_[r];
      if constexpr (PENDING_SCALE) highest = __fmul_rn(highest, scale);
      max_[r] = fmaxf(old_max, headroom == 0.f ? highest : __fsub_ru(highest, headroom));
      // A warp's rows come here together, so one that would not have come by itself must stay as it is.
      if (IS_BATCH_INVARIANT && !NEEDS_EXACT_MAX && headroom == 0.f && highest - old_max <= SURE_OVERFLOW)
        max_[r] = old_max;
      correction.of[r] = fast_exp2((old_max - row_max(r)) * LOG2_E);
      sum_[r] *= correction.of[r];
    }
    if (PENDING_SCALE && __any_sync(WHOLE_WARP, is_large(row_max(0)) | is_large(row_max(1)))) [[unlikely]] {
      subtract_large_maxima(scores, scale, [&](int r, int) { return row_max(r); });
    }
    return correction;
  }

  // Gives the scores' weights, and returns this thread's sums of them.
  template <bool PENDING_SCALE>
  INLINE RowValues weigh(Scores& scores, float scale, Scores& weights) const {
    RowValues sums;
    UNROLL for (int c = 0; c < Scores::PER_ROW; ++c) {
      UNROLL for (int r = 0; r < Scores::ROWS; ++r) {
        const float score = scores(r, c), base = row_max(r);
        const float base_2 = is_large(max_[r]) ? 0.f : max_[r] * LOG2_E;
        // After a variant, subtracting first keeps a fill from overflowing. Unfused, it gives the largest score 0.
        const float exponent = PENDING_SCALE ? fmaf(score, scale * LOG2_E, -base_2) : __fsub_rn(score, base) * LOG2_E;
        weights(r, c) = fast_exp2(exponent);
        sums.of[r] = c == 0 ? weights(r, c) : sums.of[r] + weights(r, c);
      }
    }
    return sums;
  }

  // Whether no maximum in the warp is below `bound`.
  INLINE bool has_reached(float bound) const { return __all_sync(WHOLE_WARP, fminf(max_[0], max_[1]) >= bound); }

  // Whether weights with these sums can stand without `raise_maxima`, in the whole warp. They could underflow in a row
  // that has no maximum yet.
  template <bool PENDING_SCALE>
  INLINE bool allows(RowValues sums = {}) const {
    const bool has_maxima =
        PENDING_SCALE ? !is_large(fmaxf(fabsf(max_[0]), fabsf(max_[1]))) : fminf(max_[0], max_[1]) > -INF;
    return __all_sync(WHOLE_WARP, (sums.of[0] + sums.of[1] <= LARGEST_SUM) & has_maxima);
  }

  INLINE void add(RowValues sums) { UNROLL for (int r = 0; r < Scores::ROWS; ++r) sum_[r] += sums.of[r]; }

  INLINE float row_max(int r) const { return max_[r] == -INF ? 0.f : max_[r]; }

  INLINE float row_sum(int r) const {
    return across_row(sum_[r], [](float a, float b) { return a + b; });
  }

 private:
  static constexpr float LARGEST_SUM = 1 << 14;  // and so the largest weight, which float16 still holds
  static constexpr float SURE_OVERFLOW = 9.75f;  // a little over its logarithm

  float max_[Scores::ROWS], sum_[Scores::ROWS];
};
