// The queries' gradient while it is being added up: float32, in pieces of 64 rows that keep their threads' order.
#pragma once
#include "fragments.cuh"
#include "sequences.cuh"

constexpr int PIECES_ACROSS = ceil_div(HEAD_COLUMNS, PIECE_COLUMNS);

INLINE int piece_row(int piece) { return piece / PIECES_ACROSS * WARPGROUP_ROWS; }
INLINE int piece_column(int piece) { return piece % PIECES_ACROSS * PIECE_COLUMNS; }

// Stores a finished piece, of whose rows so many exist.
INLINE void store_piece(Fragment<PIECE_COLUMNS>& piece, float scale, Element* first_row, int row_stride, int rows,
                        int column) {
  UNROLL for (int r = 0; r < piece.ROWS; ++r) {
    const int row = piece.thread_row() + piece.row_offset(r);
    piece.store_row(r, scale, first_row + (row * row_stride + column), HEAD_DIM - column, row < rows);
  }
}
