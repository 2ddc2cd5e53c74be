"""Compiles a back end's CUDA sources, and the common headers, with the NVRTC that torch installs. Needs no GPU."""

from __future__ import annotations

import functools
import json
import warnings
from pathlib import Path
from typing import NamedTuple

from cuda.bindings import nvrtc

from compiled_attn.kernels.cuda.structs import shared_structs
from compiled_attn.runtime.cache import cached
from compiled_attn.runtime.driver import checked, newest_cuda_major
from compiled_attn.runtime.fallback import compiled_once

_FLAGS = ("--std=c++20", "--device-as-default-execution-space", "--ptxas-options=-v")
_PROBE = "__global__ void probe() {}"


class Source(NamedTuple):
    folder: str  # the back end's, beside this file
    file: str  # anywhere in that folder, or in common/
    architecture: str  # as NVRTC names it
    contracts: bool = True  # whether it may fuse products and sums, which it does differently from kernel to kernel


class Binary(NamedTuple):
    cubin: bytes
    log: str  # with ptxas's report of registers and spills


@compiled_once
def compile_cuda(source: Source, generated: str) -> Binary:
    """`generated` is the text of "generated.cuh"."""
    files = files_of(source, generated)
    key = json.dumps([source, files, _FLAGS, nvrtc.nvrtcVersion()[1:]])
    log, _, cubin = cached(key, lambda: _run_nvrtc(source, files)).partition(b"\0")
    return Binary(cubin, log.decode())


@functools.cache
def has_nvrtc(architecture: str) -> bool:
    """Whether it is there, compiles with our flags, and makes code that the driver can load. Warns if not."""
    try:
        _, major, minor = nvrtc.nvrtcVersion()
        if major > (newest := newest_cuda_major() or major):
            raise RuntimeError(f"it has version {major}.{minor}, and the driver takes only {newest}.x")
        probe = Source("", "probe.cu", architecture)
        cached(json.dumps([probe, _FLAGS, major, minor]), lambda: _run_nvrtc(probe, {probe.file: _PROBE}))
    except (RuntimeError, OSError) as error:
        warnings.warn(f"compiled_attn uses a slower kernel, because NVRTC is unusable: {error}", stacklevel=1)
        return False
    return True


def files_of(source: Source, generated: str) -> dict[str, str]:
    """All that it may include, by name."""
    return _source_files(source.folder) | {"structs.cuh": shared_structs(), "generated.cuh": generated}


@functools.cache
def _source_files(folder: str) -> dict[str, str]:
    paths = sorted(path for name in ("common", folder) for path in Path(__file__).with_name(name).rglob("*.cu*"))
    return {path.name: path.read_text(encoding="utf-8") for path in paths}


def _run_nvrtc(source: Source, files: dict[str, str]) -> bytes:
    """The log, a null byte, and the cubin."""
    names, texts = [name.encode() for name in files], [text.encode() for text in files.values()]
    program = checked(nvrtc.nvrtcCreateProgram(files[source.file].encode(), b"kernel.cu", len(files), texts, names))
    own_flags = f"--gpu-architecture={source.architecture}", f"--fmad={str(source.contracts).lower()}"
    flags = [flag.encode() for flag in (*own_flags, *_FLAGS)]
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        if int(status):
            raise RuntimeError(f"NVRTC could not compile {source.file}:\n{log.decode()}")
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(log.replace(b"\0", b"") + b"\0" + cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
