"""Prints a launch description as C++ that calls runtime.h."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from compiled_attn.lowering.export.aoti.assumptions import dtype_code, float_code
from compiled_attn.lowering.export.aoti.unknown import Lines, block, quoted, to_cpp
from compiled_attn.runtime import driver
from compiled_attn.runtime.faults import FAULT_WORD
from compiled_attn.runtime.launch import Cubin, HostCall, Launch, Pointer, Program, TensorMap
from compiled_attn.runtime.packing import format_of, number_in, pack

_SETTERS = {"i": "set_int32", "q": "set_int64", "f": "set_float"}


class LaunchPrinter:
    """Collects the kernels that the printed programs launch."""

    def __init__(self) -> None:
        self._kernels: dict[Cubin, str] = {}

    def program(self, program: Program, variables: Mapping[str, str], results: Sequence[str]) -> Lines:
        """`variables` has the C++ name of each input. The buffers named in `results` are returned."""
        variables = {FAULT_WORD: "FaultWord()", **variables, **{name: f"new_{name}" for name in program.buffers}}
        lines = [
            f"Tensor new_{name} = gpu.empty({_braced(x.shape)}, {_braced(x.strides)}, {dtype_code(x.dtype)});"
            for name, x in program.buffers.items()
        ]
        for launch in program.launches:
            lines += self._launch(launch, program, variables)
        lines += [f"*result{index} = new_{name}.release();" for index, name in enumerate(results)]
        return [*lines, "return AOTI_TORCH_SUCCESS;"]

    def kernel_definitions(self) -> Lines:
        lines = []
        for cubin, variable in self._kernels.items():
            lines.append(f"alignas(16) const unsigned char {variable}_image[] = {{{','.join(map(str, cubin.image))}}};")
            settings = f"{variable}_image, {quoted(cubin.name)}, {cubin.threads}, {cubin.shared_memory}"
            lines.append(f"Kernel {variable}({settings});")
        return lines

    def _launch(self, launch: Launch, program: Program, variables: Mapping[str, str]) -> Lines:
        if launch.kernel == HostCall(driver.clear):
            return [f"gpu.clear({variables[launch.args[0].tensor]});"]
        kernel: Any = launch.kernel
        cubin = kernel.cubin(launch.args, program.device)
        variable = self._kernels.setdefault(cubin._replace(parameters=()), f"kernel{len(self._kernels)}")
        size, starts, fields = pack(cubin.parameters)
        setters = (_setter(offset, leaf, variables) for offset, leaf in fields)
        launching = f"{variable}.launch(gpu, {to_cpp(launch.blocks)}, parameters.at({_braced(starts)}));"
        return block("", [f"Parameters<{size}> parameters;", *filter(None, setters), launching])


def _setter(offset: int, leaf: Any, variables: Mapping[str, str]) -> str | None:
    """None for what stays zero."""
    if isinstance(leaf, TensorMap):
        shape = f"{_braced(leaf.sizes)}, {_braced(leaf.byte_strides)}, {leaf.rows}, {leaf.columns}"
        address = f"{variables[leaf.tensor]}.address() + {to_cpp(leaf.byte_offset)}"
        return f"parameters.set_tensor_map({offset}, {address}, {leaf.layout.dtype.itemsize}, {shape});"
    if isinstance(leaf, Pointer):
        return leaf.tensor and f"parameters.set_int64({offset}, {variables[leaf.tensor]}.address());"
    value = float_code(leaf) if isinstance(leaf, float) else to_cpp(number_in(leaf))
    return None if value == "0" else f"parameters.{_SETTERS[format_of(leaf)]}({offset}, {value});"


def _braced(numbers: Iterable[Any]) -> str:
    return f"{{{', '.join(map(to_cpp, numbers))}}}"
