// The schedule of a batch with any mix of lengths, and the merge of its splits.
//
// An item is one tile of rows and one split of its keys, and costs a step for each tile of those. The schedule tries
// several limits on an item's steps, and takes the one under which it expects the blocks to finish first. It has an
// entry for each sequence, those with the longest items first, and a last one with the totals.
//
// Its code runs once, and fetching that takes much of the time, so loops over sequences stay rolled.
#include "sequences.cuh"
#include "serving_entry.cuh"

// The first limit is none. The others run from a quarter of a block's mean steps to twice those.
constexpr int LIMITS_PER_OCTAVE = 10;
// In steps: what an item costs beyond its own, and what the merge costs beyond its rows.
constexpr float ITEM_COST = 2, MERGE_COST = 1.5;
// A row of partial results is written and read in float32, which takes as long as reading so many keys.
constexpr float PARTIAL_ROW_COST = 4;

INLINE int lane() { return threadIdx.x % 32; }
INLINE int sequences_in(const Arguments& args) { return args.sizes.outer * args.sizes.batch; }

template <typename T, typename Combine>
INLINE T across_warp(T value, Combine combine) {
  UNROLL for (int step = 1; step < 32; step *= 2) value = combine(value, __shfl_xor_sync(WHOLE_WARP, value, step));
  return value;
}

template <typename T>
INLINE T warp_sum(T value) {
  return across_warp(value, [](T a, T b) { return a + b; });
}

INLINE float warp_max(float value) {
  return across_warp(value, [](float a, float b) { return fmaxf(a, b); });
}

struct Demand {
  u32 rows, tiles, steps;

  INLINE Demand(const Arguments& args, int sequence) {
    const Sizes& sizes = args.sizes;
    const u32 queries = span(args.queries, sequence, sizes.queries).length;
    const int visible = clamp(ceil_div(TILE_QUERIES, PACKED_HEADS) + sizes.band_high - sizes.band_low, 0, sizes.keys);
    rows = queries * sizes.heads;
    tiles = (queries * PACKED_HEADS + TILE_QUERIES - 1) / TILE_QUERIES * (u32(sizes.heads) / PACKED_HEADS);
    steps = queries ? ceil_div(span(args.keys, sequence, visible).length, TILE_KEYS) : 0;
  }

  // A limit of 0 is none.
  INLINE u32 splits(const Arguments& args, float limit) const {
    return limit == 0 ? 1 : args.splits ? args.splits : max(u32(ceilf(__fdividef(steps, limit))), 1u);
  }

  INLINE float item_steps(u32 splits) const { return __fdividef(steps, splits); }
};

// What every warp reads several times.
struct Shared {
  float costs[SCHEDULE_WARPS];
  Demand demands[32 * SCHEDULE_WARPS];

  INLINE Demand demand(const Arguments& args, int sequence) const {
    return sequence < 32 * SCHEDULE_WARPS ? demands[sequence] : Demand(args, sequence);
  }
};

// For a whole warp. It is infinite if the partial results do not fit, which wrong tables can bring about too.
INLINE float expected_steps(const Arguments& args, const Shared& shared, float total, float limit) {
  float items = 0, longest = 0;
  i64 partial_rows = 0;
  NO_UNROLL for (int sequence = lane(); sequence < sequences_in(args); sequence += 32) {
    const Demand demand = shared.demand(args, sequence);
    const u32 splits = demand.splits(args, limit);
    items += demand.tiles * splits, longest = fmaxf(longest, ceilf(demand.item_steps(splits)));
    if (splits > 1) partial_rows += i64(demand.rows) * splits;
  }
  items = warp_sum(items), partial_rows = warp_sum(partial_rows), longest = warp_max(longest);
  if (partial_rows > args.partial_rows) return INF;
  if (args.splits) return limit == 0;
  const float in_waves =
      ceilf(__fdividef(items - 0.5f, args.blocks)) * (__fdividef(total, fmaxf(items, 1)) + ITEM_COST);
  const float merging = MERGE_COST + __fdividef(PARTIAL_ROW_COST * int(partial_rows), args.blocks * TILE_KEYS);
  return fmaxf(longest + ITEM_COST, in_waves) + (partial_rows ? merging : 0);
}

// Each warp tries one, and every block finds the same.
INLINE float best_limit(const Arguments& args, Shared& shared) {
  float total = 0;
  NO_UNROLL for (int sequence = lane(); sequence < sequences_in(args); sequence += 32) {
    const Demand demand = shared.demand(args, sequence);
    total += float(demand.tiles) * demand.steps;
  }
  total = warp_sum(total);
  const auto limit_at = [&](int index) {
    const float steps = __fdividef(total, 4 * args.blocks) * fast_exp2((index - 1) * (1.f / LIMITS_PER_OCTAVE));
    return index == 0 ? 0 : fmaxf(ceilf(steps), FEWEST_STEPS) + 0.001f;  // which absorbs a quotient's rounding
  };
  const float own = expected_steps(args, shared, total, limit_at(threadIdx.x / 32));
  if (lane() == 0) shared.costs[threadIdx.x / 32] = own;
  __syncthreads();
  const float cost = shared.costs[lane()];
  return limit_at(__reduce_min_sync(WHOLE_WARP, cost == -warp_max(-cost) ? lane() : 32));
}

// Each warp writes one entry.
extern "C" __global__ void __launch_bounds__(32 * SCHEDULE_WARPS)
    hopper_serving_schedule(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(16) char shared_bytes[];
  static_assert(sizeof(Shared) == SHARED_BYTES && SCHEDULE_WARPS == 32);
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const int count = sequences_in(args), own = blockIdx.x * SCHEDULE_WARPS + threadIdx.x / 32;
  if (threadIdx.x < count) shared.demands[threadIdx.x] = Demand(args, threadIdx.x);
  __syncthreads();
  const float limit = best_limit(args, shared);
  if (own > count) return;
  const Demand own_demand = shared.demand(args, min(own, count - 1));
  ServingEntry entry = {own, int(own_demand.splits(args, limit))};
  const float own_steps = own < count ? own_demand.item_steps(entry.splits) : -1;
  int rank = 0;
  NO_UNROLL for (int other = lane(); other < count; other += 32) {
    const Demand demand = shared.demand(args, other);
    const u32 splits = demand.splits(args, limit), merged = splits > 1 ? demand.rows : 0;
    const float steps = demand.item_steps(splits);
    if (other == own || steps < own_steps || (steps == own_steps && other > own)) continue;
    ++rank;
    entry.first_item += demand.tiles * splits;
    entry.first_partial += merged * splits;
    entry.first_merged += merged;
  }
  const auto add_up = [](int& own) { own = __reduce_add_sync(WHOLE_WARP, own); };
  add_up(rank), add_up(entry.first_item), add_up(entry.first_partial), add_up(entry.first_merged);
  if (lane() == 0) args.serving.entries[rank] = entry, *args.claimed = 0;
}

// A warp merges MERGED_COLUMNS of one row at a time.
extern "C" __global__ void __launch_bounds__(32 * MERGE_WARPS)
    hopper_serving_merge(const __grid_constant__ Arguments args) {
  constexpr int MERGED_COLUMNS = 4 * 32, CHUNKS = ceil_div(VALUE_DIM, MERGED_COLUMNS);
  const ServingEntry* const entries = args.serving.entries;
  const PartialResults& partial = args.serving.partial;
  const auto first_merged = [&](int rank) { return __ldg(&entries[rank].first_merged); };
  const u32 tasks = first_merged(sequences_in(args)) * CHUNKS;
  for (u32 task = blockIdx.x * MERGE_WARPS + threadIdx.x / 32; task < tasks; task += gridDim.x * MERGE_WARPS) {
    const ServingEntry entry = entries[bisect(task / CHUNKS, sequences_in(args), first_merged)];
    const Span queries = span(args.queries, entry.sequence, args.sizes.queries);
    const u32 row = task / CHUNKS - entry.first_merged, rows = queries.length * args.sizes.heads;
    const int column = task % CHUNKS * MERGED_COLUMNS + 4 * lane();
    const auto index_of = [&](int split) { return entry.first_partial + i64(split) * rows + row; };
    const auto maximum_of = [&](int split) {
      const float row_max = __ldg(partial.row_max + index_of(split));
      return __ldg(partial.log_sum + index_of(split)) == -INF ? -INF : row_max;
    };

    float highest = -INF, sum = 0;
    NO_UNROLL for (int split = lane(); split < entry.splits; split += 32) highest = fmaxf(highest, maximum_of(split));
    highest = warp_max(highest);
    if (highest == -INF) highest = 0;
    float4 total = {};
    _Pragma("unroll 4") for (int split = 0; split < entry.splits; ++split) {
      const float* const own = partial.out + index_of(split) * VALUE_DIM + min(column, VALUE_DIM - 4);
      const auto [a, b, c, d] = __ldg(reinterpret_cast<const float4*>(own));
      const float weight = __expf(maximum_of(split) - highest + __ldg(partial.log_sum + index_of(split)));
      sum += weight;
      total = {total.x + weight * a, total.y + weight * b, total.z + weight * c, total.w + weight * d};
    }

    const float factor = sum == 0 ? 0 : __fdividef(1, sum);
    const Head head = head_at(args.sizes, entry.sequence * args.sizes.heads + row / queries.length);
    const int query = queries.start + row % queries.length;
    if (column < VALUE_DIM) {
      *reinterpret_cast<uint2*>(row_address(args.results.out, head, query) + column) = {
          Element::pack(total.x * factor, total.y * factor), Element::pack(total.z * factor, total.w * factor)};
    }
    const i64 index = (args.queries.starts ? head.head : flat_index(args.sizes, head)) * args.queries.rows + query;
    if (column == 0) args.results.row_max[index] = highest, args.results.log_sum[index] = __logf(sum);
  }
}
