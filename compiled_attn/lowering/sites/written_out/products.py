"""Matrix products of every spelling, as einsums."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from compiled_attn.lowering.graph.coordinates import Coordinates, Dim, broadcast
from compiled_attn.lowering.graph.dataflow import Value
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.sizes import Size


class Factor(NamedTuple):
    value: Value
    labels: tuple[str, ...]  # one per dimension

    def coordinates(self, dims: Mapping[str, Dim]) -> Coordinates:
        return broadcast(tuple(dims[label] for label in self.labels), self.value.shape)


class Product(NamedTuple):
    left: Factor
    right: Factor
    labels: tuple[str, ...]  # of the result
    summed: str

    @property
    def depth(self) -> Size:
        return self.left.value.shape[self.left.labels.index(self.summed)]


def read_product(value: Value) -> Product:
    factors = value.inputs[-2:]
    if value.op == "einsum":
        if len(value.inputs) != 2:
            raise Decline("an einsum does not have two operands")
        equation = value.args["equation"].replace(" ", "")
    elif min(len(factor.shape) for factor in factors) < 2:
        raise Decline("a matrix is multiplied by a vector")
    else:
        equation = "...ik,...kj->...ij"
    terms, arrow, result = equation.partition("->")
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in terms if letter.isalpha() and terms.count(letter) == 1))
    left, right = (
        Factor(factor, _labels(term, factor)) for factor, term in zip(factors, terms.split(","), strict=True)
    )
    labels = _labels(result, value)
    summed = {*left.labels, *right.labels} - set(labels)
    if len(summed) != 1 or not all(
        summed <= set(x.labels) and len(set(x.labels)) == len(x.labels) for x in (left, right)
    ):
        raise Decline("an einsum is no matrix product")
    product = Product(left, right, labels, summed.pop())
    if any(factor.value.shape[factor.labels.index(product.summed)] == 1 for factor in (left, right)):
        raise Decline("a matrix product sums over a single element")
    return product


def _labels(term: str, value: Value) -> tuple[str, ...]:
    """The dimensions under an ellipsis are numbered from the right, as they broadcast."""
    before, _, after = term.partition("...")
    unnamed = len(value.shape) - len(before) - len(after)
    return (*before, *map(str, range(unnamed, 0, -1)), *after)
