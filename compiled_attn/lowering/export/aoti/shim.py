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
from compiled_attn.kernels.plan import candidates
from compiled_attn.kernels.steps.append import describe_append
from compiled_attn.kernels.steps.split_kv import describe_merge
from compiled_attn.kernels.steps.tile_map import describe_tile_map
from compiled_attn.lowering.export.aoti.assumptions import Assumptions, dtype_code
from compiled_attn.lowering.export.aoti.launches import LaunchPrinter
from compiled_attn.lowering.export.aoti.unknown import Lines, block, quoted, to_cpp
from compiled_attn.ops import core
from compiled_attn.ops.core import signature
from compiled_attn.ops.merge import merge_op
from compiled_attn.problem.device import Device
from compiled_attn.problem.kernel_form import KernelForm
from compiled_attn.problem.layout import MAX_ROW_STRIDE, Layout
from compiled_attn.problem.pose import allows_tf32, checked_problem, make_scores, pose_problem, with_invariance
from compiled_attn.problem.ragged_validation import check_append, check_packed_masks
from compiled_attn.problem.records import append_results
from compiled_attn.problem.validation import check_scores
from compiled_attn.runtime import faults
from compiled_attn.runtime.launch import Program
from compiled_attn.settings import is_batch_invariant
from compiled_attn.torch_internals.eager import argument_names, schema_of

SHIMMED_OPS = (core.attention_forward.op, core.tile_map.op, core.cache_append.op, merge_op.op)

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
    schema = schema_of(op)
    parameters = [_PARAMETERS[str(argument.type)].format(argument.name) for argument in schema.arguments]
    parameters += [f"AtenTensorHandle* result{index}" for index in range(len(schema.returns))]
    return f"AOTITorchError aoti_torch_{device_type}_{op.overloadpacket.__name__}({', '.join(parameters)})"


class _Inputs:
    """One call's arguments, with layouts for its tensors and `Unknown`s for its dynamic sizes."""

    def __init__(self, op: Any, args: Sequence[Any]) -> None:
        self._given = {each.name: each.default_value for each in schema_of(op).arguments}
        self._given.update(zip(argument_names(op), args, strict=False))
        self.assumed = Assumptions({name: self._given[name] for name in _tensor_names(op)})
        self.traced = list(self._given.values())
        self.tensors: list[str] = []
        self.copies: dict[str, torch.dtype] = {}

    def read(self, formed: Sequence[Any], *of_fixed_width: str) -> list[Any]:
        """`formed` has the first arguments as kernels take them. A tensor that is not the op's own is a copy."""
        named = self._given | dict(zip(self._given, formed, strict=False))
        named = {name: self._stand_in(name, value) for name, value in named.items()}
        if not all(isinstance(named[name].shape[-1], int) for name in of_fixed_width if named[name]):
            raise ValueError("a package needs head dims that are not dynamic")
        return list(named.values())

    def _stand_in(self, name: str, value: Any) -> Any:
        assumed, given = self.assumed, self._given[name]
        if isinstance(value, torch.Tensor):
            self.tensors.append(name)
            if value is given:
                return assumed.layout(name, may_shift=name.startswith("tensor"))
            self.copies[name] = value.dtype
            return Layout.packed(value.dtype, assumed.shapes[name])._replace(variable=f"packed_{name}")
        if name in ("ints", "shape"):
            return assumed.ints(name, given, are_sizes=name == "shape")
        if name in ("max_queries", "max_keys"):
            return assumed.size(given, name)
        if isinstance(given, str | float | int | list | tuple | torch.SymFloat | torch.SymInt):
            assumed.equal(name, given)
        return value


class Shim:
    def __init__(self, device: Device, device_type: str) -> None:
        self.device, self.device_type = device, device_type
        self._printer = LaunchPrinter()
        self._cases: dict[Any, dict[tuple[str, ...], Lines]] = {op: {} for op in SHIMMED_OPS}

    def add_call(self, op: Any, args: Sequence[Any]) -> None:
        """`args` has fake tensors, with the strides that the call will get."""
        inputs, readers = _Inputs(op, args), (self._forward, self._tile_map, self._append, self._merge)
        print_body = readers[SHIMMED_OPS.index(op)](inputs)
        if (conditions := tuple(inputs.assumed.conditions)) not in self._cases[op]:
            self._cases[op][conditions] = print_body()

    def source(self) -> str:
        messages = (f"{{{x.value}, {quoted(f'{rule}. {faults.AFTERMATH} ')}}}" for x, rule in faults.RULES.items())
        table = f"const std::map<uint32_t, const char*> fault_messages = {{{', '.join(messages)}}};"
        lines = ['#include "runtime.h"', *block("namespace", [table, *self._printer.kernel_definitions()])]
        for op, cases in self._cases.items():
            names = _tensor_names(op)
            body = ["const Gpu gpu;", f"FaultWord::raise_reported(fault_messages, {faults.FAULT_BITS});"]
            body.append(f"const FaultWord {faults.FAULT_WORD.variable};")
            body += [f"const Tensor {name}({name}_handle);" for name in names]
            for conditions, case in cases.items():
                body += block("if (" + " &&\n      ".join(conditions) + ")", case)
            given = ", ".join(f"{{{quoted(name)}, &{name}}}" for name in names)
            body.append(f"refuse({quoted(op.overloadpacket.__name__)}, {{{given}}});")
            lines += block(f'extern "C" {declaration(op, self.device_type)}', body)
        return "\n".join([*lines, ""])

    def _forward(self, inputs: _Inputs) -> Callable[[], Lines]:
        formed = signature.flatten(KernelForm().call(signature.unflatten(inputs.traced)))
        call = signature.unflatten(inputs.read(formed, "query", "value"))

        def describe() -> Program:
            problem = checked_problem(call, self.device, allows_tf32(call.query.dtype))
            problem = with_invariance(problem, is_batch_invariant())
            if any(x.broadcast_strides[-2] >= MAX_ROW_STRIDE for x in (problem.query, problem.key, problem.value)):
                raise ValueError(f"rows must be less than {MAX_ROW_STRIDE} elements apart")
            backends = candidates(problem, choice.forced_kernel())
            if (backend := next((each for each in backends if isinstance(each, GpuBackend)), None)) is None:
                raise ValueError("there are queries, but no sequence has both a query and a key")
            return backend.describe(problem)

        unchecked = pose_problem(call, self.device)
        results = unchecked.out, unchecked.row_statistic, unchecked.row_statistic
        return lambda: self._body(inputs, describe, results, unchecked.row_statistic.shape)

    def _tile_map(self, inputs: _Inputs) -> Callable[[], Lines]:
        masks = signature.unflatten_masks(inputs.traced)
        formed = masks._replace(sequences=masks.sequences and KernelForm().sequences(masks.sequences))
        masks = signature.unflatten_masks(inputs.read(signature.flatten_masks(formed)))
        scores = make_scores(masks, self.device)

        def describe() -> Program:
            check_packed_masks(masks)
            check_scores(scores, scores.variant.mask_slots)
            return describe_tile_map(scores)

        return lambda: self._body(inputs, describe, [scores.tile_map], masks.shape)

    def _append(self, inputs: _Inputs) -> Callable[[], Lines]:
        formed = signature.flatten_append(KernelForm().append(signature.unflatten_append(inputs.traced)))
        append = signature.unflatten_append(inputs.read(formed, "key", "value", "rotary_cos"))

        def describe() -> Program:
            check_append(append)
            return describe_append(append, self.device)

        return lambda: self._body(inputs, describe, append_results(append), append.lengths.shape)

    def _merge(self, inputs: _Inputs) -> Callable[[], Lines]:
        outs, lses, out_dtype = inputs.read([tensor.contiguous() for tensor in inputs.traced[:2]], "outs")
        dtype = out_dtype or outs.dtype
        given = "!out_dtype" if out_dtype is None else f"out_dtype && *out_dtype == {dtype_code(dtype)}"
        inputs.assumed.conditions.append(given)
        results = Layout.packed(dtype, outs.shape[1:]), Layout.packed(torch.float32, outs.shape[1:-1])
        return lambda: self._body(
            inputs, lambda: describe_merge(outs, lses, dtype, self.device), results, outs.shape[1:-1]
        )

    def _body(
        self, inputs: _Inputs, describe: Callable[[], Program], results: Sequence[Layout], work: Sequence[Any]
    ) -> Lines:
        """Nothing is launched if one of the sizes in `work` is 0."""
        empty = Program(self.device)
        empty.results = [empty.allocate(f"empty{index}", layout) for index, layout in enumerate(results)]
        return [
            *block(f"if ({to_cpp(math.prod(work))} == 0)", self._printer.program(empty)),
            *(f"require_elements({quoted(name)}, {name});" for name in inputs.tensors),
            *(f"const Tensor packed_{x} = gpu.packed({x}, {dtype_code(to)});" for x, to in inputs.copies.items()),
            *inputs.assumed.branches.explore(lambda: self._printer.program(describe())),
        ]


def _tensor_names(op: Any) -> list[str]:
    return [argument.name for argument in schema_of(op).arguments if "Tensor" in str(argument.type)]
