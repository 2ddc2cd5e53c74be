// The scheduler thread, which hands a block's other roles their work.
#pragma once
#include "warpgroups.cuh"

using WorkChannel = Channel<Work, 1>;
constexpr int WORK_READERS = 1 + (STAGED_LOADS > 0) + TRANSPOSERS + CONSUMER_WARPS;

// For a whole warp.
INLINE Work take_work(WorkChannel& channel) {
  const Work work = channel.receive();
  __syncwarp();
  channel.release(leads_warp());
  return work;
}

// Sends a block its work: for each stationary tile, one item per query head.
template <typename Prefetch>
INLINE void send_work(const Schedule& schedule, const Scoring& call, WorkChannel channel, Prefetch prefetch) {
  const Sizes& sizes = call.sizes;
  const u32 heads_per_block = KV_STATIONARY ? schedule.heads_per_block : 1, heads = sizes.heads / heads_per_block;
  for (u32 index = blockIdx.x; index < schedule.items;
       index = gridDim.x + (schedule.claimed ? atomicAdd(schedule.claimed, 1) : index)) {
    const auto [turn, rank, tiles] = item_at(index, heads, schedule, call);
    if (rank >= tiles) continue;
    Head head = head_in_turn(turn, heads_per_block, schedule.batches_first, sizes);
    u32 iterations = 0;
    for (u32 query_head = 0; query_head < heads_per_block; ++query_head, ++head.head) {
      const Work work = work_for(head, KV_STATIONARY ? rank : tiles - 1 - rank, call, schedule.tile_lists);
      channel.reserve() = work;
      channel.publish().arrive_if(true);
      if (query_head == 0) prefetch(work);
      iterations += work.iterations;
    }
    // The next item is claimed once the loader nears the end of this one, which balances the blocks. But finding a
    // packed one takes as long as a short tile of queries lasts, so that starts at once while plenty are left.
    const bool plenty_are_left = schedule.items - index > u64(iterations + 1) * gridDim.x;
    if (!(IS_RAGGED && !KV_STATIONARY && plenty_are_left)) channel.reserve();
  }
  channel.reserve() = {.iterations = Work::NONE_LEFT};
  channel.publish().arrive_if(true);
}
