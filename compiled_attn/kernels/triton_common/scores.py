"""From a tile of q·k products to scores, weights and their gradients."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from compiled_attn.kernels import arguments
from compiled_attn.kernels.arguments import Operands, Scoring
from compiled_attn.kernels.triton_common.dropout import keep_mask
from compiled_attn.kernels.triton_common.tiles import Position, is_inside

LOG2_E = tl.constexpr(1.4426950408889634)
INF = tl.constexpr(float("inf"))
PRODUCT_ERROR = tl.constexpr(2.0**-arguments.PRODUCT_BITS)


class Normaliser(NamedTuple):
    """A row's softmax denominator, ready for exp2. The logarithm is +inf in a row with no key, which weighs 0."""

    row_max: Any
    log2_sum: Any


@triton.jit
def products_of(
    rows: tl.tensor, columns: tl.tensor, spec: tl.constexpr, KEYS_ARE_ROWS: tl.constexpr = False
) -> tl.tensor:
    """q·k, with the same bits either way round. Otherwise the backward would miss a large row maximum."""
    if spec.precision == "tf32x3":
        left, right = _tf32_terms(rows), _tf32_terms(columns.T)
        FIRST: tl.constexpr = 0 if KEYS_ARE_ROWS else 1
        rest = tl.dot(left[FIRST], right[1 - FIRST], input_precision="tf32")
        rest = tl.dot(left[1 - FIRST], right[FIRST], rest, input_precision="tf32")
        rest = tl.where(rest == rest, rest, 0.0)  # an infinity's second term is NaN
        products = tl.dot(left[0], right[0], rest, input_precision="tf32")
    else:
        products = tl.dot(rows, columns.T, input_precision=spec.precision)
    return products


@triton.jit
def _tf32_terms(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    rounded = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1)
    return rounded, x - rounded


@triton.jit
def evaluate(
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
    scores = products * scoring.scale
    if MIXED:
        scores = tl.where(
            is_inside(at, scoring.sizes, spec.has_band),
            evaluate(spec.mixed_score, scores, None, at, scoring, spec),
            -INF,
        )
    else:
        # Adding 0 keeps a last product from fusing with the row's maximum, which a large score would then miss.
        scores = evaluate(spec.clear_score, scores, None, at, scoring, spec) + 0.0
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
def weights_of(
    products: tl.tensor, normaliser: Normaliser, at: Position, scoring: Scoring, MIXED: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    lowered = apply_variant(products, at, scoring, MIXED, spec) - normaliser.row_max
    if spec.sums_differently:  # a score that misses the maximum only by the order of its sum is the maximum
        size = tl.minimum(tl.abs(products * scoring.scale), tl.abs(normaliser.row_max))
        lowered = tl.where(tl.abs(lowered) < size * PRODUCT_ERROR, 0.0, lowered)
    return tl.exp2(lowered * LOG2_E - normaliser.log2_sum)


@triton.jit
def backward_tile(
    stationary: tl.tuple,
    streamed: tl.tuple,
    normaliser: Normaliser,
    delta: tl.tensor,
    at: Position,
    first_query: tl.tensor,
    first_key: tl.tensor,
    scoring: Scoring,
    MIXED: tl.constexpr,
    spec: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weights, those that dropout kept, not yet scaled up, and the gradient of what `spec` differentiates.

    `stationary` gives the rows and `streamed` the columns. One holds keys and values, the other queries and `grad_out`.
    """
    products = products_of(stationary[0], streamed[0], spec, KEYS_ARE_ROWS=at.i.shape[1] > 1)
    weights = weights_of(products, normaliser, at, scoring, MIXED, spec)
    grad_weights = _cancelling_product(stationary[1], streamed[1], spec)
    kept = weights
    if scoring.dropout.seed is not None:
        keep = keep_mask(at, first_query, first_key, scoring)
        kept = tl.where(keep, weights, 0.0)
        grad_weights = tl.where(keep, grad_weights, 0.0) * scoring.dropout.keep_scale
    grad = weights * (grad_weights - delta)
    if not MIXED:
        grad = evaluate(spec.clear_gradient, products * scoring.scale, grad, at, scoring, spec)
    elif not spec.gradient_is_identity:
        grad = evaluate(spec.mixed_gradient, products * scoring.scale, grad, at, scoring, spec)
        grad = tl.where(is_inside(at, scoring.sizes, spec.has_band), grad, 0.0)
    return weights, kept, tl.broadcast_to(grad, products.shape)
