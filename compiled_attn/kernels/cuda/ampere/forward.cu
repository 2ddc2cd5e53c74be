// Attention forward. A block holds one tile of queries, and streams the keys and values past it.
//
// With two STAGES, the next keys and values arrive during a step. With one, values arrive while the keys are scored,
// and the next keys while the values are weighed.
#include "block.cuh"
#include "results.cuh"

using QueryTile = StationaryTile<TILE_QUERIES, HEAD_DIM>;

struct Shared {
  QueryTile::Storage queries;
  SharedTile<TILE_KEYS, HEAD_DIM> keys[STAGES];
  SharedTile<TILE_KEYS, VALUE_DIM> values[STAGES];
};

class Warp {
 public:
  INLINE Warp(const Arguments& args, Shared& shared, const Work& work)
      : args_(args), shared_(shared), work_(work), queries_(shared.queries) {
    const float sink = args.sinks ? args.sinks[work.head.head] : -INF;  // one for all rows, which saves registers
    UNROLL for (OnlineSoftmax& softmax : softmax_) softmax = OnlineSoftmax({sink, sink});
  }

  INLINE void run() {
    if (work_.iterations > 0) begin();
    work_.iterate(0, [&]<bool MIXED>(int iteration) { step<MIXED>(iteration); });
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
      const ResultRows rows = {args_, work_, strip * STRIP_ROWS};
      rows.store_output(out_[strip], rows.store_statistics(softmax_[strip]));
    }
  }

 private:
  INLINE void begin() {
    start_loading(shared_.keys, args_.key, 0);
    if constexpr (STAGES == 2) start_loading(shared_.values, args_.value, 0);
    queries_.start_loading(query_rows(args_.query, args_.scoring, work_, work_.first_row));
  }

  template <bool MIXED>
  INLINE void step(int iteration) {
    const int stage = u32(iteration) % STAGES, next = iteration + 1;
    finish_copies();
    if constexpr (STAGES == 1) {
      start_loading(shared_.values, args_.value, iteration);
    } else if (next < work_.iterations) {
      start_loading(shared_.keys, args_.key, next);
      start_loading(shared_.values, args_.value, next);
    }
    Scores scores[STRIPS] = {};
    add_product<HEAD_COLUMNS>(scores, queries_.left(), shared_.keys[stage].transposed_right(0));
    if constexpr (STAGES == 1) {
      finish_copies();
      if (next < work_.iterations) start_loading(shared_.keys, args_.key, next);
    }
    PackedScores weights[STRIPS];
    const int first_key = work_.first_row_of(iteration);
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) weigh<MIXED>(strip, first_key, scores[strip], weights[strip]);
    add_product<TILE_KEYS>(out_, held(weights), shared_.values[stage].right(0, 0));
  }

  // From products to weights.
  template <bool MIXED>
  INLINE void weigh(int strip, int first_key, Scores& scores, PackedScores& weights) {
    constexpr bool SCALE_IS_PENDING = ScoreTile<MIXED>::SCALE_IS_PENDING;
    const auto& scoring = localised(args_.scoring, work_.sequence);
    ScoreTile<MIXED> tile(scoring, work_, strip * STRIP_ROWS, first_key, scoring);
    tile.apply_to(scores);
    add_weights<SCALE_IS_PENDING>(weights, scores, softmax_[strip], tile.corner, scoring,
                                  [&](RowValues correction) { out_[strip].scale_rows(correction.of); });
  }

  template <typename Tile>
  INLINE void start_loading(Tile (&stages)[STAGES], const Matrix<const Element>& matrix, int iteration) {
    stages[u32(iteration) % STAGES].start_loading(
        key_rows(matrix, args_.scoring, work_, work_.first_row_of(iteration)));
  }

  const Arguments& args_;
  Shared& shared_;
  const Work work_;
  QueryTile queries_;
  OnlineSoftmax softmax_[STRIPS];
  Output out_[STRIPS] = {};
};

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1)
    ampere_attention_forward(const __grid_constant__ Arguments args) {
  run_item<Shared>(args.schedule, args.scoring, [&](Shared& shared, Head head, int tile) {
    Warp(args, shared, work_for(head, tile, args.scoring, args.schedule.tile_lists)).run();
  });
}
