"""Rewrites the forward for runtimes whose own attention can add a bias to the scores, and do nothing else."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compiled_attn.kernels.launch import Tensors
from compiled_attn.kernels.problem import RANK, Problem, Scores, padded_shape
from compiled_attn.kernels.reference import whole
from compiled_attn.kernels.reference.blocks import padded
from compiled_attn.lowering.exported import in_plain_ops
from compiled_attn.variant.expression import SCORE, Expr
from compiled_attn.variant.primitives import FILL


@torch.library.custom_op("compiled_attn::biased_attention", mutates_args=())
def biased_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, is_causal: bool) -> Tensor:
    """Such a runtime's attention. It has four dims, grouped heads and no scale, and aligns a causal mask top left."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1).float() for x in (key, value))
    scores = query.float() @ key.mT + (0 if bias is None else bias)
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), float("-inf"))
    return (scores.softmax(-1) @ value).to(query.dtype)


biased_attention.register_fake(lambda query, key, value, *_: query.new_empty((*query.shape[:-1], value.shape[-1])))


def lower_forward(problem: Problem, tensors: Tensors) -> tuple[Tensor, Tensor, Tensor]:
    """`biased_attention` where that can express the call, and otherwise ordinary ops. Export drops unused results."""
    out, *statistics = in_plain_ops(problem, tensors)
    is_ordinary = not (problem.ragged or problem.has_sinks or problem.dropout_p or problem.dtype == torch.float64)
    has_equal_dims = statically_known_true(problem.head_dim == problem.value_dim)
    if is_ordinary and has_equal_dims and _is_additive(problem.scores.variant.score):
        out = whole.as_output(problem, _attend(problem, tensors))
    return out, statistics[0], statistics[1]


def _attend(problem: Problem, tensors: Tensors) -> Tensor:
    query, key, value = (padded(tensors[name]) for name in ("query", "key", "value"))
    query, shape, variant = query * problem.scale, padded_shape(problem.scores.shape), problem.scores.variant

    def attend(query: Tensor, bias: Tensor | None) -> Tensor:
        if bias is not None:
            batch = shape[:2] if len(problem.scores.shape) == RANK else (-1, -1)
            bias = bias.expand(*batch, -1, *shape[-2:]).flatten(0, 1)
        inputs = (x.flatten(0, 1) for x in (query, key, value))
        return biased_attention(*inputs, bias, bias is None and variant.score is not SCORE).unflatten(0, shape[:2])

    if variant.score is SCORE or _is_only_causal(problem.scores):
        return attend(query, None)

    def shifted(score: float) -> Tensor:
        return whole.apply_variant(
            problem, tensors, whole.everything(problem), query.new_full([1] * RANK, score, dtype=torch.float32)
        )

    # Relative to each row's peak, a bias keeps its precision in 16 bits. Finite, it gives no runtime a NaN.
    addend = shifted(0)
    peak = addend.amax(-1, keepdim=True)
    has_key = peak > float("-inf")
    bias = torch.where(has_key, addend - peak, 0).clamp(min=FILL).to(problem.dtype)
    swallows_scores = shifted(1).amax(-1, keepdim=True) == peak  # a row that is all fill averages its values
    return torch.where(has_key, attend(torch.where(swallows_scores, 0, query), bias), 0)


def _is_additive(node: Expr) -> bool:
    """Whether `node` is the score plus something else, wherever it is not a fill."""
    varying = [arg for arg in node.args if SCORE in arg.sources]
    if node is SCORE or len(varying) != 1:
        return node is SCORE
    is_sum = node.op in ("add", "add_half") or (node.op == "sub" and varying[0] is node.args[0])
    is_mask = node.op == "where" and varying[0] is node.args[1] and node.args[2].is_fill()
    return (is_sum or is_mask) and _is_additive(varying[0])


def _is_only_causal(scores: Scores) -> bool:
    if scores.variant.mixed_score is not SCORE or len(scores.variant.limits) != 1:
        return False
    ((direction, offset, weights),) = scores.variant.limits
    return direction > 0 and statically_known_true(offset + sum(w * scores.ints[slot] for slot, w in weights) == 0)
