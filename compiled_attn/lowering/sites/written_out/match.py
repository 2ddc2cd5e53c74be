"""Finds the attention around a softmax: forward to the product with the values, and back to the one of the scores."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from compiled_attn.kernels import peers
from compiled_attn.kernels.backend import MAX_NARROW_HEAD_DIM
from compiled_attn.lowering.graph.coordinates import FEATURE, axes_of, whole
from compiled_attn.lowering.graph.dataflow import Dataflow, Value
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.read import name_of
from compiled_attn.lowering.graph.sizes import Number
from compiled_attn.lowering.sites.lift import lift_variant
from compiled_attn.lowering.sites.lift.lifter import MAX_DEPTH, Lifter
from compiled_attn.lowering.sites.site import Gate, Located, Site, Statistic
from compiled_attn.lowering.sites.tensors import arranged_factors, origin, views_after
from compiled_attn.lowering.sites.written_out.average import Average, averages_with, sinks_of
from compiled_attn.lowering.sites.written_out.chain import chain_between, end_of_chain, products_behind
from compiled_attn.lowering.sites.written_out.products import read_product
from compiled_attn.lowering.sites.written_out.softmax import NORMALISERS, find_softmax, late_division
from compiled_attn.lowering.sites.written_out.statistics import find_statistics
from compiled_attn.lowering.sites.written_out.summands import as_one_product
from compiled_attn.lowering.sites.written_out.weights import (
    KEEP_WEIGHTS_INSIDE,
    absorb_masks,
    check_gate,
    check_masks,
    is_dropout,
    shown_by,
    without_expansion,
)
from compiled_attn.problem.validation import FLOAT_DTYPES
from compiled_attn.variant.expression import HEAD, HIDDEN, KEY, QUERY, Expr

_USED_ELSEWHERE = "the scores or the weights are also used elsewhere"


def match_written_out(anchor: Node, flow: Dataflow) -> list[Site]:
    """The sites whose outputs add up to the product that `anchor` leads to: mostly one, and none without a softmax."""
    if name_of(anchor).strip("_") == "exp" and flow.names.isdisjoint(NORMALISERS):
        return []
    softmax = find_softmax(flow.result(anchor))
    return list(map(_match_average, averages_with(softmax))) if softmax else []


def _match_average(average: Average) -> Site:
    products, first_reason = list(products_behind(average.softmax.logits)), None
    if len(products) > 1:
        with contextlib.suppress(Decline):
            return _Candidate(products[0], average, joins_products=True).site()
    for product in products:
        try:
            return _Candidate(product, average, joins_products=False).site()
        except Decline as reason:
            first_reason = first_reason or reason
    if first_reason:
        raise first_reason
    if (obstacle := end_of_chain(average.softmax.logits).maker).op == "placeholder":
        advice = "keep graph breaks out of the attention, and compile its first product too"
        raise Decline("the scores are computed outside this graph", advice, obstacle)
    raise Decline(
        f"no chain of fewer than {MAX_DEPTH} pointwise ops leads from a matrix product to the softmax",
        "change the scores only with pointwise ops, such as `where`, and keep graph breaks out of the attention",
        obstacle,
    )


class _Findings(NamedTuple):
    """What lifting the scores shows, beside their expression."""

    products: list[tuple[Located, Number]]  # the candidate and any that are added to it, with their weights
    gates: list[Gate]  # those that the variant does not apply by itself


class _Candidate:
    """A product that may be the one of the queries and the keys."""

    def __init__(self, product: Value, average: Average, joins_products: bool) -> None:
        self.product, self.average, self.joins_products = product, average, joins_products
        self.flow, self.end = product.flow, average.output.value
        self.followed: set[Value] = set()
        self.chain = chain_between(product, average.scores.value)
        self.result, division = late_division(average.softmax, average.output, average.scores.coordinates)
        self.steps = {*average.softmax.steps, *average.weights, *division}
        self.statistics, self.inside = self._enclose(self.chain | average.softmax.shifts | self.steps)
        self.gates = [without_expansion(gate, self.end, self.followed) for gate in average.gates]

    def site(self) -> Site:
        if not all(self.flow.can_move(step, self.end.time) for step in self.steps):
            raise Decline("gradients are switched on or off halfway")
        if self.end.dtype not in FLOAT_DTYPES or {x.example.device for x in self.chain} != {self.end.example.device}:
            raise Decline("the scores are not floats on the values' device")
        dropouts = list(filter(is_dropout, self.average.weights))
        if len(dropouts) > 1:
            advice = "apply it once, with the combined probability"
            raise Decline("dropout is applied twice", advice, dropouts[1].maker)
        check_masks(self.gates)

        site = self._lift(late_masks=())
        if late_masks := [gate for gate in site.gates if gate.is_mask and gate.is_matrix]:
            if self.statistics:
                raise Decline(_USED_ELSEWHERE, obstacle=self.statistics[0].value.maker)
            unmasked = dataclasses.replace(site, gates=())  # only its sums are read
            site = self._lift(late_masks)
            site.unmasked = unmasked
        for gate in site.gates:
            check_gate(gate)
        site.selection, site.statistics = self.average.selection, self.statistics
        if dropouts:
            site.dropout_p, site.dropout = dropouts[0].args["p"], dropouts[0]
        return site

    def _enclose(self, inside: set[Value]) -> tuple[list[Statistic], set[Value]]:
        """What is seen of the scores from outside, and all that is then inside."""
        average, result = self.average, self.result.value
        given = average.values, *(gate.by for gate in average.gates)
        if any(isinstance(located, Located) and located.value in inside for located in given):
            raise Decline(_USED_ELSEWHERE, KEEP_WEIGHTS_INSIDE)
        if not self.flow.outside_reader(inside - {result}, [result]):
            return [], inside
        statistics, steps = find_statistics(average.softmax, average.scores.coordinates, inside)
        results = {result, *(statistic.value for statistic in statistics)}
        if reader := self.flow.outside_reader((inside | steps) - results, results):
            raise Decline(_USED_ELSEWHERE, KEEP_WEIGHTS_INSIDE, reader)
        return statistics, inside | steps

    def _lift(self, late_masks: Sequence[Gate]) -> Site:
        """The site in which those masks come before the softmax."""
        axes, end, followed = self.average.axes, self.end, self.followed
        build = functools.partial(self._score, late_masks=late_masks)
        head_dim = read_product(self.product).depth
        lifter, variant, scale, found = lift_variant(build, self.product, self.chain, axes, head_dim, end)
        followed |= lifter.followed
        summands, dtypes = [], [end.dtype]
        for product, weight in found.products:
            queries, keys = (origin(factor, axes, end, followed) for factor in _factors(product))
            summands.append((queries, keys, weight))
            # Autocast narrows the factors to the product's dtype; a factor that was only widened is as good unwidened.
            dtypes += [min(product.value.dtype, x.value.dtype, key=lambda t: t.itemsize) for x in (queries, keys)]
        shares_values = not any({HEAD, KEY} <= gate.axes and not gate.is_matrix for gate in found.gates)
        tail = views_after(self.result)
        return Site(
            peers.WRITTEN_OUT,
            *arranged_factors(summands, origin(self.average.values, axes, end, followed), axes, shares_values),
            dtype=functools.reduce(torch.promote_types, dtypes),
            variant=variant,
            operands=lifter.operands,
            scale=scale,
            output=end,
            result=tail[-1],
            replaced={*self.inside, *(step.value for step in tail)},
            followed=followed,
            sinks=sinks_of(self.average, followed),
            gates=[gate for gate in found.gates if gate not in late_masks],
        )

    def _score(self, lifter: Lifter, late_masks: Sequence[Gate]) -> tuple[Expr, _Findings]:
        others = lifter.other_products = {} if self.joins_products else None
        score = lifter.lift(*self.average.scores)
        assert lifter.product_coordinates is not None
        products: list[tuple[Located, Number]] = [(Located(self.product, lifter.product_coordinates), 1)]
        if others is not None:
            score, weights = as_one_product(score, others, lifter.operands)
            products += [(Located(*others[name]), weight) for name, weight in weights.items()]
            if sum(self.flow.estimate(read_product(x.value).depth) for x, _ in products) > MAX_NARROW_HEAD_DIM:
                raise Decline("the products' heads are too wide to join")
        score, gates = absorb_masks(score, self.gates, lifter, has_statistics=bool(self.statistics))
        for mask in late_masks:
            score = shown_by(mask, lifter).where(score, HIDDEN)
        return score, _Findings(products, gates)


def _factors(scores: Located) -> tuple[Located, Located]:
    """The queries and the keys."""
    product = read_product(scores.value)
    dims = dict(zip(product.labels, scores.coordinates, strict=True)) | {product.summed: whole(FEATURE, product.depth)}
    left, right = (Located(factor.value, factor.coordinates(dims)) for factor in (product.left, product.right))
    queries, keys = (right, left) if KEY in axes_of(left.coordinates) else (left, right)
    if KEY in axes_of(queries.coordinates) or QUERY in axes_of(keys.coordinates):
        raise Decline("the first product is not of queries and keys", obstacle=scores.value.maker)
    return queries, keys
