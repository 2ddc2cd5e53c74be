"""The chain of pointwise ops and views that leads from a product to a softmax."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from compiled_attn.lowering.graph import views
from compiled_attn.lowering.graph.dataflow import Value
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.read import PRODUCTS
from compiled_attn.lowering.sites.lift.lifter import MAX_DEPTH, TOO_MANY_STEPS
from compiled_attn.lowering.sites.lift.pointwise import POINTWISE
from compiled_attn.problem.validation import FLOAT_DTYPES


def products_behind(scores: Value) -> Iterator[Value]:
    """Nearest first. A bias can come from a product too, so there may be several."""
    seen, level = {scores}, [scores]
    for _ in range(MAX_DEPTH):
        yield from (value for value in level if value.op in PRODUCTS)
        sources = [source for value in level if _is_in_chain(value) for source in value.inputs]
        level = [source for source in dict.fromkeys(sources) if source not in seen]
        seen.update(level)


def chain_between(product: Value, scores: Value) -> set[Value]:
    """The values on the paths from `product` to `scores`."""
    readers: dict[Value, list[Value]] = {scores: []}
    pending = [scores]
    while pending:
        value = pending.pop()
        if value is not product and value.time >= product.time and _is_in_chain(value):
            for source in value.inputs:
                if source not in readers:
                    pending.append(source)
                readers.setdefault(source, []).append(value)
    chain, level = set(), {product}
    for _ in range(MAX_DEPTH):  # lifting recurses along the longest path
        chain |= level
        level = {reader for value in level for reader in readers.get(value, ())}
    if level:
        raise Decline(TOO_MANY_STEPS)
    return chain


def end_of_chain(scores: Value) -> Value:
    """Goes back along the operands that need a gradient, or else the largest, which are most likely the scores."""
    while _is_in_chain(scores) and scores.inputs:
        scores = max(scores.inputs, key=lambda x: (sum(size != 1 for size in x.shape), x.example.requires_grad))
    return scores


def _is_in_chain(value: Value) -> bool:
    return value.dtype in (*FLOAT_DTYPES, torch.bool) and (value.op in POINTWISE or views.is_view(value))
