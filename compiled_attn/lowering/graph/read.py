"""Reads a node as ATen calls, whichever of Python's many spellings it has, by running it on fake tensors."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.fx.node import map_aggregate
from torch.multiprocessing.reductions import StorageWeakRef

from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.sizes import SYMBOLIC, as_number
from compiled_attn.ops.public.sharded import is_sharded
from compiled_attn.torch_internals import compiler, eager
from compiled_attn.torch_internals.compiler import FakeTensorMode
from compiled_attn.torch_internals.eager import FakeTensor, TorchDispatchMode, tree_leaves

_IN_PLACE_OPERATORS = {
    f"i{name}"
    for name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
}
SDPA = "scaled_dot_product_attention"
PLAIN_PRODUCTS = {"matmul", "linalg_matmul", "mm", "bmm", "einsum"}
PRODUCTS = {*PLAIN_PRODUCTS, "baddbmm"}


@dataclasses.dataclass(frozen=True, eq=False)
class AtenCall:
    op: str  # without overload, dunder or in-place suffix; empty if the node cannot be read
    args: dict[str, Any]  # by the schema's names; a tensor is the Node or the AtenCall that gave it
    result: torch.Tensor
    overload: Any = None
    helpers: tuple[Node, ...] = ()  # other nodes that exist only to make this call


def example_of(node: Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def real_input(node: Node) -> torch.Tensor | None:
    """The tensor that an input was traced with, if Dynamo still has it."""
    given = getattr(node.meta.get("grapharg"), "example", None)
    return given if isinstance(given, torch.Tensor) else None


def is_plain_tensor(example: Any) -> bool:
    """A DTensor counts, as it means its whole. Other subclasses, and tensors inside `vmap`, have rules of their own."""
    example = stored(example)
    return type(example) is FakeTensor and example.layout == torch.strided and not example.is_nested


def stored(example: Any) -> Any:
    return example._local_tensor if is_sharded(example) else example


def storage_of(example: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(stored(example).untyped_storage())


def storages_of(node: Node) -> list[StorageWeakRef]:
    return [storage_of(leaf) for leaf in tree_leaves(example_of(node)) if is_plain_tensor(leaf)]


def without_guards(fake_mode: FakeTensorMode) -> contextlib.AbstractContextManager[Any]:
    return fake_mode.shape_env.suppress_guards() if fake_mode.shape_env else contextlib.nullcontext()


@contextlib.contextmanager
def leaving_no_trace(fake_mode: FakeTensorMode) -> Iterator[None]:
    """For running a node again. That adds no guard, and no symbol for a size or an offset that depends on data."""
    shape_env = fake_mode.shape_env
    ignoring_symbols = shape_env.ignore_fresh_unbacked_symbols() if shape_env else contextlib.nullcontext()
    with fake_mode, without_guards(fake_mode), ignoring_symbols:
        yield


def name_of(node: Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "").split(".")[0]


def named_arguments(node: Node, names: Iterable[str]) -> dict[str, Any]:
    """`names` are those of the first positional arguments."""
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def is_in_place(node: Node) -> bool:
    """As far as its name says."""
    name = name_of(node)
    return name.strip("_") in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def read_node(node: Node, known_ops: Container[str]) -> AtenCall:
    """The call that gives the node's result. It is not read unless its calls are `known_ops` or decompose into them."""
    result = example_of(node)
    if node.target is torch.tensor and node.args and isinstance(node.args[0], int | float):
        return AtenCall("full", {"fill_value": node.args[0]}, result)
    if (maximum := _read_maximum(node)) is not None:
        return maximum
    if is_plain_tensor(result) and is_torch_call(node):
        with contextlib.suppress(Exception):  # whatever goes wrong, the node's result can still be used as it is
            return _Recorder(node, known_ops).replay()
    return AtenCall("", {}, result)


def call_target(node: Node, args: Any, kwargs: Any) -> Any:
    target = node.target
    return getattr(args[0], target)(*args[1:], **kwargs) if isinstance(target, str) else target(*args, **kwargs)


def _read_maximum(node: Node) -> AtenCall | None:
    """`x.max(dim).values`, which takes two nodes."""
    is_first_item = node.target in (operator.getitem, getattr) and node.args[1] in (0, "values")
    pair = node.args[0] if is_first_item else None
    if not (isinstance(pair, Node) and name_of(pair) == "max" and is_torch_call(pair)):
        return None
    given = named_arguments(pair, ("input", "dim", "keepdim"))
    if not isinstance(given.get("dim"), int) or not is_plain_tensor(example_of(node)):
        return None
    args = {"self": given["input"], "dim": [given["dim"]], "keepdim": given.get("keepdim", False)}
    return AtenCall("amax", args, example_of(node), helpers=(pair, *(user for user in pair.users if not user.users)))


def is_torch_call(node: Node) -> bool:
    if node.op != "call_function" or isinstance(node.target, compiler.HigherOrderOperator):
        return node.op == "call_method"
    owner = getattr(node.target, "__objclass__", node.target)
    module = getattr(owner, "__module__", None) or ""
    return node.target is getattr or module.split(".")[0] in ("torch", "_operator", "math")


def is_library_op(node: Node) -> bool:
    is_op = isinstance(node.target, eager.OpOverload | eager.OpOverloadPacket)
    return is_op and not str(node.target).startswith("aten.")


def _is_from_factory(origin: Node | AtenCall) -> bool:
    return isinstance(origin, AtenCall) and "pin_memory" in origin.args and "non_blocking" not in origin.args


class _Recorder(TorchDispatchMode):
    def __init__(self, node: Node, known_ops: Container[str]) -> None:
        super().__init__()
        self.node, self.known_ops, self.result = node, known_ops, example_of(node)
        self.origins: dict[torch.Tensor, Node | AtenCall] = {}
        self.written: list[torch.Tensor] = []
        self.is_decomposing = False

    def replay(self) -> AtenCall:
        fake_mode = stored(self.result).fake_mode
        # Tensors made in inference mode have no autograd layer to take `matmul` and `softmax` apart.
        with leaving_no_trace(fake_mode), torch.inference_mode(), eager.without_autocast():
            args, kwargs = map_arg((self.node.args, self.node.kwargs), self._stand_in)
            with self:
                result = call_target(self.node, args, kwargs)
        if any(tensor is not result for tensor in self.written):
            raise Decline("it writes to more than its result")
        if result.ndim != self.result.ndim:
            raise Decline("its shape is changed in place")
        origin = self.origins[result]
        call = origin if isinstance(origin, AtenCall) else AtenCall("alias", {"self": origin}, result)
        return dataclasses.replace(call, result=self.result)  # under autocast, only this has the right dtype

    def _stand_in(self, node: Node) -> Any:
        example = example_of(node)
        if isinstance(example, (*SYMBOLIC, torch.Size, int, float)):
            return example
        if not is_plain_tensor(example):
            raise Decline("an argument is no plain tensor")
        fresh = torch.empty(example.shape, dtype=example.dtype, device=example.device)
        self.origins[fresh] = node
        return fresh

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":
            return func(*args, **kwargs)
        op = func._opname.strip("_")
        if op == "detach" and _is_from_factory(origin := self.origins[args[0]]):  # torch's own step after a factory
            self.origins[result := func(*args)] = origin
            return result
        op = op[1:] if op in _IN_PLACE_OPERATORS else op
        is_product = op in PRODUCTS or op == SDPA
        if func.namespace != "aten" or any(p.is_out for p in func._schema.arguments):
            raise Decline(f"{op} is not known")
        if is_product and self.is_decomposing:
            raise Decline("a product is a step inside another op")
        self.written += args[: func._schema.is_mutable]
        if op not in self.known_ops:
            return self._decompose(func, args, kwargs)
        named = {parameter.name: parameter.default_value for parameter in func._schema.arguments}
        named |= dict(zip(named, args, strict=False)) | kwargs
        named = {name: map_aggregate(arg, self._describe) for name, arg in named.items()}
        if is_product and func._schema.is_mutable:
            result = args[0]
        elif is_product:  # if autocast reconciled their operands, running them again would fail
            result = torch.empty(self.result.shape, dtype=self.result.dtype, device=self.result.device)
        else:
            result = func(*args, **kwargs)
        self.origins[result] = AtenCall(op, named, result, func)
        return result

    def _decompose(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_in_place = func._schema.is_mutable
        if (steps := compiler.decomposition_of(compiler.out_of_place(func) if is_in_place else func)) is None:
            raise Decline(f"{func} is not known")
        self.is_decomposing = True
        with self:
            result = steps(*args, **kwargs)
        if is_in_place:
            self.origins[args[0]] = self.origins[result]
        return args[0] if is_in_place else result

    def _describe(self, arg: Any) -> Any:
        if isinstance(arg, torch.SymBool | complex):
            raise Decline("an argument is no real number")
        return self.origins[arg] if isinstance(arg, torch.Tensor) else as_number(arg)
