// Finds what is wrong with a sequence of a cache, as triton_common/faults.py does. A launch would slow decoding.
#pragma once
#include "sequences.cuh"

// For one key head of a sequence whose queries are not packed. Its page numbers are checked where they are read.
INLINE int cache_fault(const Addressing& addressing, const Sizes& sizes, Head key_head) {
  const Side& side = addressing.key;
  const int length = side.lengths ? __ldg(side.lengths + key_head.batch) : side.rows;
  const int skip = side.skips ? __ldg(side.skips + key_head.batch) : 0;
  const int row = addressing.key_rows ? __ldg(addressing.key_rows + key_head.batch) : 0;
  const auto is_wrong = [&](const Table<float>& descales) {
    const float descale = descales.data ? entry(descales, key_head.batch, key_head.head) : 1.f;
    return !(descale >= 0.f && descale < INF);
  };
  if (length == REPORTED_LENGTH) return REPORTED_FAULT;
  if (length < 0 || length > side.rows) return CACHE_SEQLENS_FAULT;
  if (length > 0 && (skip < 0 || skip > length)) return CACHE_LEFTPAD_FAULT;
  if (length == 0 || length == skip) return 0;
  if (length - skip > sizes.keys) return MASK_SIZE_FAULT;
  if (row < 0 || row >= addressing.cache_rows) return CACHE_BATCH_IDX_FAULT;
  const bool has_wrong_descale =
      HAS_DESCALES &&
      (is_wrong(addressing.query_descale) || is_wrong(addressing.key_descale) || is_wrong(addressing.value_descale));
  return has_wrong_descale ? DESCALE_FAULT : 0;
}

INLINE void report(const Addressing& addressing, int fault, int sequence) {
  if (fault != REPORTED_FAULT) *addressing.fault_word = fault | sequence << FAULT_BITS;
}
