// The forward of latent attention, whose products are q·k + qv·v.
//
// One warpgroup's registers hold only half of the output's columns. So two consumers have the same 64 rows: the first
// scores them and hands its weights to the second, and each adds up one half.
#include "loader.cuh"
#include "results.cuh"
#include "staging.cuh"

constexpr int HALF = VALUE_DIM / 2;
constexpr int PARTS = TILE_KEYS / MMA_DEPTH;  // of a tile's weights

using KeyTile = SharedTile<TILE_KEYS, HEAD_COLUMNS>;
using HalfValues = SharedTile<TILE_KEYS, HALF>;

struct Queries {
  SharedTile<TILE_QUERIES, HEAD_COLUMNS> for_keys;
  SharedTile<TILE_QUERIES, HALF> for_values[2];
};

// From each thread of the first consumer to the same one of the second.
struct Handover {
  uint4 weights[PARTS][WARPGROUP_THREADS];
  alignas(8) RowValues factors[WARPGROUP_THREADS];  // for the output so far
};

struct Shared {
  Queries queries[1];
  KeyTile keys[STREAMED_STAGES];
  HalfValues values[2][STREAMED_STAGES];
  Handover handover[1];
  Work work[1];
  ChannelBarriers<STREAMED_STAGES> key_barriers, value_barriers[2];
  ChannelBarriers<STAGED_STAGES> staged_barriers;
  ChannelBarriers<1> query_barriers, handover_barriers, work_barriers;

  // Each half of the values is released by the consumer that weighs it, which is after both were scored.
  INLINE void init_barriers() {
    query_barriers.init(1, QUERY_WRITERS);
    key_barriers.init(1, KEY_WRITERS);
    for (auto& barriers : value_barriers) barriers.init(1, KEY_WRITERS);
    handover_barriers.init(CONSUMER_WARPS / 2, CONSUMER_WARPS / 2);
    work_barriers.init(WORK_READERS);
  }
};

struct Channels {
  Channel<Queries, 1> queries;
  Channel<KeyTile, STREAMED_STAGES> keys;
  Channel<HalfValues, STREAMED_STAGES> values[2];
  Channel<Handover, 1> handover;
  StagedChannel staged;  // never used, since there is no room
  WorkChannel work;

  INLINE explicit Channels(Shared& shared)
      : queries(shared.queries, shared.query_barriers),
        keys(shared.keys, shared.key_barriers),
        values{{shared.values[0], shared.value_barriers[0]}, {shared.values[1], shared.value_barriers[1]}},
        handover(shared.handover, shared.handover_barriers),
        staged(nullptr, shared.staged_barriers),
        work(shared.work, shared.work_barriers) {}
};

// Of two loaders, the second has the second half of the values.
INLINE void load(const Arguments& args, Shared& shared, int index) {
  Channels channels(shared);
  const auto send_queries = [&](const Loader& loader) {
    Queries& queries = channels.queries.reserve();
    loader.find_queries(args.query, 0).start_copies<HEAD_DIM>(shared_address(&queries.for_keys));
    loader.find_queries(args.value_query, 0).start_copies<VALUE_DIM>(shared_address(queries.for_values));
    channels.queries.publish().arrive_after_copies();
  };
  load_items(args.scoring, channels.work, [&](const Loader& loader, const Work& work, auto has_sent) {
    NO_UNROLL for (int iteration = 0; iteration < work.iterations; ++iteration) {
      const auto values = loader.find_keys(args.value, iteration);
      if (index == 0) {
        loader.send<HEAD_DIM>(channels.keys, loader.find_keys(args.key, iteration));
        loader.send<HALF>(channels.values[0], values);
      }
      if (index == LOADERS - 1) {
        loader.send<HALF>(channels.values[1], values, HALF);
        if (iteration == 0) send_queries(loader);
      }
      has_sent(iteration);
    }
  });
}

template <int INDEX>
class Consumer {
 public:
  INLINE Consumer(const Arguments& args, Shared& shared) : args_(args), channels_(shared) {}

  INLINE void run() {
    while ((work_ = take_work(channels_.work)).iterations != Work::NONE_LEFT) {
      const ResultRows rows = {args_, work_};
      out_ = {};
      rows.store_output(out_, INDEX == 0 ? lead(rows) : follow(), INDEX * HALF);
    }
  }

 private:
  // Both return what the output must be multiplied by.

  INLINE RowValues lead(const ResultRows& rows) {
    OnlineSoftmax softmax = rows.begin_softmax();
    work_.iterate(0, [&]<bool MIXED>(int iteration) { step<MIXED>(softmax, iteration); });
    const RowValues normalisers = rows.store_statistics(softmax);
    channels_.handover.reserve().factors[thread()] = normalisers;
    publish();
    return normalisers;
  }

  INLINE RowValues follow() {
    NO_UNROLL for (int iteration = 0; iteration < work_.iterations; ++iteration) {
      const Handover& handover = channels_.handover.receive();
      const RowValues correction = handover.factors[thread()];
      PackedScores weights;
      UNROLL for (int part = 0; part < PARTS; ++part) weights.set_operand(part, handover.weights[part][thread()]);
      weights.pin();
      const bool is_corrected = __any_sync(WHOLE_WARP, (correction.of[0] != 1.f) | (correction.of[1] != 1.f));
      channels_.handover.release(leads_warp());
      if (is_corrected) out_.scale_rows(correction.of);
      accumulate(weights, iteration);
    }
    const RowValues normalisers = channels_.handover.receive().factors[thread()];
    __syncwarp();
    channels_.handover.release(leads_warp());
    return normalisers;
  }

  template <bool MIXED>
  INLINE void step(OnlineSoftmax& softmax, int iteration) {
    const Queries& queries = channels_.queries.receive();
    Scores scores;
    start_product(scores, queries.for_keys, 0, channels_.keys.receive());
    UNROLL for (int half = 0; half < 2; ++half)
        start_product<true>(scores, queries.for_values[half], 0, channels_.values[half].receive());
    finish<0>(scores);
    channels_.keys.release(leads_warpgroup());
    channels_.values[1].skip();
    if (iteration + 1 == work_.iterations) channels_.queries.release(leads_warpgroup());

    const auto& scoring = localised(args_.scoring, work_.sequence);
    const Position corner =
        apply_variant<MIXED>(scores, scoring, work_, 0, work_.first_row_of(iteration), channels_.staged);
    PackedScores weights;
    RowValues factors = {1.f, 1.f};
    add_weights<ScoreTile<MIXED>::SCALE_IS_PENDING>(weights, scores, softmax, corner, scoring,
                                                    [&](RowValues correction) {
                                                      factors = correction;
                                                      out_.scale_rows(correction.of);
                                                    });

    Handover& handover = channels_.handover.reserve();
    handover.factors[thread()] = factors;
    UNROLL for (int part = 0; part < PARTS; ++part) handover.weights[part][thread()] = weights.operand(part);
    publish();
    accumulate(weights, iteration);
  }

  INLINE void accumulate(const PackedScores& weights, int iteration) {
    const HalfValues& values = INDEX == 0 ? channels_.values[0].received() : channels_.values[1].receive();
    if (LOADS_UNSEEN_KEYS && iteration == 0 && work_.unseen_keys > 0) values.clear_rows(work_.unseen_keys);
    start_accumulation(out_, weights, values);
    finish<0>(out_);
    channels_.values[INDEX].release(leads_warpgroup());
  }

  INLINE void publish() {
    __syncwarp();
    channels_.handover.publish().arrive_if(leads_warp());
  }

  static INLINE int thread() { return threadIdx.x % WARPGROUP_THREADS; }

  const Arguments& args_;
  Channels channels_;
  Work work_;
  Fragment<HALF> out_;
};

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1)
    hopper_attention_latent_forward(const __grid_constant__ Arguments args) {
  run_roles<Shared>(
      [&](Shared& shared) { send_work(args.schedule, args.scoring, Channels(shared).work, [](const Work&) {}); },
      [&](Shared& shared, int loader) { load(args, shared, loader); }, [](Shared&, int) {},
      [&](Shared& shared, int consumer) {
        consumer == 0 ? Consumer<0>(args, shared).run() : Consumer<1>(args, shared).run();
      });
}
