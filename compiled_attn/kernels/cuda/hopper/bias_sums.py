"""The gradient of a bias that the backward's single pass adds up on its way; see bias_sums.cuh."""

from __future__ import annotations

import math

import torch

from compiled_attn.kernels import arguments
from compiled_attn.kernels.arguments import Matrix
from compiled_attn.kernels.triton.copy import triton_bias_gradient
from compiled_attn.kernels.triton.runtime import TritonKernel
from compiled_attn.kernels.triton.spec import Spec
from compiled_attn.problem.layout import Layout, ceil_div, padded_shape
from compiled_attn.problem.records import BackwardProblem, Scores
from compiled_attn.runtime import driver
from compiled_attn.runtime.launch import Constant, HostCall, Launch, Program
from compiled_attn.variant.derivative import gradient
from compiled_attn.variant.expression import AXES, KEY, QUERY, SCORE, Expr

_KEYS_PER_ROW = 16
_TILE_QUERIES, _TILE_KEYS = 32, 64
# Beyond any of these, the Triton kernel measured faster.
_WIDEST_HEAD, _FEWEST_SHARERS, _MOST_PADDING = 64, 16, 1.4


def shared_bias(task: BackwardProblem, padded_queries: int, padded_keys: int) -> Expr | None:
    """A load whose gradient is the products', if adding that up is faster than computing the scores again."""
    problem, scores, variant = task.forward, task.forward.scores, task.forward.scores.variant
    if problem.head_dim > _WIDEST_HEAD or padded_queries * padded_keys > _MOST_PADDING * math.prod(scores.shape[-2:]):
        return None
    for node in map(variant.differentiable_load, task.grad_slots):
        is_added = gradient(variant.shown_score, node) is gradient(variant.shown_score, SCORE)
        is_shared = math.prod(_shape(scores, node)) * _FEWEST_SHARERS <= math.prod(scores.shape)
        if is_added and is_shared and QUERY in node.args and KEY in node.args:
            return node
    return None


def add_bias_sums(program: Program, scores: Scores, bias: Expr, padded_queries: int, padded_keys: int) -> Matrix:
    rows = padded_keys // _KEYS_PER_ROW, padded_queries * _KEYS_PER_ROW
    layout = Layout.packed(torch.float32, (*_shape(scores, bias)[:-2], *rows))
    program.launches.append(Launch(HostCall(driver.clear), 1, (program.allocate("bias_sums", layout),)))
    return arguments.matrix("bias_sums", layout)


def add_bias_gradient(program: Program, scores: Scores, bias: Expr, sums: Matrix) -> None:
    """Leaves "sums<slot>", as `add_tensor_gradient` does."""
    tensor, shape, name = scores.tensors[bias.value], _shape(scores, bias), f"sums{bias.value}"
    assert tensor is not None
    program.allocate(name, layout := Layout.packed(tensor.dtype, shape))
    spec = Spec(queries=_TILE_QUERIES, keys=_TILE_KEYS)
    args = sums, arguments.matrix(name, layout, aligned=False), arguments.sizes(scores._replace(shape=shape))
    blocks = math.prod(shape[:-2]) * ceil_div(shape[-2], _TILE_QUERIES) * ceil_div(shape[-1], _TILE_KEYS)
    program.launches.append(Launch(TritonKernel(triton_bias_gradient), blocks, (*args, Constant(spec))))


def _shape(scores: Scores, load: Expr) -> tuple[int, ...]:
    return tuple(size if axis in load.args else 1 for axis, size in zip(AXES, padded_shape(scores.shape), strict=True))
