// Where a sequence lies, if sequences are packed or cached. It follows triton_common/sequences.py, and clamps as that
// does. What needed clamping is a fault, which faults.cuh or a later launch finds.
#pragma once
#include "generated.cuh"

INLINE int clamp(int value, int low, int high) { return min(max(value, low), high); }

struct Span {
  int start, length;
};

INLINE Span span(const Side& side, int batch, int longest) {
  int start = 0, end = side.rows;
  if (side.starts) {
    start = clamp(__ldg(side.starts + batch), 0, end);
    end = clamp(__ldg(side.starts + batch + 1), start, end);
  }
  if (side.lengths) end = start + clamp(__ldg(side.lengths + batch), 0, end - start);
  if (side.skips) start = clamp(__ldg(side.skips + batch), start, end);
  return {start, min(end - start, longest)};
}

// The last of `count` sequences whose `first` is at most `index`.
template <typename First>
INLINE int bisect(int index, int count, First first) {
  int found = 0;
  NO_UNROLL for (; count > 1; count -= count / 2) {
    if (first(found + count / 2) <= index) found += count / 2;
  }
  return found;
}

// Packed sequences' tiles of ROWS, with `spare` more for each.
template <int ROWS>
struct Slots {
  const Side& side;
  int spare = 1;

  INLINE int operator()(int batch) const {
    return clamp(__ldg(side.starts + batch), 0, side.rows) / ROWS + batch * spare;
  }
};

// Without IS_RAGGED it is never filled in, and its functions do without it.
struct Sequence {
  Span query, key;
  int cache_row;
  int padded_start;  // in the backward's scratch
  float score_descale, value_descale;

  INLINE int query_row(int i) const { return IS_RAGGED ? query.start + i : i; }
  INLINE int key_row(int j) const { return IS_RAGGED ? key.start + j : j; }
  INLINE int padded_row(int i) const { return IS_RAGGED ? padded_start + i : i; }
};

INLINE Sequence sequence_at(const Addressing& addressing, const Sizes& sizes, Head head) {
  const auto descale = [&](const Table<float>& table) {
    return table.data ? entry(table, head.batch, head.head / sizes.group_size) : 1.f;
  };
  const int row = addressing.key_rows ? __ldg(addressing.key_rows + head.batch) : head.batch;
  return {span(addressing.query, head.batch, sizes.queries),
          span(addressing.key, head.batch, sizes.keys),
          clamp(row, 0, addressing.cache_rows - 1),
          addressing.query.starts
              ? Slots<PADDED_ROWS>{addressing.query, addressing.spare_slots}(head.batch) * PADDED_ROWS
              : 0,
          descale(addressing.query_descale) * descale(addressing.key_descale),
          descale(addressing.value_descale)};
}

// As if the call had only this sequence's lengths.
template <typename Operands>
INLINE decltype(auto) localised(const ScoringWith<Operands>& call, const Sequence& sequence) {
  if constexpr (IS_RAGGED) {
    ScoringWith<Operands> scoring = call;
    const int shift = call.addressing.aligns_ends ? sequence.key.length - sequence.query.length : 0;
    scoring.sizes.queries = sequence.query.length, scoring.sizes.keys = sequence.key.length;
    scoring.sizes.band_low += shift, scoring.sizes.band_high += shift, scoring.operands.ints[0] += shift;
    // A folded scale must keep the scores' order, and their -inf.
    if constexpr (HAS_DESCALES)
      scoring.scale *= sequence.score_descale < 0 ? INF - INF : sequence.score_descale + 1e-30f;
    return scoring;
  } else {
    return call;
  }
}

// Of a localised call: the first key that any query sees. Slots and page numbers before it may hold anything.
template <typename Operands>
INLINE int first_seen_key(const ScoringWith<Operands>& scoring) {
  if constexpr (SKIPS_FIRST_KEYS) {
    const int chunk = scoring.addressing.chunk_size, first_query = max(scoring.operands.ints[0], 0);
    return max(scoring.sizes.band_low, chunk ? first_query / chunk * chunk : 0);
  } else {
    return 0;
  }
}

// Which head this is among those of the queries' tensor.
INLINE i64 stored_index(const Addressing& addressing, const Sizes& sizes, Head head) {
  return IS_RAGGED && addressing.query.starts ? head.head : flat_index(sizes, head);
}

// Where a key of a paged cache is.
struct Place {
  int page, row;
  bool is_clamped = false;
};

INLINE Place place_in_pages(const Addressing& addressing, const Sequence& sequence, int j) {
  const u32 slot = sequence.key_row(j), page_size = addressing.page_size;
  const int listed = entry(addressing.pages, sequence.cache_row, slot / page_size);
  const int page = clamp(listed, 0, addressing.page_count - 1);
  return {page, int(slot % page_size), page != listed};
}
