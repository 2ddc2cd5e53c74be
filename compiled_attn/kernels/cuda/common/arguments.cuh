// The structs of kernels/arguments.py, member for member, and the positions that index them.
#pragma once
#include "types.cuh"

struct alignas(64) TensorMap {
  u64 opaque[16];
};

struct Head {
  int outer, batch, head;
};

struct Position {
  int outer, batch, head, i, j;
};

template <typename T>
struct Matrix {
  T* data;
  i64 outer_stride, batch_stride, head_stride;
  int row_stride;

  INLINE T* row(Head at, int row) const {
    return data + at.outer * outer_stride + at.batch * batch_stride + at.head * head_stride + i64(row) * row_stride;
  }
};

struct Sizes {
  int outer, batch, heads, queries, keys;
  int band_low, band_high;
  int group_size, heads_per_section;

  INLINE Head head_at(u32 flat) const {
    return {int(flat / heads / batch), int(flat / heads % batch), int(flat % heads)};
  }

  INLINE Head key_head(Head at) const { return {at.outer, at.batch, at.head / group_size}; }
  INLINE i64 flat_index(Head at) const { return (i64(at.outer) * batch + at.batch) * heads + at.head; }
};

struct Dropout {
  const u64* seed;
  u32 keep_threshold;
  float keep_scale;
};

struct Side {
  const int *starts, *lengths, *skips;
  int rows;
};

template <typename T>
struct Table {
  const T* data;
  int row_stride, column_stride;

  INLINE T operator()(int row, int column) const {
    return __ldg(data + i64(row) * row_stride + i64(column) * column_stride);
  }
};

struct Addressing {
  Side query, key;
  const int* key_rows;
  Table<int> pages;
  Table<float> query_descale, key_descale, value_descale;
  volatile int* fault_word;
  int cache_rows, page_count, page_size, spare_slots, chunk_size;
  i64 aligns_ends;
};

struct Parts {
  const int* schedule;
  int each, spare, queries;
};

template <typename T>
struct Results {
  Matrix<T> out;
  float *row_max, *log_sum;
};

struct PartialResults {
  float *out, *row_max, *log_sum;
};

template <typename VariantOperands>
struct ScoringWith {
  Sizes sizes;
  float scale;
  Dropout dropout;
  Addressing addressing;
  VariantOperands operands;
};

// Where a load of the variant lies in shared memory, and when; see staging.py.
struct StagedLoad {
  int offset, slabs, slab_bytes, rows, element_bytes;
  bool when_clear;
};

template <typename T, int RANK, bool UNIT_LAST_STRIDE>
struct Strided {
  struct Strides {
    i64 values[RANK];

    INLINE i64 operator[](int dim) const { return UNIT_LAST_STRIDE && dim == RANK - 1 ? 1 : values[dim]; }
  };

  const T* data;
  Strides strides;
  int sizes[RANK];
};

template <typename T>
struct Strided<T, 0, false> {
  const T* data;
};
