// The backward's pre-pass and post-pass are bound by memory, and its products are not. So two warps of each block do
// most of those passes meanwhile, in slices of 64 queries: one prepares heads before their turn, and the other rounds
// the sums of those that are finished. The first heads and the last are left to launches of their own.
//
// No thread waits for a block that may not have started, so this works on however few multiprocessors are free.
#pragma once
#include "gradients.cuh"
#include "query_sums.cuh"
#include "staging.cuh"

constexpr int SLICE_ROWS = WARPGROUP_ROWS;

INLINE bool overlaps(const Arguments& args) { return HAS_HELPER_WARPS && args.overlap.counts; }

// In shared memory.
struct Progress {
  static constexpr u32 CLOSED = 1 << 30;

  volatile u32 head;  // of the block's newest item

  INLINE void init() { head = 0; }
};

// In global memory, as overlap.py lays them out.
struct Counts {
  const Arguments& args;

  INLINE u32 heads() const { return args.scoring.sizes.outer * args.scoring.sizes.batch * args.scoring.sizes.heads; }
  INLINE u32 slices_per_head() const { return u32(args.rows.row_stride) / SLICE_ROWS; }

  INLINE u32& rounded_slices() const { return args.overlap.counts[blockIdx.x]; }
  INLINE u32& claimed_slices() const { return args.overlap.counts[gridDim.x]; }
  INLINE u32& prepared_slices(u32 head) const { return args.overlap.counts[gridDim.x + 1 + 2 * head]; }
  INLINE u32& finished_items(u32 head) const { return args.overlap.counts[gridDim.x + 2 + 2 * head]; }
};

INLINE void count_up(u32& count) { asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(&count) : "memory"); }

INLINE u32 acquire(const u32& count) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(&count) : "memory");
  return value;
}

INLINE void prefetch_bytes(const void* start, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
}

INLINE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// The scheduler's part.
class Gate {
 public:
  INLINE Gate(const Arguments& args, Progress& progress) : args_(args), progress_(progress) {}

  // The consumers have taken the item before this one, and so have finished the one before that.
  INLINE void admit(Head at) {
    if (!overlaps(args_)) return;
    const Counts counts = {args_};
    const u32 head = flat_index(args_.scoring.sizes, at);
    if (before_last_ != NONE) count_up(counts.finished_items(before_last_));
    before_last_ = last_;
    progress_.head = last_ = head;
    if (head < args_.overlap.first_head) return;
    while (acquire(counts.prepared_slices(head)) < counts.slices_per_head()) __nanosleep(100);
    asm volatile("fence.proxy.async.global;" ::: "memory");
  }

  INLINE void close() {
    if (overlaps(args_)) progress_.head = Progress::CLOSED;
  }

 private:
  static constexpr u32 NONE = ~0u;

  const Arguments& args_;
  Progress& progress_;
  u32 last_ = NONE, before_last_ = NONE;
};

INLINE float add_products(float sum, u32 left, u32 right) {
  const auto half = [](u32 bits) -> float { return Element{(unsigned short)bits}; };
  return fmaf(half(left >> 16), half(right >> 16), fmaf(half(left), half(right), sum));
}

// dO·O of 32 queries. Eight lanes read a row, and lane 8a + b ends with that of query 4b + a.
INLINE float output_products(const Element* out, const Element* grad_out, const Overlap& overlap, int last_row) {
  const int lane = threadIdx.x % 32;
  float own = 0.f;
#pragma unroll(VALUE_DIM <= SLAB_COLUMNS ? 2 : 1)
  for (int group = 0; group < 8; ++group) {
    const int row = min(4 * group + lane / 8, last_row);
    float sum = 0.f;
    _Pragma("unroll 2") for (int first = 0; first < VALUE_DIM; first += SLAB_COLUMNS) {
      const int column = first + lane % 8 * 8;
      if (VALUE_DIM % SLAB_COLUMNS != 0 && column >= VALUE_DIM) continue;
      const uint4 left = __ldcs(reinterpret_cast<const uint4*>(out + (row * overlap.out.row_stride + column)));
      const uint4 right =
          __ldcg(reinterpret_cast<const uint4*>(grad_out + (row * overlap.grad_out.row_stride + column)));
      sum = add_products(add_products(sum, left.x, right.x), left.y, right.y);
      sum = add_products(add_products(sum, left.z, right.z), left.w, right.w);
    }
    UNROLL for (int distance = 1; distance < 8; distance *= 2) sum += __shfl_xor_sync(WHOLE_WARP, sum, distance);
    if (lane % 8 == group) own = sum;
  }
  return own;
}

// As `store_rows` in steps/pre_pass.py, for 32 queries.
INLINE void prepare_rows(const Arguments& args, u32 flat_head, int first_query) {
  asm volatile("" : "+r"(flat_head));  // or else every address derived from it is kept, and spills
  const Overlap& overlap = args.overlap;
  Head head = head_at(args.scoring.sizes, flat_head);
  const int queries = args.scoring.sizes.queries, i = first_query + threadIdx.x % 8 * 4 + threadIdx.x % 32 / 8;
  float row_max = 0.f, log_sum = -INF, delta = 0.f;
  if (first_query < queries) {
    delta = output_products(row_address(overlap.out, head, first_query),
                            row_address(overlap.grad_out, head, first_query), overlap, queries - 1 - first_query);
  }
  asm volatile("" : "+r"(flat_head));
  if (i < queries) {
    const i64 row = i64(flat_head) * queries + i;
    row_max = __ldg(overlap.row_max + row), log_sum = __ldg(overlap.log_sum + row);
    if (overlap.grad_lse) delta -= __ldg(overlap.grad_lse + row);
    overlap.delta[row] = delta;
  } else {
    delta = 0.f;
  }
  const float log2_sum = log_sum == -INF ? INF : log_sum * LOG2_E;
  head = head_at(args.scoring.sizes, flat_head);
  using enum RowStatistics::Vector;
  row_address(args.rows, head, ROW_MAX)[i] = row_max;
  row_address(args.rows, head, LOG2_SUM)[i] = log2_sum;
  row_address(args.rows, head, LOG2_TOTAL)[i] = fmaf(is_large(row_max) ? 0.f : row_max, LOG2_E, log2_sum);
  row_address(args.rows, head, DELTA)[i] = delta;
}

INLINE void prefetch_rows(const Arguments& args, u32 flat_head, int first_query) {
  asm volatile("" : "+r"(flat_head), "+r"(first_query));
  const Head head = head_at(args.scoring.sizes, flat_head);
  const int i = min(first_query + threadIdx.x % 32, args.scoring.sizes.queries - 1);
  UNROLL for (int column = 0; column < VALUE_DIM; column += SLAB_COLUMNS) {
    prefetch_line(row_address(args.overlap.out, head, i) + column);
    prefetch_line(row_address(args.overlap.grad_out, head, i) + column);
  }
  prefetch_line(args.overlap.row_max + i64(flat_head) * args.scoring.sizes.queries + i);
  prefetch_line(args.overlap.log_sum + i64(flat_head) * args.scoring.sizes.queries + i);
}

// Warps claim slices in order. Each rests while it is far ahead of its block, so that its work stays in the L2 cache.
INLINE void prepare_slices(const Arguments& args, const Progress& progress) {
  const Counts counts = {args};
  while (true) {
    const u32 claimed = uniform(leads_warp() ? atomicAdd(&counts.claimed_slices(), 1) : 0);
    const u32 head = args.overlap.first_head + claimed / counts.slices_per_head();
    if (head >= counts.heads()) return;
    const u32 slice = claimed % counts.slices_per_head();
    UNROLL for (int row = 0; row < SLICE_ROWS; row += 32) prefetch_rows(args, head, slice * SLICE_ROWS + row);
    float4* const sums = args.query_sums[(u64(head) * counts.slices_per_head() + slice) * PIECES_ACROSS].quads[0][0];
    _Pragma("unroll 8") for (int quad = 0; quad < PIECES_ACROSS * sizeof(SumPiece) / sizeof(float4); quad += 32)
        __stcg(sums + quad + threadIdx.x % 32, float4{});
    NO_UNROLL for (int row = 0; row < SLICE_ROWS; row += 32) prepare_rows(args, head, slice * SLICE_ROWS + row);
    __syncwarp();
    if (leads_warp()) count_up(counts.prepared_slices(head));
    while (head > uniform(progress.head) + args.overlap.lookahead) __nanosleep(500);
  }
}

INLINE void round_slice(const Arguments& args, const SumPiece* pieces, Head head, int first_query) {
  constexpr int COLUMNS = PIECE_COLUMNS % 32 == 0 ? 32 : 16;  // as many as the warp's few registers hold
  if (is_elected()) prefetch_bytes(pieces, PIECES_ACROSS * sizeof(SumPiece));
  NO_UNROLL for (int warp = 0; warp < 4; ++warp) {
    const int i = first_query + 16 * warp + threadIdx.x % 32 / 4;
    Element* const row = row_address(args.grad_query, head, i);
    NO_UNROLL for (int column = 0; column < HEAD_DIM; column += COLUMNS) {
      Fragment<COLUMNS> sums = pieces[column / PIECE_COLUMNS].read<COLUMNS>(warp, column % PIECE_COLUMNS);
      UNROLL for (int r = 0; r < sums.ROWS; ++r) {
        sums.store_row(r, args.scoring.scale, row + (sums.row_offset(r) * args.grad_query.row_stride + column),
                       HEAD_DIM % COLUMNS ? HEAD_DIM - column : COLUMNS,
                       i + sums.row_offset(r) < args.scoring.sizes.queries);
      }
    }
  }
}

// Blocks take the slices in turn. Each stops when its own items run out, and notes how far it came.
INLINE void round_slices(const Arguments& args, const Progress& progress) {
  const Counts counts = {args};
  u32 slice = blockIdx.x;
  while (slice < counts.heads() * counts.slices_per_head() && uniform(progress.head) != Progress::CLOSED) {
    const u32 head = slice / counts.slices_per_head();
    if (!__all_sync(WHOLE_WARP, acquire(counts.finished_items(head)) == args.schedule.finale.tiles)) {
      __nanosleep(1000);
      continue;
    }
    round_slice(args, args.query_sums + u64(slice) * PIECES_ACROSS, head_at(args.scoring.sizes, head),
                slice % counts.slices_per_head() * SLICE_ROWS);
    slice += gridDim.x;
  }
  counts.rounded_slices() = slice / gridDim.x;
}

// What the last two warps of the first warpgroup do.
template <typename Channels>
INLINE void help(const Arguments& args, const Progress& progress, Channels channels, int helper) {
  if constexpr (!HAS_HELPER_WARPS) {
    stage_loads(args.staged, channels.work, channels.staged);
  } else if (overlaps(args)) {
    helper == 0 ? prepare_slices(args, progress) : round_slices(args, progress);
  }
}
