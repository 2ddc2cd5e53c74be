"""Packages a model as if the CPU were an H100, and checks that its C++ launches what Python would.

    python package_for_mock_gpu.py FOLDER

It is a script because the tests' own process has Triton interpreting, and must not load the mock driver.
"""

import ctypes
import struct
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import compiled_attn
from compiled_attn.problem import device
from compiled_attn.runtime.driver import Clear
from compiled_attn.runtime.faults import FAULT_BITS, Fault
from compiled_attn.runtime.launch import HostCall, Pointer, Program, TensorMap
from compiled_attn.runtime.launcher import Launchers
from compiled_attn.runtime.packing import format_of, number_in, pack
from tests.lowering.graphs import Fused

H100 = device.Device("cuda", 0, "sm90", 132, 232448, 50 << 20)
CALLBACK = ctypes.CFUNCTYPE(
    None, ctypes.c_char_p, ctypes.c_void_p, *[ctypes.c_uint] * 3, ctypes.POINTER(ctypes.c_void_p)
)


class Model(torch.nn.Module):
    def forward(self, x, keep, sinks):
        q, k, v = x.permute(2, 0, 3, 1, 4)
        i = torch.arange(x.shape[1])
        fused = (q @ k.mT).masked_fill((i > i[:, None]) | ~keep[:, None, None], -1e9).softmax(-1) @ v
        return fused, compiled_attn.flash(q[:, :, 1:], k[:, :2], v[:, :2], is_causal=True, sinks=sinks)


def example(batch, length):
    x = torch.empty(batch, length, 3, 4, 64, dtype=torch.bfloat16)
    return x, torch.ones(batch, length, dtype=torch.bool), torch.zeros(4, dtype=torch.bfloat16)


def python_launches(args):
    launches = []

    def record(program, bind=Program.bind):
        launches.extend(step for step in program.steps if not isinstance(step, HostCall))
        return bind(Program(device.Device("cpu"), program.buffers, [], program.results))

    Launchers.forget()
    with mock.patch.object(Program, "bind", record):
        Fused(Model(), backend="eager")(*args)
    return launches


def mismatches(launch, name, image, blocks, threads, shared_memory, parameters):
    if isinstance(launch, Clear):
        return [] if name == b"clear" else [name]
    cubin = launch.kernel.cubin(launch.args, H100)
    pairs = [((name.decode(), blocks, threads, shared_memory), (cubin.name, launch.blocks, *cubin[2:4]))]
    pairs.append((hash(ctypes.string_at(image, len(cubin.image))), hash(cubin.image)))
    size, starts, fields = pack(cubin.parameters)
    packed = ctypes.string_at(parameters[0], size)
    pairs.append(([parameters[index] - parameters[0] for index in range(len(starts))], starts))
    for offset, leaf in fields:
        if isinstance(leaf, TensorMap):
            want = *leaf.sizes, *leaf.byte_strides, leaf.columns, leaf.rows, 0
            pairs.append((struct.unpack_from("12Q", packed, offset), want))
        elif isinstance(leaf, Pointer):
            pairs.append((any(packed[offset : offset + 8]), leaf.tensor is not None))
        else:
            want = struct.pack(format_of(leaf), number_in(leaf))
            pairs.append((packed[offset : offset + len(want)], want))
    return [(name, got, want) for got, want in pairs if got != want]


def main(folder):
    torch.cuda.is_available()  # settled before there seems to be a driver
    driver_file, source = folder / "libcuda.so.1", Path(__file__).with_name("mock_gpu.cpp")
    subprocess.run(["g++", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", driver_file], check=True)
    for module in list(sys.modules.values()):
        if getattr(module, "__name__", "").startswith("compiled_attn") and hasattr(module, "describe_device"):
            module.describe_device = lambda _: H100
    batch, length = torch.export.Dim("batch", max=64), torch.export.Dim("length", min=3, max=8192)
    shapes = {0: batch, 1: length}, {0: batch, 1: length}, None
    program = torch.export.export(Model(), example(2, 40), dynamic_shapes=shapes)
    configs = {"aot_inductor.precompile_headers": False}
    path = compiled_attn.aoti_compile_and_package(program, package_path=f"{folder}/model.pt2", inductor_configs=configs)

    expected, faults, checked = [], [], []

    @CALLBACK
    def on_launch(name, *details):
        faults.extend(mismatches(expected[len(checked)], name, *details))
        checked.append(name.decode())  # last, since ctypes swallows a callback's exceptions

    # No count of tiles is 1 here: Python would give that axis a stride of 0, which the shim has no reason to.
    runs = [example(*sizes) for sizes in ((2, 140), (3, 333), (16, 1024), (5, 4001))]
    wanted = [python_launches(args) for args in runs]
    driver = ctypes.CDLL(str(driver_file), ctypes.RTLD_GLOBAL)
    ctypes.c_void_p.in_dll(driver, "on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value
    package = torch._inductor.aoti_load_package(path)
    for args, expected[:] in zip(runs, wanted, strict=True):
        checked.clear()
        package(*args)
        assert len(checked) == len(expected) and not faults, (checked, faults)
        print(*checked)
    assert package(*example(0, 40))[0].shape == (0, 4, 40, 64)
    with pytest.raises(RuntimeError):
        package(*example(2, 8193))
    ctypes.c_uint32.in_dll(driver, "fault_word").value = Fault.PAGE_TABLE | 3 << FAULT_BITS
    with pytest.raises(RuntimeError):
        package(*example(0, 40))
    package(*example(0, 40))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
