"""Rewrites the forward for runtimes whose own attention can add a bias to the scores, and do nothing else."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compiled_attn.kernels.reference import whole
from compiled_attn.kernels.reference.blocks import padded
from compiled_attn.lowering.export.exported import in_plain_ops, with_plain_strides
from compiled_attn.problem.call import Call
from compiled_attn.problem.layout import RANK, padded_shape
from compiled_attn.problem.records import Problem, Scores
from compiled_attn.variant.expression import HIDDEN, KEY, SCORE, Expr, walk
from compiled_attn.variant.primitives import FILL

_FAR_FILL = -1e8  # a score may well lie below a nearer fill, and only the stored scores would tell
_FLOAT16_STEP_AT_FILL = 32


@torch.library.custom_op("compiled_attn::biased_attention", mutates_args=())
def biased_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, is_causal: bool) -> Tensor:
    """Such a runtime's attention. It has four dims, grouped heads and no scale, and aligns a causal mask top left."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1).float() for x in (key, value))
    scores = query.float() @ key.mT + (0 if bias is None else bias)
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), float("-inf"))
    return (scores.softmax(-1) @ value).to(query.dtype)


biased_attention.register_fake(lambda query, key, value, *_: query.new_empty((*query.shape[:-1], value.shape[-1])))


def lower_forward(problem: Problem, call: Call[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """`biased_attention` where that can express the call, and otherwise ordinary ops. Export drops unused results."""
    out, *statistics = in_plain_ops(problem, call)
    is_ordinary = not (problem.is_ragged or call.sinks is not None or call.dropout_p or problem.dtype == torch.float64)
    has_equal_dims = statically_known_true(problem.head_dim == problem.value_dim)
    is_bias = _is_additive(problem.scores.variant.score, problem.dtype) and not _has_wider_bias(problem)
    if is_ordinary and has_equal_dims and is_bias:
        out = whole.as_output(problem, _attend(problem, with_plain_strides(call)))
    return out, statistics[0], statistics[1]


def _attend(problem: Problem, call: Call[Tensor]) -> Tensor:
    query, key, value = map(padded, (call.query, call.key, call.value))
    query, shape, variant = query * call.scale, padded_shape(problem.scores.shape), problem.scores.variant

    def attend(query: Tensor, bias: Tensor | None) -> Tensor:
        if bias is not None:
            batch = shape[:2] if len(problem.scores.shape) == RANK else (-1, -1)
            bias = bias.expand(*batch, -1, *shape[-2:]).flatten(0, 1)
        inputs = (x.flatten(0, 1) for x in (query, key, value))
        return biased_attention(*inputs, bias, bias is None and variant.score is not SCORE).unflatten(0, shape[:2])

    if variant.score is SCORE or _is_only_causal(problem.scores):
        return attend(query, None)

    norms = _norms_of_products(query, key, problem.group_size)
    sizes = 2 * (norms.square() / shape[-1]).sqrt()  # of each row's larger products
    addend, fills_win = _addend(problem, call, sizes.amax())
    peak = addend.amax(-1, keepdim=True)
    has_key = peak != -math.inf
    bias = _narrowed(torch.where(has_key, addend, 0), torch.where(has_key, peak, 0), norms.amax(), problem.dtype)
    averages_values = fills_win | _rounds_away(variant.score, peak, sizes)
    return torch.where(has_key, attend(torch.where(averages_values, 0, query), bias), 0)


def _norms_of_products(query: Tensor, key: Tensor, group_size: int) -> Tensor:
    """Of each query's products with all keys, without forming those."""
    query, key = query.float(), key.float()
    gram = (key.mT @ key).unsqueeze(3).expand(-1, -1, -1, group_size, -1, -1).flatten(2, 3)
    return (query @ gram * query).sum(-1, keepdim=True).abs().sqrt()


def _addend(problem: Problem, call: Call[Tensor], size: Tensor) -> tuple[Tensor, Tensor | bool]:
    """What the variant adds to the products, and the rows in which no product of `size` beats a fill."""

    def scores_at(product: Tensor | float) -> Tensor:
        return whole.apply_variant(problem, call, whole.everything(problem), size.new_zeros([1] * RANK) + product)

    addend = scores_at(0)
    if all(node.args[2] is HIDDEN for node in walk(problem.scores.variant.score) if _is_selection(node)):
        return addend, False
    # A fill replaces its product, which no bias can do. So a row either hides its fills or drops all its products.
    fills = scores_at(-math.inf)
    fills_win = scores_at(size).amax(-1, keepdim=True) <= fills.amax(-1, keepdim=True)
    return torch.where((fills > -math.inf) & ~fills_win, -math.inf, addend), fills_win


def _rounds_away(score: Expr, peak: Tensor, sizes: Tensor) -> Tensor:
    """Whether eager loses a row's products in adding them to its largest bias, as where the row is all fill."""
    is_lost = peak + sizes == peak
    if any(node.op == "add_half" for node in walk(score)):
        return is_lost | ((peak <= FILL) & (sizes < _FLOAT16_STEP_AT_FILL / 2))
    return is_lost


def _narrowed(addend: Tensor, peak: Tensor, bound: Tensor, dtype: torch.dtype) -> Tensor:
    """Relative to each row's peak, a bias keeps its precision in 16 bits. Finite, it gives no runtime a NaN."""
    largest = torch.finfo(dtype).max
    floor = -largest / 2  # a runtime may multiply it by log2(e)
    # Products that could make up for the floor need the dtype's whole range beside them, and -inf.
    is_floor_safe = bound < -floor / 4
    bias = addend - torch.where(is_floor_safe, peak, peak - peak.clamp(0, largest))
    return torch.where(is_floor_safe & (bias < floor), floor, bias).to(dtype)


def _has_wider_bias(problem: Problem) -> bool:
    """The runtime would round it to the inputs' dtype, which ruins a large one that the product makes up for."""
    loads = (node for node in walk(problem.scores.variant.score) if node.op == "load" and KEY in node.sources)
    biases = filter(None, (problem.scores.tensors[node.value] for node in loads))
    return any(torch.promote_types(bias.dtype, problem.dtype) != problem.dtype for bias in biases)


def _is_additive(node: Expr, dtype: torch.dtype) -> bool:
    """Whether `node` is the score plus something else, wherever it is not a fill."""
    varying = [arg for arg in node.args if SCORE in arg.sources]
    if node is SCORE or len(varying) != 1:
        return node is SCORE
    is_sum = node.op in ("add", "add_half") or (node.op == "sub" and varying[0] is node.args[0])
    is_mask = node.op == "where" and varying[0] is node.args[1] and _is_far_fill(node.args[2], dtype)
    return (is_sum or is_mask) and _is_additive(varying[0], dtype)


def _is_selection(node: Expr) -> bool:
    return node.op == "where" and SCORE in node.sources


def _is_far_fill(node: Expr, dtype: torch.dtype) -> bool:
    return node.is_constant() and node.value <= max(_FAR_FILL, torch.finfo(dtype).min)


def _is_only_causal(scores: Scores) -> bool:
    if scores.variant.mixed_score is not SCORE or len(scores.variant.limits) != 1:
        return False
    ((direction, offset, weights),) = scores.variant.limits
    return direction > 0 and statically_known_true(offset + sum(w * scores.ints[slot] for slot, w in weights) == 0)
