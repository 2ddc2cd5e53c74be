"""The gradient of a bias that the backward's single pass adds up on its way; see bias_sums.cuh."""

import math

import torch
import triton
import triton.language as tl

from compiled_attn.kernels import arguments
from compiled_attn.kernels.arguments import (
    Matrix,
    Sizes,
    matrix,
)
from compiled_attn.kernels.steps.post_pass import added_matrices
from compiled_attn.kernels.triton_common.kernel import TritonKernel
from compiled_attn.kernels.triton_common.spec import Spec
from compiled_attn.kernels.triton_common.tiles import head_at, row_address
from compiled_attn.problem.layout import Layout, ceil_div, padded_shape
from compiled_attn.problem.records import BackwardProblem, Scores
from compiled_attn.runtime.driver import Clear
from compiled_attn.runtime.launch import Constant, Program
from compiled_attn.variant.expression import AXES, Expr

_KEYS_PER_ROW = 16
_TILE_QUERIES, _TILE_KEYS = 32, 64
# Beyond any of these, the Triton kernel measured faster.
_WIDEST_HEAD, _FEWEST_SHARERS, _MOST_PADDING = 64, 16, 1.4


def shared_bias(task: BackwardProblem, padded_queries: int, padded_keys: int) -> Expr | None:
    """A load whose gradient is the products', if adding that up is faster than computing the scores again."""
    problem, scores = task.forward, task.forward.scores
    if problem.head_dim > _WIDEST_HEAD or padded_queries * padded_keys > _MOST_PADDING * math.prod(scores.shape[-2:]):
        return None
    most_elements = math.prod(scores.shape) // _FEWEST_SHARERS
    return next((node for node in added_matrices(task) if math.prod(_shape(scores, node)) <= most_elements), None)


def add_bias_sums(program: Program, scores: Scores, bias: Expr, padded_queries: int, padded_keys: int) -> Layout:
    rows = padded_keys // _KEYS_PER_ROW, padded_queries * _KEYS_PER_ROW
    sums = program.allocate("bias_sums", Layout.packed(torch.float32, (*_shape(scores, bias)[:-2], *rows)))
    program.steps.append(Clear(sums))
    return sums


def add_bias_gradient(program: Program, scores: Scores, bias: Expr, sums: Layout) -> Layout:
    """Gives what `add_operand_sums` would."""
    tensor, shape = scores.tensors[bias.value], _shape(scores, bias)
    assert tensor is not None
    ordered = program.allocate(f"sums{bias.value}", Layout.packed(tensor.dtype, shape))
    args = matrix(sums), matrix(ordered, aligned=False), arguments.sizes(scores._replace(shape=shape))
    blocks = math.prod(shape[:-2]) * ceil_div(shape[-2], _TILE_QUERIES) * ceil_div(shape[-1], _TILE_KEYS)
    spec = Spec(queries=_TILE_QUERIES, keys=_TILE_KEYS)
    program.launch(TritonKernel(triton_bias_gradient), blocks, *args, Constant(spec))
    return ordered


def _shape(scores: Scores, load: Expr) -> tuple[int, ...]:
    return tuple(size if axis in load.args else 1 for axis, size in zip(AXES, padded_shape(scores.shape), strict=True))


@triton.jit
def triton_bias_gradient(sums: Matrix, target: Matrix, sizes: Sizes, spec: tl.constexpr) -> None:
    """Rounds the sums of bias_sums.cuh, and puts them in order."""
    query_tiles, key_tiles = tl.cdiv(sizes.queries, spec.queries), tl.cdiv(sizes.keys, spec.keys)
    head = head_at(tl.program_id(0) // key_tiles // query_tiles, sizes.batch, sizes.heads)
    first_query = tl.program_id(0) // key_tiles % query_tiles * spec.queries
    first_key = tl.program_id(0) % key_tiles * spec.keys
    rows = row_address(sums, head, first_key // 16 + tl.arange(0, spec.keys // 16)[:, None])
    tile = tl.load(rows + first_query * 16 + tl.arange(0, spec.queries * 16)[None, :])
    # The axes: 16 keys, 8 queries, a key, 2 queries, 8 keys, a query.
    tile = tile.reshape(spec.keys // 16, spec.queries // 8, 8, 4, 2, 2).permute(1, 3, 5, 0, 4, 2)
    i, j = first_query + tl.arange(0, spec.queries)[:, None], first_key + tl.arange(0, spec.keys)[None, :]
    exists = (i < sizes.queries) & (j < sizes.keys)
    tl.store(row_address(target, head, i) + j, tile.reshape(spec.queries, spec.keys), exists)
