// Attention backward. A block stays on its multiprocessor and works through tiles of keys. Scores are transposed, keys
// by queries, so that the gradients of keys and values stay in registers. The queries' is added up in global memory.
#include "gradients.cuh"
#include "query_sums.cuh"
#include "schedule.cuh"

constexpr int QUERY_STAGES = 2, GRADIENT_STAGES = 2;
// Each consumer computes one piece of a visit's query gradient. If there are too few, they split the keys instead.
constexpr int KEYS_PER_PIECE = TILE_KEYS * PIECES_PER_TILE / CONSUMERS;

struct Arguments {
  TensorMap query, key, value, grad_out;
  Matrix<const float> rows;  // per head, the vectors of `RowStatistics`, padded to whole tiles
  Matrix<Element> grad_key, grad_value;
  SumPiece* query_sums;
  Schedule schedule;
  Scoring scoring;
};

struct KeySide {
  SharedTile<TILE_KEYS, HEAD_DIM> keys, values;
};

struct QuerySide {
  SharedTile<TILE_QUERIES, HEAD_DIM> queries, grad_out;
  RowStatistics statistics;
};

using ScoreGradients = SharedTile<TILE_KEYS, TILE_QUERIES>;
using GradientChannel = Channel<ScoreGradients, GRADIENT_STAGES>;

struct Shared {
  KeySide key_side[1];
  QuerySide query_side[QUERY_STAGES];
  ScoreGradients gradients[GRADIENT_STAGES];
  SumPiece pieces[CONSUMERS];
  Work work[1];
  ChannelBarriers<1> key_barriers, work_barriers;
  ChannelBarriers<QUERY_STAGES> query_barriers;
  ChannelBarriers<GRADIENT_STAGES> gradient_barriers;

  INLINE void init_barriers() {
    key_barriers.init(CONSUMER_WARPS);
    query_barriers.init(CONSUMER_WARPS);
    gradient_barriers.init(CONSUMER_WARPS, CONSUMER_WARPS);
    work_barriers.init(1 + CONSUMER_WARPS);
  }
};

struct Channels {
  Channel<KeySide, 1> key_side;
  Channel<QuerySide, QUERY_STAGES> query_side;
  WorkChannel work;

  INLINE explicit Channels(Shared& shared)
      : key_side(shared.key_side, shared.key_barriers),
        query_side(shared.query_side, shared.query_barriers),
        work(shared.work, shared.work_barriers) {}
};

INLINE void schedule(const Arguments& args, Shared& shared) {
  send_work(args.schedule, args.scoring.sizes, Channels(shared).work, [&](const Work& work) {
    using Tile = decltype(KeySide::keys);
    Tile::prefetch(args.key, args.scoring.sizes.key_head(work.head), work.first_row);
    Tile::prefetch(args.value, args.scoring.sizes.key_head(work.head), work.first_row);
  });
}

INLINE void load(const Arguments& args, Shared& shared) {
  Channels channels(shared);
  const auto send_keys = [&](Head head, int first_key) {
    KeySide& slot = channels.key_side.reserve();
    Barrier& loaded = channels.key_side.publish().arrive_expecting(sizeof(slot));
    slot.keys.load(args.key, head, first_key, loaded);
    slot.values.load(args.value, head, first_key, loaded);
  };
  const auto send_queries = [&](Head head, int first_query) {
    QuerySide& slot = channels.query_side.reserve();
    Barrier& loaded = channels.query_side.publish().arrive_expecting(sizeof(slot));
    slot.queries.load(args.query, head, first_query, loaded);
    slot.grad_out.load(args.grad_out, head, first_query, loaded);
    slot.statistics.load(args.rows, head, first_query, loaded);
  };
  while (true) {
    const Work work = channels.work.receive();
    if (work.visit_to_claim_at() == 0) channels.work.release(true);
    if (work.visits == Work::NONE_LEFT) return;
    // Queries go first, because their slot is free sooner.
    if (work.visits > 0) send_queries(work.head, work.first_row_of(0));
    if (work.head.head % args.scoring.sizes.group_size == 0) {
      send_keys(args.scoring.sizes.key_head(work.head), work.first_row);
    }
    NO_UNROLL for (int visit = 1; visit < work.visits; ++visit) {
      send_queries(work.head, work.first_row_of(visit));
      if (visit == work.visit_to_claim_at()) channels.work.release(true);
    }
  }
}

// Computes its 64 keys of each work item.
class Consumer {
 public:
  INLINE Consumer(const Arguments& args, Shared& shared, int consumer)
      : args_(args),
        channels_(shared),
        own_gradients_(shared.gradients, shared.gradient_barriers),
        all_gradients_(shared.gradients, shared.gradient_barriers),
        staging_(shared.pieces[consumer]),
        consumer_(consumer) {}

  INLINE void run() {
    while ((work_ = take_work(channels_.work)).visits != Work::NONE_LEFT) {
      const KeySide& key_side = channels_.key_side.receive();
      grad_keys_ = grad_values_ = {};
      for (int member = 1;; ++member) {
        visit_queries(key_side);
        if (member == args_.scoring.sizes.group_size) break;
        work_ = take_work(channels_.work);
      }
      __syncwarp();
      channels_.key_side.release(leads_warp());
      store();
    }
    SumPiece::wait_until_read();
  }

 private:
  INLINE void visit_queries(const KeySide& key_side) {
    int visit = 0;
    NO_UNROLL for (; visit < work_.mixed; ++visit) step<true>(key_side, visit);
    NO_UNROLL for (; visit < work_.visits; ++visit) step<false>(key_side, visit);
    if (work_.visits > 0) {
      SumPiece::Registers piece;
      start_piece(piece, key_side);
      finish<0>(piece);
      add_piece(piece);
    }
  }

  // The query gradient needs every consumer's score gradients. It lags by one visit, so that none waits for another.
  template <bool MIXED>
  INLINE void step(const KeySide& key_side, int visit) {
    const int first_query = work_.first_row_of(visit);
    const QuerySide& query_side = channels_.query_side.receive();
    PackedFragment<TILE_QUERIES> weights, grad_scores;
    score<MIXED>(key_side, query_side, first_query, weights, grad_scores);

    start_accumulation(grad_values_, weights, query_side.grad_out);
    own_gradients_.reserve().store(first_row(), grad_scores);
    share_with_async_units();
    own_gradients_.publish().arrive_if(leads_warp());
    if (visit > 0) {
      SumPiece::Registers piece;
      start_piece(piece, key_side);
      start_accumulation(grad_keys_, grad_scores, query_side.queries);
      finish<1>(piece);
      add_piece(piece);
      finish<0>(grad_keys_);
    } else {
      start_accumulation(grad_keys_, grad_scores, query_side.queries);
      finish<0>(grad_keys_);
    }
    lagging_query_ = first_query;
    grad_values_.pin();
    channels_.query_side.release(leads_warp());
  }

  template <bool MIXED>
  INLINE void score(const KeySide& key_side, const QuerySide& query_side, int first_query,
                    PackedFragment<TILE_QUERIES>& weights, PackedFragment<TILE_QUERIES>& grad_scores) {
    Scores scores, grads;
    start_product(scores, key_side.keys, first_row(), query_side.queries);
    start_product(grads, key_side.values, first_row(), query_side.grad_out);

    const Head head = work_.head;
    const Position corner = {head.outer, head.batch, head.head, first_query + Scores::thread_column(), first_key()};
    const BackwardTile<MIXED> tile = {corner, query_side.statistics, args_.scoring};
    finish<1>(scores);
    tile.prepare(scores);
    if constexpr (TILE_QUERIES > WARPGROUP_ROWS) {
      // Any branch keeps ptxas from moving the next wait ahead of the exponentials. That pays only in wide tiles.
      scores.pin();
      own_gradients_.reserve();
    }
    finish<0>(grads);
    tile.differentiate(scores, grads);
    weights.assign(scores);
    grad_scores.assign(grads);
  }

  INLINE void start_piece(SumPiece::Registers& piece, const KeySide& key_side) {
    const int index = consumer_ % PIECES_PER_TILE, first_key = consumer_ / PIECES_PER_TILE * KEYS_PER_PIECE;
    start_transposed_product<KEYS_PER_PIECE>(piece, first_key, all_gradients_.receive(), piece_row(index),
                                             key_side.keys, piece_column(index));
  }

  INLINE void add_piece(const SumPiece::Registers& piece) {
    all_gradients_.release(leads_warp());
    const Sizes& sizes = args_.scoring.sizes;
    const i64 first_tile = sizes.flat_index(work_.head) * ceil_div(sizes.queries, TILE_QUERIES);
    const i64 tile = first_tile + lagging_query_ / TILE_QUERIES;
    staging_.add_to(args_.query_sums[tile * PIECES_PER_TILE + consumer_ % PIECES_PER_TILE], piece);
  }

  INLINE void store() {
    const Scoring& scoring = args_.scoring;
    const Head key_head = scoring.sizes.key_head(work_.head);
    UNROLL for (int r = 0; r < Scores::ROWS; ++r) {
      const int j = first_key() + Scores::row_offset(r);
      grad_keys_.store_row(r, scoring.scale, args_.grad_key.row(key_head, j), j < scoring.sizes.keys);
      grad_values_.store_row(r, scoring.dropout.keep_scale, args_.grad_value.row(key_head, j), j < scoring.sizes.keys);
    }
  }

  INLINE int first_row() const { return consumer_ * WARPGROUP_ROWS; }
  INLINE int first_key() const { return work_.first_row + first_row() + Scores::thread_row(); }

  const Arguments& args_;
  Channels channels_;
  GradientChannel own_gradients_, all_gradients_;  // the two ends of one channel
  SumPiece& staging_;
  const int consumer_;
  Work work_;
  int lagging_query_;
  Fragment<HEAD_DIM> grad_keys_, grad_values_;
};

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1)
    hopper_attention_backward(const __grid_constant__ Arguments args) {
  run_roles<Shared>([&](Shared& shared) { schedule(args, shared); }, [&](Shared& shared) { load(args, shared); },
                    [&](Shared& shared, int consumer) { Consumer(args, shared, consumer).run(); });
}
