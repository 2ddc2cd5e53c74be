"""Loads and launches cubins through NVIDIA's driver, which takes less host time than any launcher above it."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from cuda.bindings import driver

from compiled_attn.kernels.launch import Constant, Integer, Pointer, TensorMap, Tensors, leaves
from compiled_attn.kernels.problem import padded_shape

_TENSOR_MAP_BYTES, _TENSOR_MAP_ALIGNMENT = 128, 64

Patch = tuple[slice, str, Callable[[int], bytes]]  # where a tensor's address goes, the tensor, and the encoder


def checked(result: tuple[Any, ...]) -> Any:
    """The last value of a cuda.bindings call, whose first is a status."""
    if result[0]:
        raise RuntimeError(f"a CUDA call failed with {result[0].name}")
    return result[-1]


@functools.cache
def load(cubin: bytes, name: str, shared_memory: int, ordinal: int) -> Any:
    _ensure_context(ordinal)
    function = checked(driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(cubin)), name.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(driver.cuFuncSetAttribute(function, limit, shared_memory))
    return function


def bind(
    function: Any, blocks: int, threads: int, shared_memory: int, parameters: Sequence[Any], ordinal: int
) -> Callable[[Tensors], None]:
    """A function that launches on the current stream. Each parameter is a leaf, or a tuple for a struct."""
    packed, offsets, patches = pack(parameters)
    packed += bytes(_TENSOR_MAP_ALIGNMENT)  # C++ gives a struct without members a byte
    start = ctypes.addressof(ctypes.c_char.from_buffer(packed))
    addresses = (ctypes.c_void_p * len(offsets))(*(start + offset for offset in offsets))
    shape = blocks, 1, 1, threads, 1, 1, shared_memory
    lock = threading.Lock()

    def launch(tensors: Tensors) -> None:
        _ensure_context(ordinal)
        with lock:
            for place, tensor, encode in patches:
                packed[place] = encode(tensors[tensor].data_ptr())
            checked(driver.cuLaunchKernel(function, *shape, _current_stream(ordinal), ctypes.addressof(addresses), 0))

    return launch


def clear(tensor: torch.Tensor) -> None:
    ordinal = tensor.get_device()
    _ensure_context(ordinal)
    checked(driver.cuMemsetD8Async(tensor.data_ptr(), 0, tensor.nbytes, _current_stream(ordinal)))


def pack(parameters: Sequence[Any]) -> tuple[bytearray, list[int], list[Patch]]:
    """`parameters` in C++'s layout, the offset of each, and the addresses that are still to be filled in."""
    packed = bytearray()
    patches: list[Patch] = []

    def add(field: Any) -> int:
        alignment = max((_alignment(leaf) for _, leaf in leaves(field)), default=1)
        packed.extend(bytes(-len(packed) % alignment))
        offset = len(packed)
        if isinstance(field, tuple):
            for member in field:
                add(member)
            packed.extend(bytes(-len(packed) % alignment))
            return offset
        packed.extend(_encode(field))
        if isinstance(field, TensorMap):
            patches.append((slice(offset, len(packed)), field.tensor, _tensor_map_encoder(field)))
        elif isinstance(field, Pointer) and field.tensor is not None:
            patches.append((slice(offset, len(packed)), field.tensor, struct.Struct("Q").pack))
        return offset

    return packed, [add(parameter) for parameter in parameters], patches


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
    element = getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * layout.dtype.itemsize}")
    box = [driver.cuuint32_t(size) for size in (description.columns, description.rows, 1, 1, 1)]

    @functools.lru_cache(maxsize=128)  # the caching allocator hands out the same addresses step after step
    def encode(address: int) -> bytes:
        result = driver.cuTensorMapEncodeTiled(
            element,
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


def _current_stream(ordinal: int) -> int:
    return torch._C._cuda_getCurrentRawStream(ordinal)  # as Triton does: a `Stream` is slow to make


def _ensure_context(ordinal: int) -> None:
    """A thread has no context until it makes a CUDA call, and an allocation served from torch's cache makes none."""
    if not int(checked(driver.cuCtxGetCurrent())):
        context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(ordinal))))
        checked(driver.cuCtxSetCurrent(context))
