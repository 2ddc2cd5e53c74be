// What the backward's kernels read and write for either side of the scores.
#pragma once
#include "gradients.cuh"
#include "query_sums.cuh"

INLINE void load_statistics(RowStatistics& statistics, const Matrix<const float>& rows, Head at, int first_query,
                            Barrier& loaded) {
  UNROLL for (int vector = 0; vector < RowStatistics::VECTORS; ++vector) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     shared_address(statistics.pairs[vector])),
                 "l"(row_address(rows, at, vector) + first_query), "n"(sizeof(statistics.pairs[0])),
                 "r"(shared_address(&loaded))
                 : "memory");
  }
}

// A side's tiles: the scored one, the paired one if the pass reads it, and for queries their statistics.
template <int ROWS, bool IS_KEYS, bool HAS_PAIRED>
struct alignas(1024) SideTiles {
  using Scored = SharedTile<ROWS, HEAD_COLUMNS>;
  using Paired = SharedTile<ROWS, VALUE_COLUMNS>;
  static constexpr int TILE_BYTES = sizeof(Scored) + HAS_PAIRED * sizeof(Paired);

  mutable char bytes[TILE_BYTES + !IS_KEYS * sizeof(RowStatistics)];

  INLINE Scored& scored() const { return *reinterpret_cast<Scored*>(bytes); }
  INLINE Paired& paired() const { return *reinterpret_cast<Paired*>(bytes + sizeof(Scored)); }
  INLINE RowStatistics& statistics() const { return *reinterpret_cast<RowStatistics*>(bytes + TILE_BYTES); }

  INLINE void load(const SideMaps& maps, const Arguments& args, const Work& work, int first_row, Barrier& loaded) {
    const Corner at = corner(args.scoring, work, first_row);
    loaded.arrive_expecting(sizeof(bytes));
    scored().load(maps.scored, at, loaded);
    if constexpr (HAS_PAIRED) paired().load(maps.paired, at, loaded);
    if constexpr (!IS_KEYS)
      load_statistics(statistics(), args.rows, work.head, work.sequence.padded_row(first_row), loaded);
  }

  static INLINE void prefetch(const SideMaps& maps, const Scoring& call, const Work& work) {
    Scored::prefetch(maps.scored, corner(call, work, work.first_row));
    if constexpr (HAS_PAIRED) Paired::prefetch(maps.paired, corner(call, work, work.first_row));
  }

  static INLINE Corner corner(const Scoring& call, const Work& work, int row) {
    return IS_KEYS ? key_corner(work.sequence, key_head_of(call.sizes, work.head), row)
                   : query_corner(work.sequence, work.head, row);
  }
};

INLINE SumPiece* sums_from(const Arguments& args, const Work& work, int first_query) {
  const u64 head_start = stored_index(args.scoring.addressing, args.scoring.sizes, work.head) * args.rows.row_stride;
  return args.query_sums + (head_start + work.sequence.padded_row(first_query)) / WARPGROUP_ROWS * PIECES_ACROSS;
}
