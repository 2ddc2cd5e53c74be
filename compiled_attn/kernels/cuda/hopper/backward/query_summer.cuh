// A consumer's part in the queries' gradient, in a pass whose keys are stationary.
//
// A piece needs every consumer's score gradients, for 64 queries. So a round is one iteration, or two if tiles are
// lower. Consumers compute a round's pieces during the next, one in each iteration, so that none waits for another.
#pragma once
#include "sides.cuh"
#include "warpgroups.cuh"

constexpr int GRADIENT_STAGES = 2;
constexpr int ROUND = SUMS_QUERIES ? ceil_div(WARPGROUP_ROWS, STREAMED_ROWS) : 1;

using ScoreGradients = SharedTile<STATIONARY_ROWS, ROUND * STREAMED_ROWS>;

class QuerySummer {
 public:
  INLINE QuerySummer(const Arguments& args, ScoreGradients* gradients, ChannelBarriers<GRADIENT_STAGES>& barriers,
                     SumPiece& staging, int consumer)
      : args_(args),
        written_(gradients, barriers),
        read_(gradients, barriers),
        staging_(staging),
        consumer_(consumer) {}

  INLINE void await_room() { written_.reserve(); }

  INLINE void share(const PackedScores& grad_scores, const Work& work, u32 iteration) {
    written_.reserve().store(consumer_ * WARPGROUP_ROWS, grad_scores, iteration % ROUND * STREAMED_ROWS);
    if (!ends_round(iteration) && iteration + 1 < work.iterations) return;
    share_with_async_units();
    written_.publish().arrive_if(leads_warp());
  }

  // Whether this consumer has a piece to `start` and `add`. It must ask up to a round past the last.
  INLINE bool takes_piece(int iteration) {
    if (iteration < ROUND) return false;
    if (PIECES_PER_TILE == ROUND * CONSUMERS || offered(iteration) < PIECES_PER_TILE) return true;
    read_.skip();
    return false;
  }

  INLINE void start(SumPiece::Registers& piece, const SharedTile<STATIONARY_ROWS, HEAD_COLUMNS>& keys, int iteration) {
    start_transposed_product(piece, read_.receive(), piece_row(index(iteration)), keys, piece_column(index(iteration)));
  }

  INLINE void add(SumPiece::Registers& piece, const Work& work, u32 iteration) {
    const int own = index(iteration);
    read_.release(leads_warp(), ends_round(iteration));
    // In a round of two, half of the warps have each tile's queries.
    const int tile = ROUND == 1 ? 0 : uniform(threadIdx.x / 32 % 4 / ROUND);
    const int source = (iteration / ROUND - 1) * ROUND + tile;  // the iteration that scored them
    if (ROUND > 1 && source >= work.iterations) return;
    const int first_query = work.first_row_of(source);
    if constexpr (HAS_ALL_KEYS) {
      const int first_row = first_query - tile * STREAMED_ROWS + piece_row(own);
      store_piece(piece, args_.scoring.scale, row_address(args_.grad_query, work.head, first_row),
                  args_.grad_query.row_stride, args_.scoring.sizes.queries - first_row, piece_column(own));
    } else {
      const int shift = ROUND == 1 ? 0 : first_query % WARPGROUP_ROWS - tile * STREAMED_ROWS;
      staging_.add_to(sums_from(args_, work, first_query)[own], piece, shift);
    }
  }

 private:
  static_assert(!SUMS_QUERIES || (CONSUMERS == GRADIENT_STAGES && ceil_div(PIECES_PER_TILE, CONSUMERS) == ROUND));

  static INLINE bool ends_round(u32 iteration) { return iteration % ROUND == ROUND - 1; }

  // Consumers take turns at an odd piece.
  INLINE u32 offered(u32 iteration) const {
    return iteration % ROUND * CONSUMERS +
           (PIECES_PER_TILE % CONSUMERS ? (consumer_ + read_.passed()) % CONSUMERS : consumer_);
  }

  INLINE int index(int iteration) const { return PIECES_PER_TILE == 1 ? 0 : offered(iteration); }

  const Arguments& args_;
  Channel<ScoreGradients, GRADIENT_STAGES> written_, read_;  // the two ends of one channel
  SumPiece& staging_;
  const int consumer_;
};
