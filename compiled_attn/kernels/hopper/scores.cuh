// From a tile of q·k products to the softmax's input.
#pragma once
#include "scaling.cuh"
#include "tiles.cuh"

using Scores = Fragment<TILE_KEYS>;

// `corner` is the position of this thread's element (0, 0).
template <bool MIXED>
INLINE void apply_variant(Scores& scores, Position corner, const Scoring& scoring) {
  const Sizes& sizes = scoring.sizes;
  UNROLL for (int r = 0; r < Scores::ROWS; ++r) {
    Position at = corner;
    at.i = min(corner.i + Scores::row_offset(r), sizes.queries - 1);  // the variant may load at this position
    const int first_visible = at.i + sizes.band_low - corner.j;
    const int last_visible = min(at.i + sizes.band_high, sizes.keys - 1) - corner.j;
    UNROLL for (int c = 0; c < Scores::PER_ROW; ++c) {
      const int column = Scores::column_offset(c);
      float& score = scores(r, c);
      if constexpr (!SCALE_IS_PENDING<MIXED>) {
        at.j = MIXED ? min(corner.j + column, sizes.keys - 1) : corner.j + column;
        score = (MIXED ? mixed_score : clear_score)(score * scoring.scale, at, scoring.operands);
      }
      if (MIXED && (column > last_visible || (HAS_LOWER_LIMIT && column < first_visible))) score = -INF;
    }
  }
}
