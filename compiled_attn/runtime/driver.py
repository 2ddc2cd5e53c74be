"""Loads and launches cubins through NVIDIA's driver, which takes less host time than any launcher above it."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any

import torch
from cuda.bindings import driver

from compiled_attn.problem.layout import Tensors
from compiled_attn.runtime.launch import Cubin, Pointer, TensorMap
from compiled_attn.runtime.packing import TENSOR_MAP_BYTES, format_of, number_in, pack

# The caching allocator hands out the same addresses step after step, though other ones to each layer.
_REMEMBERED_ADDRESSES = 128


def checked(result: tuple[Any, ...]) -> Any:
    """The last value of a cuda.bindings call, whose first is a status."""
    if result[0]:
        raise RuntimeError(f"a CUDA call failed with {result[0].name}")
    return result[-1]


def newest_cuda_major() -> int | None:
    """Whose cubins the driver loads. None without a driver."""
    return checked(driver.cuDriverGetVersion()) // 1000 if torch.cuda.is_available() else None


def bind(cubin: Cubin, blocks: int, ordinal: int) -> Callable[[Tensors], None]:
    """A function that launches on the current stream."""
    function = load(cubin.image, cubin.name, cubin.shared_memory, ordinal)
    shape = blocks, 1, 1, cubin.threads, 1, 1, cubin.shared_memory
    size, starts, fields = pack(cubin.parameters)
    template, names, patches = bytearray(size), [], []
    for offset, leaf in fields:
        if not isinstance(leaf, TensorMap | Pointer):
            struct.pack_into(format_of(leaf), template, offset, number_in(leaf))
        elif leaf.tensor is not None:
            encode = _tensor_map_encoder(leaf) if isinstance(leaf, TensorMap) else struct.Struct("Q").pack
            names.append(leaf.tensor)
            patches.append((slice(offset, offset + struct.calcsize(format_of(leaf))), encode))

    @functools.lru_cache(maxsize=_REMEMBERED_ADDRESSES)
    def parameters_for(*addresses: int) -> tuple[int, Any]:
        """The address of an array of the parameters' addresses, and what owns that memory."""
        packed = template.copy()
        for (place, encode), address in zip(patches, addresses, strict=True):
            packed[place] = encode(address)
        first = ctypes.addressof(ctypes.c_char.from_buffer(packed))
        array = (ctypes.c_void_p * len(starts))(*[first + start for start in starts])
        return ctypes.addressof(array), (packed, array)

    def launch(tensors: Tensors) -> None:
        _ensure_context(ordinal)
        parameters, _owner = parameters_for(*[tensors[name].data_ptr() for name in names])
        checked(driver.cuLaunchKernel(function, *shape, _current_stream(ordinal), parameters, 0))

    return launch


@functools.cache
def load(cubin: bytes, name: str, shared_memory: int, ordinal: int) -> Any:
    _ensure_context(ordinal)
    function = checked(driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(cubin)), name.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(driver.cuFuncSetAttribute(function, limit, shared_memory))
    return function


def clear(tensor: torch.Tensor) -> None:
    ordinal = tensor.get_device()
    _ensure_context(ordinal)
    checked(driver.cuMemsetD8Async(tensor.data_ptr(), 0, tensor.nbytes, _current_stream(ordinal)))


def _tensor_map_encoder(description: TensorMap) -> Callable[[int], bytes]:
    layout = description.layout
    sizes, strides = ([*map(driver.cuuint64_t, numbers)] for numbers in (description.sizes, description.byte_strides))
    element = getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * layout.dtype.itemsize}")
    box = [driver.cuuint32_t(size) for size in (description.columns, description.rows, 1, 1, 1)]

    @functools.lru_cache(maxsize=_REMEMBERED_ADDRESSES)
    def encode(address: int) -> bytes:
        result = driver.cuTensorMapEncodeTiled(
            element,
            len(sizes),
            address + description.byte_offset,
            sizes,
            strides,
            box,
            [driver.cuuint32_t(1)] * len(sizes),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        return ctypes.string_at(checked(result).getPtr(), TENSOR_MAP_BYTES)

    return encode


def _current_stream(ordinal: int) -> int:
    return torch._C._cuda_getCurrentRawStream(ordinal)  # as Triton does: a `Stream` is slow to make


def _ensure_context(ordinal: int) -> None:
    """A thread has no context until it makes a CUDA call, and an allocation served from torch's cache makes none."""
    if not int(checked(driver.cuCtxGetCurrent())):
        context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(ordinal))))
        checked(driver.cuCtxSetCurrent(context))
