"""Compiles a Triton kernel for a device that need not be there."""

from __future__ import annotations

import functools
import json
import os
import tempfile
import threading
from typing import Any, NamedTuple

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from compiled_attn.kernels.triton_common.spec import Spec
from compiled_attn.problem.device import Device
from compiled_attn.runtime.cache import cached
from compiled_attn.runtime.fallback import compiled_once
from compiled_attn.runtime.launch import Cubin, Path

_knobs_lock = threading.Lock()


class Job(NamedTuple):
    """All that a binary depends on."""

    function: Any
    types: tuple[Any, ...]
    constants: tuple[tuple[Path, Any], ...]
    multiples: tuple[tuple[Path, int], ...]
    warps: int
    stages: int
    contracts: bool
    device: Device

    def source(self) -> ASTSource:
        signature = dict(zip(self.function.arg_names, self.types, strict=True))
        attributes = {path: [["tt.divisibility", multiple]] for path, multiple in self.multiples}
        constants = {path: x.with_stages(self.stages) if isinstance(x, Spec) else x for path, x in self.constants}
        return ASTSource(self.function, signature, constants, attributes)

    def target(self) -> GPUTarget:
        if self.device.is_nvidia:
            return GPUTarget("cuda", int(self.device.arch[2:]), 32)
        return GPUTarget("hip", self.device.arch, 64 if self.device.arch.startswith("gfx9") else 32)


@compiled_once
def compile_triton(job: Job) -> Any:
    """Triton's `CompiledKernel`."""
    device = job.device
    # Triton also stages the variant's tensors in shared memory, so a table of tiles cannot know what will fit.
    for stages in range(job.stages, 0, -1):
        options = {"num_warps": job.warps, "num_stages": stages, "enable_fp_fusion": job.contracts}
        binary = triton.compile(job._replace(stages=stages).source(), job.target(), options)
        if binary.metadata.shared <= device.shared_memory:
            return binary
    raise RuntimeError(
        f"{binary.name} needs {binary.metadata.shared:,} bytes of shared memory for this call, and {device.arch} has "
        f"{device.shared_memory:,}"
    )


@compiled_once
def compile_cubin(job: Job) -> Cubin:
    """Without its parameters. It goes into our cache, since Triton's checks no entry and must be writable."""
    options = job.warps, job.stages, job.contracts
    settings = *options, job.device.arch, job.device.shared_memory, get_cache_invalidating_env_vars()
    ptxas = make_backend(job.target()).hash(), os.environ.get("PTXAS_OPTIONS")
    key = json.dumps([triton.__version__, ptxas, job.source().hash(), *settings], sort_keys=True)
    header, _, image = cached(key, lambda: _build(job)).partition(b"\0")
    name, threads, shared_memory = json.loads(header)
    return Cubin(image, name, threads, shared_memory, ())


def _build(job: Job) -> bytes:
    with _knobs_lock, triton.knobs.cache.scope():
        triton.knobs.cache.dir = _scratch().name
        binary = compile_triton(job)
    metadata = binary.metadata
    if metadata.global_scratch_size or metadata.profile_scratch_size:
        raise RuntimeError(f"Triton compiled {binary.name} to use scratch memory; turn its instrumentation off")
    return json.dumps([binary.name, 32 * metadata.num_warps, metadata.shared]).encode() + b"\0" + binary.asm["cubin"]


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """It lasts as long as the process, because another thread's kernels may land in it too."""
    return tempfile.TemporaryDirectory(prefix="compiled_attn_", ignore_cleanup_errors=True)
