// The forward for few queries, whose time goes into reading the cache.
//
// A block takes one split of one key head's keys, for a tile whose rows are the queries of all the heads that share it.
// Its warps take those keys in turn, straight into registers, and meet only at the end. Scores have keys for rows, so
// that a product is as narrow as 8 queries.
#include "faults.cuh"
#include "warp_tiles.cuh"

constexpr int ROW_TILES = TILE_ROWS / WARP_ROWS, KEY_TILES = TILE_KEYS / WARP_KEYS;

// What each warp has found.
struct Shared {
  float out[WARPS][TILE_ROWS][VALUE_DIM + 4];  // padded, to spread a warp's stores over the banks
  float row_max[WARPS][TILE_ROWS], row_sum[WARPS][TILE_ROWS];
};

// A sequence's first split, as in steps/split_kv.py. For a whole warp.
class FirstSplit {
 public:
  // Every warp makes the schedule for itself, with a lane for each sequence. One leaves it for the merge.
  INLINE explicit FirstSplit(const Arguments& args) : args_(args) {
    if (!args.unmade_schedule) return;
    const Sizes& sizes = args.scoring.sizes;
    const int lane = threadIdx.x % 32;
    const int visible = min(i64(sizes.keys), i64(sizes.queries) + sizes.band_high - sizes.band_low);
    const float keys = lane < sizes.batch ? span(args.scoring.addressing.key, lane, visible).length : 0;
    float total = keys;
    UNROLL for (int step = 1; step < 32; step *= 2) total += __shfl_xor_sync(WHOLE_WARP, total, step);
    claimed_ = fmaxf(__fdividef(keys, total + 1) - __fdividef(1.25f, sizes.batch), 0) * (1 << SCHEDULE_BITS);
    UNROLL for (int step = 1; step < 32; step *= 2) {
      claimed_ += __shfl_up_sync(WHOLE_WARP, claimed_, step) * (lane >= step);
    }
    if (blockIdx.x == 0 && threadIdx.x < sizes.batch) args.unmade_schedule[lane + 1] = claimed_;
    if (blockIdx.x == 0 && threadIdx.x == 0) args.unmade_schedule[0] = 0;
  }

  INLINE int operator()(int sequence) const {
    const int claimed = clamp(claimed_before(sequence), 0, 1 << SCHEDULE_BITS);
    return sequence * args_.split_kv.each + (claimed * args_.split_kv.spare >> SCHEDULE_BITS);
  }

 private:
  INLINE int claimed_before(int sequence) const {
    if (args_.unmade_schedule) return sequence ? __shfl_sync(WHOLE_WARP, claimed_, sequence - 1) : 0;
    return args_.split_kv.schedule ? __ldg(args_.split_kv.schedule + sequence) : 0;
  }

  const Arguments& args_;
  int claimed_ = 0;  // up to and including this lane's sequence
};

// What a block does.
struct Work {
  Head key_head;
  int flat_split, split, splits;  // its split among all, and among its sequence's
  int first_row, row_step = 0;    // the step to its next tile, if it has more than one
  Sequence sequence;

  INLINE explicit Work(const Arguments& args) {
    const Sizes& sizes = args.scoring.sizes;
    const u32 key_heads = sizes.heads / sizes.group_size;
    const u32 tiles = ceil_div(args.split_kv.queries * sizes.group_size, TILE_ROWS);
    const int sequences = sizes.outer * sizes.batch;
    const FirstSplit first(args);
    flat_split = blockIdx.x / tiles / key_heads;
    const int index = args.split_kv.schedule ? bisect(flat_split, sequences, first) : flat_split / args.split_kv.each;
    split = flat_split - first(index), splits = first(index + 1) - first(index);
    key_head = {index / sizes.batch, index % sizes.batch, int(blockIdx.x / tiles % key_heads)};
    first_row = blockIdx.x % tiles * TILE_ROWS;
    sequence = sequence_at(args.scoring.addressing, sizes, {0, key_head.batch, key_head.head * sizes.group_size});
    if (PACKS_QUERIES && sequence.query.length > args.split_kv.queries && exists()) {  // see `SplitKV`
      first_row += split * tiles * TILE_ROWS, row_step = splits * tiles * TILE_ROWS;
      split = 0, splits = 1;
    }
  }

  INLINE bool exists() const { return split >= 0 && split < splits; }

  INLINE int rows(const Sizes& sizes) const {
    return min(sequence.query.length * sizes.group_size - first_row, TILE_ROWS);
  }

  // A surplus row repeats the last.
  INLINE Position position(const Sizes& sizes, int row) const {
    const u32 index = first_row + min(row, rows(sizes) - 1), group = sizes.group_size;
    return {key_head.outer, key_head.batch, int(key_head.head * group + index % group), int(index / group)};
  }
};

struct NothingStaged {};

class Warp {
 public:
  INLINE Warp(const Arguments& args, const Work& work, const Scoring& scoring)
      : args_(args), work_(work), scoring_(scoring) {}

  INLINE void attend() {
    constexpr int STRIDE = WARPS * TILE_KEYS;
    const int first_key = find_keys() + threadIdx.x / 32 * TILE_KEYS;
    locate(first_key);
    load(keys_, args_.key, first_key);
    load(values_, args_.value, first_key);
    locate(first_key + STRIDE);
    begin_rows();
    // Each tile is loaded again as soon as it has been used.
    NO_UNROLL for (int key = first_key; key < end_; key += STRIDE) {
      Product scores[ROW_TILES][KEY_TILES];
      score(scores);
      load(keys_, args_.key, key + STRIDE);
      UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) weigh(scores[tile], tile, key);
      accumulate(scores);
      load(values_, args_.value, key + STRIDE);
      locate(key + 2 * STRIDE);
    }
  }

  INLINE bool met_wrong_page() const { return met_wrong_page_; }

  INLINE void share(Shared& shared) const {
    const int warp = threadIdx.x / 32;
    UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
      UNROLL for (int q = 0; q < 2; ++q) {
        const int row = tile * WARP_ROWS + 2 * lane_quarter() + q;
        const float sum = across_column(rows_[tile][q].sum, [](float a, float b) { return a + b; });
        if (lane_row() == 0) shared.row_max[warp][row] = rows_[tile][q].max, shared.row_sum[warp][row] = sum;
        UNROLL for (int step = 0; step < steps_for(VALUE_DIM); ++step) {
          const int column = first_column<VALUE_DIM>(step, lane_row() / 2) + lane_row() % 2;
          if (column >= VALUE_DIM) continue;
          shared.out[warp][row][column] = out_[tile][step].values[0][q];
          shared.out[warp][row][column + 2] = out_[tile][step].values[1][q];
        }
      }
    }
  }

 private:
  struct Row {
    Position at;
    float max = -INF, sum = 0.f;
  };

  // Returns the first key of the block's split, and notes its end.
  INLINE int find_keys() {
    const Sizes& sizes = scoring_.sizes;
    const int first = max(work_.position(sizes, 0).i + sizes.band_low, first_seen_key(scoring_));
    const int end = min(work_.position(sizes, TILE_ROWS - 1).i + sizes.band_high + 1, sizes.keys);
    const u32 steps = ceil_div(max(end - first, 0), TILE_KEYS), each = steps / work_.splits,
              rest = steps % work_.splits;
    const auto start = [&](u32 split) { return first + int(split * each + min(split, rest)) * TILE_KEYS; };
    end_ = min(start(work_.split + 1), end);
    return start(work_.split);
  }

  INLINE void begin_rows() {
    UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
      const Position at = work_.position(scoring_.sizes, tile * WARP_ROWS + lane_row());
      queries_[tile].load(row_address(args_.query, {at.outer, at.batch, at.head}, work_.sequence.query_row(at.i)));
      UNROLL for (int q = 0; q < 2; ++q) {
        rows_[tile][q].at = work_.position(scoring_.sizes, tile * WARP_ROWS + 2 * lane_quarter() + q);
      }
    }
  }

  INLINE void locate(int first_key) {
    UNROLL for (int half = 0; half < 2 * KEY_TILES; ++half) {
      const int j = first_key + 8 * half + lane_row();
      places_[half] = {work_.sequence.cache_row, work_.sequence.key_row(j)};
      if (IS_PAGED && j < end_) places_[half] = place_in_pages(scoring_.addressing, work_.sequence, j);
    }
  }

  template <int DIM>
  INLINE void load(CachedTile<DIM> (&tiles)[KEY_TILES], const Matrix<const Cached>& cache, int first_key) {
    UNROLL for (int half = 0; half < 2 * KEY_TILES; ++half) {
      const Head head = {work_.key_head.outer, IS_RAGGED ? places_[half].page : work_.key_head.batch,
                         work_.key_head.head};
      tiles[half / 2].load(half % 2, row_address(cache, head, places_[half].row),
                           first_key + 8 * half + lane_row() < end_);
      met_wrong_page_ |= places_[half].is_clamped;
    }
  }

  INLINE void score(Product (&scores)[ROW_TILES][KEY_TILES]) const {
    UNROLL for (int step = 0; step < steps_for(HEAD_DIM); ++step) {
      UNROLL for (int k = 0; k < KEY_TILES; ++k) {
        const uint4 keys = keys_[k].operand(step);
        UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) scores[tile][k].add(keys, queries_[tile].operands[step]);
      }
    }
  }

  // From products to weights.
  INLINE void weigh(Product (&scores)[KEY_TILES], int tile, int first_key) {
    const Sizes& sizes = scoring_.sizes;
    UNROLL for (int q = 0; q < 2; ++q) {
      Row& row = rows_[tile][q];
      float highest = row.max;
      UNROLL for (int half = 0; half < 2 * KEY_TILES; ++half) {
        Position at = row.at;
        at.j = first_key + 8 * half + lane_row();
        float& score = scores[half / 2].values[half % 2][q];
        score *= queries_[tile].inverse_scales[q];
        score = variant_score<true>(score * scoring_.scale, at, scoring_.operands, NothingStaged());
        if ((at.j >= end_) | (at.j - at.i < sizes.band_low) | (at.j - at.i > sizes.band_high)) score = -INF;
        highest = fmaxf(highest, score);
      }
      highest = across_column(highest, [](float a, float b) { return fmaxf(a, b); });
      const float base = highest == -INF ? 0.f : highest, correction = fast_exp2((row.max - base) * LOG2_E);
      row.max = highest, row.sum *= correction;
      UNROLL for (int half = 0; half < 2 * KEY_TILES; ++half) {
        float& score = scores[half / 2].values[half % 2][q];
        row.sum += score = fast_exp2(__fsub_rn(score, base) * LOG2_E);
      }
      UNROLL for (Product& out : out_[tile]) out.values[0][q] *= correction, out.values[1][q] *= correction;
    }
  }

  INLINE void accumulate(const Product (&weights)[ROW_TILES][KEY_TILES]) {
    UNROLL for (int k = 0; k < KEY_TILES; ++k) {
      uint2 rounded[ROW_TILES];
      UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) rounded[tile] = weights[tile][k].as_right_operand();
      UNROLL for (int step = 0; step < steps_for(VALUE_DIM); ++step) {
        const uint4 values = values_[k].transposed_operand(step);
        UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) out_[tile][step].add(values, rounded[tile]);
      }
    }
  }

  const Arguments& args_;
  const Work& work_;
  const Scoring& scoring_;
  int end_;
  bool met_wrong_page_ = false;
  Place places_[2 * KEY_TILES];  // of the keys to load next
  CachedTile<HEAD_DIM> keys_[KEY_TILES];
  CachedTile<VALUE_DIM> values_[KEY_TILES];
  QueryTile queries_[ROW_TILES];
  Row rows_[ROW_TILES][2];
  Product out_[ROW_TILES][steps_for(VALUE_DIM)];
};

INLINE void store(const Arguments& args, const Work& work, Position at, int column, float2 out, float row_max,
                  float log_sum) {
  const Scoring& call = args.scoring;
  if (work.splits == 1) {
    const Head head = {at.outer, at.batch, at.head};
    const int row = work.sequence.query_row(at.i);
    const i64 index = stored_index(call.addressing, call.sizes, head) * call.addressing.query.rows + row;
    *reinterpret_cast<u32*>(row_address(args.results.out, head, row) + column) = Element::pack(out.x, out.y);
    if (column == 0 && args.results.row_max) args.results.row_max[index] = row_max;
    if (column == 0 && args.results.log_sum) args.results.log_sum[index] = log_sum;
  } else {
    const i64 index = (i64(work.flat_split) * call.sizes.heads + at.head) * args.split_kv.queries + at.i;
    *reinterpret_cast<float2*>(args.partial.out + index * VALUE_DIM + column) = out;
    if (column == 0) args.partial.row_max[index] = row_max, args.partial.log_sum[index] = log_sum;
  }
}

// A thread joins the warps' results for two columns at a time.
INLINE void join(const Shared& shared, const Arguments& args, const Work& work, bool is_faulty) {
  const int pairs = work.rows(args.scoring.sizes) * (VALUE_DIM / 2);
  for (int pair = threadIdx.x; pair < pairs; pair += 32 * WARPS) {
    const int row = pair / (VALUE_DIM / 2), column = pair % (VALUE_DIM / 2) * 2;
    const Position at = work.position(args.scoring.sizes, row);
    const float sink = args.sinks && work.split == 0 ? args.sinks[at.head] : -INF;
    float highest = sink;
    UNROLL for (int warp = 0; warp < WARPS; ++warp) highest = fmaxf(highest, shared.row_max[warp][row]);
    const float base = highest == -INF ? 0.f : highest;
    float sum = is_faulty ? INF - INF : __expf(sink - base);
    float2 out = {};
    UNROLL for (int warp = 0; warp < WARPS; ++warp) {
      const float weight = __expf(shared.row_max[warp][row] - base);
      sum += weight * shared.row_sum[warp][row];
      out.x += weight * shared.out[warp][row][column], out.y += weight * shared.out[warp][row][column + 1];
    }
    const float factor = sum == 0.f ? 0.f : __fdividef(work.sequence.value_descale, sum);
    store(args, work, at, column, {out.x * factor, out.y * factor}, base, __logf(sum));
  }
}

INLINE void attend_tile(Shared& shared, const Arguments& args, const Work& work) {
  constexpr bool FINDS_FAULTS = IS_RAGGED && !PACKS_QUERIES;  // packed queries have a later launch for that
  const auto& scoring = localised(args.scoring, work.sequence);
  int fault = FINDS_FAULTS ? cache_fault(args.scoring.addressing, args.scoring.sizes, work.key_head) : 0;
  Warp warp(args, work, scoring);
  warp.attend();
  warp.share(shared);
  if constexpr (FINDS_FAULTS && IS_PAGED) {
    if (__syncthreads_or(warp.met_wrong_page()) && !fault) fault = PAGE_TABLE_FAULT;
  } else {
    __syncthreads();
  }
  if (fault && threadIdx.x == 0) report(args.scoring.addressing, fault, work.key_head.batch);
  join(shared, args, work, fault);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENTS)
    cuda_attention_decode(const __grid_constant__ Arguments args) {
  static_assert(sizeof(Shared) == SHARED_BYTES);
  extern __shared__ __align__(16) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  Work work(args);
  if (!work.exists()) return;
  for (; work.rows(args.scoring.sizes) > 0; work.first_row += work.row_step) {
    attend_tile(shared, args, work);
    if (!PACKS_QUERIES || work.row_step == 0) return;
    __syncthreads();
  }
}
