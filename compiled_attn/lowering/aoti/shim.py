"""The C++ functions that stand in for our ops in a package.

Each has a case for every distinct call in the graph, and runs the first whose assumptions hold.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from compiled_attn.kernels import choice
from compiled_attn.kernels.arguments import MAX_ROW_STRIDE
from compiled_attn.kernels.calls import make_problem, make_scores, name_slots, separate
from compiled_attn.kernels.device import Device
from compiled_attn.kernels.dispatch import choose_plan, describe_forward
from compiled_attn.kernels.launch import Program
from compiled_attn.kernels.problem import Layout
from compiled_attn.kernels.tile_map import tile_map_shape
from compiled_attn.kernels.triton import describe as triton
from compiled_attn.kernels.validation import check_scores
from compiled_attn.lowering.aoti.assumptions import Assumptions, dtype_code
from compiled_attn.lowering.aoti.launches import LaunchPrinter
from compiled_attn.lowering.aoti.unknown import Lines, block, quoted, to_cpp
from compiled_attn.ops import core
from compiled_attn.variant.variant import TENSOR_SLOTS

SHIMMED_OPS = (core.attention_forward, core.tile_map)

# How AOTInductor passes each type of a schema.
_PARAMETERS = {
    "Tensor": "AtenTensorHandle {0}_handle",
    "Optional[Tensor]": "AtenTensorHandle* {0}_handle",
    "List[int]": "const int64_t* {0}, int64_t {0}_length",
    "List[float]": "const double* {0}, int64_t {0}_length",
    "float": "double {0}",
    "bool": "int32_t {0}",
    "str": "const char* {0}",
    "Device": "int32_t {0}_type, int32_t {0}_index",
}


def declaration(op: Any, device_type: str) -> str:
    parameters = [_PARAMETERS[str(argument.type)].format(argument.name) for argument in op._schema.arguments]
    parameters += [f"AtenTensorHandle* result{index}" for index in range(len(op._schema.returns))]
    return f"AOTITorchError aoti_torch_{device_type}_{op._opname}({', '.join(parameters)})"


class Shim:
    def __init__(self, device: Device, device_type: str) -> None:
        self.device, self.device_type = device, device_type
        self._printer = LaunchPrinter()
        self._cases: dict[Any, dict[tuple[str, ...], Lines]] = {op: {} for op in SHIMMED_OPS}

    def add_call(self, op: Any, args: Sequence[Any]) -> None:
        """`args` has fake tensors, with the strides that the call will get."""
        named = dict(zip((argument.name for argument in op._schema.arguments), args, strict=True))
        assumed = Assumptions({name: named[name] for name in _tensor_names(op)})
        print_body = (self._forward if op is core.attention_forward else self._tile_map)(assumed, named)
        if (conditions := tuple(assumed.conditions)) not in self._cases[op]:
            self._cases[op][conditions] = print_body()

    def source(self) -> str:
        lines = ['#include "runtime.h"', *block("namespace", self._printer.kernel_definitions())]
        for op, cases in self._cases.items():
            names = _tensor_names(op)
            body = ["const Gpu gpu;", *(f"const Tensor {name}({name}_handle);" for name in names)]
            for conditions, case in cases.items():
                body += block("if (" + " &&\n      ".join(conditions) + ")", case)
            given = ", ".join(f"{{{quoted(name)}, &{name}}}" for name in names)
            body.append(f"refuse({quoted(op._opname)}, {{{given}}});")
            lines += block(f'extern "C" {declaration(op, self.device_type)}', body)
        return "\n".join([*lines, ""])

    def _forward(self, assumed: Assumptions, named: dict[str, Any]) -> Callable[[], Lines]:
        for name in ("floats", "scale", "dropout_p", "heads_inner", "variant"):
            assumed.equal(name, named[name])
        tensors, options = separate(core.unflatten(list(named.values())))
        options = options._replace(ints=assumed.ints("ints", options.ints))
        copies = {name: x.dtype for name, x in tensors.items() if x is not named[name]}
        layouts = {name: Layout.packed(dtype, assumed.shapes[name]) for name, dtype in copies.items()}
        layouts |= {name: assumed.layout(name, name.startswith("tensor")) for name in tensors if name not in copies}
        variables = {name: f"packed_{name}" if name in copies else name for name in tensors}
        if not all(isinstance(layouts[name].shape[-1], int) for name in ("query", "value")):
            raise ValueError("a package needs head dims that are not dynamic")

        def print_launches() -> Lines:
            problem = make_problem(layouts, options, self.device)
            if any(x.broadcast_strides[-2] >= MAX_ROW_STRIDE for x in (problem.query, problem.key, problem.value)):
                raise ValueError(f"rows must be less than {MAX_ROW_STRIDE} elements apart")
            program = describe_forward(problem, choose_plan(problem, choice.forced_kernel()))
            return self._printer.program(program, variables, ("out", "row_max", "log_sum"))

        def print_body() -> Lines:
            rows, value = layouts["query"].shape[:-1], layouts["value"]
            out, statistic = (
                Layout.packed(value.dtype, (*rows, value.shape[-1]), options.heads_inner),
                Layout.packed(torch.float32, rows),
            )
            return [
                *self._when_empty(rows, {"out": out, "row_max": statistic, "log_sum": statistic}),
                *(f"require_elements({quoted(name)}, {name});" for name in tensors),
                *(f"const Tensor packed_{name} = gpu.packed({name}, {dtype_code(to)});" for name, to in copies.items()),
                *assumed.branches.explore(print_launches),
            ]

        return print_body

    def _tile_map(self, assumed: Assumptions, named: dict[str, Any]) -> Callable[[], Lines]:
        for name in ("floats", "variant"):
            assumed.equal(name, named[name])
        shape, ints = assumed.ints("shape", named["shape"], are_sizes=True), assumed.ints("ints", named["ints"])
        masks = name_slots(list(named.values())[:TENSOR_SLOTS])
        layouts = {name: assumed.layout(name, may_shift=True) for name in masks}
        scores = make_scores(layouts, named["variant"], shape, ints, tuple(named["floats"]), self.device)

        def print_launches() -> Lines:
            check_scores(scores, scores.variant.mask_slots)
            return self._printer.program(triton.tile_map(scores), {name: name for name in masks}, ("tile_map",))

        def print_body() -> Lines:
            states = Layout.packed(torch.uint8, tile_map_shape(scores.variant, shape))
            return [
                *self._when_empty(shape, {"tile_map": states}),
                *(f"require_elements({quoted(name)}, {name});" for name in masks),
                *assumed.branches.explore(print_launches),
            ]

        return print_body

    def _when_empty(self, sizes: Sequence[Any], results: dict[str, Layout]) -> Lines:
        allocation = self._printer.program(Program(self.device, results), {}, list(results))
        return block(f"if ({to_cpp(math.prod(sizes))} == 0)", allocation)


def _tensor_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments if "Tensor" in str(argument.type)]
