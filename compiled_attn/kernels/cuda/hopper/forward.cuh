// What the forwards for 16 and for 8 bits share: their arguments, their shared memory, and all but their arithmetic.
#pragma once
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
    for (auto& barriers : query_barriers) barriers.init(1);
    key_barriers.init(CONSUMERS);
    value_barriers.init(IS_FP8 ? TRANSPOSERS : CONSUMERS);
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

INLINE void schedule(const Arguments& args, Shared& shared) {
  send_work(args.schedule, args.scoring, Channels(shared).work, [&](const Work& work) {
    for (int row = 0; row < TILE_QUERIES; row += WARPGROUP_ROWS) {
      QueryTile::prefetch(args.query, query_corner(work.sequence, work.head, work.first_row + row));
    }
  });
}

// From a paged cache, a tile comes in boxes of PAGED_ROWS, each of which lies in one page.
template <typename Tile>
INLINE void load_keys(Tile& tile, const TensorMap& tensor, const Addressing& addressing, const Sequence& sequence,
                      Head key_head, int first_key, Barrier& loaded) {
  if constexpr (PAGED_ROWS == 0) {
    tile.load(tensor, key_corner(sequence, key_head, first_key), loaded);
  } else {
    _Pragma("unroll 4") for (int row = 0; row < TILE_KEYS; row += PAGED_ROWS) {
      const Place place = place_in_pages(addressing, sequence, min(first_key + row, sequence.key.length - 1));
      const Span used = {place.row, clamp(sequence.key.length - first_key - row, 1, PAGED_ROWS)};
      tile.load(tensor, corner_in(used, {0, place.page, key_head.head}, 0), loaded, row);
    }
  }
}

INLINE void load(const Arguments& args, Shared& shared) {
  const Addressing& addressing = args.scoring.addressing;
  Channels channels(shared);
  for (u32 items = 0;;) {
    const Work work = channels.work.receive();
    if (work.iteration_to_claim_at() == 0) channels.work.release(true);
    if (work.iterations == Work::NONE_LEFT) return;
    if (work.iterations == 0) continue;

    const Head key_head = key_head_of(args.scoring.sizes, work.head);
    const auto send = [&](auto& channel, const TensorMap& tensor, int first_key) {
      auto& tile = channel.reserve();
      Barrier& loaded = channel.publish().arrive_expecting(sizeof(tile));
      load_keys(tile, tensor, addressing, work.sequence, key_head, first_key, loaded);
    };
    // In the order of use: a tile's keys are needed before the previous tile's values, unless those get transposed.
    int first_key = work.first_row_of(0);
    send(channels.keys, args.key, first_key);
    if constexpr (IS_FP8) send(channels.values, args.value, first_key);
    UNROLL for (int consumer = 0; consumer < CONSUMERS; ++consumer) {
      QueryChannel queries(shared.queries[consumer], shared.query_barriers[consumer], items);
      QueryTile& tile = queries.reserve();
      const Corner corner = query_corner(work.sequence, work.head, work.first_row + consumer * WARPGROUP_ROWS);
      tile.load(args.query, corner, queries.publish().arrive_expecting(sizeof(tile)));
    }
    ++items;
    NO_UNROLL for (int iteration = 1; iteration < work.iterations; ++iteration) {
      const int next_key = work.first_row_of(iteration);
      send(channels.keys, args.key, next_key);
      send(channels.values, args.value, IS_FP8 ? next_key : first_key);
      if (iteration == work.iteration_to_claim_at()) channels.work.release(true);
      first_key = next_key;
    }
    if constexpr (!IS_FP8) send(channels.values, args.value, first_key);
  }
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

// Turns a consumer's products into scores, and returns the position of this thread's first.
template <bool MIXED>
INLINE Position apply_variant(Scores& scores, const Scoring& scoring, const Work& work, int consumer, int first_key,
                              StagedChannel& staged) {
  ScoreTile<MIXED> tile(scoring, work, consumer * WARPGROUP_ROWS, first_key, staged);
  UNROLL for (int c = 0; c < Scores::PER_ROW; ++c) {
    UNROLL for (int r = 0; r < Scores::ROWS; ++r) scores(r, c) = tile.score(scores(r, c), r, c);
  }
  tile.loads.release(scores);
  tile.for_each_outside([&](int r, int c) { scores(r, c) = -INF; });
  return tile.corner;
}
