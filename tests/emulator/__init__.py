"""Runs the CUDA back ends' sources on the CPU, compiled by g++ with a function for each `asm` statement.

It finds wrong indices, missing barriers and waits, bank conflicts and accesses outside of tensors. It says nothing
about speed, or about what NVRTC makes of the same sources.
"""

import contextlib
import ctypes
import functools
import json
import re
import struct
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch

from compiled_attn.kernels.cuda.compiler import files_of
from compiled_attn.kernels.cuda.generate import PTX_NAMES
from compiled_attn.kernels.cuda.kernel import CudaKernel
from compiled_attn.kernels.plan import BACKENDS
from compiled_attn.problem.device import Device
from compiled_attn.runtime.cache import cached
from compiled_attn.runtime.driver import Clear
from compiled_attn.runtime.launch import HostCall, Pointer, TensorMap
from compiled_attn.runtime.packing import format_of, number_in, pack

HEADERS = Path(__file__).parent
# A test's kernel takes longer to build than to run, hence -Og. Without unique symbols, its statics stay its own.
COMPILER = """g++ -std=c++20 -Og -w -Wno-psabi -fpermissive -fno-strict-aliasing -ffp-contract=off -U_FORTIFY_SOURCE
    -fPIC -fno-gnu-unique -fno-semantic-interposition -fvisibility-inlines-hidden"""
MAIN = """
#include "clusters.h"
#include "{file}"
extern "C" const char* launch(const char* packed, unsigned blocks, const Range* tensors) {{
  static const char* arguments;
  arguments = packed;
  const auto body = [] {{ {name}(*(const Arguments*)arguments); }};
  return emulator::run_grid(body, emulator::forget_cluster, blocks, {together}, {threads}, {shared}, tensors);
}}
"""
PRODUCTS = """
template <bool ACCUMULATE, bool TRANSPOSED> void mma(float (&d)[{columns} / 2], u64 a, u64 b) {{
  ptx::wgmma(ptx::finish_{element}, ACCUMULATE, TRANSPOSED, d, {columns}, a, nullptr, b);
}}
template <bool ACCUMULATE, bool TRANSPOSED> void mma(float (&d)[{columns} / 2], const u32 (&a)[4], u64 b) {{
  ptx::wgmma(ptx::finish_{element}, ACCUMULATE, TRANSPOSED, d, {columns}, 0, a, b);
}}
"""


@contextlib.contextmanager
def emulated(name, multiprocessors=4):
    """That back end then takes CPU tensors. Its first and last requirements are for a GPU and for NVRTC."""
    backend, device = type(BACKENDS[name]), Device("cpu", 0, "", multiprocessors, shared_memory=227 << 10)

    def products(dtype, columns):
        return PRODUCTS.format(element=PTX_NAMES[dtype], columns=columns)

    with (
        mock.patch.object(CudaKernel, "bind", bind),
        mock.patch.object(Clear, "bind", lambda step, _: HostCall(torch.Tensor.zero_, (step.buffer,))),
        mock.patch.object(backend, "requirements", backend.requirements[1:-1]),
        mock.patch("compiled_attn.kernels.dispatch.describe_device", lambda _: device),
        mock.patch("compiled_attn.kernels.steps.run.describe_device", lambda _: device),
        mock.patch("compiled_attn.kernels.cuda.hopper.common.generate.mma_functions", products),
    ):
        yield


class Guarded:
    """A copy of a tensor's memory, between two stretches that nothing may write to."""

    GUARD = b"\xff" * 2**18

    def __init__(self, original, size):
        self.original, self.size = original, size
        self.memory = ctypes.create_string_buffer(self.GUARD + ctypes.string_at(original, size) + self.GUARD)
        self.start = ctypes.addressof(self.memory) + len(self.GUARD)

    def write_back(self):
        """Whether both guards are whole."""
        ctypes.memmove(self.original, self.start, self.size)
        return self.memory[: len(self.GUARD)] == self.GUARD == self.memory[len(self.GUARD) + self.size : -1]


def bind(kernel, blocks, args, device):
    size, _, fields = pack(args)

    def launch(blocks, *values):
        packed, copies = ctypes.create_string_buffer(size), {}

        def address(tensor, byte_offset):
            if (start := tensor.untyped_storage().data_ptr()) not in copies:
                copies[start] = Guarded(start, tensor.untyped_storage().nbytes())
            return tensor.data_ptr() + byte_offset - start + copies[start].start

        for (offset, leaf), value in zip(fields, values, strict=True):
            if isinstance(leaf, TensorMap):
                box = leaf.columns, leaf.rows, leaf.tensor.dtype.itemsize
                value = struct.pack("10q3i", address(*value[:2]), *value[2:], *box)
            elif isinstance(leaf, Pointer) and leaf.tensor:
                value = address(value, leaf.byte_offset)
            struct.pack_into(format_of(leaf), packed, offset, value)
        bounds = [end for copy in copies.values() for end in (copy.start, copy.start + copy.size)]
        failure = load(kernel)(packed, blocks, struct.pack(f"{len(bounds) + 2}Q", *bounds, 0, 0))
        assert not failure, f"{kernel.name}: {failure.decode()}"
        for copy in copies.values():
            assert copy.write_back(), f"{kernel.name}: a store outside of a tensor"

    def value_of(leaf):
        if isinstance(leaf, TensorMap):
            return leaf.tensor._replace(is_view=False), leaf.byte_offset, *leaf.sizes, *leaf.byte_strides
        if isinstance(leaf, Pointer):
            return leaf.tensor._replace(is_view=False) if leaf.tensor else 0
        return number_in(leaf)

    return HostCall(launch, (blocks, *(value_of(leaf) for _, leaf in fields)))


@functools.cache
def load(kernel):
    files = {name: with_functions(text) for name, text in files_of(kernel.source, kernel.generated).items()}
    together = 2 if "__cluster_dims__" in files[kernel.source.file] else 1
    files["main.cpp"] = MAIN.format(
        file=kernel.source.file,
        name=kernel.name,
        together=together,
        threads=kernel.threads,
        shared=kernel.shared_memory,
    )
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")

        def build():
            for name, text in files.items():
                Path(folder, name).write_text(text)
            command = [*COMPILER.split(), "-I", precompiled_headers().name, "-shared", "main.cpp", "-o", library]
            subprocess.run(command, cwd=folder, check=True)
            return library.read_bytes()

        headers = [path.read_text() for path in sorted(HEADERS.glob("*.h"))]
        library.write_bytes(cached(json.dumps([files, headers, COMPILER]), build))
        launch = ctypes.CDLL(str(library)).launch
    launch.restype = ctypes.c_char_p
    return launch


@functools.cache
def precompiled_headers():
    folder = tempfile.TemporaryDirectory()
    subprocess.run([*COMPILER.split(), HEADERS / "clusters.h", "-o", Path(folder.name, "clusters.h.gch")], check=True)
    return folder


def with_functions(source):
    """Each `asm` statement becomes a call of its function in the headers beside this file."""

    def call(statement):
        opcodes = re.findall(r"(?<![.\w])(?!mov\.)[a-z]\w*(?:\.[\w:]+)+", statement["text"]) or ["nothing"]
        operands = re.sub(r':\s*"memory"|"[=+]?[a-z]"', "", statement["operands"])
        operands = re.sub(r"\)\s*:\s*\(", "), (", operands).strip(": \n")
        return f"ptx::{re.sub('[.:]+', '_', opcodes[-1])}({operands});"

    return re.sub(r'\basm(?: volatile)?\((?P<text>(?:\s*"[^"]*")+)(?P<operands>[^;]*)\);', call, source)
