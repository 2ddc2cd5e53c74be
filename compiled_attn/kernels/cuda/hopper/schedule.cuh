// Work items: which tile a block owns next, and which tiles it visits for it.
#pragma once
#include "warpgroups.cuh"

struct Work {
  static constexpr int NONE_LEFT = -1;

  Head head;  // of the queries
  int first_row;
  // The first `mixed` visits go to tiles that the band, a mask or a sequence's end touches; the rest are clear.
  int mixed, visits;
  const int* listed;       // with a tile map, the tiles in order
  int first, first_clear;  // without, the band's first tile and the first of its clear ones
  Sequence sequence;
  int unseen_keys;  // at the start of the first tile

  INLINE int first_row_of(int visit) const {
    if constexpr (HAS_TILE_MAP) return __ldg(listed + visit) * VISIT_ROWS;
    if (visit >= mixed) return (first_clear + visit - mixed) * VISIT_ROWS;
    const int tile = first + visit;
    return (tile < first_clear ? tile : tile + visits - mixed) * VISIT_ROWS;
  }

  // The loader lets the scheduler go on when it gets this near the end.
  INLINE int visit_to_claim_at() const { return max(visits - 3, 0); }
};

using WorkChannel = Channel<Work, 1>;
constexpr int WORK_READERS = 1 + (STAGED_LOADS > 0) + TRANSPOSERS + CONSUMER_WARPS;

// For a whole warp.
INLINE Work take_work(WorkChannel& channel) {
  const Work work = channel.receive();
  __syncwarp();
  channel.release(leads_warp());
  return work;
}

INLINE Work work_for(Head head, int tile, const Scoring& call, const Matrix<const int>& tile_lists) {
  Work work = {head, tile * OWN_ROWS};
  if constexpr (IS_RAGGED) work.sequence = sequence_at(call.addressing, call.sizes, head);
  const Sizes sizes = localised(call, work.sequence).sizes;
  const int first_seen = first_seen_key(localised(call, work.sequence));
  if constexpr (HAS_TILE_MAP) {
    const int* const list = row_address(tile_lists, head, tile);
    work.mixed = list[0];
    work.visits = list[1];
    work.listed = list + 2;
  } else {
    const int own_length = OWNS_KEYS ? sizes.keys : sizes.queries, length = OWNS_KEYS ? sizes.queries : sizes.keys;
    const int low = OWNS_KEYS ? -sizes.band_high : sizes.band_low, high = OWNS_KEYS ? -sizes.band_low : sizes.band_high;
    const int top = work.first_row, bottom = min(top + OWN_ROWS, own_length) - 1;
    work.first = max(top + low, first_seen) / VISIT_ROWS;
    const int end = max(ceil_div(min(bottom + high + 1, length), VISIT_ROWS), work.first);
    work.first_clear = min(ceil_div(max(bottom + low, first_seen), VISIT_ROWS), end);
    const int clear = max(min(top + high + 1, length) / VISIT_ROWS - work.first_clear, 0);
    work.visits = end - work.first;
    work.mixed = work.visits - clear;
    if constexpr (SKIPS_FIRST_KEYS) work.unseen_keys = max(first_seen - work.first * VISIT_ROWS, 0);
  }
  // Surplus queries only fill rows that nobody stores. Surplus keys would reach the queries' gradient.
  if (OWNS_KEYS && work.first_row + OWN_ROWS > sizes.keys) work.mixed = work.visits;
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
  const Side& side = OWNS_KEYS ? call.addressing.key : call.addressing.query;
  const auto tiles_of = [&](int batch) -> u32 {
    return ceil_div(span(side, batch, OWNS_KEYS ? call.sizes.keys : call.sizes.queries).length, OWN_ROWS);
  };
  const Finale& finale = schedule.finale;
  const u32 early_heads = heads - finale.heads, early_sequences = call.sizes.batch - finale.sequences;
  const u32 per_rank = finale.sequences * finale.heads, early_items = schedule.items - per_rank * finale.tiles;
  if (index >= early_items) {
    const u32 late = index - early_items, batch = early_sequences + late % per_rank / finale.heads;
    const u32 tiles = tiles_of(batch);
    return {batch * heads + early_heads + late % finale.heads, tiles - finale.tiles + late / per_rank, tiles};
  }
  const Slots<OWN_ROWS> first_slot = {side};
  const u32 batch = bisect(index / heads, call.sizes.batch, first_slot), tiles = tiles_of(batch);
  const u32 place = index - first_slot(batch) * heads;
  if (place >= heads * tiles) return {};  // a spare slot
  const u32 head = place / tiles, rank = place % tiles;
  if (batch >= early_sequences && head >= early_heads && rank + finale.tiles >= tiles) return {};
  return {batch * heads + head, rank, tiles};
}

// Sends a block its work: for each owned tile, one item per query head.
template <typename Prefetch>
INLINE void send_work(const Schedule& schedule, const Scoring& call, WorkChannel channel, Prefetch prefetch) {
  const Sizes& sizes = call.sizes;
  const u32 heads_per_block = OWNS_KEYS ? schedule.heads_per_block : 1, heads = sizes.heads / heads_per_block;
  for (u32 index = blockIdx.x; index < schedule.items;
       index = gridDim.x + (schedule.claimed ? atomicAdd(schedule.claimed, 1) : index)) {
    const auto [turn, rank, tiles] = IS_RAGGED && call.addressing.query.starts
                                         ? packed_item(index, heads, schedule, call)
                                         : dense_item(index, sizes.outer * sizes.batch * heads, schedule.finale);
    if (rank >= tiles) continue;
    Head head = head_in_turn(turn, heads_per_block, schedule.batches_first, sizes);
    u32 visits = 0;
    for (u32 query_head = 0; query_head < heads_per_block; ++query_head, ++head.head) {
      const Work work = work_for(head, OWNS_KEYS ? rank : tiles - 1 - rank, call, schedule.tile_lists);
      channel.reserve() = work;
      channel.publish().arrive_if(true);
      if (query_head == 0) prefetch(work);
      visits += work.visits;
    }
    // The next item is claimed once the loader nears the end of this one, which balances the blocks. But finding a
    // packed one takes as long as a short tile of queries lasts, so that starts at once while plenty are left.
    const bool plenty_are_left = schedule.items - index > u64(visits + 1) * gridDim.x;
    if (!(IS_RAGGED && !OWNS_KEYS && plenty_are_left)) channel.reserve();
  }
  channel.reserve() = {.visits = Work::NONE_LEFT};
  channel.publish().arrive_if(true);
}
