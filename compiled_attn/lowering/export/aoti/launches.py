"""Prints a launch description as C++ that calls runtime.h."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from compiled_attn.lowering.export.aoti.assumptions import dtype_code, float_code
from compiled_attn.lowering.export.aoti.unknown import Lines, block, quoted, to_cpp
from compiled_attn.problem.call import tensors_in
from compiled_attn.runtime.driver import Clear
from compiled_attn.runtime.launch import Cubin, Launch, Pointer, Program, TensorMap
from compiled_attn.runtime.packing import format_of, number_in, pack

_SETTERS = {"i": "set_int32", "q": "set_int64", "f": "set_float"}


class LaunchPrinter:
    """Collects the kernels that the printed programs launch."""

    def __init__(self) -> None:
        self._kernels: dict[Cubin, str] = {}

    def program(self, program: Program) -> Lines:
        lines = [
            f"Tensor {name} = gpu.empty({_braced(x.shape)}, {_braced(x.strides)}, {dtype_code(x.dtype)});"
            for name, x in program.buffers.items()
        ]
        for step in program.steps:
            assert isinstance(step, Clear | Launch)
            lines += [f"gpu.clear({step.buffer.variable});"] if isinstance(step, Clear) else self._launch(step, program)
        lines += [f"*result{index} = {x.variable}.release();" for index, x in enumerate(tensors_in(program.results))]
        return [*lines, "return AOTI_TORCH_SUCCESS;"]

    def kernel_definitions(self) -> Lines:
        lines = []
        for cubin, variable in self._kernels.items():
            lines.append(f"alignas(16) const char {variable}_image[] = {quoted(cubin.image)};")
            settings = f"{variable}_image, {quoted(cubin.name)}, {cubin.threads}, {cubin.shared_memory}"
            lines.append(f"Kernel {variable}({settings});")
        return lines

    def _launch(self, launch: Launch, program: Program) -> Lines:
        cubin = launch.kernel.cubin(launch.args, program.device)
        variable = self._kernels.setdefault(cubin._replace(parameters=()), f"kernel{len(self._kernels)}")
        size, starts, fields = pack(cubin.parameters)
        setters = (_setter(offset, leaf) for offset, leaf in fields)
        launching = f"{variable}.launch(gpu, {to_cpp(launch.blocks)}, parameters, {_braced(starts)});"
        return block("", [f"Parameters<{size}> parameters;", *filter(None, setters), launching])


def _setter(offset: int, leaf: Any) -> str | None:
    """None for what stays zero."""
    if isinstance(leaf, TensorMap):
        shape = f"{_braced(leaf.sizes)}, {_braced(leaf.byte_strides)}, {leaf.rows}, {leaf.columns}"
        address = f"{leaf.tensor.variable}.address() + {to_cpp(leaf.byte_offset)}"
        return f"parameters.set_tensor_map({offset}, {address}, {leaf.tensor.dtype.itemsize}, {shape});"
    if isinstance(leaf, Pointer):
        return leaf.tensor and f"parameters.set_int64({offset}, {leaf.tensor.variable}.address() + {leaf.byte_offset});"
    value = float_code(leaf) if isinstance(leaf, float) else to_cpp(number_in(leaf))
    return None if value == "0" else f"parameters.{_SETTERS[format_of(leaf)]}({offset}, {value});"


def _braced(numbers: Iterable[Any]) -> str:
    return f"{{{', '.join(map(to_cpp, numbers))}}}"
