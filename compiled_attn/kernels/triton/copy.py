"""Copies a mask or a bias into a layout that TMA can read."""

import triton
import triton.language as tl

from compiled_attn.kernels.arguments import Matrix, Sizes, Strided
from compiled_attn.kernels.triton.tiles import head_at, row_address


@triton.jit
def triton_aligned_copy(source: Strided, target: Matrix, sizes: Sizes, spec: tl.constexpr) -> None:
    """Neighbouring programs take the same tile of different heads, which are often adjacent in the source."""
    heads, key_tiles = sizes.outer * sizes.batch * sizes.heads, tl.cdiv(sizes.keys, spec.keys)
    head, tile = head_at(tl.program_id(0) % heads, sizes.batch, sizes.heads), tl.program_id(0) // heads
    i = tile // key_tiles * spec.queries + tl.arange(0, spec.queries)[:, None]
    j = tile % key_tiles * spec.keys + tl.arange(0, spec.keys)[None, :]
    strides = source.strides
    start = source.data + head.outer * strides[0] + head.batch * strides[1] + head.head * strides[2]
    values = tl.load(start + i * strides[3] + j * strides[4], (i < sizes.queries) & (j < sizes.keys), 0)
    padded_keys = tl.cdiv(sizes.keys, spec.alignment) * spec.alignment
    tl.store(row_address(target, head, i) + j, values, (i < sizes.queries) & (j < padded_keys))
