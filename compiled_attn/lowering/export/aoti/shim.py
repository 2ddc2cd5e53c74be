"""The C++ functions that stand in for our ops in a package.

Each has a case for every distinct call in the graph, and runs the first whose assumptions hold.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from compiled_attn.kernels import choice
from compiled_attn.kernels.backend import GpuBackend
from compiled_attn.kernels.plan import plan
from compiled_attn.kernels.triton import describe_serving as serving
from compiled_attn.kernels.triton import describe_tile_map
from compiled_attn.lowering.export.aoti.assumptions import Assumptions, dtype_code
from compiled_attn.lowering.export.aoti.launches import LaunchPrinter
from compiled_attn.lowering.export.aoti.unknown import Lines, block, quoted, to_cpp
from compiled_attn.ops import core, ragged
from compiled_attn.ops.merge import merge_op
from compiled_attn.ops.slots import unflatten
from compiled_attn.problem.calls import in_kernel_form, make_problem, make_scores, name_slots, pose_problem, separate
from compiled_attn.problem.device import Device
from compiled_attn.problem.layout import MAX_ROW_STRIDE, Layout, Tensors
from compiled_attn.problem.ragged_validation import check_append
from compiled_attn.problem.records import AppendProblem
from compiled_attn.problem.tile_map import tile_map_shape
from compiled_attn.problem.validation import check_scores
from compiled_attn.runtime import faults
from compiled_attn.runtime.launch import Program
from compiled_attn.variant.variant import TENSOR_SLOTS

SHIMMED_OPS = (core.attention_forward, core.tile_map, ragged.ragged_forward, ragged.cache_append, merge_op)

# How AOTInductor passes each type of a schema.
_PARAMETERS = {
    "Tensor": "AtenTensorHandle {0}_handle",
    "Optional[Tensor]": "AtenTensorHandle* {0}_handle",
    "List[int]": "const int64_t* {0}, int64_t {0}_length",
    "List[float]": "const double* {0}, int64_t {0}_length",
    "int": "int64_t {0}",
    "Optional[int]": "const int32_t* {0}",  # a dtype
    "float": "double {0}",
    "bool": "int32_t {0}",
    "str": "const char* {0}",
    "Device": "int32_t {0}_type, int32_t {0}_index",
}


def declaration(op: Any, device_type: str) -> str:
    parameters = [_PARAMETERS[str(argument.type)].format(argument.name) for argument in op._schema.arguments]
    parameters += [f"AtenTensorHandle* result{index}" for index in range(len(op._schema.returns))]
    return f"AOTITorchError aoti_torch_{device_type}_{op._opname}({', '.join(parameters)})"


class _Inputs:
    """The layouts that kernels get. A tensor that is not the op's own argument is a contiguous copy."""

    def __init__(self, assumed: Assumptions, named: dict[str, Any], tensors: Tensors, *of_fixed_width: str) -> None:
        self.branches = assumed.branches
        self.copies = {name: x.dtype for name, x in tensors.items() if x is not named[name]}
        self.layouts = {
            name: Layout.packed(x.dtype, assumed.shapes[name])
            if name in self.copies
            else assumed.layout(name, may_shift=name.startswith("tensor"))
            for name, x in tensors.items()
        }
        if not all(isinstance(self.layouts[name].shape[-1], int) for name in of_fixed_width if name in tensors):
            raise ValueError("a package needs head dims that are not dynamic")


class Shim:
    def __init__(self, device: Device, device_type: str) -> None:
        self.device, self.device_type = device, device_type
        self._printer = LaunchPrinter()
        self._cases: dict[Any, dict[tuple[str, ...], Lines]] = {op: {} for op in SHIMMED_OPS}

    def add_call(self, op: Any, args: Sequence[Any]) -> None:
        """`args` has fake tensors, with the strides that the call will get."""
        names = [argument.name for argument in op._schema.arguments]
        named = dict.fromkeys(names) | dict(zip(names, args, strict=False))
        assumed = Assumptions({name: named[name] for name in _tensor_names(op)})
        readers = {core.tile_map: self._tile_map, ragged.cache_append: self._append, merge_op: self._merge}
        print_body = readers.get(op, self._forward)(assumed, named)
        if (conditions := tuple(assumed.conditions)) not in self._cases[op]:
            self._cases[op][conditions] = print_body()

    def source(self) -> str:
        messages = (f"{{{x.value}, {quoted(f'{rule}. {faults.AFTERMATH} ')}}}" for x, rule in faults.RULES.items())
        table = f"const std::map<uint32_t, const char*> fault_messages = {{{', '.join(messages)}}};"
        lines = ['#include "runtime.h"', *block("namespace", [table, *self._printer.kernel_definitions()])]
        for op, cases in self._cases.items():
            names = _tensor_names(op)
            body = ["const Gpu gpu;", f"FaultWord::raise_reported(fault_messages, {faults.FAULT_BITS});"]
            body += [f"const Tensor {name}({name}_handle);" for name in names]
            for conditions, case in cases.items():
                body += block("if (" + " &&\n      ".join(conditions) + ")", case)
            given = ", ".join(f"{{{quoted(name)}, &{name}}}" for name in names)
            body.append(f"refuse({quoted(op._opname)}, {{{given}}});")
            lines += block(f'extern "C" {declaration(op, self.device_type)}', body)
        return "\n".join([*lines, ""])

    def _forward(self, assumed: Assumptions, named: dict[str, Any]) -> Callable[[], Lines]:
        options: Any
        if "max_queries" in named:
            tensors, options = ragged.separate(list(named.values()))
            options = options._replace(**{x: assumed.size(named[x], x) for x in ("max_queries", "max_keys")})
        else:
            tensors, options = separate(unflatten(list(named.values())))
        for name in options._fields:
            if name in named and name not in ("ints", "max_queries", "max_keys"):
                assumed.equal(name, named[name])
        options = options._replace(ints=assumed.ints("ints", options.ints))
        inputs = _Inputs(assumed, named, tensors, "query", "value")

        def describe() -> Program:
            problem = make_problem(inputs.layouts, options, self.device)
            if any(x.broadcast_strides[-2] >= MAX_ROW_STRIDE for x in (problem.query, problem.key, problem.value)):
                raise ValueError(f"rows must be less than {MAX_ROW_STRIDE} elements apart")
            if not isinstance(backend := plan(problem, choice.forced_kernel()), GpuBackend):
                raise ValueError("there are queries, but no sequence has both a query and a key")
            return backend.describe(problem)

        unchecked = pose_problem(inputs.layouts, options, self.device)
        results = {"out": unchecked.out, "row_max": unchecked.row_statistic, "log_sum": unchecked.row_statistic}
        return lambda: self._body(inputs, describe, results, unchecked.row_statistic.shape)

    def _append(self, assumed: Assumptions, named: dict[str, Any]) -> Callable[[], Lines]:
        interleaved, per_query = named["rotary_interleaved"], named["rotary_per_query"]
        assumed.equal("rotary_interleaved", interleaved)
        assumed.equal("rotary_per_query", per_query)
        tensors = in_kernel_form(ragged.by_name(ragged.APPENDED, list(named.values())))
        inputs = _Inputs(assumed, named, tensors, "key", "value", "rotary_cos")
        task = AppendProblem(inputs.layouts, interleaved, per_query, self.device)

        def describe() -> Program:
            check_append(task.tensors)
            return serving.append(task)

        return lambda: self._body(inputs, describe, task.results, [task.batch])

    def _merge(self, assumed: Assumptions, named: dict[str, Any]) -> Callable[[], Lines]:
        inputs = _Inputs(assumed, named, {name: named[name].contiguous() for name in ("outs", "lses")}, "outs")
        outs, dtype = inputs.layouts["outs"], named["out_dtype"] or named["outs"].dtype
        given = "!out_dtype" if named["out_dtype"] is None else f"out_dtype && *out_dtype == {dtype_code(dtype)}"
        assumed.conditions.append(given)
        results = {"out": Layout.packed(dtype, outs.shape[1:]), "lse": Layout.packed(torch.float32, outs.shape[1:-1])}
        return lambda: self._body(inputs, lambda: serving.merge(outs, dtype, self.device), results, outs.shape[1:-1])

    def _body(
        self, inputs: _Inputs, describe: Callable[[], Program], results: dict[str, Layout], work: Sequence[Any]
    ) -> Lines:
        """Nothing is launched if one of the sizes in `work` is 0."""
        variables = {name: f"packed_{name}" if name in inputs.copies else name for name in inputs.layouts}
        return [
            *self._when_empty(work, results),
            *(f"require_elements({quoted(name)}, {name});" for name in inputs.layouts),
            *(f"const Tensor packed_{x} = gpu.packed({x}, {dtype_code(to)});" for x, to in inputs.copies.items()),
            *inputs.branches.explore(lambda: self._printer.program(describe(), variables, list(results))),
        ]

    def _tile_map(self, assumed: Assumptions, named: dict[str, Any]) -> Callable[[], Lines]:
        for name in ("floats", "variant"):
            assumed.equal(name, named[name])
        shape, ints = assumed.ints("shape", named["shape"], are_sizes=True), assumed.ints("ints", named["ints"])
        masks = name_slots(list(named.values())[:TENSOR_SLOTS])
        layouts = {name: assumed.layout(name, may_shift=True) for name in masks}
        scores = make_scores(layouts, named["variant"], shape, ints, tuple(named["floats"]), self.device)

        def print_launches() -> Lines:
            check_scores(scores, scores.variant.mask_slots)
            return self._printer.program(
                describe_tile_map.tile_map(scores), {name: name for name in masks}, ("tile_map",)
            )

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
