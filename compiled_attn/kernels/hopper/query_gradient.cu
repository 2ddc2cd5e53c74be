// The backward's last step. A block scales and rounds one piece of the queries' gradient.
#include "query_sums.cuh"

struct Arguments {
  const SumPiece* query_sums;
  Matrix<Element> grad_query;
  Sizes sizes;
  float scale;
};

extern "C" __global__ void __launch_bounds__(WARPGROUP_THREADS)
    hopper_attention_query_gradient(const __grid_constant__ Arguments args) {
  const u32 index = gridDim.x - 1 - blockIdx.x;  // the last sums are still in the L2 cache
  const u32 pieces_per_head = ceil_div(args.sizes.queries, TILE_QUERIES) * PIECES_PER_TILE;
  const Head head = args.sizes.head_at(index / pieces_per_head);
  const int piece = index % pieces_per_head;
  SumPiece::Registers sums = args.query_sums[index].read();
  UNROLL for (int r = 0; r < sums.ROWS; ++r) {
    const int i = piece_row(piece) + sums.thread_row() + sums.row_offset(r);
    const int column = piece_column(piece);
    sums.store_row(r, args.scale, args.grad_query.row(head, i) + column, HEAD_DIM - column, i < args.sizes.queries);
  }
}
