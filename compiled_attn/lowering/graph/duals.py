"""Lets the pass read the inside of `torch.func.jvp`, whose example values are wrappers around the usual ones."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Iterable, Iterator

from torch import Tensor
from torch.fx import Graph, Node

from compiled_attn.lowering.graph.read import example_of, is_in_place, name_of
from compiled_attn.torch_internals import eager

_OTHER_TRANSFORMS = {"_grad_increment_nesting", "_vmap_increment_nesting", "_enter_inference_mode"}


def has_bare_duals(nodes: Iterable[Node]) -> bool:
    """Whether it may have dual tensors that are not `jvp`'s. A custom op cannot take those."""
    names = list(map(name_of, nodes))
    return eager.is_in_dual_level() or names.count("_enter_dual_level") > names.count("_jvp_increment_nesting")


def is_inside_jvp(node: Node) -> bool:
    earlier = [name_of(each) for each in itertools.takewhile(lambda each: each is not node, node.graph.nodes)]
    return earlier.count("_jvp_increment_nesting") > earlier.count("_jvp_decrement_nesting")


@contextlib.contextmanager
def unwrapped_examples(graph: Graph) -> Iterator[None]:
    """In the block, a value with a tangent counts as one that needs a gradient, which the pass takes care to keep."""
    wrapped = {node: example for node in graph.nodes if eager.is_wrapped_for_derivative(example := example_of(node))}
    is_all_inside = wrapped and all(node.op != "placeholder" for node in wrapped)  # unlike a checkpoint's body
    duals = _with_tangents(graph) if is_all_inside else set()
    plain: dict[Tensor, Tensor] = {}  # an op that works in place has its input's very example
    try:
        for node, wrapper in wrapped.items() if duals else ():
            if wrapper not in plain:
                inner = eager.unwrapped(wrapper)
                plain[wrapper] = inner.detach().requires_grad_(inner.requires_grad or node in duals)
            node.meta["example_value"] = plain[wrapper]
        yield
    finally:
        for node, wrapper in wrapped.items():
            node.meta["example_value"] = wrapper


def _with_tangents(graph: Graph) -> set[Node]:
    """The nodes that may have one. There are none if the graph does more than can be followed."""
    duals: set[Node] = set()
    for node in graph.nodes:
        name, example = name_of(node), example_of(node)
        if name in _OTHER_TRANSFORMS or (name == "_set_fwd_grad_enabled" and not node.args[0]):
            return set()
        if name != "_make_dual" and duals.isdisjoint(node.all_input_nodes):
            continue
        if name == "detach_" or ("out" in node.kwargs) or (_writes_to_first(node) and node.args[0] not in duals):
            return set()
        is_detached = name in ("detach", "_get_data_attr") or (node.target is getattr and node.args[1] == "data")
        if not is_detached and (
            example.is_floating_point() if isinstance(example, Tensor) else _holds_tensors(example)
        ):
            duals.add(node)
    return duals


def _writes_to_first(node: Node) -> bool:
    return node.target is operator.setitem or (is_in_place(node) and node.target not in (operator.and_, operator.or_))


def _holds_tensors(example: object) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in eager.tree_leaves(example))
