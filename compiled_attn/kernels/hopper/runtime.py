"""Launches a CUDA kernel from a launch description. The kernel takes all its arguments as one struct."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from cuda.bindings import driver

from compiled_attn.kernels.device import Device
from compiled_attn.kernels.hopper.compiler import Binary, checked, compile_cuda
from compiled_attn.kernels.launch import Constant, Integer, Pointer, TensorMap, Tensors, leaves
from compiled_attn.kernels.problem import padded_shape

_TENSOR_MAP_BYTES, _TENSOR_MAP_ALIGNMENT = 128, 64


@dataclass(frozen=True)
class CudaKernel:
    source: str
    name: str
    generated: str
    threads: int
    shared_memory: int

    def compile(self, args: tuple[Any, ...], device: Device) -> Binary:
        return compile_cuda(self.source, self.generated)

    def bind(self, blocks: int, args: tuple[Any, ...], device: Device) -> Callable[[Tensors], None]:
        function = _load(self, device.ordinal)
        template, addresses = pack_struct(args)
        template += bytes(_TENSOR_MAP_ALIGNMENT)  # C++ gives a struct without members a byte

        def launch(tensors: Tensors) -> None:
            _ensure_context(device.ordinal)
            packed = template.copy()
            for offset, field, encode in addresses:
                encoded = encode(tensors[field.tensor].data_ptr())
                packed[offset : offset + len(encoded)] = encoded
            parameters = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(packed)))
            stream = torch._C._cuda_getCurrentRawStream(device.ordinal)  # as Triton does: a `Stream` is slow to make
            shape = blocks, 1, 1, self.threads, 1, 1
            checked(
                driver.cuLaunchKernel(function, *shape, self.shared_memory, stream, ctypes.addressof(parameters), 0)
            )

        return launch


def pack_struct(args: tuple[Any, ...]) -> tuple[bytearray, list[tuple[int, Any, Callable[[int], bytes]]]]:
    """`args` in C++'s layout; and for each field that holds an address, its offset, itself and its encoder."""
    packed = bytearray()
    addresses: list[tuple[int, Any, Callable[[int], bytes]]] = []

    def add(field: Any) -> None:
        alignment = max((_alignment(leaf) for _, leaf in leaves(field)), default=1)
        packed.extend(bytes(-len(packed) % alignment))
        if isinstance(field, tuple):
            for member in field:
                add(member)
            packed.extend(bytes(-len(packed) % alignment))
            return
        if isinstance(field, TensorMap):
            addresses.append((len(packed), field, _tensor_map_encoder(field)))
        elif isinstance(field, Pointer) and field.tensor is not None:
            addresses.append((len(packed), field, struct.Struct("Q").pack))
        packed.extend(_encode(field))

    add(args)
    return packed, addresses


def _encode(leaf: Any) -> bytes:
    match leaf:
        case TensorMap():
            return bytes(_TENSOR_MAP_BYTES)
        case Pointer():
            return bytes(8)
        case Constant(value) | Integer(value, bits=64):
            return struct.pack("q", value)
        case Integer(value):
            return struct.pack("i", value)
    return struct.pack("f" if isinstance(leaf, float) else "i", leaf)


def _alignment(leaf: Any) -> int:
    return min(len(_encode(leaf)), _TENSOR_MAP_ALIGNMENT)


def _tensor_map_encoder(description: TensorMap) -> Callable[[int], bytes]:
    layout = description.layout
    sizes = [driver.cuuint64_t(size) for size in reversed(padded_shape(layout.shape))]
    strides = [driver.cuuint64_t(stride * layout.dtype.itemsize) for stride in reversed(layout.padded_strides[:-1])]
    box = [driver.cuuint32_t(size) for size in (description.columns, description.rows, 1, 1, 1)]

    @functools.lru_cache(maxsize=128)  # the caching allocator hands out the same addresses step after step
    def encode(address: int) -> bytes:
        result = driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            len(sizes),
            address,
            sizes,
            strides,
            box,
            [driver.cuuint32_t(1)] * len(sizes),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        return ctypes.string_at(checked(result).getPtr(), _TENSOR_MAP_BYTES)

    return encode


@functools.cache
def _load(kernel: CudaKernel, device_index: int) -> Any:
    _ensure_context(device_index)
    module = checked(driver.cuModuleLoadData(compile_cuda(kernel.source, kernel.generated).cubin))
    function = checked(driver.cuModuleGetFunction(module, kernel.name.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(driver.cuFuncSetAttribute(function, limit, kernel.shared_memory))
    return function


def _ensure_context(device_index: int) -> None:
    """A thread has no context until it makes a CUDA call, and an allocation served from torch's cache makes none."""
    if not int(checked(driver.cuCtxGetCurrent())):
        context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device_index))))
        checked(driver.cuCtxSetCurrent(context))
