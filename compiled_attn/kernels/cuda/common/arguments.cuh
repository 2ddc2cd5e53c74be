// The structs of kernels/arguments.py, and the positions that index them.
#pragma once
#include "types.cuh"

#include "structs.cuh"  // printed by structs.py

struct alignas(64) TensorMap {
  u64 opaque[16];
};

struct Head {
  int outer, batch, head;
};

struct Position {
  int outer, batch, head, i, j;

  INLINE u32 i_over_16() const { return u32(i) / 16; }
  INLINE u32 j_over_16() const { return u32(j) / 16; }
};

template <typename T>
INLINE T* row_address(const Matrix<T>& matrix, Head at, int row) {
  return matrix.data + at.outer * matrix.outer_stride + at.batch * matrix.batch_stride + at.head * matrix.head_stride +
         i64(row) * matrix.row_stride;
}

template <typename T>
INLINE T entry(const Table<T>& table, int row, int column) {
  return __ldg(table.data + i64(row) * table.row_stride + i64(column) * table.column_stride);
}

INLINE Head head_at(const Sizes& sizes, u32 flat) {
  return {int(flat / sizes.heads / sizes.batch), int(flat / sizes.heads % sizes.batch), int(flat % sizes.heads)};
}

INLINE Head key_head_of(const Sizes& sizes, Head at) { return {at.outer, at.batch, at.head / sizes.group_size}; }
INLINE i64 flat_index(const Sizes& sizes, Head at) {
  return (i64(at.outer) * sizes.batch + at.batch) * sizes.heads + at.head;
}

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
