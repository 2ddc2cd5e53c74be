"""Tries a rewrite out on DTensors, for which even a reshape can fail or change the placements."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch
from torch.fx import Node, map_arg

from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.read import example_of, stored


def check_placements(result: Node, eager: Any, added: Container[Node]) -> None:
    """Runs the `added` nodes that lead to `result` on fake tensors. Later code may rely on eager's placements."""
    examples: dict[Node, Any] = {}

    def run(node: Node) -> Any:
        if node not in added:
            return example_of(node)
        if node not in examples:
            target: Any = node.target
            examples[node] = target(*map_arg(node.args, run), **map_arg(node.kwargs, run))
        return examples[node]

    try:
        with stored(eager).fake_mode, torch.no_grad():
            fused = run(result)
    except Exception as error:
        raise Decline(f"DTensor cannot arrange the operands: {str(error).partition(chr(10))[0]}") from error
    if fused.placements != eager.placements:
        reason = f"the result would be placed as {fused.placements}, not as {eager.placements}"
        raise Decline(reason, "shard the batch or the heads")
