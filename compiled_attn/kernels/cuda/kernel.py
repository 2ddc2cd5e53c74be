"""Launches a CUDA kernel from a launch description. The kernel takes all its arguments as one struct."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from compiled_attn.kernels.cuda.compiler import Source, compile_cuda
from compiled_attn.problem.device import Device
from compiled_attn.runtime import driver
from compiled_attn.runtime.launch import Cubin, HostCall


@dataclass(frozen=True)
class CudaKernel:
    source: Source
    name: str
    generated: str
    threads: int
    shared_memory: int

    def cubin(self, args: tuple[Any, ...], device: Device) -> Cubin:
        return Cubin(compile_cuda(self.source, self.generated).cubin, self.name, self.threads, self.shared_memory, args)

    def bind(self, blocks: int, args: tuple[Any, ...], device: Device) -> HostCall:
        return driver.bind(self.cubin(args, device), blocks, device.ordinal)
