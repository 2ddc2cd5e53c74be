// Attention forward with both products in FP8.
//
// The tensor cores keep only 14 bits of a sum of FP8 products, so that late keys would stop adding to a long row. Each
// tile's product with the values therefore starts from zero, and joins the output in float32.
#include "forward.cuh"

static_assert(TILE_KEYS == SLAB_ROW_BYTES);

using Weights = PackedFragment<TILE_KEYS / 2>;
using Piece = Fragment<PIECE_COLUMNS>;
constexpr int PIECES = VALUE_COLUMNS / PIECE_COLUMNS;

// A row's largest weight is 256, near the top of FP8's range, so that small ones survive.
constexpr float HEADROOM = 8 / LOG2_E;

// Consumers take turns at the exponentials, which are scarcer here than the tensor cores. Beside narrow values, whose
// products are short, the turn includes the maxima too.
constexpr bool HAS_LONG_TURNS = VALUE_DIM <= 64;

// Moved at once, within a transposing warp's few registers.
constexpr int TRANSPOSED_COLUMNS = VALUE_COLUMNS % 32 == 0 ? 32 : 16;

// One of the transposing warps takes every TRANSPOSERS-th 32 keys. Within 16 keys, it also puts those side by side
// whose scores one consumer thread holds, so that the weights need not move.
INLINE void transpose(const ValueTile& values, TransposedValues& transposed, int transposer) {
  const u32 lane = threadIdx.x % 32;
  // Half of the lanes take their odd column first, which spreads a matrix's rows over all banks.
  const u32 first = lane < 16 ? 0x6420 : 0x7531, second = first ^ 0x1111;
  const u32 row = 2 * (lane % 8) + (lane / 4 + lane / 8) % 2;
  NO_UNROLL for (u32 key = 32 * transposer; key < TILE_KEYS; key += 32 * TRANSPOSERS) {
    const u32 source = shared_address(&values) + (key + lane) * SLAB_ROW_BYTES + lane % 8 * CHUNK_BYTES;
    const u32 target =
        shared_address(&transposed) + row * SLAB_ROW_BYTES + (key + lane / 16 * 16 ^ row % 8 * CHUNK_BYTES);
    UNROLL for (u32 start = 0; start < VALUE_COLUMNS; start += TRANSPOSED_COLUMNS) {
      u32 pairs[TRANSPOSED_COLUMNS / 16][4];
      UNROLL for (u32 step = 0; step < TRANSPOSED_COLUMNS / 16; ++step) {
        const u32 column = start + 16 * step, slab = column / SLAB_ROW_BYTES * sizeof(values.slabs[0]);
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(pairs[step][0]), "=r"(pairs[step][1]), "=r"(pairs[step][2]), "=r"(pairs[step][3])
                     : "r"((source ^ column % SLAB_ROW_BYTES) + slab)
                     : "memory");
      }
      UNROLL for (u32 step = 0; step < TRANSPOSED_COLUMNS / 16; ++step) {
        const auto& [a, b, c, d] = pairs[step];
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                         target + (start + 16 * step) * SLAB_ROW_BYTES),
                     "r"(__byte_perm(a, b, first)), "r"(__byte_perm(a, b, second)), "r"(__byte_perm(c, d, first)),
                     "r"(__byte_perm(c, d, second))
                     : "memory");
      }
    }
  }
}

INLINE void transpose_values(Shared& shared, int transposer) {
  Channels channels(shared);
  for (Work work; (work = take_work(channels.work)).iterations != Work::NONE_LEFT;) {
    if (LOADS_UNSEEN_KEYS && work.iterations > 0) channels.values.receive().clear_rows(work.unseen_keys);
    NO_UNROLL for (int iteration = 0; iteration < work.iterations; ++iteration) {
      transpose(channels.values.receive(), channels.transposed.reserve(), transposer);
      share_with_async_units();
      channels.transposed.publish().arrive_if(leads_warp());
      channels.values.release(leads_warp());
    }
  }
}

INLINE Weights to_fp8(Scores& scores) {
  Weights weights;
  UNROLL for (int c = 0; c < Scores::PER_ROW; c += 4) {
    UNROLL for (int r = 0; r < Scores::ROWS; ++r) {
      weights.pairs[c / 8][c / 4 % 2 * 2 + r] =
          Float8::pack(scores(r, c), scores(r, c + 1), scores(r, c + 2), scores(r, c + 3));
    }
  }
  return weights;
}

// The highest of this thread's scores in a row, or if all are negative, any of them. One instruction compares three
// integers but only two floats, and floats that are not negative have the order of their bits.
INLINE float highest_unless_negative(Scores& scores, int r) {
  int highest = max(__float_as_int(scores(r, 0)), __float_as_int(scores(r, 1)));
  UNROLL for (int c = 2; c < Scores::PER_ROW; c += 2) {
    highest = max(highest, max(__float_as_int(scores(r, c)), __float_as_int(scores(r, c + 1))));
  }
  return __int_as_float(highest);
}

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
    while ((work_ = take_work(channels_.work)).iterations != Work::NONE_LEFT) {
      const ResultRows rows = {args_, work_, ping_pong_.consumer * WARPGROUP_ROWS};
      softmax_ = rows.begin_softmax();
      out_ = {};
      if (work_.iterations > 0) {
        const QueryTile& queries = queries_.receive();
        channels_.keys.receive();
        work_.iterate(0, [&]<bool MIXED>(int iteration) { step<MIXED>(queries, iteration); });
        queries_.release(leads_warpgroup());
      }
      rows.store_output(out_, rows.store_statistics(softmax_));
    }
  }

 private:
  template <bool MIXED>
  INLINE void step(const QueryTile& queries, int iteration) {
    constexpr bool SCALE_IS_PENDING = ScoreTile<MIXED>::SCALE_IS_PENDING;
    const auto& scoring = localised(args_.scoring, work_.sequence);
    const int first_key = work_.first_row_of(iteration);
    Scores scores;
    start_product(scores, queries, 0, channels_.keys.received());
    // In a long turn, this shortcut's branch costs more than it saves.
    const bool ignores_negatives = !HAS_LONG_TURNS && !MIXED && softmax_.has_reached(-HEADROOM);
    if constexpr (HAS_LONG_TURNS) ping_pong_.wait();
    finish<0>(scores);
    channels_.keys.release(leads_warpgroup());

    apply_variant<MIXED>(scores, scoring, work_, ping_pong_.consumer * WARPGROUP_ROWS, first_key, channels_.staged);
    const auto raise_maxima = [&](auto highest_in_row) {
      return softmax_.raise_maxima<SCALE_IS_PENDING>(scores, scoring.scale, HEADROOM, highest_in_row);
    };
    const RowValues correction = ignores_negatives
                                     ? raise_maxima([&](int r) { return highest_unless_negative(scores, r); })
                                     : raise_maxima([&](int r) { return highest_of(scores, r); });
    if constexpr (HAS_LONG_TURNS) {
      channels_.transposed.receive();
    } else {
      await_turn(scores);
    }
    softmax_.add(softmax_.weigh<SCALE_IS_PENDING>(scores, scoring.scale, scores));
    Weights weights = to_fp8(scores);
    weights.pin();
    ping_pong_.pass();
    accumulate(weights, correction, iteration + 1 < work_.iterations);
  }

  // Waiting for the values is a branch, which keeps ptxas from moving the exponentials into another consumer's turn.
  INLINE void await_turn(Scores& scores) {
    scores.pin();
    ping_pong_.wait();
    channels_.transposed.receive();
    scores.pin();
  }

  INLINE void accumulate(const Weights& weights, RowValues correction, bool has_more_keys) {
    const TransposedValues& values = channels_.transposed.received();
    UNROLL for (int index = 0; index < PIECES; ++index) {
      Piece piece;
      start_product(piece, weights, values.pieces[index]);
      if (index + 1 == PIECES && has_more_keys) channels_.keys.receive();  // while there is nothing else to do
      finish<0>(piece);
      if (index + 1 == PIECES) channels_.transposed.release(leads_warpgroup());
      UNROLL for (int c = 0; c < Piece::PER_ROW; ++c) {
        UNROLL for (int r = 0; r < Piece::ROWS; ++r) {
          float& total = out_(r, index * Piece::PER_ROW + c);
          total = fmaf(total, correction.of[r], piece(r, c));
          asm volatile("" : "+f"(total));  // done before the piece's registers are used again
        }
      }
    }
  }

  const Arguments& args_;
  Channels channels_;
  QueryChannel queries_;
  const PingPong ping_pong_;
  Work work_;
  OnlineSoftmax softmax_;
  Output out_;
};

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1)
    hopper_attention_fp8_forward(const __grid_constant__ Arguments args) {
  run_roles<Shared>([&](Shared& shared) { schedule(args, shared); },
                    [&](Shared& shared, int loader) { load(args, shared, loader); }, transpose_values,
                    [&](Shared& shared, int consumer) { Consumer(args, shared, consumer).run(); });
}
