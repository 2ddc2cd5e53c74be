// Attention forward. A block stays on its multiprocessor and works through tiles of queries.
#include "dropout.cuh"
#include "softmax.cuh"

using QueryTile = SharedTile<WARPGROUP_ROWS, HEAD_COLUMNS>;
using KeyTile = SharedTile<TILE_KEYS, HEAD_COLUMNS>;
using ValueTile = SharedTile<TILE_KEYS, VALUE_COLUMNS>;
using QueryChannel = Channel<QueryTile, OWN_STAGES>;
using Output = Fragment<VALUE_COLUMNS>;

struct Arguments {
  TensorMap query, key, value;
  Matrix<Element> out;
  float *row_max, *log_sum;
  const float* sinks;
  Schedule schedule;
  Scoring scoring;
  StagedMaps staged;
};

struct Shared {
  QueryTile queries[CONSUMERS][OWN_STAGES];
  KeyTile keys[VISIT_STAGES];
  ValueTile values[VISIT_STAGES];
  StagedSlots staged;
  Work work[1];
  ChannelBarriers<OWN_STAGES> query_barriers[CONSUMERS];
  ChannelBarriers<VISIT_STAGES> key_barriers, value_barriers;
  ChannelBarriers<STAGED_STAGES> staged_barriers;
  ChannelBarriers<1> work_barriers;

  // One thread releases a tile for its warpgroup, whose four warps finish a wgmma together.
  INLINE void init_barriers() {
    for (auto& barriers : query_barriers) barriers.init(1);
    key_barriers.init(CONSUMERS);
    value_barriers.init(CONSUMERS);
    staged_barriers.init(CONSUMER_WARPS);
    work_barriers.init(WORK_READERS);
  }
};

struct Channels {
  Channel<KeyTile, VISIT_STAGES> keys;
  Channel<ValueTile, VISIT_STAGES> values;
  StagedChannel staged;
  WorkChannel work;

  INLINE explicit Channels(Shared& shared)
      : keys(shared.keys, shared.key_barriers),
        values(shared.values, shared.value_barriers),
        staged(shared.staged.data(), shared.staged_barriers),
        work(shared.work, shared.work_barriers) {}
};

INLINE void schedule(const Arguments& args, Shared& shared) {
  send_work(args.schedule, args.scoring.sizes, Channels(shared).work, [&](const Work& work) {
    for (int row = 0; row < TILE_QUERIES; row += WARPGROUP_ROWS) {
      QueryTile::prefetch(args.query, work.head, work.first_row + row);
    }
  });
}

INLINE void load(const Arguments& args, Shared& shared) {
  const auto send = [](auto& channel, const TensorMap& tensor, Head head, int first_row) {
    auto& tile = channel.reserve();
    tile.load(tensor, head, first_row, channel.publish().arrive_expecting(sizeof(tile)));
  };
  Channels channels(shared);
  for (u32 items = 0;;) {
    const Work work = channels.work.receive();
    if (work.visit_to_claim_at() == 0) channels.work.release(true);
    if (work.visits == Work::NONE_LEFT) return;
    if (work.visits == 0) continue;

    // In the order of use: a tile's keys are needed before the previous tile's values.
    const Head key_head = args.scoring.sizes.key_head(work.head);
    int first_key = work.first_row_of(0);
    send(channels.keys, args.key, key_head, first_key);
    UNROLL for (int consumer = 0; consumer < CONSUMERS; ++consumer) {
      QueryChannel queries(shared.queries[consumer], shared.query_barriers[consumer], items);
      send(queries, args.query, work.head, work.first_row + consumer * WARPGROUP_ROWS);
    }
    ++items;
    NO_UNROLL for (int visit = 1; visit < work.visits; ++visit) {
      const int next_key = work.first_row_of(visit);
      send(channels.keys, args.key, key_head, next_key);
      send(channels.values, args.value, key_head, first_key);
      if (visit == work.visit_to_claim_at()) channels.work.release(true);
      first_key = next_key;
    }
    send(channels.values, args.value, key_head, first_key);
  }
}

// Consumers start their products in turn, so that one does arithmetic while another has the tensor cores.
struct Turns {
  int consumer;

  INLINE void begin() const {
    if (consumer == CONSUMERS - 1) pass();
  }

  INLINE void wait() const {
    if constexpr (CONSUMERS == 1) return;
    asm volatile("bar.sync %0, %1;" ::"r"(1 + consumer), "n"(2 * WARPGROUP_THREADS) : "memory");
  }

  INLINE void pass() const {
    if constexpr (CONSUMERS == 1) return;
    const int next = consumer + 1 == CONSUMERS ? 0 : consumer + 1;
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + next), "n"(2 * WARPGROUP_THREADS) : "memory");
  }
};

// Computes its 64 rows of each work item.
class Consumer {
 public:
  INLINE Consumer(const Arguments& args, Shared& shared, int consumer)
      : args_(args),
        channels_(shared),
        queries_(shared.queries[consumer], shared.query_barriers[consumer]),
        turns_{consumer} {}

  INLINE void run() {
    turns_.begin();
    for (begin_item(); work_.visits != Work::NONE_LEFT; begin_item()) {
      if (work_.visits == 0) {
        store_statistics();
        store_output();
        continue;
      }
      start_first_scores();
      finish<0>(scores_);
      while (true) {
        attend();
        if (channels_.work.receive().visits <= 0) break;
        conclude<true>();
        begin_item();
      }
      conclude<false>();
    }
  }

 private:
  INLINE void begin_item() {
    work_ = take_work(channels_.work);
    softmax_ = OnlineSoftmax(args_.sinks ? args_.sinks[work_.head.head] : -INF);
    out_ = {};
  }

  INLINE void start_first_scores() {
    const QueryTile& queries = queries_.receive();
    if constexpr (HOLDS_QUERIES) queries.read(0, held_queries_);
    start_scores(channels_.keys.receive());
  }

  INLINE void start_scores(const KeyTile& keys) {
    if constexpr (HOLDS_QUERIES) {
      start_product(scores_, held_queries_, keys);
    } else {
      start_product(scores_, queries_.received(), 0, keys);
    }
  }

  // From the first tile's scores to the last tile's weights.
  INLINE void attend() {
    channels_.keys.release(leads_warpgroup());
    if constexpr (HOLDS_QUERIES) queries_.release(leads_warpgroup());
    const int first_key = work_.first_row_of(0);
    work_.mixed > 0 ? weigh_first<true>(first_key) : weigh_first<false>(first_key);

    int visit = 1;
    NO_UNROLL for (; visit < work_.mixed; ++visit) step<true>(work_.first_row_of(visit));
    NO_UNROLL for (; visit < work_.visits; ++visit) step<false>(work_.first_row_of(visit));
    if constexpr (!HOLDS_QUERIES) queries_.release(leads_warpgroup());
  }

  // Scores the next tile of keys while the last tile's weights meet its values, and then replaces those weights.
  template <bool MIXED>
  INLINE void step(int first_key) {
    const KeyTile& keys = channels_.keys.receive();
    turns_.wait();
    start_scores(keys);
    start_accumulation(out_, weights_, channels_.values.receive());
    turns_.pass();

    finish<1>(scores_);
    channels_.keys.release(leads_warpgroup());
    const Position corner = apply_variant<MIXED>(first_key);

    finish<0>(out_);
    channels_.values.release(leads_warpgroup());
    if (!MIXED || softmax_.has_maxima()) {
      const RowValues sums = weigh<MIXED>(corner);
      if (softmax_.allows(sums)) return softmax_.add(sums);
    }
    scores_.pin();
    out_.scale_rows(raise_maxima<MIXED>().of);
    softmax_.add(weigh<MIXED>(corner));
  }

  // The last product and the results. With SCORES_NEXT_ITEM, the tensor cores go on to that item meanwhile.
  template <bool SCORES_NEXT_ITEM>
  INLINE void conclude() {
    const ValueTile& values = channels_.values.receive();
    if constexpr (SCORES_NEXT_ITEM) turns_.wait();
    start_accumulation(out_, weights_, values);
    if constexpr (SCORES_NEXT_ITEM) {
      start_first_scores();
      turns_.pass();
    }
    store_statistics();
    finish<SCORES_NEXT_ITEM>(out_);
    channels_.values.release(leads_warpgroup());
    store_output();
    if constexpr (SCORES_NEXT_ITEM) finish<0>(scores_);
  }

  template <bool MIXED>
  INLINE void weigh_first(int first_key) {
    const Position corner = apply_variant<MIXED>(first_key);
    raise_maxima<MIXED>();
    softmax_.add(weigh<MIXED>(corner));
  }

  template <bool MIXED>
  INLINE Position apply_variant(int first_key) {
    ScoreTile<MIXED> tile(args_.scoring, work_, turns_.consumer, first_key, channels_.staged);
    UNROLL for (int c = 0; c < Scores::PER_ROW; ++c) {
      UNROLL for (int r = 0; r < Scores::ROWS; ++r) scores_(r, c) = tile.score(scores_(r, c), r, c);
    }
    tile.release(scores_);
    tile.for_each_outside([&](int r, int c) { scores_(r, c) = -INF; });
    return tile.corner;
  }

  template <bool MIXED>
  INLINE RowValues raise_maxima() {
    return softmax_.raise_maxima<ScoreTile<MIXED>::SCALE_IS_PENDING>(scores_, args_.scoring.scale);
  }

  // Leaves the scores as they are, in case the weights have to be taken again.
  template <bool MIXED>
  INLINE RowValues weigh(Position corner) {
    Scores weights;
    const RowValues sums = softmax_.weigh<ScoreTile<MIXED>::SCALE_IS_PENDING>(scores_, args_.scoring.scale, weights);
    const Philox philox(corner, args_.scoring);
    UNROLL for (int first = 0; first < Scores::PER_ROW; first += Draws::COLUMNS) {
      const Draws draws(philox, corner, Scores::column_offset(first), args_.scoring);
      UNROLL for (int r = 0; r < Scores::ROWS; ++r) {
        UNROLL for (int c = 0; c < Draws::COLUMNS; ++c) {
          if (!draws.keeps(r, c)) weights(r, first + c) = 0.f;
        }
      }
    }
    weights_.assign(weights);
    weights_.pin();  // or the compiler rounds them only after the sums are judged, and holds twice the registers
    return sums;
  }

  INLINE void store_statistics() {
    const Sizes& sizes = args_.scoring.sizes;
    UNROLL for (int r = 0; r < Output::ROWS; ++r) {
      const float sum = softmax_.row_sum(r);
      normalisers_[r] = sum == 0.f ? 0.f : __fdividef(args_.scoring.dropout.keep_scale, sum);
      const int i = first_query() + Output::row_offset(r);
      if (i < sizes.queries && Output::thread_column() == 0) {
        const i64 row = sizes.flat_index(work_.head) * sizes.queries + i;
        args_.row_max[row] = softmax_.row_max(r);
        args_.log_sum[row] = __logf(sum);
      }
    }
  }

  INLINE void store_output() {
    UNROLL for (int r = 0; r < Output::ROWS; ++r) {
      const int i = first_query() + Output::row_offset(r);
      out_.store_row(r, normalisers_[r], args_.out.row(work_.head, i), VALUE_DIM, i < args_.scoring.sizes.queries);
    }
  }

  INLINE int first_query() const { return work_.first_row + turns_.consumer * WARPGROUP_ROWS + Scores::thread_row(); }

  const Arguments& args_;
  Channels channels_;
  QueryChannel queries_;
  const Turns turns_;
  Work work_;
  OnlineSoftmax softmax_;
  float normalisers_[Output::ROWS];
  PackedFragment<HEAD_COLUMNS> held_queries_;
  Scores scores_;
  PackedFragment<TILE_KEYS> weights_;
  Output out_;
};

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1)
    hopper_attention_forward(const __grid_constant__ Arguments args) {
  run_roles<Shared>([&](Shared& shared) { schedule(args, shared); }, [&](Shared& shared) { load(args, shared); },
                    [&](Shared& shared) { stage_loads(args.staged, Channels(shared).work, Channels(shared).staged); },
                    [&](Shared& shared, int consumer) { Consumer(args, shared, consumer).run(); });
}
