"""Installs the pass in Inductor, switches it on and off, and tells the compile caches what it is."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torch.fx import Graph, GraphModule, Node

from compiled_attn import settings
from compiled_attn.kernels.peers import is_backend_chosen
from compiled_attn.lowering.fuse import fuse_attention, graph_modules
from compiled_attn.ops.core import accounting
from compiled_attn.torch_internals.compiler import CustomGraphPass, V, compile_with_inductor, inductor_config, scan_op
from compiled_attn.torch_internals.eager import detect_fake_mode

# The only hook that runs before autograd, so that training gets the op's own backward.
_HOOK = "pre_grad_custom_pass"

_switch: bool | None = None  # None until `enable` or `disable` overrides the environment
_has_shim = contextvars.ContextVar("compiled_attn_has_shim", default=False)
_passing = contextvars.ContextVar[Graph | None]("compiled_attn_passing", default=None)


def enable() -> contextlib.AbstractContextManager[Any]:
    """Fuses attention in whatever `torch.compile` compiles from now on. Importing the package does this.

    As a context manager, it restores the earlier state at the end of the block. Code that is already compiled stays as
    it is until `torch.compiler.reset()`, and a model compiles at its first call.
    """
    return _switch_to(True)


def disable() -> contextlib.AbstractContextManager[Any]:
    """The opposite of `enable`. Direct calls of `flash` are not affected."""
    return _switch_to(False)


def backend(module: GraphModule, inputs: Any, mode: str | None = None, options: dict[str, Any] | None = None) -> Any:
    """`torch.compile(backend="compiled_attn")`: Inductor with the pass on, found through an entry point."""
    with enable():
        return compile_with_inductor(module, inputs, mode or "default", options or {})


def install() -> None:
    """Reading the hook gives our pass behind whatever the user has set, whenever and however that was set."""

    def read(config: Any) -> FusionPass:
        given = config.__getattr__(_HOOK)
        if isinstance(given, FusionPass):
            return given
        return FusionPass(() if given is None else given if isinstance(given, list | tuple) else [given])

    setattr(type(inductor_config), _HOOK, property(read))  # each of torch's configs has a class of its own


def _switch_to(state: bool | None) -> contextlib.ExitStack:
    global _switch
    restore = contextlib.ExitStack()
    restore.callback(_switch_to, _switch)
    _switch = state
    return restore


def is_on() -> bool:
    return settings.fuse_mode() != "0" if _switch is None else _switch


def is_our_op(node: Node) -> bool:
    return node.op == "call_function" and str(node.target).startswith("compiled_attn.")


def our_calls(module: GraphModule) -> list[Node]:
    return [node for each in graph_modules(module) for node in each.graph.nodes if is_our_op(node)]


@contextlib.contextmanager
def packaging() -> Iterator[None]:
    """Inside, AOTInductor has C++ for our ops."""
    token = _has_shim.set(True)
    try:
        yield
    finally:
        _has_shim.reset(token)


def _refuse_python_ops(graph: Graph) -> None:
    """A package runs without Python, where our ops do not exist."""
    if not _has_shim.get() and any(map(is_our_op, graph.nodes)):
        raise RuntimeError(
            "this program calls compiled_attn, which torch's own AOTInductor entry points cannot package; "
            "call compiled_attn.aoti_compile_and_package instead"
        )


def _let_scans_compile(graph: Graph) -> None:
    """Inductor turns a `scan` into a loop whose counter it reads as a scalar, but allows that only with `fullgraph`."""
    has_scan, module = graph.find_nodes(op="call_function", target=scan_op), graph.owning_module
    if has_scan and module and our_calls(module) and (fake_mode := detect_fake_mode()):
        fake_mode.allow_scalar_outputs = True


class FusionPass(CustomGraphPass):
    def __init__(self, earlier: Sequence[Callable[[Graph], None]]) -> None:
        self.earlier = earlier

    def __call__(self, graph: Graph) -> None:
        """A pass of the user's may call the hook's earlier value. Only the outermost call fuses."""
        is_outermost, token = _passing.get() is not graph, _passing.set(graph)
        try:
            for each in self.earlier:
                each(graph)
        finally:
            _passing.reset(token)
        if not is_outermost:
            return
        accounting.tell_partitioner()
        if V.aot_compilation is True:
            _refuse_python_ops(graph)
        elif is_on():
            fuse_attention(graph)
        _let_scans_compile(graph)
        if self.uuid() is None and (ours := next(filter(is_our_op, graph.nodes), None)):
            ours.name += f"_{_source_hash()}"  # torch then keys its caches by the graph's code alone

    def uuid(self) -> Any:
        """None, which makes torch run the passes before it consults a cache, if one of the user's has no identity."""
        theirs = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self.earlier]
        return (self._identity(), *theirs) if all(theirs) else None

    def __reduce__(self) -> tuple[Any, ...]:
        # torch 2.11 keys its caches by the pickled pass.
        return _unpickled, (self._identity(),)

    def __deepcopy__(self, memo: Any) -> FusionPass:
        return self

    @staticmethod
    def _identity() -> str:
        return f"{_source_hash()} {is_on()} {V.aot_compilation is True} {settings.fuses_always()} {is_backend_chosen()}"


def _unpickled(identity: str) -> FusionPass:
    return FusionPass(())


@functools.cache
def _source_hash() -> str:
    """Of the whole package, since cached graphs also hold the ops' fakes and autograd formulas."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
