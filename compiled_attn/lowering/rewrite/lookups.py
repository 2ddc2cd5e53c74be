"""Speeds up the gradient of a bias that is looked up in a small table, such as T5's relative positions.

Inductor adds each element's gradient to its entry of the table atomically, and additions to one address take turns.
With many copies of each entry they run side by side, and autograd then sums the copies.
"""

from __future__ import annotations

import contextlib
import math
from typing import NamedTuple

import torch
from torch.fx import Node

from compiled_attn.lowering.graph.dataflow import Value
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.emit import Emitter
from compiled_attn.lowering.graph.sizes import estimate
from compiled_attn.lowering.graph.views import VIEWS
from compiled_attn.lowering.sites.lift.operands import Operand
from compiled_attn.lowering.sites.lift.pointwise import POINTWISE
from compiled_attn.lowering.sites.site import Site
from compiled_attn.ops.public.sharded import is_sharded
from compiled_attn.problem.records import statistic_dtype

aten = torch.ops.aten

LOOKUPS = ("embedding", "index")
_COPIES = 256


class Lookup(NamedTuple):
    result: Value
    table: Value
    indices: Value
    dim: int  # of the table


def crowded_lookups(site: Site) -> list[Lookup]:
    """Those behind the site's biases that need a gradient, and read each entry more often than it would have copies."""
    values = [operand.value for operand in site.operands.tensors if isinstance(operand, Operand)]
    lookups = []
    for value in values:  # which grows
        if not value.example.requires_grad or is_sharded(value.example):
            continue
        with contextlib.suppress(Decline):
            if value.op in VIEWS or value.op in POINTWISE:
                values += [source for source in dict.fromkeys(value.inputs) if source not in values]
            elif (lookup := _as_lookup(value)) and _is_crowded(lookup):
                lookups.append(lookup)
    return lookups


def spread(lookup: Lookup, emit: Emitter) -> Node:
    """The same result, in which neighbouring elements come from different copies of the table."""
    result, table, indices, dim = lookup
    assert table.node is not None
    emit.position = result.time
    wide = statistic_dtype(table.dtype)  # or each copy's sum would be rounded
    copies = emit.call(aten.repeat_interleave.self_int, emit.cast(table.node, table.dtype, wide), _COPIES, dim)
    width = emit.call(aten.sym_size.int, indices.node, len(indices.shape) - 1)
    columns = emit.call(aten.arange.default, width, device=indices.example.device)
    # An entry's copies are adjacent, so an index that was negative or out of range still is.
    rows = emit.call(aten.add.Tensor, emit.call(aten.remainder.Scalar, columns, _COPIES), indices.node, alpha=_COPIES)
    found = emit.call(result.call.overload, copies, rows if result.op == "embedding" else [*[None] * dim, rows])
    return emit.call(aten.contiguous.default, emit.cast(found, wide, table.dtype))


def _as_lookup(value: Value) -> Lookup | None:
    """`embedding(table, indices)` with no option that changes its gradient, or `table[..., indices]`."""
    if value.op not in LOOKUPS or len(value.inputs) != 2 or not all(x.node for x in (value, *value.inputs)):
        return None
    args, (table, indices) = value.args, value.inputs
    if value.op == "embedding":
        is_plain = args["padding_idx"] == -1 and not args["scale_grad_by_freq"] and not args["sparse"]
        return Lookup(value, table, indices, 0) if is_plain else None
    is_plain = indices.dtype in (torch.int32, torch.int64) and value.stride_order == sorted(value.stride_order)
    return Lookup(value, table, indices, list(args["indices"]).index(indices)) if is_plain else None


def _is_crowded(lookup: Lookup) -> bool:
    """If so, the copies are no larger than the result. Symbolic sizes count as they were traced."""
    _, table, indices, dim = lookup
    reads = math.prod(estimate(size, [indices.example]) for size in indices.shape)
    return reads >= _COPIES * max(estimate(table.shape[dim], [table.example]), 1)
