// The backward's pass for the gradients of queries and keys, where heads are too wide for those of the values as well.
//
// Shared memory has room for only one tile of each kind. So a step frees each as early as it can, and the queries'
// gradient leaves straight from the registers, one piece during each of two other products.
#include "bias_sums.cuh"
#include "sides.cuh"
#include "staging.cuh"

using KeySide = SideTiles<TILE_KEYS, true, true>;
using QuerySide = SideTiles<TILE_QUERIES, false, false>;
using OutputGradients = SharedTile<TILE_QUERIES, VALUE_COLUMNS>;
using ScoreGradients = SharedTile<TILE_KEYS, TILE_QUERIES>;

static_assert(KV_STATIONARY && TILE_QUERIES == WARPGROUP_ROWS && PIECES_ACROSS <= 2 * CONSUMERS);

struct Shared {
  KeySide keys[STATIONARY_STAGES];
  QuerySide queries[STREAMED_STAGES];
  OutputGradients grad_out[STREAMED_STAGES];
  ScoreGradients gradients[1];
  StagedSlots staged;
  Work work[1];
  ChannelBarriers<STATIONARY_STAGES> key_barriers;
  ChannelBarriers<STREAMED_STAGES> query_barriers, grad_out_barriers;
  ChannelBarriers<STAGED_STAGES> staged_barriers;
  ChannelBarriers<1> gradient_barriers, work_barriers;

  INLINE void init_barriers() {
    key_barriers.init(CONSUMER_WARPS);
    query_barriers.init(CONSUMER_WARPS);
    grad_out_barriers.init(CONSUMER_WARPS);
    staged_barriers.init(CONSUMER_WARPS);
    gradient_barriers.init(CONSUMER_WARPS, CONSUMER_WARPS);
    work_barriers.init(WORK_READERS);
  }
};

struct Channels {
  Channel<KeySide, STATIONARY_STAGES> keys;
  Channel<QuerySide, STREAMED_STAGES> queries;
  Channel<OutputGradients, STREAMED_STAGES> grad_out;
  Channel<ScoreGradients, 1> written, read;  // the two ends of one channel
  StagedChannel staged;
  WorkChannel work;

  INLINE explicit Channels(Shared& shared)
      : keys(shared.keys, shared.key_barriers),
        queries(shared.queries, shared.query_barriers),
        grad_out(shared.grad_out, shared.grad_out_barriers),
        written(shared.gradients, shared.gradient_barriers),
        read(shared.gradients, shared.gradient_barriers),
        staged(shared.staged.data(), shared.staged_barriers),
        work(shared.work, shared.work_barriers) {}
};

INLINE void schedule(const Arguments& args, Shared& shared) {
  const auto prefetch = [&](const Work& work) { KeySide::prefetch(args.stationary, args.scoring, work); };
  send_work(args.schedule, args.scoring, Channels(shared).work, prefetch);
}

INLINE void load(const Arguments& args, Shared& shared) {
  Channels channels(shared);
  const auto send_queries = [&](const Work& work, int iteration) {
    const int first_query = work.first_row_of(iteration);
    OutputGradients& grad_out = channels.grad_out.reserve();
    const Corner corner = QuerySide::corner(args.scoring, work, first_query);
    grad_out.load(args.streamed.paired, corner, channels.grad_out.publish().arrive_expecting(sizeof(grad_out)));
    QuerySide::Scored::prefetch(args.streamed.scored, corner);
    QuerySide& queries = channels.queries.reserve();
    queries.load(args.streamed, args, work, first_query, channels.queries.publish());
  };
  while (true) {
    const Work work = channels.work.receive();
    if (work.iteration_to_claim_at() == 0) channels.work.release(true);
    if (work.iterations == Work::NONE_LEFT) return;
    if (work.iterations > 0) send_queries(work, 0);
    if (work.head.head % args.schedule.heads_per_block == 0) {
      KeySide& keys = channels.keys.reserve();
      keys.load(args.stationary, args, work, work.first_row, channels.keys.publish());
    }
    NO_UNROLL for (int iteration = 1; iteration < work.iterations; ++iteration) {
      send_queries(work, iteration);
      if (iteration == work.iteration_to_claim_at()) channels.work.release(true);
    }
  }
}

// Computes the gradient of its 64 keys, and up to two pieces of each tile of the queries'.
class Consumer {
 public:
  INLINE Consumer(const Arguments& args, Shared& shared, int consumer)
      : args_(args), channels_(shared), consumer_(consumer) {}

  INLINE void run() {
    while ((work_ = take_work(channels_.work)).iterations != Work::NONE_LEFT) {
      const int query_head = work_.head.head % args_.schedule.heads_per_block;
      if (query_head == 0) grad_keys_ = {};
      stream_tiles(channels_.keys.receive());
      if (query_head + 1 < args_.schedule.heads_per_block) continue;
      __syncwarp();
      channels_.keys.release(leads_warp());
      store_gradient(grad_keys_, args_.scoring.scale, args_.grad_scored, HEAD_DIM, args_, work_, first_row());
    }
  }

 private:
  INLINE void stream_tiles(const KeySide& keys) {
    int iteration = 0;
    NO_UNROLL for (; iteration < work_.mixed; ++iteration) step<true>(keys, iteration);
    NO_UNROLL for (; iteration < work_.iterations; ++iteration) step<false>(keys, iteration);
    if (iteration == 0) return;
    if (late_piece() < PIECES_ACROSS) {
      SumPiece::Registers piece;
      start_piece(piece, keys, late_piece());
      finish<0>(piece);
      add_piece(piece, late_piece(), iteration - 1);
    }
    channels_.read.release(leads_warp());
  }

  template <bool MIXED>
  INLINE void step(const KeySide& keys, int iteration) {
    Scores scores, grads;
    const OutputGradients& grad_out = channels_.grad_out.receive();
    if (iteration > 0 && late_piece() < PIECES_ACROSS) {
      SumPiece::Registers piece;
      start_piece(piece, keys, late_piece());
      start_product(grads, keys.paired(), first_row(), grad_out);
      finish<1>(piece);
      add_piece(piece, late_piece(), iteration - 1);
      score(keys, scores, grads);
    } else {
      start_product(grads, keys.paired(), first_row(), grad_out);
      score(keys, scores, grads);
    }
    if (iteration > 0) channels_.read.release(leads_warp());

    PackedScores grad_scores;
    differentiate<MIXED>(scores, grads, work_.first_row_of(iteration));
    grad_scores.assign(grads);
    channels_.written.reserve().store(first_row(), grad_scores);
    share_with_async_units();
    channels_.written.publish().arrive_if(leads_warp());

    channels_.read.receive();
    SumPiece::Registers piece;
    start_piece(piece, keys, min(consumer_, PIECES_ACROSS - 1));
    start_accumulation(grad_keys_, grad_scores, channels_.queries.received().scored());
    finish<1>(piece);
    if (consumer_ < PIECES_ACROSS) add_piece(piece, consumer_, iteration);
    finish<0>(grad_keys_);
    channels_.queries.release(leads_warp());
  }

  // Finishes both products, of which that for `grads` has been started.
  INLINE void score(const KeySide& keys, Scores& scores, Scores& grads) {
    start_product(scores, keys.scored(), first_row(), channels_.queries.receive().scored());
    finish<1>(grads);
    channels_.grad_out.release(leads_warp());
    finish<0>(scores);
  }

  template <bool MIXED>
  INLINE void differentiate(Scores& scores, Scores& grads, int first_query) {
    const RowStatistics& statistics = channels_.queries.received().statistics();
    const auto& scoring = localised(args_.scoring, work_.sequence);
    ScoreTile<MIXED> tile(scoring, work_, first_row(), first_query, channels_.staged);
    const BackwardTile<ScoreTile<MIXED>> backward = {tile, statistics, first_row()};
    if (ScoreTile<MIXED>::SCALE_IS_PENDING && statistics.has_large_maximum()) [[unlikely]]
      backward.subtract_large_maxima(scores);
    backward.prepare(scores);
    backward.differentiate(scores, grads);
    tile.loads.release(grads);
    if constexpr (SUMS_BIAS) add_to_bias_sums(args_.bias_sums, work_.head, tile.corner, grads);
  }

  INLINE void start_piece(SumPiece::Registers& piece, const KeySide& keys, int index) {
    start_transposed_product(piece, channels_.read.received(), 0, keys.scored(), piece_column(index));
  }

  INLINE void add_piece(const SumPiece::Registers& piece, int index, int iteration) {
    sums_from(args_, work_, work_.first_row_of(iteration))[index].add(piece);
  }

  INLINE int late_piece() const { return CONSUMERS + consumer_; }  // which waits for the next step
  INLINE int first_row() const { return consumer_ * WARPGROUP_ROWS; }

  const Arguments& args_;
  Channels channels_;
  const int consumer_;
  Work work_;
  Fragment<HEAD_COLUMNS> grad_keys_;
};

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1)
    hopper_attention_wide_backward(const __grid_constant__ Arguments args) {
  run_roles<Shared>(
      [&](Shared& shared) { schedule(args, shared); }, [&](Shared& shared, int) { load(args, shared); },
      [&](Shared& shared, int) { stage_loads(args.staged, Channels(shared).work, Channels(shared).staged); },
      [&](Shared& shared, int consumer) { Consumer(args, shared, consumer).run(); });
}
