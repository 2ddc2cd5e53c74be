"""Carries the history of caches into and out of a compiled graph, which is traced on other tensors than it runs on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from compiled_attn.lowering.aliasing.caches import takes_caches
from compiled_attn.lowering.graph.read import example_of, is_in_place, storages_of
from compiled_attn.lowering.hook import our_calls
from compiled_attn.ops.core import cache_history
from compiled_attn.torch_internals.eager import tree_leaves


def keeping_history(module: GraphModule) -> Callable[[Any], Any]:
    """A decorator for what `module` is compiled to. It changes nothing unless a call with a cache needs a gradient.

    The graph is read now, since compiling may rewrite it.
    """
    calls = [node for node in module.graph.nodes if _needs_gradient(node) and _reads_cache(node, module)]
    if not calls:
        return lambda compiled: compiled
    inputs, outputs = module.graph.find_nodes(op="placeholder"), tree_leaves(module.graph.output_node().args)
    filling = [call for call in calls if any(_needs_gradient(call.kwargs.get(name)) for name in ("key", "value"))]
    read = _places_of([operand for call in calls for operand in call.all_input_nodes], inputs)
    written = _places_of([cache for call in filling for cache in call.args[1:3]], [*inputs, *outputs])
    sources = [place for place, node in enumerate(inputs) if _needs_gradient(node)]
    has_backward = _is_any_differentiated(calls)

    def decorator(compiled: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(compiled)
        def run(*args: Any) -> Any:
            earlier = cache_history.of(args[place] for place in read)
            is_linked = earlier and sources and has_backward
            results = _run_linked(compiled, args, sources[0], earlier) if is_linked else compiled(*args)
            if written:
                values = *args, *results
                cache_history.extend([values[place] for place in written], [*(args[at] for at in sources), *earlier])
            return results

        return run

    return decorator


def _run_linked(compiled: Callable[..., Any], args: Sequence[Any], place: int, history: Sequence[Tensor]) -> Any:
    """A graph's backward is one node. Once an input leads to `history`, a gradient for that runs it, and it raises."""
    linked = _Linked.apply(args[place], *history)
    link = linked.grad_fn
    results = compiled(*args[:place], linked, *args[place + 1 :])
    if linked.grad_fn is not link:  # the graph has written to it
        args[place].copy_(linked)
    return results


class _Linked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, *history: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)


def _needs_gradient(node: Any) -> bool:
    return isinstance(node, Node) and any(getattr(x, "requires_grad", False) for x in tree_leaves(example_of(node)))


def _reads_cache(node: Node, module: GraphModule) -> bool:
    """A higher-order op does if its body does."""
    bodies = (getattr(module, str(x.target), None) for x in node.all_input_nodes if x.op == "get_attr")
    inner = (call for body in bodies if isinstance(body, GraphModule) for call in our_calls(body))
    return any(map(takes_caches, (node, *inner)))


def _places_of(wanted: Iterable[Any], nodes: Sequence[Any]) -> list[int]:
    """Of the `nodes` that share memory with a wanted one."""
    storages = {storage for node in wanted for storage in storages_of(node)}
    return [at for at, node in enumerate(nodes) if isinstance(node, Node) and storages.intersection(storages_of(node))]


def _is_any_differentiated(calls: Collection[Node]) -> bool:
    """Whether a gradient can come back to one of them from outside the graph."""
    seen, pending = set(calls), list(calls)
    while pending:
        for user in pending.pop().users.keys() - seen:
            if user.op == "output" or is_in_place(user):
                return True
            if _needs_gradient(user):
                seen.add(user)
                pending.append(user)
    return False
