// Attention forward. A block stays on its multiprocessor and works through tiles of queries, in three roles:
// a scheduler thread picks the work, a loader thread feeds shared memory through TMA, and each consumer warpgroup
// computes 64 rows.
#include "dropout.cuh"
#include "schedule.cuh"
#include "softmax.cuh"

constexpr int CONSUMERS = TILE_QUERIES / WARPGROUP_ROWS;
// Together within the multiprocessor's 512 registers per lane of a warpgroup.
constexpr int PRODUCER_REGISTERS = CONSUMERS == 2 ? 40 : 32, CONSUMER_REGISTERS = CONSUMERS == 2 ? 232 : 160;

using QueryTile = SharedTile<TILE_QUERIES, HEAD_DIM>;
using KeyTile = SharedTile<TILE_KEYS, HEAD_DIM>;
using Output = Fragment<HEAD_DIM>;

struct Arguments {
  TensorMap query, key, value;
  Matrix<Element> out;
  float *row_max, *log_sum;
  const float* sinks;
  Matrix<const int> tile_lists;
  u32* claimed;  // counts the work items taken after each block's first; if null, blocks take turns
  Scoring scoring;
};

struct Shared {
  QueryTile queries[QUERY_STAGES];
  KeyTile keys[KEY_STAGES], values[KEY_STAGES];
  Work work[1];
  ChannelBarriers<QUERY_STAGES> query_barriers;
  ChannelBarriers<KEY_STAGES> key_barriers, value_barriers;
  ChannelBarriers<1> work_barriers;
};
static_assert(sizeof(Shared) == SHARED_BYTES);

struct Channels {
  Channel<QueryTile, QUERY_STAGES> queries;
  Channel<KeyTile, KEY_STAGES> keys, values;
  Channel<Work, 1> work;

  INLINE explicit Channels(Shared& shared)
      : queries(shared.queries, shared.query_barriers),
        keys(shared.keys, shared.key_barriers),
        values(shared.values, shared.value_barriers),
        work(shared.work, shared.work_barriers) {}
};

INLINE void schedule(const Arguments& args, Channels channels) {
  u32 item = blockIdx.x;
  for (bool is_first = true, is_done = false; !is_done; is_first = false) {
    channels.work.send([&](Work& work, Barrier& written) {
      if (!is_first) item = gridDim.x + (args.claimed ? atomicAdd(args.claimed, 1) : item);
      work = work_at(item, args.scoring.sizes, args.tile_lists);
      is_done = work.visits == Work::NONE_LEFT;
      written.arrive_if(true);
    });
  }
}

INLINE void load(const Arguments& args, Channels channels) {
  const auto send = [](auto& channel, const TensorMap& tensor, Head head, int first_row) {
    channel.send([&](auto& tile, Barrier& loaded) { tile.load(tensor, head, first_row, loaded); });
  };
  while (true) {
    const Work work = channels.work.receive();
    channels.work.release(true);
    if (work.visits == Work::NONE_LEFT) return;
    if (work.visits == 0) continue;

    // In the order of use: a tile's keys are needed before the previous tile's values.
    const Head key_head = {work.head.outer, work.head.batch, work.head.head / args.scoring.sizes.group_size};
    int first_key = work.first_key(0);
    send(channels.keys, args.key, key_head, first_key);
    send(channels.queries, args.query, work.head, work.first_query);
    NO_UNROLL for (int visit = 1; visit < work.visits; ++visit) {
      const int next_key = work.first_key(visit);
      send(channels.keys, args.key, key_head, next_key);
      send(channels.values, args.value, key_head, first_key);
      first_key = next_key;
    }
    send(channels.values, args.value, key_head, first_key);
  }
}

// Consumers start their products in turn, so that one's softmax runs while another has the tensor cores.
struct Turns {
  int consumer;

  INLINE void wait() const { asm volatile("bar.sync %0, %1;" ::"r"(1 + consumer), "n"(2 * WARPGROUP_THREADS) : "memory"); }

  INLINE void pass() const {
    const int next = consumer + 1 == CONSUMERS ? 0 : consumer + 1;
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + next), "n"(2 * WARPGROUP_THREADS) : "memory");
  }
};

// A consumer's 64 rows of one work item.
class Rows {
 public:
  INLINE Rows(const Arguments& args, Channels& channels, const Work& work, int consumer)
      : args_(args),
        channels_(channels),
        work_(work),
        turns_{consumer},
        first_row_(consumer * WARPGROUP_ROWS),
        softmax_(args.sinks ? args.sinks[work.head.head] : -INF) {}

  INLINE void attend() {
    const QueryTile& queries = channels_.queries.receive();
    start_product(scores_, queries, first_row_, channels_.keys.receive());
    const int first_key = work_.first_key(0);
    finish<0>(scores_);
    channels_.keys.release(signals());
    work_.mixed > 0 ? to_weights<true>(first_key) : to_weights<false>(first_key);
    weights_.assign(scores_);

    int visit = 1;
    NO_UNROLL for (; visit < work_.mixed; ++visit) step<true>(queries, work_.first_key(visit));
    NO_UNROLL for (; visit < work_.visits; ++visit) step<false>(queries, work_.first_key(visit));

    channels_.queries.release(signals());
    start_accumulation(out_, weights_, channels_.values.receive());
    finish<0>(out_);
    channels_.values.release(signals());
  }

  INLINE void store() {
    const Sizes& sizes = args_.scoring.sizes;
    float sums[Output::ROWS], factors[Output::ROWS];
    UNROLL for (int r = 0; r < Output::ROWS; ++r) {
      sums[r] = softmax_.row_sum(r);
      factors[r] = sums[r] == 0.f ? 0.f : __fdividef(args_.scoring.dropout.keep_scale, sums[r]);
    }
    out_.scale_rows(factors);
    UNROLL for (int r = 0; r < Output::ROWS; ++r) {
      const int i = first_query() + Output::row_offset(r);
      out_.store_row(r, args_.out.row(work_.head, i), i < sizes.queries);
      if (i < sizes.queries && Output::thread_column() == 0) {
        const i64 row = sizes.flat_index(work_.head) * sizes.queries + i;
        args_.row_max[row] = softmax_.row_max(r);
        args_.log_sum[row] = __logf(sums[r]);
      }
    }
  }

 private:
  // Scores the next tile of keys, and takes their softmax while the last tile's weights meet its values.
  template <bool MIXED>
  INLINE void step(const QueryTile& queries, int first_key) {
    const KeyTile& keys = channels_.keys.receive();
    turns_.wait();
    start_product(scores_, queries, first_row_, keys);
    start_accumulation(out_, weights_, channels_.values.receive());
    turns_.pass();

    finish<1>(scores_);
    channels_.keys.release(signals());
    const bool rescales = to_weights<MIXED>(first_key);

    finish<0>(out_);
    channels_.values.release(signals());
    weights_.assign(scores_);
    if (rescales) out_.scale_rows(softmax_.correction);
  }

  template <bool MIXED>
  INLINE bool to_weights(int first_key) {
    const Head head = work_.head;
    const Position corner = {head.outer, head.batch, head.head, first_query(), first_key + Scores::thread_column()};
    apply_variant<MIXED>(scores_, corner, args_.scoring);
    const bool rescales = softmax_.exponentiate<SCALE_IS_PENDING<MIXED>>(scores_, args_.scoring.scale);
    if constexpr (HAS_DROPOUT) drop_weights(scores_, corner, args_.scoring);
    return rescales;
  }

  INLINE int first_query() const { return work_.first_query + first_row_ + Scores::thread_row(); }
  static INLINE bool signals() { return threadIdx.x % WARPGROUP_THREADS == 0; }

  const Arguments& args_;
  Channels& channels_;
  const Work& work_;
  const Turns turns_;
  const int first_row_;
  OnlineSoftmax softmax_;
  Scores scores_;
  PackedFragment<TILE_KEYS> weights_;
  Output out_ = {};
};

INLINE void consume(const Arguments& args, Channels channels, int consumer) {
  if (consumer == CONSUMERS - 1) Turns{consumer}.pass();
  while (true) {
    const Work work = channels.work.receive();
    __syncwarp();
    channels.work.release(threadIdx.x % 32 == 0);
    if (work.visits == Work::NONE_LEFT) return;
    Rows rows(args, channels, work, consumer);
    if (work.visits > 0) rows.attend();
    rows.store();
  }
}

extern "C" __global__ void __launch_bounds__((1 + CONSUMERS) * WARPGROUP_THREADS, 1)
    hopper_attention_forward(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  if (threadIdx.x == 0) {
    shared.query_barriers.init(CONSUMERS);
    shared.key_barriers.init(CONSUMERS);
    shared.value_barriers.init(CONSUMERS);
    shared.work_barriers.init(1 + CONSUMERS * WARPGROUP_THREADS / 32);  // the loader, and every consumer warp
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncthreads();

  // The shuffle tells the compiler that the whole warp agrees.
  const int warpgroup = __shfl_sync(WHOLE_WARP, threadIdx.x / WARPGROUP_THREADS, 0);
  if (warpgroup == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    if (threadIdx.x == 0) load(args, Channels(shared));
    if (threadIdx.x == 32) schedule(args, Channels(shared));
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
    consume(args, Channels(shared), warpgroup - 1);
  }
}
