"""A launch as data: buffers to allocate, then kernels with their grids and arguments.

Arguments are nested tuples, which reach a kernel as structs. Their leaves are the classes below, Python ints (int32)
and Python floats (float32). Tensors appear by name, so one description serves every call with the same layouts.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from compiled_attn.problem.device import Device
from compiled_attn.problem.layout import Layout, Tensors, padded_shape
from compiled_attn.runtime.faults import FAULT_WORD, fault_word

Runner = Callable[[Tensors, torch.device], Tensors]
BoundLaunch = Callable[[Tensors], None]
Path = tuple[int, ...]


@dataclass(frozen=True)
class Pointer:
    """The address of a named tensor, or with no name a null pointer."""

    tensor: str | None
    dtype: torch.dtype
    aligned: bool = False


@dataclass(frozen=True)
class Integer:
    value: int
    bits: int = 32
    multiple_of: int = 1  # a promise to the compiler, and so part of the kernel's identity


@dataclass(frozen=True)
class Constant:
    """A value that the kernel is compiled for."""

    value: Any


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor that copies boxes of `rows` by `columns` into swizzled shared memory."""

    tensor: str
    layout: Layout
    rows: int
    columns: int
    byte_offset: int = 0  # of the layout's first element, from the tensor's

    @property
    def sizes(self) -> tuple[int, ...]:
        """Innermost first, as the driver wants them."""
        return padded_shape(self.layout.shape)[::-1]

    @property
    def byte_strides(self) -> tuple[int, ...]:
        """Likewise, and without the columns' own."""
        return tuple(stride * self.layout.dtype.itemsize for stride in self.layout.padded_strides[-2::-1])


class Cubin(NamedTuple):
    """A compiled kernel, with what NVIDIA's driver must be told to launch it."""

    image: bytes
    name: str
    threads: int
    shared_memory: int
    parameters: Sequence[Any]


class Kernel(Protocol):
    def bind(self, blocks: int, args: tuple[Any, ...], device: Device) -> BoundLaunch:
        """A function that launches the kernel on the current stream."""


@dataclass(frozen=True)
class HostCall:
    """Takes a kernel's place: calls `function` with the tensors that the arguments point to."""

    function: Callable[..., Any]

    def bind(self, blocks: int, args: tuple[Any, ...], device: Device) -> BoundLaunch:
        return lambda tensors: self.function(*[tensors[arg.tensor] for arg in args])


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    blocks: int
    args: tuple[Any, ...]


@dataclass
class Program:
    device: Device
    buffers: dict[str, Layout] = field(default_factory=dict)
    launches: list[Launch] = field(default_factory=list)

    def allocate(self, name: str, layout: Layout) -> Pointer:
        self.buffers[name] = layout
        return Pointer(name, layout.dtype, aligned=True)

    def compiled(self) -> Runner:
        """Compiles and loads every kernel, so that none fails to after another has run."""
        with torch.cuda.device(self.device.ordinal) if self.device.type == "cuda" else contextlib.nullcontext():
            launches = [each.kernel.bind(each.blocks, each.args, self.device) for each in self.launches]
        return functools.partial(self._run, launches, {FAULT_WORD: fault_word(self.device.type)})

    def _run(self, launches: Sequence[BoundLaunch], fixed: Tensors, inputs: Tensors, device: torch.device) -> Tensors:
        """The inputs and all buffers, by name, once the launches are queued. An input takes its namesake's place."""
        is_on_gpu, tensors = device.type == "cuda", fixed | inputs
        if is_on_gpu and device.index not in (None, torch.cuda.current_device()):
            with torch.cuda.device(device):
                return self._run(launches, fixed, inputs, device)
        for name, layout in self.buffers.items():
            if name not in inputs:
                tensors[name] = layout.empty_on_current_gpu() if is_on_gpu else layout.empty(device)
        for launch in launches:
            launch(tensors)
        return tensors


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
