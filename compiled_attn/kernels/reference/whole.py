"""The forward on all scores at once. It takes quadratic memory, but has no loop, and so traces with dynamic sizes."""

from __future__ import annotations

import torch

from compiled_attn.kernels.dropout import keep_scale
from compiled_attn.kernels.launch import Tensors
from compiled_attn.kernels.problem import Problem, padded_shape, statistic_dtype
from compiled_attn.kernels.reference.blocks import Block, Evaluator, padded
from compiled_attn.variant.expression import SCORE

_NEG_INF = float("-inf")


def forward(problem: Problem, tensors: Tensors) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """(out, row_max, log_sum)."""
    scores, dtype = all_scores(problem, tensors), statistic_dtype(problem.dtype)
    row_max = scores.amax(-1, keepdim=True)
    if problem.has_sinks:
        row_max = torch.maximum(row_max, sinks := tensors["sinks"].to(dtype)[:, None, None])
    row_max = row_max.masked_fill(row_max == _NEG_INF, 0)
    weights = (scores - row_max).exp()
    total = weights.sum(-1, keepdim=True)
    if problem.has_sinks:
        total = total + (sinks - row_max).exp()
    if problem.dropout_p:
        weights = weights.masked_fill(torch.rand_like(weights) < problem.dropout_p, 0) * keep_scale(problem.dropout_p)
    out = _grouped_product(weights, padded(tensors["value"]).to(dtype), problem.group_size) / total.masked_fill(
        total == 0, 1
    )
    rows = problem.query.shape[:-1]
    return as_output(problem, out), row_max.reshape(rows), total.log().reshape(rows)


def all_scores(problem: Problem, tensors: Tensors) -> torch.Tensor:
    query, key = (padded(tensors[name]).to(statistic_dtype(problem.dtype)) for name in ("query", "key"))
    return apply_variant(problem, tensors, _grouped_product(query * problem.scale, key.mT, problem.group_size))


def apply_variant(problem: Problem, tensors: Tensors, raw: torch.Tensor) -> torch.Tensor:
    """`raw` and the result broadcast to the scores' padded shape."""
    everything = Block._make(slice(0, size) for size in padded_shape(problem.scores.shape))
    evaluate = Evaluator(problem.scores, tensors, raw.dtype, raw.device)
    scores = evaluate(problem.scores.variant.score, everything, {SCORE: raw})
    return torch.broadcast_tensors(scores, raw)[0]


def as_output(problem: Problem, out: torch.Tensor) -> torch.Tensor:
    """With the dtype, shape and strides that the op's result has."""
    out = out.to(problem.dtype).reshape(problem.out.shape)
    return out.transpose(-3, -2).contiguous().transpose(-3, -2) if problem.heads_inner else out.contiguous()


def _grouped_product(rows: torch.Tensor, matrices: torch.Tensor, group: int) -> torch.Tensor:
    return rows @ matrices.unsqueeze(3).expand(-1, -1, -1, group, -1, -1).flatten(2, 3)
