// Where TMA finds a tile of a sequence.
#pragma once
#include "sequences.cuh"

// Coordinates for TMA.
struct Corner {
  Head head;
  int row;
};

// TMA fills with zeros only past a tensor's end, and what follows a sequence may be NaN. So a ragged call's tensor map
// is a window of WINDOW_ROWS, which ends at the row that its outer axis gives. It ends where the box or the span does.
//
// A box that lies wholly past the end makes TMA read the map's start, which may not be mapped. Such a box repeats the
// span's last row instead.
INLINE Corner corner_in(Span span, Head head, int row) {
  if constexpr (!IS_RAGGED) return {head, row};
  const int end = min(row + WINDOW_ROWS, span.length);
  return {{span.start + end, head.batch, head.head}, WINDOW_ROWS - max(end - row, 1)};
}

INLINE Corner query_corner(const Sequence& sequence, Head head, int i) { return corner_in(sequence.query, head, i); }

INLINE Corner key_corner(const Sequence& sequence, Head key_head, int j) {
  if constexpr (IS_RAGGED) key_head.batch = sequence.cache_row;
  return corner_in(sequence.key, key_head, j);
}
