"""Finds causal and window conditions, for which the tiles to visit follow in closed form."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from compiled_attn.variant.expression import HIDDEN, KEY, QUERY, TRUE, Expr, substitute, transform, walk, with_args
from compiled_attn.variant.primitives import Kind


class Limit(NamedTuple):
    """`direction * (j - i) <= offset + sum(weight * ints[slot])`."""

    direction: int
    offset: int
    weights: tuple[tuple[int, int], ...]  # (slot, weight)


class Band(NamedTuple):
    """Key `j` is hidden from query `i` unless `low <= j - i <= high`."""

    low: int
    high: int


def split_band(score: Expr) -> tuple[tuple[Limit, ...], Expr]:
    """The limits outside which `score` is -inf, and `score` as it reads inside them."""
    found = {condition: limits for condition in required_conditions(score) if (limits := _limits(condition))}
    inside = substitute(score, dict.fromkeys(found, TRUE))
    return tuple(limit for limits in found.values() for limit in limits), inside


def where_shown(score: Expr) -> Expr:
    """`score` without the selections that make it -inf. Any other on the same condition stays, as it may be a guard."""

    def rule(node: Expr, args: list[Expr]) -> Expr:
        if node.op in ("add", "add_half"):
            return with_args(node, args)
        return args[1] if node.op == "where" and node.args[2] is HIDDEN else node

    return transform(score, rule)


def evaluate_band(limits: Sequence[Limit], ints: Sequence[int], queries: int, keys: int) -> Band:
    low: Any = -queries
    high: Any = keys
    for direction, offset, weights in limits:
        reach = offset + sum(weight * ints[slot] for slot, weight in weights)
        low, high = (low, torch.sym_min(high, reach)) if direction > 0 else (torch.sym_max(low, -reach), high)
    # An empty band hides by its upper limit, since a kernel may test the lower one only if the variant has any.
    return Band(low, high) if low <= high else Band(-queries, -queries)


def required_conditions(score: Expr) -> Iterator[Expr]:
    """Conditions without which `score` is -inf."""
    seen, values, conditions = set(), [score], []
    while values:
        if (node := values.pop()) not in seen:
            seen.add(node)
            if node.op in ("add", "add_half"):
                values += node.args
            elif node.op == "where" and node.args[2] is HIDDEN:
                conditions.append(node.args[0])
                values.append(node.args[1])
    while conditions:
        if (node := conditions.pop()) not in seen:
            seen.add(node)
            if node.op == "and":
                conditions += node.args
            else:
                yield node


def _limits(condition: Expr) -> list[Limit]:
    """Limits that together mean `condition`, or none if it is no band."""
    if condition.op not in ("lt", "le"):
        return []
    left, right = condition.args
    limits = []
    for side in (left.args[0], -left.args[0]) if left.op == "abs" else (left,):
        terms = _linear_terms(right - side)  # the condition is `terms >= 0`
        offset = terms.pop(None, 0) - (condition.op == "lt")
        direction = terms.pop(QUERY, 0)
        if abs(direction) != 1 or terms.pop(KEY, 0) != -direction:
            return []
        scalars = [(term, weight) for term, weight in terms.items() if term is not None and weight]
        if any(term.op != "scalar" for term, _ in scalars):
            return []
        limits.append(Limit(direction, offset, tuple((term.value, weight) for term, weight in scalars)))
    return limits


def _linear_terms(root: Expr) -> Counter[Expr | None]:
    """`root` as a weighted sum; the key None holds the constant."""
    terms: Counter[Expr | None] = Counter({root: 1})
    signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}
    for node in reversed(walk(root)):
        if node.kind is not Kind.INT or node not in terms:
            continue
        if node.is_constant():
            terms[None] += node.value * terms.pop(node)
        elif node.op in signs:
            weight = terms.pop(node)
            for arg, sign in zip(node.args, signs[node.op], strict=True):
                terms[arg] += sign * weight
    return terms
