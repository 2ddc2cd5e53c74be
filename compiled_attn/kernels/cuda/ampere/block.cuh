// What the forward's and the backward's blocks share. Each takes one item, and the GPU starts them in order.
#pragma once
#include "scores.cuh"
#include "tiles.cuh"

// The variant reads its tensors through the L1 cache, as shared memory has no room for them.
struct NothingStaged {
  INLINE NothingStaged(const Scoring&, int) {}
  INLINE NothingStaged at(int, int) const { return *this; }
  INLINE void release(Scores&) {}
};

template <bool MIXED>
using ScoreTile = ScoreTileWith<MIXED, NothingStaged>;

// The rows of a sequence from `first` on, for `SharedTile::start_loading`.
INLINE auto query_rows(const Matrix<const Element>& matrix, const Scoring& call, const Work& work, int first) {
  const Element* const start = row_address(matrix, work.head, work.sequence.query_row(first));
  const int count = localised(call, work.sequence).sizes.queries - first;
  return [=, &matrix](int row) { return Row{start + i64(row) * matrix.row_stride, row < count}; };
}

// Keys that no query sees arrive as zeros, since their slots and page numbers may hold anything.
INLINE auto key_rows(const Matrix<const Element>& matrix, const Scoring& call, const Work& work, int first) {
  Head head = key_head_of(call.sizes, work.head);
  if constexpr (IS_RAGGED) head.batch = work.sequence.cache_row;
  const Element* const start = row_address(matrix, head, work.sequence.key_row(first));
  const int count = localised(call, work.sequence).sizes.keys - first;
  const int unseen = first_seen_key(localised(call, work.sequence)) - first;
  return [=, &matrix, &call, &work](int row) {
    const bool exists = row < count && (!SKIPS_FIRST_KEYS || row >= unseen);
    if constexpr (IS_PAGED) {
      const Place place = place_in_pages(call.addressing, work.sequence, first + min(row, count - 1));
      return Row{row_address(matrix, {0, place.page, head.head}, place.row), exists};
    }
    return Row{start + i64(row) * matrix.row_stride, exists};
  };
}

// Calls `run(shared, head, tile)` with the block's stationary tile, and the first of its query heads.
template <typename Shared, typename Run>
INLINE void run_item(const Schedule& schedule, const Scoring& call, Run run) {
  static_assert(sizeof(Shared) == SHARED_BYTES);
  extern __shared__ __align__(128) char shared_bytes[];
  const u32 heads_per_block = KV_STATIONARY ? schedule.heads_per_block : 1;
  const auto [turn, rank, tiles] = item_at(blockIdx.x, call.sizes.heads / heads_per_block, schedule, call);
  if (rank >= tiles) return;
  const Head head = head_in_turn(turn, heads_per_block, schedule.batches_first, call.sizes);
  run(*reinterpret_cast<Shared*>(shared_bytes), head, KV_STATIONARY ? rank : tiles - 1 - rank);
}
