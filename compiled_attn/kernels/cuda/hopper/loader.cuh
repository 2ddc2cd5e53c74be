// How a forward's queries, keys and values get into shared memory.
//
// TMA brings all that lies in boxes, and one thread is then loader enough. A kernel that SERVES has whole warps. They
// gather its queries, look pages up side by side, and with GATHERS_KEYS also gather keys that TMA cannot read.
#pragma once
#include "gather.cuh"
#include "schedule.cuh"

constexpr int QUERY_WRITERS = SERVES ? 32 * LOADERS : 1, KEY_WRITERS = GATHERS_KEYS ? 32 * LOADERS : 1;
// Keys that no query sees may be NaN, which a weight of 0 would not hide. Gathering leaves them out, but TMA cannot.
constexpr bool LOADS_UNSEEN_KEYS = SKIPS_FIRST_KEYS && !GATHERS_KEYS;

// For one item.
template <typename T = Cached>
class Loader {
 public:
  INLINE Loader(const Scoring& call, const Work& work)
      : call_(call), work_(work), key_head_(key_head_of(call.sizes, work.head)) {}

  // A consumer's 64 rows, from `first_row` of the tile on.
  template <int WIDTH, typename Ring>
  INLINE void send_queries(Ring& ring, const TensorMap& tensor, int first_row) const {
    auto& tile = ring.reserve();
    tile.load(tensor, query_corner(work_.sequence, work_.head, work_.first_row + first_row),
              ring.publish().arrive_expecting(sizeof(tile)));
  }

  template <int WIDTH, typename Ring>
  INLINE void send_queries(Ring& ring, const Matrix<const Query>& queries, int first_row) const {
    const auto rows = query_rows(queries, first_row);
    rows.template start_copies<WIDTH>(shared_address(&ring.reserve()));
    ring.publish().arrive_after_copies();
  }

  INLINE GatheredRows<Query, WARPGROUP_ROWS> query_rows(const Matrix<const Query>& queries, int first_row) const {
    const int first = work_.first_row + first_row, count = sizes().queries * PACKED_HEADS;
    return {{0, max(count - first, 0)}, [&](int row) {
              const Head head = {work_.head.outer, work_.head.batch, work_.head.head + head_in(first + row)};
              return row_address(queries, head, work_.sequence.query_row(query_in(first + row)));
            }};
  }

  // Or values: WIDTH columns from `first_column` on.
  template <int WIDTH, typename Ring>
  INLINE void send_keys(Ring& ring, const TensorMap& tensor, int first_key, int first_column = 0) const {
    // From pages, a tile comes in boxes that each lie in one, and a lane takes each.
    const int row = PAGED_ROWS == 0 ? 0 : threadIdx.x % 32 * PAGED_ROWS;
    const Corner corner =
        PAGED_ROWS == 0 ? key_corner(work_.sequence, key_head_, first_key) : paged_corner(first_key + row);
    auto& tile = ring.reserve();
    Barrier& loaded = ring.publish();
    if constexpr (PAGED_ROWS == 0) {
      if (!SERVES || is_elected()) tile.load(tensor, corner, loaded.arrive_expecting(sizeof(tile)), 0, first_column);
    } else {
      if (leads_warp()) loaded.arrive_expecting(sizeof(tile));
      __syncwarp();
      if (row < TILE_KEYS) tile.load(tensor, corner, loaded, row, first_column);
    }
  }

  template <int WIDTH, typename Ring>
  INLINE void send_keys(Ring& ring, const Matrix<const T>& cache, int first_key, int first_column = 0) {
    const int first = max(first_seen_key(localised(call_, work_.sequence)) - first_key, 0), count = sizes().keys;
    const GatheredRows<T, TILE_KEYS> rows({first, max(count - first_key - first, 0)}, [&](int row) {
      const Place place = place_of(min(first_key + row, count - 1));
      return row_address(cache, {key_head_.outer, place.page, key_head_.head}, place.row);
    });
    const u32 tile = shared_address(&ring.reserve());
    rows.template start_copies<WIDTH>(tile, first_column);
    if constexpr (sizeof(T) < sizeof(Query)) {
      widener_.add(tile, WIDTH, ring.publish());
    } else {
      ring.publish().arrive_after_copies();
    }
  }

  INLINE void finish() {
    if constexpr (sizeof(T) < sizeof(Query)) widener_.finish();
  }

 private:
  INLINE Sizes sizes() const { return localised(call_, work_.sequence).sizes; }

  INLINE Place place_of(int j) const {
    if constexpr (IS_PAGED) return place_in_pages(call_.addressing, work_.sequence, j);
    return {IS_RAGGED ? work_.sequence.cache_row : key_head_.batch, work_.sequence.key_row(j)};
  }

  INLINE Corner paged_corner(int j) const {
    const Place place = place_of(min(j, sizes().keys - 1));
    return corner_in({place.row, clamp(sizes().keys - j, 1, PAGED_ROWS)}, {0, place.page, key_head_.head}, 0);
  }

  const Scoring& call_;
  const Work& work_;
  const Head key_head_;
  Widener<T> widener_;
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
    Loader loader(call, work);
    load(loader, work, [&](int iteration) {
      if (iteration > 0 && iteration == work.iteration_to_claim_at()) let_scheduler_go_on();
    });
    loader.finish();
  }
  if constexpr (SERVES) await_copies();  // which must not outlive their thread
}
