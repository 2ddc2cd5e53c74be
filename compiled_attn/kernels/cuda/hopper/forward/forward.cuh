// What the forwards for 16 and for 8 bits share: their arguments, their shared memory, and all but their arithmetic.
#pragma once
#include "loader.cuh"
#include "results.cuh"
#include "staging.cuh"

// A tile of FP8 counts as one of 16 bits that is half as wide, since TMA and wgmma only see rows of bytes.
constexpr int stored_columns(int dim) { return round_up(IS_FP8 ? dim / 2 : dim, MMA_DEPTH); }

using QueryTile = SharedTile<WARPGROUP_ROWS, stored_columns(HEAD_DIM)>;
using KeyTile = SharedTile<TILE_KEYS, stored_columns(HEAD_DIM)>;
using ValueTile = SharedTile<TILE_KEYS, stored_columns(VALUE_DIM)>;
using QueryChannel = Channel<QueryTile, STATIONARY_STAGES>;

// FP8 products cannot transpose an operand. A piece holds the values of `PIECE_COLUMNS` of the output.
struct TransposedValues {
  SharedTile<PIECE_COLUMNS, TILE_KEYS / 2> pieces[VALUE_COLUMNS / PIECE_COLUMNS];
};

struct Shared {
  QueryTile queries[CONSUMERS][STATIONARY_STAGES];
  KeyTile keys[STREAMED_STAGES];
  ValueTile values[STREAMED_STAGES];
  StagedSlots staged;
  Work work[1];
  ChannelBarriers<STATIONARY_STAGES> query_barriers[CONSUMERS];
  ChannelBarriers<STREAMED_STAGES> key_barriers, value_barriers, transposed_barriers;
  ChannelBarriers<STAGED_STAGES> staged_barriers;
  ChannelBarriers<1> work_barriers;
  Array<TransposedValues, IS_FP8 * STREAMED_STAGES> transposed;  // last, so that an empty array's byte costs no padding

  // One thread releases a tile for its warpgroup, whose four warps finish a wgmma together.
  INLINE void init_barriers() {
    for (auto& barriers : query_barriers) barriers.init(1, QUERY_WRITERS);
    key_barriers.init(CONSUMERS, KEY_WRITERS);
    value_barriers.init(IS_FP8 ? TRANSPOSERS : CONSUMERS, KEY_WRITERS);
    if constexpr (IS_FP8) transposed_barriers.init(CONSUMERS, TRANSPOSERS);
    staged_barriers.init(CONSUMER_WARPS);
    work_barriers.init(WORK_READERS);
  }
};

struct Channels {
  Channel<KeyTile, STREAMED_STAGES> keys;
  Channel<ValueTile, STREAMED_STAGES> values;
  Channel<TransposedValues, STREAMED_STAGES> transposed;
  StagedChannel staged;
  WorkChannel work;

  INLINE explicit Channels(Shared& shared)
      : keys(shared.keys, shared.key_barriers),
        values(shared.values, shared.value_barriers),
        transposed(shared.transposed.data(), shared.transposed_barriers),
        staged(shared.staged.data(), shared.staged_barriers),
        work(shared.work, shared.work_barriers) {}
};

INLINE void prefetch_queries(const Matrix<const Query>&, const Work&) {}

INLINE void prefetch_queries(const TensorMap& tensor, const Work& work) {
  for (int row = 0; row < TILE_QUERIES; row += WARPGROUP_ROWS) {
    QueryTile::prefetch(tensor, query_corner(work.sequence, work.head, work.first_row + row));
  }
}

INLINE void schedule(const Arguments& args, Shared& shared) {
  send_work(args.schedule, args.scoring, Channels(shared).work,
            [&](const Work& work) { prefetch_queries(args.query, work); });
}

// Of two loaders, the second has the values.
INLINE void load(const Arguments& args, Shared& shared, int index) {
  const bool has_keys = index == 0, has_values = index == LOADERS - 1;
  Channels channels(shared);
  u32 items = 0;
  load_items(args.scoring, channels.work, [&](const Loader& loader, const Work& work, auto has_sent) {
    const auto send_keys = [&](int iteration) {
      if (has_keys) loader.send<HEAD_DIM>(channels.keys, loader.find_keys(args.key, iteration));
    };
    const auto send_values = [&](int iteration) {
      if (has_values) loader.send<VALUE_DIM>(channels.values, loader.find_keys(args.value, iteration));
    };
    // In the order of use: a tile's keys are needed before the previous tile's values, unless those get transposed.
    send_keys(0);
    if constexpr (IS_FP8) send_values(0);
    UNROLL for (int consumer = 0; consumer < CONSUMERS; ++consumer) {
      QueryChannel queries(shared.queries[consumer], shared.query_barriers[consumer], items);
      if (has_keys) loader.send<HEAD_DIM>(queries, loader.find_queries(args.query, consumer * WARPGROUP_ROWS));
    }
    ++items;
    NO_UNROLL for (int iteration = 1; iteration < work.iterations; ++iteration) {
      send_keys(iteration);
      send_values(IS_FP8 ? iteration : iteration - 1);
      has_sent(iteration);
    }
    if constexpr (!IS_FP8) send_values(work.iterations - 1);
  });
}

// Consumers take turns, so that one does arithmetic while another has the tensor cores.
struct PingPong {
  int consumer;

  INLINE void begin() const {
    if (consumer == CONSUMERS - 1) pass();
  }

  INLINE void wait() const {
    if constexpr (CONSUMERS > 1) meet_at(1 + consumer);
  }

  INLINE void pass() const {
    if constexpr (CONSUMERS > 1) arrive_at(1 + (consumer + 1 == CONSUMERS ? 0 : consumer + 1));
  }
};
