"""Which memory a node writes to. It is run on its examples and watched, so no spelling of a write can hide."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg
from torch.multiprocessing.reductions import StorageWeakRef

from compiled_attn.lowering.graph.read import (
    call_target,
    example_of,
    is_plain_tensor,
    is_torch_call,
    leaving_no_trace,
    name_of,
    storage_of,
    stored,
)
from compiled_attn.lowering.graph.sizes import SYMBOLIC
from compiled_attn.torch_internals import attention, compiler, eager
from compiled_attn.torch_internals.eager import TorchDispatchMode, tree_leaves, tree_map

_WITHOUT_MEMORY = (int, float, str, *SYMBOLIC, torch.SymBool, torch.Size, torch.dtype, torch.device, type(None))


def shows_its_memory(node: Node) -> bool:
    """False for a subclass, a tensor inside `vmap` or an unknown object, which may wrap whatever it was made from."""
    example = example_of(node)
    return example is not None and all(
        is_plain_tensor(leaf) or isinstance(leaf, _WITHOUT_MEMORY) for leaf in tree_leaves(example)
    )


class Effects(NamedTuple):
    written: set[StorageWeakRef]
    is_random: bool = False


def observed_effects(node: Node) -> Effects | None:
    """None if `node` cannot be watched, and so may write to all that it is given."""
    if node.target is attention.flex_attention:  # it allows its functions no side effect
        return Effects(set())
    if name_of(node) in ("_make_dual", "_unpack_dual"):  # views, whose replay fails and has torch log an error
        return Effects(set())
    if not (is_torch_call(node) and all(map(shows_its_memory, node.all_input_nodes))):
        return None
    tensors = _tensors_in([example_of(source) for source in node.all_input_nodes])
    if not tensors:
        return Effects(set())
    watcher = _Watcher()
    try:
        with _replaying(tensors):
            # Aliases, so that a change of shape leaves the examples as they are.
            args, kwargs = map_arg((node.args, node.kwargs), lambda source: tree_map(_alias, example_of(source)))
            if name_of(node) in ("detach_", "requires_grad_"):  # autograd does these without an op
                watcher.note(args[:1])
            with watcher:
                call_target(node, args, kwargs)
    except Exception:
        return None
    return Effects(watcher.written, watcher.is_random)


class _Watcher(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.written: set[StorageWeakRef] = set()
        self.is_random = False

    def note(self, written: Any) -> None:
        self.written.update(map(storage_of, _tensors_in(written)))

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        # It also knows the ops whose schemas keep quiet, such as `batch_norm`.
        schema, kwargs = eager.schema_info(func), kwargs or {}
        named = dict(zip((parameter.name for parameter in func._schema.arguments), args, strict=False)) | kwargs
        self.note([arg for name, arg in named.items() if schema.is_mutable(name)])
        self.is_random |= torch.Tag.nondeterministic_seeded in func.tags
        with compiler.enable_python_dispatcher():  # without which some ops, such as `pad`, take no symbolic size
            return func(*args, **kwargs)


@contextlib.contextmanager
def _replaying(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Operands of mixed precision may have relied on autocast."""
    fake_mode, device = stored(tensors[0]).fake_mode, tensors[0].device.type
    dtypes = {x.dtype for x in tensors if x.is_floating_point()}
    with contextlib.ExitStack() as stack:
        for context in (leaving_no_trace(fake_mode), torch.inference_mode()):
            stack.enter_context(context)
        if len(dtypes) > 1 and (narrow := next((x for x in (torch.bfloat16, torch.float16) if x in dtypes), None)):
            stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            stack.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
            torch.set_autocast_enabled(device, True)
            torch.set_autocast_dtype(device, narrow)
        yield


def _tensors_in(examples: Any) -> list[torch.Tensor]:
    return list(filter(is_plain_tensor, tree_leaves(examples)))


def _alias(example: Any) -> Any:
    return example.detach() if isinstance(example, torch.Tensor) else example
