"""Shows the compiler caches that are views of one tensor as if each had memory of its own.

Otherwise it copies all but one of them around an append, or addresses them by the offsets that they had at the first
call, which it does not guard.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef

from compiled_attn.lowering.aliasing.overlap import may_overlap
from compiled_attn.lowering.fuse import graph_modules
from compiled_attn.lowering.graph.read import (
    example_of,
    name_of,
    named_arguments,
    storage_of,
    storages_of,
    without_guards,
)
from compiled_attn.lowering.graph.sizes import as_number
from compiled_attn.ops import core
from compiled_attn.torch_internals.compiler import (
    FakeTensorMode,
    V,
    auto_functionalized_v2,
    guard_storage_offset,
    register_lowering,
)
from compiled_attn.torch_internals.eager import FakeTensor

_WITH_CACHES = ("compiled_attn.flash_kvcache", "compiled_attn.cache_append")


def separate_caches(
    module: GraphModule, fake_mode: FakeTensorMode, is_relative: bool
) -> tuple[dict[Node, Tensor], list[Node]]:
    """A stand-in for each input that holds a cache, and the inputs that can have none because they truly overlap.

    `is_relative` is for a compiler that addresses an input from its first element, wherever that is in the storage.
    """
    nodes = [node for each in graph_modules(module) for node in each.graph.nodes]
    written = {storage for node in nodes for target in _targets(node) for storage in storages_of(target)}
    if not written:
        return {}, []
    _lower_offsets()
    groups: dict[StorageWeakRef, list[Node]] = collections.defaultdict(list)
    for node in module.graph.find_nodes(op="placeholder"):
        if type(example := example_of(node)) is FakeTensor and written.intersection(storages_of(node)):
            groups[storage_of(example)].append(node)
    absolute = {storage for node in nodes if "as_strided" in name_of(node) for storage in storages_of(node)}
    stand_ins: dict[Node, Tensor] = {}
    entangled: list[Node] = []
    with fake_mode, without_guards(fake_mode):
        for storage, group in groups.items():
            if all(itertools.starmap(_are_independent, itertools.combinations(group, 2))):
                keeps_offset = not is_relative or storage in absolute
                stand_ins |= {node: _stand_in(example_of(node), keeps_offset) for node in group}
            else:
                entangled += group
    return stand_ins, entangled


def guard_places(inputs: Iterable[Node]) -> None:
    """Makes Dynamo compile again when one of these starts elsewhere in its storage."""
    for node in inputs:
        guard_storage_offset(node)


@functools.cache
def _lower_offsets() -> None:
    """Inductor has no lowering for a view's symbolic offset, and its fallback gives 0."""
    register_lowering(torch.ops.aten.sym_storage_offset.default, lambda _: as_number(example_of(V.graph.current_node)))


def takes_caches(node: Node) -> bool:
    return node.op == "call_function" and str(node.target).startswith(_WITH_CACHES)


def _targets(node: Node) -> Collection[Any]:
    """The caches that `node` appends to, and the tensors that its result is copied into."""
    if node.target is auto_functionalized_v2 and node.args[0] is core.cache_append.op:
        return node.kwargs["_all_bases"]  # type: ignore[return-value]
    if not takes_caches(node):
        return ()
    if node.target is core.cache_append.op:
        return node.args[:2]
    named = named_arguments(node, ("query", "key_cache", "value_cache"))
    outs = [user.args[0] for item in node.users for user in item.users if name_of(user) == "copy_"]
    return outs if named.get("key") is None else [named["key_cache"], named["value_cache"], *outs]


def _are_independent(first: Node, second: Node) -> bool:
    """Caches that only ever go into a call together may overlap, as latent attention's do."""
    if not may_overlap(example_of(first), example_of(second)):
        return True
    users = _users_past_views(first)
    return users == _users_past_views(second) and all(map(takes_caches, users))


def _users_past_views(node: Node) -> set[Node]:
    users, storages = set(), set(storages_of(node))
    for user in node.users:
        if storages.intersection(storages_of(user)) and user.users:
            users |= _users_past_views(user)
        elif not isinstance(example_of(user), torch.Size | torch.SymInt | int):
            users.add(user)
    return users


def _stand_in(example: Tensor, keeps_offset: bool) -> Tensor:
    tensor = torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device=example.device)
    if keeps_offset:
        offset = example.storage_offset()
        memory = tensor.new_empty(offset + tensor.untyped_storage().nbytes() // tensor.dtype.itemsize)
        tensor = memory.as_strided(example.shape, example.stride(), offset).detach()
    if example.is_leaf:
        return tensor.requires_grad_(example.requires_grad)
    with torch.enable_grad():
        return tensor.copy_(torch.empty_like(tensor, requires_grad=True))
