// Attention forward. A block stays on its multiprocessor and works through tiles of queries.
#include "forward.cuh"

using LocalScoring = decltype(localised(Scoring(), Sequence()));

// Computes its 64 rows of each work item.
class Consumer {
 public:
  INLINE Consumer(const Arguments& args, Shared& shared, int consumer)
      : args_(args),
        channels_(shared),
        queries_(shared.queries[consumer], shared.query_barriers[consumer]),
        ping_pong_{consumer} {}

  INLINE void run() {
    ping_pong_.begin();
    for (begin_item(); work_.iterations != Work::NONE_LEFT; begin_item()) {
      if (work_.iterations == 0) {
        rows().store_output(out_, rows().store_statistics(softmax_));
        continue;
      }
      start_first_scores();
      finish<0>(scores_);
      while (true) {
        attend();
        if (channels_.work.receive().iterations <= 0) break;
        conclude<true>();
        begin_item();
      }
      conclude<false>();
    }
  }

 private:
  INLINE void begin_item() {
    work_ = take_work(channels_.work);
    softmax_ = rows().begin_softmax();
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
    work_.is_mixed(0) ? weigh_first<true>(first_key) : weigh_first<false>(first_key);
    // Each warp clears them all, so that none waits for another.
    if (LOADS_UNSEEN_KEYS && work_.unseen_keys > 0) channels_.values.receive().clear_rows(work_.unseen_keys);
    work_.iterate(1, [&]<bool MIXED>(int iteration) { step<MIXED>(work_.first_row_of(iteration)); });
    if constexpr (!HOLDS_QUERIES) queries_.release(leads_warpgroup());
  }

  // Scores the next tile of keys while the last tile's weights meet its values, and then replaces those weights.
  template <bool MIXED>
  INLINE void step(int first_key) {
    const KeyTile& keys = channels_.keys.receive();
    ping_pong_.wait();
    start_scores(keys);
    start_accumulation(out_, weights_, channels_.values.receive());
    ping_pong_.pass();

    finish<1>(scores_);
    channels_.keys.release(leads_warpgroup());
    const Position corner = apply_variant<MIXED>(first_key);

    finish<0>(out_);
    channels_.values.release(leads_warpgroup());
    add_weights<ScoreTile<MIXED>::SCALE_IS_PENDING, MIXED>(
        weights_, scores_, softmax_, corner, scoring(), [&](RowValues correction) { out_.scale_rows(correction.of); });
  }

  // The last product and the results. With SCORES_NEXT_ITEM, the tensor cores go on to that item meanwhile.
  template <bool SCORES_NEXT_ITEM>
  INLINE void conclude() {
    const ValueTile& values = channels_.values.receive();
    if constexpr (SCORES_NEXT_ITEM) ping_pong_.wait();
    start_accumulation(out_, weights_, values);
    if constexpr (SCORES_NEXT_ITEM) {
      start_first_scores();
      ping_pong_.pass();
    }
    const RowValues normalisers = rows().store_statistics(softmax_);
    finish<SCORES_NEXT_ITEM>(out_);
    channels_.values.release(leads_warpgroup());
    rows().store_output(out_, normalisers);
    if constexpr (SCORES_NEXT_ITEM) finish<0>(scores_);
  }

  template <bool MIXED>
  INLINE void weigh_first(int first_key) {
    const Position corner = apply_variant<MIXED>(first_key);
    constexpr bool SCALE_IS_PENDING = ScoreTile<MIXED>::SCALE_IS_PENDING;
    softmax_.raise_maxima<SCALE_IS_PENDING>(scores_, scoring().scale);
    softmax_.add(take_weights<SCALE_IS_PENDING>(weights_, scores_, softmax_, corner, scoring()));
  }

  template <bool MIXED>
  INLINE Position apply_variant(int first_key) {
    return ::apply_variant<MIXED>(scores_, scoring(), work_, first_row(), first_key, channels_.staged);
  }

  INLINE LocalScoring scoring() const { return localised(args_.scoring, work_.sequence); }
  INLINE int first_row() const { return ping_pong_.consumer * WARPGROUP_ROWS; }
  INLINE ResultRows rows() const { return {args_, work_, first_row()}; }

  const Arguments& args_;
  Channels channels_;
  QueryChannel queries_;
  const PingPong ping_pong_;
  Work work_;
  OnlineSoftmax softmax_;
  PackedFragment<HEAD_COLUMNS> held_queries_;
  Scores scores_;
  PackedScores weights_;
  Output out_;
};

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1)
    hopper_attention_forward(const __grid_constant__ Arguments args) {
  run_roles<Shared>(
      [&](Shared& shared) { schedule(args, shared); }, [&](Shared& shared, int loader) { load(args, shared, loader); },
      [&](Shared& shared, int) { stage_loads(args.staged, Channels(shared).work, Channels(shared).staged); },
      [&](Shared& shared, int consumer) { Consumer(args, shared, consumer).run(); });
}
