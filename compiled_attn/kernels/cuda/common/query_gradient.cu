// The backward's last step. A block scales and rounds one piece of the queries' gradient.
#include "query_sums.cuh"  // the back end's

extern "C" __global__ void __launch_bounds__(WARPGROUP_THREADS)
    cuda_attention_query_gradient(const __grid_constant__ Arguments args) {
  const u32 index = gridDim.x - 1 - blockIdx.x;  // the last sums are still in the L2 cache
  const u32 pieces_per_head = args.padded_queries / WARPGROUP_ROWS * PIECES_ACROSS;
  Head head = head_at(args.sizes, index / pieces_per_head);
  const int piece = index % pieces_per_head;
  int first_query = piece_row(piece);
  Span queries = {0, args.sizes.queries};
  if constexpr (IS_RAGGED) {
    const Slots<PADDED_ROWS> first_slot = {args.addressing.query, args.addressing.spare_slots};
    head.batch = bisect(first_query / PADDED_ROWS, args.sizes.batch, first_slot);
    first_query -= first_slot(head.batch) * PADDED_ROWS;
    queries = span(args.addressing.query, head.batch, args.sizes.queries);
    if (first_query < 0 || first_query >= queries.length) return;
  }
  SumPiece::Registers sums = args.query_sums[index].read();
  store_piece(sums, args.scale, row_address(args.grad_query, head, queries.start + first_query),
              args.grad_query.row_stride, queries.length - first_query, piece_column(piece));
}
