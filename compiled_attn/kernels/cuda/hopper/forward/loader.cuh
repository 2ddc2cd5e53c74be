// How a forward's queries, keys and values get into shared memory.
//
// TMA brings all that lies in boxes, and one thread is then loader enough. A kernel that SERVES has whole warps. They
// gather its queries, look pages up side by side, and with GATHERS_KEYS also gather keys that TMA cannot read.
#pragma once
#include "gather.cuh"
#include "schedule.cuh"

constexpr int QUERY_WRITERS = SERVES ? 32 : 1, KEY_WRITERS = GATHERS_KEYS ? 32 : 1;
// Keys that no query sees may be NaN, which a weight of 0 would not hide. Only gathering can leave them out.
constexpr bool LOADS_UNSEEN_KEYS = SKIPS_FIRST_KEYS && !GATHERS_KEYS;

struct Box {
  const TensorMap& tensor;
  Corner corner;
};

// From pages, a tile comes in boxes of PAGED_ROWS that each lie in one. Each lane has one of them.
struct PagedBoxes : Box {};

// For one item. It finds a tile's rows before it waits for their slot, since that takes long in pages.
class Loader {
 public:
  INLINE Loader(const Scoring& call, const Work& work)
      : call_(call), work_(work), key_head_(key_head_of(call.sizes, work.head)) {}

  // A consumer's 64, from `first_row` of the tile on.
  INLINE Box find_queries(const TensorMap& tensor, int first_row) const {
    return {tensor, query_corner(work_.sequence, work_.head, work_.first_row + first_row)};
  }

  // Surplus rows are zeros, which take the tensor cores less power.
  INLINE GatheredRows<WARPGROUP_ROWS, true> find_queries(const Matrix<const Query>& queries, int first_row) const {
    const int first = work_.first_row + first_row;
    const auto row_at = [&](int row) {
      const Head head = {work_.head.outer, work_.head.batch, work_.head.head + head_in(first + row)};
      return row_address(queries, head, work_.sequence.query_row(query_in(first + row)));
    };
    return {row_at, sizes().queries * PACKED_HEADS - first};
  }

  // Or values.
  template <bool IN_PAGES = IS_PAGED>
  INLINE auto find_keys(const TensorMap& tensor, int iteration) const {
    const int first_key = work_.first_row_of(iteration);
    if constexpr (IN_PAGES) {
      const int own_key = min(first_key + int(threadIdx.x % 32) * PAGED_ROWS, sizes().keys - 1);
      const Place place = place_of(own_key);
      const Span used = {place.row, min(sizes().keys - own_key, PAGED_ROWS)};
      return PagedBoxes{tensor, corner_in(used, {0, place.page, key_head_.head}, 0)};
    } else {
      return Box{tensor, key_corner(work_.sequence, key_head_, first_key)};
    }
  }

  // Surplus rows, and those that no query sees, repeat the nearest that is neither.
  INLINE GatheredRows<TILE_KEYS> find_keys(const Matrix<const Query>& cache, int iteration) const {
    const int first_key = work_.first_row_of(iteration), first_seen = first_seen_key(localised(call_, work_.sequence));
    const Query* const head = row_address(cache, {key_head_.outer, 0, key_head_.head}, 0);
    return {[&](int row) {
      const Place place = place_of(clamp(first_key + row, first_seen, sizes().keys - 1));
      return head + place.page * cache.batch_stride + i64(place.row) * cache.row_stride;
    }};
  }

  // Each sends WIDTH columns from `first_column` on.

  template <int WIDTH, typename Ring>
  INLINE void send(Ring& ring, const Box& box, int first_column = 0) const {
    auto& tile = ring.reserve();
    Barrier& loaded = ring.publish();
    if (!SERVES || is_elected())
      tile.load(box.tensor, box.corner, loaded.arrive_expecting(sizeof(tile)), 0, first_column);
  }

  template <int WIDTH, typename Ring>
  INLINE void send(Ring& ring, const PagedBoxes& boxes, int first_column = 0) const {
    auto& tile = ring.reserve();
    Barrier& loaded = ring.publish();
    if (is_elected()) loaded.arrive_expecting(sizeof(tile));
    // The lanes go one after another, in half the instructions of shuffling their corners to one. Each instruction here
    // holds up the consumers' warps on the same scheduler.
    const int row = threadIdx.x % 32 * PAGED_ROWS;
    if (row < TILE_KEYS) tile.load(boxes.tensor, boxes.corner, loaded, row, first_column);
    __syncwarp();
  }

  template <int WIDTH, typename Ring, int ROWS, bool FILLS>
  INLINE void send(Ring& ring, const GatheredRows<ROWS, FILLS>& rows, int first_column = 0) const {
    rows.template start_copies<WIDTH>(shared_address(&ring.reserve()), first_column);
    ring.publish().arrive_after_copies();
  }

 private:
  INLINE Sizes sizes() const { return localised(call_, work_.sequence).sizes; }

  INLINE Place place_of(int j) const {
    Addressing addressing = call_.addressing;
    if constexpr (HAS_PAGES_OF_ONE) addressing.page_size = 1;  // which spares each key a division
    if constexpr (IS_PAGED) return place_in_pages(addressing, work_.sequence, j);
    return {IS_RAGGED ? work_.sequence.cache_row : key_head_.batch, work_.sequence.key_row(j)};
  }

  const Scoring& call_;
  const Work& work_;
  const Head key_head_;
};

// Calls `load(loader, work, has_sent)` for each item that has keys. That must call `has_sent` after each iteration.
template <typename Load>
INLINE void load_items(const Scoring& call, WorkChannel channel, Load load) {
  const auto let_scheduler_go_on = [&] {
    if constexpr (SERVES) __syncwarp();
    channel.release(!SERVES || leads_warp());
  };
  while (true) {
    const Work work = channel.receive();
    if (work.iteration_to_claim_at() == 0) let_scheduler_go_on();
    if (work.iterations == Work::NONE_LEFT) break;
    if (work.iterations == 0) continue;
    load(Loader(call, work), work, [&](int iteration) {
      if (iteration > 0 && iteration == work.iteration_to_claim_at()) let_scheduler_go_on();
    });
  }
  if constexpr (SERVES) await_copies();  // which must not outlive their thread
}
