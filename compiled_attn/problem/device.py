"""What planning needs to know about a device."""

from __future__ import annotations

import functools
import importlib.util
from typing import Any, NamedTuple

import torch


class Device(NamedTuple):
    type: str
    ordinal: int = 0
    arch: str = ""  # such as "sm90" or "gfx942"
    multiprocessors: int = 1
    shared_memory: int = 0  # bytes that one block may use
    l2_cache: int = 0

    @property
    def is_nvidia(self) -> bool:
        return self.arch.startswith("sm")

    def is_nvidia_from(self, capability: int) -> bool:
        """Such as 80 for sm80."""
        return self.is_nvidia and int(self.arch[2:]) >= capability


@functools.cache
def describe_device(device: torch.device) -> Device:
    if device.type != "cuda" or not torch.cuda.is_available():  # fake CUDA tensors exist without a GPU
        return Device(device.type)
    gpu: Any = torch.cuda.get_device_properties(device)
    arch = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm{gpu.major}{gpu.minor}"
    shared_memory = gpu.shared_memory_per_block if torch.version.hip else gpu.shared_memory_per_block_optin
    return Device("cuda", device.index, arch, gpu.multi_processor_count, shared_memory, gpu.L2_cache_size)


@functools.cache
def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False
