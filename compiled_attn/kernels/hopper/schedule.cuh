// Work items: which tile a block owns next, and which tiles it visits for it.
#pragma once
#include "warpgroups.cuh"

struct Schedule {
  Matrix<const int> tile_lists;
  u32* claimed;  // counts the items taken after each block's first; if null, blocks take turns
  u32 items;
  int final_heads;
  int members;        // the query heads that share an owned tile, and that one block takes in a row
  int batches_first;  // whether a head's batches follow each other, because they read the same bias
};

struct Work {
  static constexpr int NONE_LEFT = -1;

  Head head;  // of the queries
  int first_row;
  // The first `mixed` visits go to tiles that the band, a mask or a sequence's end touches; the rest are clear.
  int mixed, visits;
  const int* listed;       // with a tile map, the tiles in order
  int first, first_clear;  // without, the band's first tile and the first of its clear ones
  Sequence sequence;

  INLINE int first_row_of(int visit) const {
    if constexpr (HAS_TILE_MAP) return __ldg(listed + visit) * VISIT_ROWS;
    if (visit >= mixed) return (first_clear + visit - mixed) * VISIT_ROWS;
    const int tile = first + visit;
    return (tile < first_clear ? tile : tile + visits - mixed) * VISIT_ROWS;
  }

  // The loader lets the scheduler go on when it gets this near the end. Claiming earlier would unbalance the blocks.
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
  if constexpr (HAS_TILE_MAP) {
    const int* const list = tile_lists.row(head, tile);
    work.mixed = list[0];
    work.visits = list[1];
    work.listed = list + 2;
  } else {
    const int own_length = OWNS_KEYS ? sizes.keys : sizes.queries, length = OWNS_KEYS ? sizes.queries : sizes.keys;
    const int low = OWNS_KEYS ? -sizes.band_high : sizes.band_low, high = OWNS_KEYS ? -sizes.band_low : sizes.band_high;
    const int top = work.first_row, bottom = min(top + OWN_ROWS, own_length) - 1;
    work.first = max(top + low, 0) / VISIT_ROWS;
    const int end = max(ceil_div(min(bottom + high + 1, length), VISIT_ROWS), work.first);
    work.first_clear = min(ceil_div(max(bottom + low, 0), VISIT_ROWS), end);
    const int clear = max(min(top + high + 1, length) / VISIT_ROWS - work.first_clear, 0);
    work.visits = end - work.first;
    work.mixed = work.visits - clear;
  }
  // Surplus queries only fill rows that nobody stores. Surplus keys would reach the queries' gradient.
  if (OWNS_KEYS && work.first_row + OWN_ROWS > sizes.keys) work.mixed = work.visits;
  return work;
}

// The first of the members whose turn it is.
INLINE Head head_in_turn(u32 turn, u32 members, bool batches_first, const Sizes& sizes) {
  if (!batches_first) return sizes.head_at(turn * members);
  const u32 flat = turn / sizes.batch * members;
  return {int(flat / sizes.heads), int(turn % sizes.batch), int(flat % sizes.heads)};
}

// Heads that have equally many tiles: all of them, or those of one packed sequence.
struct Group {
  u32 first_item, first_turn, heads, tiles, final_heads;
};

INLINE Group packed_group(u32 item, u32 heads, const Scoring& call) {
  const Side& side = OWNS_KEYS ? call.addressing.key : call.addressing.query;
  const Slots<OWN_ROWS> first_slot = {side};
  const int batch = bisect(item / heads, call.sizes.batch, first_slot);
  const u32 tiles = ceil_div(span(side, batch, OWNS_KEYS ? call.sizes.keys : call.sizes.queries).length, OWN_ROWS);
  const u32 final_heads = clamp(FINAL_ITEMS_PER_BLOCK * gridDim.x / max(tiles, 1), 1, heads);
  return {first_slot(batch) * heads, batch * heads, heads, tiles, final_heads};
}

// Sends a block its work: for each owned tile, one item per member. Heads go one by one, which keeps their tiles in
// the L2 cache. Only a group's final ones go together, the tiles that a causal mask makes the longest first, so that
// all blocks end at once.
template <typename Prefetch>
INLINE void send_work(const Schedule& schedule, const Scoring& call, WorkChannel channel, Prefetch prefetch) {
  const Sizes& sizes = call.sizes;
  const u32 members = OWNS_KEYS ? schedule.members : 1;
  Group group = {0, 0, sizes.outer * sizes.batch * sizes.heads / members,
                 u32(ceil_div(OWNS_KEYS ? sizes.keys : sizes.queries, OWN_ROWS)), u32(schedule.final_heads)};
  for (u32 item = blockIdx.x; item < schedule.items;
       item = gridDim.x + (schedule.claimed ? atomicAdd(schedule.claimed, 1) : item)) {
    if (IS_RAGGED && call.addressing.query.starts) group = packed_group(item, sizes.heads / members, call);
    const auto [first_item, first_turn, heads, tiles, final_heads] = group;
    const u32 index = item - first_item, early_heads = heads - final_heads, late = index - early_heads * tiles;
    if (index >= heads * tiles) continue;  // a spare slot
    const bool is_early = index < early_heads * tiles;
    const u32 turn = is_early ? index / tiles : early_heads + late % final_heads;
    const u32 rank = is_early ? index % tiles : late / final_heads;
    Head head = head_in_turn(first_turn + turn, members, schedule.batches_first, sizes);
    for (u32 member = 0; member < members; ++member, ++head.head) {
      const Work work = work_for(head, OWNS_KEYS ? rank : tiles - 1 - rank, call, schedule.tile_lists);
      channel.reserve() = work;
      channel.publish().arrive_if(true);
      if (member == 0) prefetch(work);
    }
    channel.reserve();  // the next item is claimed only once the loader is near the end of this one
  }
  channel.reserve() = {.visits = Work::NONE_LEFT};
  channel.publish().arrive_if(true);
}
