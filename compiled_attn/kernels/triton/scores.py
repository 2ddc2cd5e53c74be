"""From a tile of q·k products to scores, weights and their gradients."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from compiled_attn.kernels.arguments import Operands, Scoring
from compiled_attn.kernels.triton.dropout import keep_mask
from compiled_attn.kernels.triton.tiles import Position, is_inside

LOG2_E = tl.constexpr(1.4426950408889634)
INF = tl.constexpr(float("inf"))


class Normaliser(NamedTuple):
    """A row's softmax denominator, ready for exp2. Logarithms are +inf in a row with no key, so that it weighs 0."""

    row_max: Any
    log2_sum: Any
    log2_total: Any  # both in one number, which loses the sum beside a fill


@triton.jit
def in_base_2(row_max: tl.tensor) -> tl.tensor:
    """Stays finite for a sink of finfo.min, or a hidden score would then give -inf + inf."""
    return tl.maximum(row_max, -1e38) * LOG2_E


@triton.constexpr_function
def folds_scale(mixed: bool, spec: Any) -> bool:
    return spec.folds_scale and (spec.only_hides or not mixed)


@triton.jit
def _evaluate(
    function: tl.constexpr, scores: tl.tensor, grad: tl.tensor, at: Position, scoring: Scoring, spec: tl.constexpr
) -> tl.tensor:
    given = scoring.operands
    if spec.aligns_ends:  # `scoring` says so too, but Triton turns its numbers into run-time values
        first_query = given.ints[0] + scoring.sizes.keys - scoring.sizes.queries
        ints = (first_query,) + given.ints[1:]  # noqa: RUF005 (Triton cannot unpack)
        result = function(scores, grad, at, Operands(given.tensors, ints, given.floats))
    else:
        result = function(scores, grad, at, given)
    return result


@triton.jit
def apply_variant(
    products: tl.tensor, at: Position, scoring: Scoring, MIXED: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    """The scores; where `folds_scale`, still without their scale."""
    scores = products if folds_scale(MIXED, spec) else products * scoring.scale
    if MIXED:
        scores = tl.where(
            is_inside(at, scoring.sizes, spec.has_band),
            _evaluate(spec.mixed_score, scores, None, at, scoring, spec),
            -INF,
        )
    else:
        scores = _evaluate(spec.clear_score, scores, None, at, scoring, spec)
    return tl.broadcast_to(scores, products.shape)


@triton.jit
def _cancelling_product(rows: tl.tensor, columns: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Tensor cores truncate their running sums, and delta's cancelling shows a long one's drift. So it has 4 parts."""
    if spec.precision == "tf32x3" and rows.shape[1] > 128:
        left = rows.reshape(rows.shape[0], 4, rows.shape[1] // 4).permute(1, 0, 2)
        right = columns.reshape(columns.shape[0], 4, columns.shape[1] // 4).permute(1, 2, 0)
        product = tl.sum(tl.dot(left, right, input_precision=spec.precision), 0)
    else:
        product = tl.dot(rows, columns.T, input_precision=spec.precision)
    return product


@triton.jit
def backward_tile(
    own: tl.tuple,
    visited: tl.tuple,
    normaliser: Normaliser,
    delta: tl.tensor,
    at: Position,
    first_query: tl.tensor,
    first_key: tl.tensor,
    scoring: Scoring,
    MIXED: tl.constexpr,
    spec: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The weights that dropout kept, not yet scaled up, and the gradient of what `spec` differentiates.

    `own` gives the rows and `visited` the columns. One holds keys and values, the other queries and `grad_out`.
    """
    products = tl.dot(own[0], visited[0].T, input_precision=spec.precision)
    scores = apply_variant(products, at, scoring, MIXED, spec)
    if folds_scale(MIXED, spec):
        weights = tl.exp2(scores * (scoring.scale * LOG2_E) - normaliser.log2_total)
    else:
        weights = tl.exp2((scores - normaliser.row_max) * LOG2_E - normaliser.log2_sum)
    grad_weights = _cancelling_product(own[1], visited[1], spec)
    kept = weights
    if scoring.dropout.seed is not None:
        keep = keep_mask(at, first_query, first_key, scoring)
        kept = tl.where(keep, weights, 0.0)
        grad_weights = tl.where(keep, grad_weights, 0.0) * scoring.dropout.keep_scale
    grad = weights * (grad_weights - delta)
    if not MIXED:
        grad = _evaluate(spec.clear_gradient, products * scoring.scale, grad, at, scoring, spec)
    elif not spec.gradient_is_identity:
        grad = _evaluate(spec.mixed_gradient, products * scoring.scale, grad, at, scoring, spec)
        grad = tl.where(is_inside(at, scoring.sizes, spec.has_band), grad, 0.0)
    return kept, tl.broadcast_to(grad, products.shape)
