// One pass of the attention backward. A block holds one tile stationary, and keeps its gradients in registers.
//
// With KV_STATIONARY, scores are transposed, and the pass gives the gradients of keys and values. With SUMS_QUERIES
// it also adds up the queries' in global memory. Without KV_STATIONARY it gives the queries' alone.
//
// With SHARES_ROWS, two warps have the same rows. Each scores half of a tile's queries, and adds up half of the
// gradients' columns, so the weights and their gradients cross shared memory.
#include "block.cuh"
#include "gradients.cuh"
#include "query_sums.cuh"

constexpr int SHARES = 1 + SHARES_ROWS;
constexpr int OWN_HEAD_COLUMNS = round_up(HEAD_COLUMNS / SHARES, 16),
              OWN_VALUE_COLUMNS = round_up(VALUE_COLUMNS / SHARES, 16);
constexpr bool STORES_GRADIENTS = SUMS_QUERIES || SHARES_ROWS;
static_assert(STREAMED_ROWS % (SHARES * SCORE_COLUMNS) == 0 && (KV_STATIONARY || !SHARES_ROWS));

// A side is the keys and values, or the queries and the output's gradient. Two sides' `scored` tiles give the scores,
// and their `paired` tiles the weights' gradients.
template <bool IS_KEYS, typename Scored, typename Paired>
INLINE void start_loading_side(Scored& scored, Paired& paired, const Arguments& args, const Work& work, int first) {
  if constexpr (IS_KEYS) {
    scored.start_loading(key_rows(args.key, args.scoring, work, first));
    paired.start_loading(key_rows(args.value, args.scoring, work, first));
  } else {
    scored.start_loading(query_rows(args.query, args.scoring, work, first));
    paired.start_loading(query_rows(args.grad_out, args.scoring, work, first));
  }
}

struct StreamedSide {
  SharedTile<STREAMED_ROWS, HEAD_DIM> scored;
  SharedTile<STREAMED_ROWS, VALUE_DIM> paired;
};

struct TileStatistics {
  RowStatistics slices[TILE_QUERIES / RowStatistics::QUERIES];

  INLINE void start_loading(const Arguments& args, const Work& work, int first) {
    static_assert(RowStatistics::VECTORS == 4 && TILE_QUERIES <= BLOCK_THREADS);  // so each thread copies four floats
    const u32 vector = threadIdx.x / (TILE_QUERIES / 4), query = threadIdx.x % (TILE_QUERIES / 4) * 4;
    if (threadIdx.x >= TILE_QUERIES) return;
    const float2* const pairs = slices[query / RowStatistics::QUERIES].pairs[vector];
    start_copy(shared_address(pairs + query % RowStatistics::QUERIES / 2),
               row_address(args.rows, work.head, vector) + work.sequence.padded_row(first) + query);
  }
};

using PairedTile = StationaryTile<STATIONARY_ROWS, VALUE_DIM>;
using ScoreStore = SharedTile<STATIONARY_ROWS, STREAMED_ROWS>;
constexpr int GRADIENT_STORES = STORES_GRADIENTS ? STAGES : 0, WEIGHT_STORES = SHARES_ROWS ? 1 : 0;

struct Shared {
  SharedTile<STATIONARY_ROWS, HEAD_DIM> scored;
  StreamedSide streamed[STAGES];
  TileStatistics statistics[KV_STATIONARY ? STAGES : 1];
  // An empty array takes a byte, so both stand beside the work item, in its padding.
  PairedTile::Storage paired;
  Work work;  // which would take a dozen of each thread's registers
  Array<ScoreStore, GRADIENT_STORES + WEIGHT_STORES> stores;

  INLINE ScoreStore& grad_scores(int stage) { return stores.data()[stage]; }
  INLINE ScoreStore& weights() { return stores.data()[GRADIENT_STORES]; }
};

class Warp {
 public:
  INLINE Warp(const Arguments& args, Shared& shared)
      : args_(args), shared_(shared), work_(shared.work), paired_(shared.paired) {}

  INLINE void run(Head head, int tile) {
    begin_head(head, tile);
    start_loading_side<KV_STATIONARY>(shared_.scored, paired_, args_, work_, work_.first_row);
    if constexpr (!KV_STATIONARY) shared_.statistics[0].start_loading(args_, work_, work_.first_row);
    while (true) {
      UNROLL for (int iteration = 0; iteration < STAGES; ++iteration) start_streaming(iteration);
      finish_copies();
      int iteration = 0;
      NO_UNROLL for (; iteration < work_.mixed; ++iteration) step<true>(iteration);
      NO_UNROLL for (; iteration < work_.iterations; ++iteration) step<false>(iteration);
      const Head next = {work_.head.outer, work_.head.batch, work_.head.head + 1};
      if (!KV_STATIONARY || next.head % args_.schedule.heads_per_block == 0) break;
      begin_head(next, work_.first_row / STATIONARY_ROWS);
    }
    store();
  }

 private:
  INLINE void begin_head(Head head, int tile) {
    __syncthreads();
    if (threadIdx.x == 0) shared_.work = work_for(head, tile, args_.scoring, args_.schedule.tile_lists);
    __syncthreads();
  }

  // With two STAGES and rows of their own, warps meet only once in a step.
  template <bool MIXED>
  INLINE void step(int iteration) {
    const int stage = u32(iteration) % STAGES;
    NO_UNROLL for (int slice = 0; slice < STREAMED_ROWS; slice += SHARES * SCORE_COLUMNS) {
      const int column = slice + share() * SCORE_COLUMNS;
      PackedScores weights[STRIPS], grad_scores[STRIPS];
      score<MIXED>(stage, work_.first_row_of(iteration), column, weights, grad_scores);
      if constexpr (STORES_GRADIENTS) store_scores(shared_.grad_scores(stage), column, grad_scores);
      if constexpr (SHARES_ROWS) {
        store_scores(shared_.weights(), column, weights);
      } else {
        accumulate<SCORE_COLUMNS>(stage, column, held(weights), held(grad_scores));
      }
    }
    finish_copies();
    if constexpr (SHARES_ROWS) {
      accumulate<STREAMED_ROWS>(stage, 0, shared_.weights().left(warp_row()),
                                shared_.grad_scores(stage).left(warp_row()));
      __syncthreads();
    }
    start_streaming(iteration + STAGES);
    if constexpr (SUMS_QUERIES) add_to_queries(stage, work_.first_row_of(iteration));
    if constexpr (STAGES == 1) finish_copies();
  }

  // For the slice of a streamed tile that starts at `column`.
  template <bool MIXED>
  INLINE void score(int stage, int first_streamed, int column, PackedScores (&weights)[STRIPS],
                    PackedScores (&grad_scores)[STRIPS]) {
    const auto& streamed = shared_.streamed[stage];
    Scores scores[STRIPS] = {}, grads[STRIPS] = {};
    add_product<HEAD_COLUMNS>(scores, shared_.scored.left(warp_row()), streamed.scored.transposed_right(column));
    add_product<VALUE_COLUMNS>(grads, paired_.left(), streamed.paired.transposed_right(column));

    const auto& scoring = localised(args_.scoring, work_.sequence);
    const RowStatistics& statistics =
        KV_STATIONARY ? shared_.statistics[stage].slices[column / SCORE_COLUMNS] : shared_.statistics[0].slices[0];
    const bool has_large_maximum = ScoreTile<MIXED>::SCALE_IS_PENDING && statistics.has_large_maximum();
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
      const ScoreTile<MIXED> tile(scoring, work_, strip * STRIP_ROWS, first_streamed + column, scoring);
      const BackwardTile<ScoreTile<MIXED>> backward = {tile, statistics, strip * STRIP_ROWS};
      if (has_large_maximum) [[unlikely]]
        backward.subtract_large_maxima(scores[strip]);
      backward.prepare(scores[strip]);
      backward.differentiate(scores[strip], grads[strip]);
      weights[strip].assign(scores[strip]);
      grad_scores[strip].assign(grads[strip]);
    }
  }

  // Over DEPTH rows of a streamed tile, from `row` on.
  template <int DEPTH, typename Left>
  INLINE void accumulate(int stage, int row, Left weights, Left grad_scores) {
    const auto& streamed = shared_.streamed[stage];
    if constexpr (KV_STATIONARY)
      add_product<DEPTH>(grad_values_, weights, streamed.paired.right(row, share() * OWN_VALUE_COLUMNS));
    add_product<DEPTH>(grad_scored_, grad_scores, streamed.scored.right(row, share() * OWN_HEAD_COLUMNS));
  }

  // Warps share out the tile's gradient in parts that are one piece wide, and as high as leaves none of them idle.
  INLINE void add_to_queries(int stage, int first_query) {
    constexpr int PART_ROWS = TILE_QUERIES % 32 == 0 && TILE_QUERIES / 32 * PIECES_ACROSS >= WARPS ? 32 : 16;
    constexpr int PARTS = TILE_QUERIES / PART_ROWS * PIECES_ACROSS;
    const i64 head_start =
        stored_index(args_.scoring.addressing, args_.scoring.sizes, work_.head) * args_.rows.row_stride;
    SumPiece* const sums = args_.query_sums + u64(head_start) / WARPGROUP_ROWS * PIECES_ACROSS;
    NO_UNROLL for (u32 part = uniform(threadIdx.x / 32); part < PARTS; part += WARPS) {
      const u32 row = part / PIECES_ACROSS * PART_ROWS, piece = part % PIECES_ACROSS;
      SumPiece::Registers terms[PART_ROWS / 16] = {};
      add_product<TILE_KEYS>(terms, shared_.grad_scores(stage).transposed_left(row),
                             shared_.scored.right(0, piece * PIECE_COLUMNS));
      UNROLL for (int strip = 0; strip < PART_ROWS / 16; ++strip) {
        const u32 query = work_.sequence.padded_row(first_query) + row + 16 * strip;
        sums[query / WARPGROUP_ROWS * PIECES_ACROSS + piece].add(query % WARPGROUP_ROWS / 16, terms[strip]);
      }
    }
  }

  INLINE void start_streaming(int iteration) {
    if (iteration >= work_.iterations) return;
    const int stage = u32(iteration) % STAGES, first = work_.first_row_of(iteration);
    auto& [scored, paired] = shared_.streamed[stage];
    start_loading_side<!KV_STATIONARY>(scored, paired, args_, work_, first);
    if constexpr (KV_STATIONARY) shared_.statistics[stage].start_loading(args_, work_, first);
  }

  static INLINE void store_scores(ScoreStore& target, int column, const PackedScores (&strips)[STRIPS]) {
    UNROLL for (int strip = 0; strip < STRIPS; ++strip)
        target.store(warp_row() + strip * STRIP_ROWS, column, strips[strip]);
  }

  INLINE void store() {
    const Scoring& call = args_.scoring;
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
      const int row = strip * STRIP_ROWS;
      store_gradient(grad_scored_[strip], call.scale, args_.grad_scored, HEAD_DIM, args_, work_, row,
                     share() * OWN_HEAD_COLUMNS);
      if constexpr (KV_STATIONARY) {
        store_gradient(grad_values_[strip], call.dropout.keep_scale, args_.grad_values, VALUE_DIM, args_, work_, row,
                       share() * OWN_VALUE_COLUMNS);
      }
    }
  }

  static INLINE u32 share() { return SHARES_ROWS ? uniform(threadIdx.x / (32 * ROW_WARPS)) : 0; }

  const Arguments& args_;
  Shared& shared_;
  const Work& work_;
  PairedTile paired_;
  Fragment<OWN_HEAD_COLUMNS> grad_scored_[STRIPS] = {};
  Fragment<OWN_VALUE_COLUMNS> grad_values_[STRIPS] = {};
};

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1)
    ampere_attention_backward(const __grid_constant__ Arguments args) {
  run_item<Shared>(args.schedule, args.scoring,
                   [&](Shared& shared, Head head, int tile) { Warp(args, shared).run(head, tile); });
}
