"""Matches `torch.nn.attention.varlen.varlen_attn`. It has no variant to lift, so one op takes the place of another."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from compiled_attn.lowering.graph.dataflow import Dataflow
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.read import example_of, named_arguments
from compiled_attn.lowering.graph.sizes import SYMBOLIC
from compiled_attn.lowering.sites.sdpa import obey_chosen_backend
from compiled_attn.ops.public import torch_varlen
from compiled_attn.ops.public.request import numbers_of
from compiled_attn.problem.call import Call
from compiled_attn.problem.layout import Layout
from compiled_attn.torch_internals import attention, eager

VARLEN = "_varlen_attn"


class PackedSite(NamedTuple):
    anchor: Node
    args: tuple[Any, ...]  # of our op
    call: Call[Layout]  # with the sizes that it was traced with


def match_varlen(anchor: Node, flow: Dataflow) -> PackedSite:
    obey_chosen_backend(anchor, flow)
    named = named_arguments(anchor, eager.argument_names(attention.varlen_op))
    if reason := torch_varlen.why_not_ours(named):
        raise Decline(reason)
    if not example_of(anchor)[0].is_contiguous():
        raise Decline("the output is not contiguous", "make the queries contiguous")
    args = torch_varlen.arguments_in(named)

    def traced(node: Node) -> Any:
        example = example_of(node)
        if not isinstance(example, torch.Tensor):
            return example.node.hint if isinstance(example, (*SYMBOLIC, torch.SymBool)) else example
        value = flow.contents(node, flow.positions[anchor])
        shape = tuple(flow.estimate(size, example) for size in value.shape)
        return Layout.packed(value.dtype, shape)._replace(device=example.device)

    try:
        request = torch_varlen.request_of(*map_arg(args, traced))
        numbers = numbers_of(request)
    except (TypeError, ValueError) as error:
        raise Decline(str(error)) from error
    assert numbers
    return PackedSite(anchor, args, request.call(numbers))
