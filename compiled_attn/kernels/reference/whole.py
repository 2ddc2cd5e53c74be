"""The forward with no loop and no write in place, so that it traces with dynamic sizes and can be differentiated."""

from __future__ import annotations

import torch
from torch import Tensor

from compiled_attn.kernels.dropout import keep_scale
from compiled_attn.kernels.reference.blocks import Block, Evaluator, padded
from compiled_attn.problem.call import (
    Call,
)
from compiled_attn.problem.indices import index_check
from compiled_attn.problem.layout import padded_shape
from compiled_attn.problem.records import Problem, statistic_dtype
from compiled_attn.variant.expression import SCORE

_NEG_INF = float("-inf")


def forward(problem: Problem, call: Call[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """(out, row_max, log_sum), in quadratic memory."""
    block, rows = everything(problem), problem.query.shape[:-1]
    is_dropped = None
    if problem.call.dropout_p:
        is_dropped = torch.rand(block.shape, device=call.query.device) < problem.call.dropout_p
    out, row_max, total = attend(problem, call, block, is_dropped)
    return as_output(problem, out), row_max.reshape(rows), total.log().reshape(rows)


def everything(problem: Problem) -> Block:
    return Block._make(slice(0, size) for size in padded_shape(problem.scores.shape))


def attend(
    problem: Problem, call: Call[Tensor], block: Block, is_dropped: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the maximum and the sum of weights for a block of all heads, in five dimensions."""
    scores, dtype = scores_of(problem, call, block), statistic_dtype(problem.dtype)
    has_no_keys = isinstance(keys := scores.shape[-1], int) and keys == 0
    row_max = scores.sum(-1, keepdim=True) + _NEG_INF if has_no_keys else scores.amax(-1, keepdim=True)
    if call.sinks is not None:
        row_max = torch.maximum(row_max, sinks := call.sinks.to(dtype)[:, None, None])
    row_max = row_max.detach().masked_fill(row_max == _NEG_INF, 0)
    weights = (scores - row_max).exp()
    total = weights.sum(-1, keepdim=True)
    if call.sinks is not None:
        total = total + (sinks - row_max).exp()
    if is_dropped is not None:
        weights = weights.masked_fill(is_dropped, 0) * keep_scale(problem.call.dropout_p)
    out = _grouped_product(weights, padded(call.value)[..., block.keys, :].to(dtype), problem.group_size)
    return out / total.masked_fill(total == 0, 1), row_max, total


def scores_of(problem: Problem, call: Call[Tensor], block: Block) -> Tensor:
    rows = (call.query, block.queries), (call.key, block.keys)
    query, key = (padded(tensor)[..., span, :].to(statistic_dtype(problem.dtype)) for tensor, span in rows)
    return apply_variant(problem, call, block, _grouped_product(query * problem.call.scale, key.mT, problem.group_size))


def apply_variant(problem: Problem, call: Call[Tensor], block: Block, raw: Tensor) -> Tensor:
    """`raw` and the result broadcast to the block's shape."""
    evaluate = Evaluator(problem.scores, call.tensors, raw.dtype, raw.device)
    scores = torch.broadcast_tensors(evaluate(problem.scores.variant.score, block, {SCORE: raw}), raw)[0]
    if check := index_check(problem.scores):
        is_outside = Evaluator(check.scores, call.tensors, raw.dtype, raw.device)(check.is_outside, block, {})
        scores = scores.masked_fill(is_outside, float("nan"))
    return scores


def as_output(problem: Problem, out: Tensor) -> Tensor:
    """With the dtype, shape and strides that the op's result has."""
    out = out.to(problem.dtype).reshape(problem.out.shape)
    return out.transpose(-3, -2).contiguous().transpose(-3, -2) if problem.call.heads_inner else out.contiguous()


def _grouped_product(rows: Tensor, matrices: Tensor, group: int) -> Tensor:
    return rows @ matrices.unsqueeze(3).expand(-1, -1, -1, group, -1, -1).flatten(2, 3)
