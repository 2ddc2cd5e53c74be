"""Scores that are a sum of products, as in latent attention."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.sizes import ONE, Number, as_number
from compiled_attn.lowering.sites.lift.operands import Operands
from compiled_attn.variant.expression import SCORE, Expr, constant, substitute, walk
from compiled_attn.variant.primitives import Kind

# A further product's factor is applied to its queries, which must stay within the range of float16.
_LARGEST_FACTOR = 64


def as_one_product(score: Expr, others: Collection[Expr], operands: Operands) -> tuple[Expr, dict[Expr, Number]]:
    """`score` with `SCORE` for a weighted sum of itself and the `others`, and the weight of each that it reads."""
    products = {SCORE, *(product for product in others if product in score.sources)}
    total = next((node for node in walk(score) if products <= node.sources), None)
    if total is None or len(products) == 1 or products & substitute(score, {total: constant(1, Kind.FLOAT)}).sources:
        raise Decline("the products are not summed")
    weights, rest = dict.fromkeys(products, 0 * ONE), []
    for sign, term in _terms(total, 1):
        if products.isdisjoint(term.sources):
            rest.append(term if sign > 0 else -term)
        else:
            product, weight = _scaled_product(term, operands)
            weights[product] += sign * weight
    if (first := weights.pop(SCORE)).is_zero:
        raise Decline("a product has no weight")
    factors = {product: as_number(weights[product] / first) for product in others if product in weights}
    if any(
        isinstance(x, int | float) and not 1 / _LARGEST_FACTOR <= abs(x) <= _LARGEST_FACTOR for x in factors.values()
    ):
        raise Decline("the products' weights are far apart")
    return substitute(score, {total: sum(rest, SCORE * operands.number(as_number(first), Kind.FLOAT))}), factors


def _terms(total: Expr, sign: int) -> Iterator[tuple[int, Expr]]:
    if total.op in ("add", "add_half", "sub"):
        yield from _terms(total.args[0], sign)
        yield from _terms(total.args[1], -sign if total.op == "sub" else sign)
    else:
        yield sign, total


def _scaled_product(term: Expr, operands: Operands) -> tuple[Expr, Number]:
    weight = ONE
    while scaled := operands.split_factor(term):
        term, number = scaled
        weight *= number
    if term.op != "input":
        raise Decline("a product is changed before the sum")
    return term, weight
