// Work items: which tile of queries a block takes next, and which tiles of keys it visits for them.
#pragma once
#include "generated.cuh"

INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }

struct Work {
  static constexpr int NONE_LEFT = -1;

  Head head;
  int first_query;
  // The first `mixed` visits go to tiles that the band, a mask or the end of the keys touches; the rest are clear.
  int mixed, visits;
  const int* listed;      // with a tile map, the tiles in order
  int first, first_clear;  // without, the band's first tile and the first of its clear ones

  INLINE int first_key(int visit) const {
    if constexpr (HAS_TILE_MAP) return __ldg(listed + visit) * TILE_KEYS;
    if (visit >= mixed) return (first_clear + visit - mixed) * TILE_KEYS;
    const int tile = first + visit;
    return (tile < first_clear ? tile : tile + visits - mixed) * TILE_KEYS;
  }
};

// Heads go in sections whose keys and values fit the L2 cache. Within a section the last tiles of queries, which a
// causal mask makes the longest, go first.
INLINE Work work_at(u32 item, const Sizes& sizes, const Matrix<const int>& tile_lists) {
  const u32 heads = sizes.outer * sizes.batch * sizes.heads, tiles = ceil_div(sizes.queries, TILE_QUERIES);
  Work work = {};
  if (item >= heads * tiles) {
    work.visits = Work::NONE_LEFT;
    return work;
  }
  const u32 section_heads = min(u32(sizes.heads_per_section), heads);
  const u32 first_head = item / (section_heads * tiles) * section_heads;
  const u32 rank = item - first_head * tiles, count = min(section_heads, heads - first_head);
  const u32 head = first_head + rank % count, batch = head / sizes.heads;
  const int tile = tiles - 1 - rank / count;
  work.head = {int(batch / sizes.batch), int(batch % sizes.batch), int(head % sizes.heads)};
  work.first_query = tile * TILE_QUERIES;

  if constexpr (HAS_TILE_MAP) {
    const int* const list = tile_lists.row(work.head, tile);
    work.mixed = list[0];
    work.visits = list[1];
    work.listed = list + 2;
  } else {
    const int top = work.first_query, bottom = min(top + TILE_QUERIES, sizes.queries) - 1;
    work.first = max(top + sizes.band_low, 0) / TILE_KEYS;
    const int end = max(ceil_div(min(bottom + sizes.band_high + 1, sizes.keys), TILE_KEYS), work.first);
    work.first_clear = min(ceil_div(max(bottom + sizes.band_low, 0), TILE_KEYS), end);
    const int clear = max(min(top + sizes.band_high + 1, sizes.keys) / TILE_KEYS - work.first_clear, 0);
    work.visits = end - work.first;
    work.mixed = work.visits - clear;
  }
  return work;
}
