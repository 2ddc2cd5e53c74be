"""Copies from the layouts that users have to those that the kernels need."""

import math

import triton
import triton.language as tl

from compiled_attn.kernels.arguments import (
    Matrix,
    Sizes,
    Strided,
    matrix,
)
from compiled_attn.kernels.triton_common.kernel import TritonKernel
from compiled_attn.kernels.triton_common.spec import Spec
from compiled_attn.kernels.triton_common.tiles import head_at, row_address
from compiled_attn.problem.layout import ALIGNMENT, Layout, ceil_div, round_up
from compiled_attn.runtime.launch import Constant, Integer, Pointer, Program


def add_aligned_copy(program: Program, view: Layout, variable: str) -> Layout:
    """Copies what `view`, which has the scores' axes, sees of its tensor. Rows of the copy start aligned."""
    *leading, queries, keys = view.shape
    alignment = ALIGNMENT // view.dtype.itemsize
    if variable not in program.buffers:
        copy = program.allocate(variable, Layout.packed(view.dtype, (*leading, queries, round_up(keys, alignment))))
        *strides, key_stride = (Integer(stride, 64) for stride in view.strides)
        source = Strided(Pointer(view), (*strides, Constant(1) if key_stride.value == 1 else key_stride), ())
        spec = Spec(queries=8, keys=256, alignment=alignment)
        blocks = math.prod(leading) * ceil_div(queries, spec.queries.value) * ceil_div(keys, spec.keys.value)
        args = source, matrix(copy), Sizes(*view.shape), Constant(spec)
        program.launch(TritonKernel(triton_aligned_copy), blocks, *args)
    return program.buffers[variable]._replace(shape=view.shape)


@triton.jit
def triton_aligned_copy(source: Strided, target: Matrix, sizes: Sizes, spec: tl.constexpr) -> None:
    """For TMA. Neighbouring programs take the same tile of different heads, which are often adjacent in the source."""
    heads, key_tiles = sizes.outer * sizes.batch * sizes.heads, tl.cdiv(sizes.keys, spec.keys)
    head, tile = head_at(tl.program_id(0) % heads, sizes.batch, sizes.heads), tl.program_id(0) // heads
    i = tile // key_tiles * spec.queries + tl.arange(0, spec.queries)[:, None]
    j = tile % key_tiles * spec.keys + tl.arange(0, spec.keys)[None, :]
    strides = source.strides
    start = source.data + head.outer * strides[0] + head.batch * strides[1] + head.head * strides[2]
    values = tl.load(start + i * strides[3] + j * strides[4], (i < sizes.queries) & (j < sizes.keys), 0)
    padded_keys = tl.cdiv(sizes.keys, spec.alignment) * spec.alignment
    tl.store(row_address(target, head, i) + j, values, (i < sizes.queries) & (j < padded_keys))
