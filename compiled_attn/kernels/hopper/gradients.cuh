// From transposed tiles of q·k and dO·v products to weights and the products' gradients.
#pragma once
#include "dropout.cuh"
#include "scaling.cuh"

using Scores = Fragment<TILE_QUERIES>;  // a row is a key, and a column a query

// What triton/rows.py stores for a tile of queries.
struct RowStatistics {
  enum Vector { ROW_MAX, LOG2_SUM, LOG2_TOTAL, DELTA, VECTORS };
  alignas(16) float2 pairs[VECTORS][TILE_QUERIES / 2];

  INLINE void load(const Matrix<const float>& rows, Head at, int first_query, Barrier& loaded) {
    UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
      asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                       shared_address(pairs[vector])),
                   "l"(rows.row(at, vector) + first_query), "n"(sizeof(pairs[0])), "r"(shared_address(&loaded))
                   : "memory");
    }
  }

  // For this thread's column c.
  INLINE float operator()(Vector vector, int c) const {
    const float2 pair = pairs[vector][Scores::thread_column() / 2 + Scores::column_offset(c) / 2];
    return c % 2 ? pair.y : pair.x;
  }
};

template <bool MIXED>
struct BackwardTile {
  // A derivative reads the product again. Registers do not hold both that and the weight, which then has to wait.
  static constexpr bool HAS_DERIVATIVE = MIXED ? HAS_MIXED_DERIVATIVE : HAS_CLEAR_DERIVATIVE;

  Position corner;  // of this thread's element (0, 0)
  const RowStatistics& statistics;
  const Scoring& scoring;

  // The part of the work that does not need the dO·v products.
  INLINE void prepare(Scores& scores) const {
    if constexpr (HAS_DERIVATIVE) return;
    UNROLL for (int c = 0; c < Scores::PER_ROW; ++c) {
      UNROLL for (int r = 0; r < Scores::ROWS; ++r) scores(r, c) = weight(scores(r, c), r, c);
    }
  }

  // Leaves the weights that dropout kept, not yet scaled up, and the gradients of the scaled products.
  INLINE void differentiate(Scores& scores, Scores& grads) const {
    UNROLL for (int first = 0; first < Scores::PER_ROW; first += TransposedDraws::COLUMNS) {
      const TransposedDraws draws(corner, Scores::column_offset(first), scoring);
      UNROLL for (int c = first; c < first + TransposedDraws::COLUMNS; ++c) {
        UNROLL for (int r = 0; r < Scores::ROWS; ++r) {
          float &score = scores(r, c), &grad = grads(r, c);
          const float w = HAS_DERIVATIVE ? weight(score, r, c) : score, delta = statistics(RowStatistics::DELTA, c);
          const bool is_kept = draws.keeps(r, c - first);
          grad = w * (HAS_DROPOUT ? fmaf(grad, is_kept ? scoring.dropout.keep_scale : 0.f, -delta) : grad - delta);
          if constexpr (HAS_DERIVATIVE) {
            const Position at = position(r, c);
            grad = (MIXED ? mixed_gradient : clear_gradient)(score * scoring.scale, grad, at, scoring.operands);
            if (!is_visible(r, c)) grad = 0.f;
          }
          score = is_kept ? w : 0.f;
        }
      }
    }
  }

 private:
  INLINE float weight(float product, int r, int c) const {
    float exponent;
    if constexpr (SCALE_IS_PENDING<MIXED>) {
      exponent = fmaf(product, scoring.scale * LOG2_E, -statistics(RowStatistics::LOG2_TOTAL, c));
    } else {
      const Position at = position(r, c);
      const float score = (MIXED ? mixed_score : clear_score)(product * scoring.scale, at, scoring.operands);
      exponent = fmaf(score - statistics(RowStatistics::ROW_MAX, c), LOG2_E, -statistics(RowStatistics::LOG2_SUM, c));
    }
    return fast_exp2(is_visible(r, c) ? exponent : -INF);
  }

  // Kept inside the sequences, since the variant may load at it.
  INLINE Position position(int r, int c) const {
    Position at = corner;
    at.i += Scores::column_offset(c);
    at.j += Scores::row_offset(r);
    if constexpr (MIXED) at.i = min(at.i, scoring.sizes.queries - 1), at.j = min(at.j, scoring.sizes.keys - 1);
    return at;
  }

  INLINE bool is_visible(int r, int c) const {
    if constexpr (!MIXED) return true;
    const Sizes& sizes = scoring.sizes;
    const int j = corner.j + Scores::row_offset(r), first = j - sizes.band_high;
    const int count = j < sizes.keys ? max(min(j - sizes.band_low + 1, sizes.queries) - first, 0) : 0;
    return u32(corner.i - first + Scores::column_offset(c)) < u32(count);
  }
};
