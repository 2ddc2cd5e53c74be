// Work items: which tile a block owns next, and which tiles it visits for it.
#pragma once
#include "warpgroups.cuh"

struct Schedule {
  Matrix<const int> tile_lists;
  u32* claimed;  // counts the items taken after each block's first; if null, blocks take turns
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
constexpr int WORK_READERS = 1 + (STAGED_LOADS > 0) + CONSUMER_WARPS;

// For a consumer.
INLINE Work take_work(WorkChannel& channel) {
  const Work work = channel.receive();
  __syncwarp();
  channel.release(leads_warp());
  return work;
}

INLINE Work work_for(Head head, int tile, const Sizes& sizes, const Matrix<const int>& tile_lists) {
  Work work = {head, tile * OWN_ROWS};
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

// Sends a block its work: for each owned tile, one item per member. Heads go one by one, which keeps their tiles in
// the L2 cache. Only the final ones go together, the tiles that a causal mask makes the longest first, so that all
// blocks end at once.
template <typename Prefetch>
INLINE void send_work(const Schedule& schedule, const Sizes& sizes, WorkChannel channel, Prefetch prefetch) {
  const u32 members = OWNS_KEYS ? schedule.members : 1, heads = sizes.outer * sizes.batch * sizes.heads / members;
  const u32 tiles = ceil_div(OWNS_KEYS ? sizes.keys : sizes.queries, OWN_ROWS);
  const u32 final_heads = schedule.final_heads, early_heads = heads - final_heads;
  for (u32 item = blockIdx.x; item < heads * tiles;) {
    const u32 late = item - early_heads * tiles;
    const bool is_early = item < early_heads * tiles;
    const u32 turn = is_early ? item / tiles : early_heads + late % final_heads;
    const u32 rank = is_early ? item % tiles : late / final_heads;
    Head head = head_in_turn(turn, members, schedule.batches_first, sizes);
    for (u32 member = 0; member < members; ++member, ++head.head) {
      const Work work = work_for(head, OWNS_KEYS ? rank : tiles - 1 - rank, sizes, schedule.tile_lists);
      channel.reserve() = work;
      channel.publish().arrive_if(true);
      if (member == 0) prefetch(work);
    }
    channel.reserve();  // the next item is claimed only once the loader is near the end of this one
    item = gridDim.x + (schedule.claimed ? atomicAdd(schedule.claimed, 1) : item);
  }
  channel.reserve() = {.visits = Work::NONE_LEFT};
  channel.publish().arrive_if(true);
}
