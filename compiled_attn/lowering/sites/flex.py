"""Matches FlexAttention. Its two functions become the variant, and its `BlockMask` says which tiles are visited."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch.fx import Node, map_arg

from compiled_attn.kernels import peers
from compiled_attn.lowering.graph.coordinates import Coordinates, whole
from compiled_attn.lowering.graph.dataflow import Dataflow, Value
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.read import example_of, real_input
from compiled_attn.lowering.graph.sizes import Size, as_number, as_shape, same
from compiled_attn.lowering.sites.calls import match_call
from compiled_attn.lowering.sites.lift.lifter import Lifter
from compiled_attn.lowering.sites.lift.mods import lift_mod
from compiled_attn.lowering.sites.lift.operands import BlockLists, Operands
from compiled_attn.lowering.sites.site import Site, Statistic
from compiled_attn.ops.public.sharded import is_sharded
from compiled_attn.problem import tile_map
from compiled_attn.problem.validation import FLOAT_DTYPES
from compiled_attn.torch_internals.compiler import unset_fake_temporarily
from compiled_attn.torch_internals.symbols import FloorDiv
from compiled_attn.variant.bounds import MAX_SIZE
from compiled_attn.variant.expression import BATCH, HEAD, HIDDEN, KEY, QUERY, SCORE, TRUE, Expr
from compiled_attn.variant.primitives import Kind

_OUTPUT, _LOG_SUM_EXP, _MAXIMUM = range(3)


def match_flex(call: Node, flow: Dataflow) -> Site:
    arguments: Any = call.args
    *tensors, score_mod, block_mask, scale, options, score_captures, mask_captures = arguments
    inputs = [flow.contents(node, flow.positions[call]) for node in tensors]
    results: dict[Any, Value] = {x.args[1]: flow.result(x) for x in call.users if x.target is operator.getitem}
    if len(results) != len(call.users):
        raise Decline("the call's results cannot be read")
    if options.get("BACKEND", "AUTO") != "AUTO":
        raise Decline("a backend was chosen in `kernel_options`", "leave `BACKEND` out")
    if _OUTPUT not in results:
        raise Decline("the output is not used")
    if any(x.dtype not in FLOAT_DTYPES or is_sharded(x.example) for x in inputs):
        raise Decline("the inputs have eight bits, or are DTensors")

    def build(lifter: Lifter, scores: Coordinates) -> Expr:
        operands = lifter.operands
        visible = _visible(lift_mod(call, block_mask[-1], (), mask_captures, lifter), call, block_mask, flow, operands)
        scaled = SCORE * operands.number(as_number(map_arg(scale, example_of)), Kind.FLOAT)
        score = lift_mod(call, score_mod, (scaled,), score_captures, lifter, is_masked=visible is not TRUE)
        return visible.where(score.to(Kind.FLOAT), HIDDEN)

    site = match_call(peers.FLEX, inputs, results[_OUTPUT], build)
    site.peer = peers.FLEX.with_visible(_visible_share(site))
    site.anchor, site.block_state = call, _state_for_tile_map(site)
    rows = tuple(() if axis is KEY else whole(axis, size) for axis, size in site.axes.items())
    site.statistics = [
        Statistic(value, index == _MAXIMUM, rows, factor=1 / math.log(2))  # torch's are in base 2
        for index, value in results.items()
        if index != _OUTPUT and value.maker.users
    ]
    return site


def _visible(by_function: Expr, call: Node, block_mask: Any, flow: Dataflow, operands: Operands) -> Expr:
    """The blocks are binding: `mask_mod` counts only in the partial ones."""
    if by_function.kind is not Kind.BOOL:
        raise Decline("`mask_mod` does not give a truth value")
    given_lists, sides = block_mask[2:6], block_mask[-3:-1]  # torch's versions differ in what lies between them
    block: Any = as_shape(map_arg(sides, example_of))
    if all(size.is_number and size >= MAX_SIZE for size in block):  # the call has no `BlockMask`
        return by_function
    lists: list[Value] = [flow.contents(node, flow.positions[call]) for node in given_lists if node is not None]
    if len(lists[0].shape) != 3:
        raise Decline("the `BlockMask` has no dimensions for the batch and the heads")
    batch, heads, _ = lists[0].shape
    if not all(size == 1 or same(size, operands.axes[axis]) for size, axis in ((batch, BATCH), (heads, HEAD))):
        raise Decline("the `BlockMask` is for another number of batches or heads", "create it for these, or for None")
    counts = (_blocks(operands.axes[axis], size) for axis, size in zip((QUERY, KEY), block, strict=True))
    state = operands.block_state(BlockLists(tuple(lists), block, (batch, heads, *counts), by_function is not TRUE))
    is_full = state.apply("eq", tile_map.CLEAR)
    return is_full if by_function is TRUE else is_full | (state.apply("eq", tile_map.MIXED) & by_function)


def _state_for_tile_map(site: Site) -> Expr | None:
    """None unless the blocks alone give the tile map, so that no mask need be evaluated for it."""
    variant, tensors = site.variant, site.operands.tensors
    state = next((node for node in variant.loads if isinstance(tensors[node.value], BlockLists)), None)
    if state is None or variant.masking is None or variant.limits or variant.masking.clear is not variant.score.args[0]:
        return None
    blocks = tensors[state.value]
    assert isinstance(blocks, BlockLists)
    is_aligned = all(size.is_number and size % tile_map.BLOCK == 0 for size in blocks.block)
    return state if is_aligned and variant.masking.filled is None else None


def _visible_share(site: Site) -> float:
    """Of the blocks that the call was traced with. Like a traced size, it only says whether fusing is worth while."""
    for blocks in (each for each in site.operands.tensors if isinstance(each, BlockLists)):
        counts = [real_input(value.maker) for value in blocks.lists[::2]]
        if all(type(count) is torch.Tensor and not count.is_meta for count in counts):
            with unset_fake_temporarily():
                listed = sum(count.float().mean().item() for count in counts if count is not None)
            return max(listed, 1) / max(site.output.flow.estimate(blocks.shape[-1], site.output.example), 1)
    return 1


def _blocks(length: Size, block: Size) -> Size:
    return FloorDiv(length + block - 1, block)
