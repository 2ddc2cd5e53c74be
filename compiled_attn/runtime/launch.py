"""A launch as data: buffers to allocate, then kernels with their grids and arguments.

Arguments are nested tuples, which reach a kernel as structs. Their leaves are the classes below, Python ints (int32)
and Python floats (float32). A description holds no tensor, so it can be printed as Python or as C++.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from compiled_attn.problem.device import Device
from compiled_attn.problem.layout import Layout, padded_shape

Path = tuple[int, ...]


@dataclass(frozen=True)
class Pointer:
    """The address of a tensor, or without one a null pointer."""

    tensor: Layout | None
    aligned: bool = False  # a promise to the compiler, and so part of the kernel's identity
    byte_offset: int = 0  # only for kernels that NVIDIA's driver launches
    is_optional: bool = False  # the kernel takes null instead, so a buffer that nothing else uses need not exist


NULL = Pointer(None)


def is_null(leaf: Any) -> bool:
    return isinstance(leaf, Pointer) and leaf.tensor is None


@dataclass(frozen=True)
class Integer:
    value: int
    bits: int = 32
    multiple_of: int = 1  # a promise too


@dataclass(frozen=True)
class Constant:
    """A value that the kernel is compiled for."""

    value: Any


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor that copies boxes of `rows` by `columns` into swizzled shared memory."""

    tensor: Layout
    rows: int
    columns: int
    byte_offset: int = 0  # of the layout's first element, from the tensor's

    @property
    def sizes(self) -> tuple[int, ...]:
        """Innermost first, as the driver wants them."""
        return padded_shape(self.tensor.shape)[::-1]

    @property
    def byte_strides(self) -> tuple[int, ...]:
        """Likewise, and without the columns' own."""
        return tuple(stride * self.tensor.dtype.itemsize for stride in self.tensor.padded_strides[-2::-1])


class Cubin(NamedTuple):
    """A compiled kernel, with what NVIDIA's driver must be told to launch it."""

    image: bytes
    name: str
    threads: int
    shared_memory: int
    parameters: Sequence[Any]


@dataclass(frozen=True)
class HostCall:
    """A call of a Python function. Among its arguments, a `Layout` stands for its tensor, and a call for its result."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    result: Layout | None = None  # whose variable holds it afterwards

    def bind(self, device: Device) -> HostCall:
        return self


class Kernel(Protocol):
    def cubin(self, args: tuple[Any, ...], device: Device) -> Cubin:
        """What a package holds of it."""

    def bind(self, blocks: int, args: tuple[Any, ...], device: Device) -> HostCall:
        """What launches the kernel on the current stream. Raises `CompileError` if it does not compile."""


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    blocks: int
    args: tuple[Any, ...]

    def bind(self, device: Device) -> HostCall:
        return self.kernel.bind(self.blocks, self.args, device)


class Step(Protocol):
    def bind(self, device: Device) -> HostCall: ...


@dataclass
class Program:
    device: Device
    buffers: dict[str, Layout] = field(default_factory=dict)  # by their variables
    steps: list[Step] = field(default_factory=list)
    results: Any = ()

    @classmethod
    def on_host(cls, function: Callable[..., Any], *args: Any) -> Program:
        """One that only calls a function of torch's ops, whichever device those run on."""
        return cls(Device("cpu"), results=HostCall(function, args))

    def allocate(self, variable: str, layout: Layout) -> Layout:
        self.buffers[variable] = layout._replace(variable=variable)
        return self.buffers[variable]

    def launch(self, kernel: Kernel, blocks: Any, *args: Any) -> None:
        self.steps.append(Launch(kernel, blocks, args))

    def provide(self, buffer: Layout, tensor: Layout) -> None:
        """The caller's `tensor` takes the place of a buffer with the same layout."""
        del self.buffers[buffer.variable]
        self.steps.insert(0, HostCall(lambda given: given, (tensor,), buffer))
        self.results = tuple(tensor if result is buffer else result for result in self.results)

    def bind(self) -> BoundProgram:
        """Compiles and loads every kernel, so that none fails to after another has run."""
        with torch.cuda.device(self.device.ordinal) if self.device.type == "cuda" else contextlib.nullcontext():
            calls = [step.bind(self.device) for step in self.steps]
        return BoundProgram(self.device, list(self.buffers.values()), calls, self.results)


@dataclass(frozen=True)
class BoundProgram:
    """What a launcher does once its guards hold."""

    device: Device
    buffers: list[Layout]
    calls: list[HostCall]
    results: Any
    label: str = ""  # under which a profiler shows it

    @property
    def has_kernels(self) -> bool:
        """Unlike one from `Program.on_host`, whose results have no layouts."""
        return not isinstance(self.results, HostCall)

    def reads(self, tensor: Layout) -> bool:
        return any(used.variable == tensor.variable for used in tensors_used(self.calls, by_address=True))


def tensors_used(value: Any, by_address: bool) -> Iterator[Layout]:
    """In calls and their results. Without `by_address`, only those that must exist as tensors."""
    if isinstance(value, Layout):
        yield value
    elif isinstance(value, Pointer) and by_address and not value.is_optional:
        yield from tensors_used(value.tensor, by_address)
    elif isinstance(value, HostCall | tuple | list):
        for item in value.args if isinstance(value, HostCall) else value:
            yield from tensors_used(item, by_address)


def leaves(args: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(args, tuple):
        for position, arg in enumerate(args):
            yield from leaves(arg, (*path, position))
    else:
        yield path, args


def map_leaves(function: Callable[[Any], Any], args: Any) -> Any:
    if not isinstance(args, tuple):
        return function(args)
    return getattr(type(args), "_make", tuple)([map_leaves(function, arg) for arg in args])
