// Work items: which tile a block holds stationary next, and which tiles it streams past that one.
//
// Heads go one by one, which keeps their tiles in the L2 cache. A head's tiles go by rank, which under a causal mask is
// longest first. So that all blocks end at once, the last tiles of the last heads go together, rank by rank.
#pragma once
#include "sequences.cuh"

// A tile of queries is stationary and tiles of keys are streamed or, with KV_STATIONARY, the reverse.
constexpr int STATIONARY_ROWS = KV_STATIONARY ? TILE_KEYS : TILE_QUERIES,
              STREAMED_ROWS = KV_STATIONARY ? TILE_QUERIES : TILE_KEYS;

// A tile of queries may have rows for PACKED_HEADS heads that share their keys. A query's heads lie side by side.
INLINE int query_in(u32 row) { return row / PACKED_HEADS; }
INLINE int head_in(u32 row) { return row % PACKED_HEADS; }

// Which of so many equal shares of its streamed tiles an item takes.
struct Split {
  int index = 0, count = 1;
};

struct Work {
  static constexpr int NONE_LEFT = -1;

  Head head;  // of the queries; the first, if several are packed
  int first_row;
  // So many iterations go to tiles that the band, a mask or a sequence's end touches; the rest are clear. They come
  // first, unless the kernel IS_BATCH_INVARIANT.
  int mixed, iterations;
  const int* listed;       // with a tile map, the tiles in order
  int first, first_clear;  // without, the band's first tile and the first of its clear ones
  Sequence sequence;
  int unseen_keys;  // at the start of the first tile
  bool is_later_split;
  int first_partial;  // among the rows of the partial results; negative if the keys are not split

  INLINE int first_row_of(int iteration) const {
    if constexpr (HAS_TILE_MAP) return __ldg(listed + iteration) * STREAMED_ROWS;
    if constexpr (IS_BATCH_INVARIANT) return (first + iteration) * STREAMED_ROWS;
    if (iteration >= mixed) return (first_clear + iteration - mixed) * STREAMED_ROWS;
    const int tile = first + iteration;
    return (tile < first_clear ? tile : tile + iterations - mixed) * STREAMED_ROWS;
  }

  INLINE bool is_mixed(int iteration) const {
    return IS_BATCH_INVARIANT ? u32(first + iteration - first_clear) >= iterations - mixed : iteration < mixed;
  }

  // Calls `step<MIXED>(iteration)` for each from this one on.
  template <typename Step>
  INLINE void iterate(int iteration, Step step) const {
    if constexpr (IS_BATCH_INVARIANT) {
      NO_UNROLL for (; iteration < iterations; ++iteration) {
        is_mixed(iteration) ? step.template operator()<true>(iteration) : step.template operator()<false>(iteration);
      }
    } else {
      NO_UNROLL for (; iteration < mixed; ++iteration) step.template operator()<true>(iteration);
      NO_UNROLL for (; iteration < iterations; ++iteration) step.template operator()<false>(iteration);
    }
  }

  // The loader lets the scheduler go on when it gets this near the end.
  INLINE int iteration_to_claim_at() const { return max(iterations - 3, 0); }
};

INLINE Work work_for(Head head, int tile, const Scoring& call, const Matrix<const int>& tile_lists, Split split = {}) {
  Work work = {head, tile * STATIONARY_ROWS};
  if constexpr (IS_RAGGED) work.sequence = sequence_at(call.addressing, call.sizes, head);
  const Sizes sizes = localised(call, work.sequence).sizes;
  const int first_seen = first_seen_key(localised(call, work.sequence));
  if constexpr (HAS_TILE_MAP) {
    const int* const list = row_address(tile_lists, head, tile);
    work.mixed = list[0];
    work.iterations = list[1];
    work.listed = list + 2;
  } else {
    const int stationary_length = KV_STATIONARY ? sizes.keys : sizes.queries,
              length = KV_STATIONARY ? sizes.queries : sizes.keys;
    const int low = KV_STATIONARY ? -sizes.band_high : sizes.band_low,
              high = KV_STATIONARY ? -sizes.band_low : sizes.band_high;
    const int top = query_in(work.first_row),
              bottom = min(query_in(work.first_row + STATIONARY_ROWS - 1), stationary_length - 1);
    const int first = max(top + low, first_seen) / STREAMED_ROWS;
    const u32 tiles = max(ceil_div(min(bottom + high + 1, length), STREAMED_ROWS) - first, 0);
    const auto start_of = [&](u32 index) -> int {
      return first + tiles / split.count * index + min(index, tiles % split.count);
    };
    const int end = start_of(split.index + 1);
    work.first = start_of(split.index);
    work.first_clear = clamp(ceil_div(max(bottom + low, first_seen), STREAMED_ROWS), work.first, end);
    const int clear = max(min(min(top + high + 1, length) / STREAMED_ROWS, end) - work.first_clear, 0);
    work.iterations = end - work.first;
    work.mixed = work.iterations - clear;
    if constexpr (SKIPS_FIRST_KEYS) work.unseen_keys = max(first_seen - work.first * STREAMED_ROWS, 0);
  }
  // Surplus queries only fill rows that nobody stores. Surplus keys would reach the queries' gradient.
  if (KV_STATIONARY && work.first_row + STATIONARY_ROWS > sizes.keys) work.mixed = work.iterations;
  return work;
}

// The first of the query heads whose turn it is.
INLINE Head head_in_turn(u32 turn, u32 heads_per_block, bool batches_first, const Sizes& sizes) {
  if (!batches_first) return head_at(sizes, turn * heads_per_block);
  const u32 flat = turn / sizes.batch * heads_per_block;
  return {int(flat / sizes.heads), int(turn % sizes.batch), int(flat % sizes.heads)};
}

// One tile of one head. If its rank is not below the head's count of tiles, there is nothing to do.
struct Item {
  u32 turn;  // of the head
  u32 rank, tiles;
};

INLINE Item dense_item(u32 index, u32 heads, const Finale& finale) {
  const u32 tiles = finale.tiles, early_heads = heads - finale.heads, late = index - early_heads * tiles;
  if (index < early_heads * tiles) return {index / tiles, index % tiles, tiles};
  return {early_heads + late % finale.heads, late / finale.heads, tiles};
}

// `heads` are those of one sequence. The finale's tiles are numbered twice, and left out the first time.
INLINE Item packed_item(u32 index, u32 heads, const Schedule& schedule, const Scoring& call) {
  const Side& side = KV_STATIONARY ? call.addressing.key : call.addressing.query;
  const auto tiles_of = [&](int batch) -> u32 {
    return ceil_div(span(side, batch, KV_STATIONARY ? call.sizes.keys : call.sizes.queries).length, STATIONARY_ROWS);
  };
  const Finale& finale = schedule.finale;
  const u32 early_heads = heads - finale.heads, early_sequences = call.sizes.batch - finale.sequences;
  const u32 per_rank = finale.sequences * finale.heads, early_items = schedule.items - per_rank * finale.tiles;
  if (index >= early_items) {
    const u32 late = index - early_items, batch = early_sequences + late % per_rank / finale.heads;
    const u32 tiles = tiles_of(batch);
    return {batch * heads + early_heads + late % finale.heads, tiles - finale.tiles + late / per_rank, tiles};
  }
  const Slots<STATIONARY_ROWS> first_slot = {side};
  const u32 batch = bisect(index / heads, call.sizes.batch, first_slot), tiles = tiles_of(batch);
  const u32 place = index - first_slot(batch) * heads;
  if (place >= heads * tiles) return {};  // a spare slot
  const u32 head = place / tiles, rank = place % tiles;
  if (batch >= early_sequences && head >= early_heads && rank + finale.tiles >= tiles) return {};
  return {batch * heads + head, rank, tiles};
}

INLINE Item item_at(u32 index, u32 heads, const Schedule& schedule, const Scoring& call) {
  const Sizes& sizes = call.sizes;
  return IS_RAGGED && call.addressing.query.starts
             ? packed_item(index, heads, schedule, call)
             : dense_item(index, sizes.outer * sizes.batch * heads, schedule.finale);
}
