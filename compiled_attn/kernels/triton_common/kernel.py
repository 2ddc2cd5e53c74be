"""Launches a Triton kernel from a launch description.

The description states each argument's type and alignment. Triton's own launcher would infer them from the values,
and so compile again for lengths that it has not seen.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import triton

from compiled_attn.kernels.triton_common.compiler import Job, compile_cubin, compile_triton
from compiled_attn.problem.device import Device, is_installed
from compiled_attn.problem.layout import ALIGNMENT, Layout
from compiled_attn.runtime.launch import NULL, Constant, Cubin, HostCall, Integer, Pointer, leaves, map_leaves
from compiled_attn.runtime.packing import number_in
from compiled_attn.runtime.tracing import is_float

_TYPE_NAMES = {
    torch.bool: "u8",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}


@dataclass(frozen=True)
class TritonKernel:
    function: Any
    warps: int = 4
    stages: int = 1
    contracts: bool = True  # whether it may fuse products and sums

    def job(self, args: tuple[Any, ...], device: Device) -> Job:
        constants = tuple((path, _value(leaf)) for path, leaf in leaves(args) if _type_name(leaf) == "constexpr")
        multiples = tuple((path, _multiple(leaf)) for path, leaf in leaves(args) if _multiple(leaf) > 1)
        return Job(
            self.function,
            map_leaves(_type_name, args),
            constants,
            multiples,
            self.warps,
            self.stages,
            self.contracts,
            device,
        )

    def cubin(self, args: tuple[Any, ...], device: Device) -> Cubin:
        """Triton flattens tuples, drops constants, and appends pointers to scratch memory, which these kernels lack."""
        parameters = [leaf for _, leaf in leaves(args) if _type_name(leaf) != "constexpr"]
        return compile_cubin(self.job(args, device))._replace(parameters=parameters + [NULL] * 2)

    def bind(self, blocks: int, args: tuple[Any, ...], device: Device) -> HostCall:
        if not isinstance(self.function, triton.JITFunction):  # TRITON_INTERPRET=1
            kernel = self.function
        elif device.is_nvidia and is_installed("cuda.bindings"):  # Triton's launcher is slower, and needs a C compiler
            from compiled_attn.runtime import driver

            return driver.bind(self.cubin(args, device), blocks, device.ordinal)
        else:
            kernel = compile_triton(self.job(args, device))
        return HostCall(lambda blocks, *values: kernel[blocks, 1, 1](*values), (blocks, *map_leaves(_value, args)))


def _type_name(leaf: Any) -> str:
    match leaf:
        case Constant() | Pointer(tensor=None):
            return "constexpr"
        case Pointer(tensor=Layout(dtype)):
            return f"*{_TYPE_NAMES[dtype]}"
        case Integer():
            return f"i{leaf.bits}"
    return "fp32" if is_float(leaf) else "i32"


def _multiple(leaf: Any) -> int:
    if isinstance(leaf, Pointer):
        return ALIGNMENT if leaf.aligned else 1
    return leaf.multiple_of if isinstance(leaf, Integer) else 1


def _value(leaf: Any) -> Any:
    """As Triton's own launcher takes it."""
    if isinstance(leaf, Pointer):
        return leaf.tensor and HostCall(_typed, (leaf.tensor._replace(is_view=False), leaf.tensor.dtype))
    return number_in(leaf)


def _typed(tensor: torch.Tensor, dtype: torch.dtype) -> Any:
    return tensor if tensor.dtype == dtype else triton.reinterpret(tensor, dtype)
