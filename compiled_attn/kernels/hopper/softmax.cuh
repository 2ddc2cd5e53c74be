// The online softmax over a thread's two rows.
#pragma once
#include "scores.cuh"

class OnlineSoftmax {
 public:
  float correction[Scores::ROWS];  // what `exponentiate` asks the sums so far to be multiplied by

  // A sink of -inf is no sink.
  INLINE explicit OnlineSoftmax(float sink = -INF) {
    UNROLL for (int r = 0; r < Scores::ROWS; ++r) {
      max_[r] = sink;
      sum_[r] = sink == -INF ? 0.f : 0.25f;  // four threads share the row
    }
  }

  // Turns scores into weights relative to the rows' maxima. Returns false if every correction is 1.
  template <bool PENDING_SCALE>
  INLINE bool exponentiate(Scores& scores, float scale) {
    float new_max[Scores::ROWS];
    bool outgrown = false;
    UNROLL for (int r = 0; r < Scores::ROWS; ++r) {
      float highest = scores(r, 0);
      UNROLL for (int c = 1; c < Scores::PER_ROW; ++c) highest = fmaxf(highest, scores(r, c));
      highest = across_row(highest, [](float a, float b) { return fmaxf(a, b); });
      new_max[r] = fmaxf(max_[r], PENDING_SCALE ? highest * scale : highest);
      outgrown |= new_max[r] - max_[r] > TOLERATED_GROWTH;
    }
    const bool rescales = !LAZY_RESCALE || __any_sync(WHOLE_WARP, outgrown);

    UNROLL for (int r = 0; r < Scores::ROWS; ++r) {
      const float old_max = max_[r];
      if (rescales) max_[r] = new_max[r];
      const float base = row_max(r);
      correction[r] = fast_exp2((old_max - base) * LOG2_E);
      sum_[r] *= correction[r];
      UNROLL for (int c = 0; c < Scores::PER_ROW; ++c) {
        float& score = scores(r, c);
        // After a variant, subtracting first keeps a fill from overflowing.
        score = fast_exp2(PENDING_SCALE ? fmaf(score, scale * LOG2_E, -base * LOG2_E) : (score - base) * LOG2_E);
        sum_[r] += score;
      }
    }
    return rescales;
  }

  INLINE float row_max(int r) const { return max_[r] == -INF ? 0.f : max_[r]; }

  INLINE float row_sum(int r) const {
    return across_row(sum_[r], [](float a, float b) { return a + b; });
  }

 private:
  // A maximum may lag by this much: weights then reach 2^8, which float16 still holds.
  static constexpr float TOLERATED_GROWTH = 8 / LOG2_E;

  float max_[Scores::ROWS], sum_[Scores::ROWS];
};
