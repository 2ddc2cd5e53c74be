"""Prints "generated.cuh": the kernel's constants, the variant, and the wgmma calls for its tile sizes."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from compiled_attn.kernels.arguments import Operands
from compiled_attn.kernels.launch import Constant
from compiled_attn.variant.expression import Expr
from compiled_attn.variant.spelling import CudaPrinter

_TYPE_NAMES = {
    torch.bool: "unsigned char",
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "i64",
    torch.float16: "Float16",
    torch.bfloat16: "Bfloat16",
    torch.float32: "float",
    torch.float64: "double",
}


def header(dtype: torch.dtype, constants: Mapping[str, int], *parts: str) -> str:
    lines = ["#pragma once", '#include "arguments.cuh"', '#include "functions.cuh"']
    lines.append(f"using Element = {_TYPE_NAMES[dtype]};")
    lines += [f"constexpr {type(value).__name__} {name} = {int(value)};" for name, value in constants.items()]
    return "\n".join([*lines, *parts, ""])


def operands_struct(operands: Operands) -> str:
    members = []
    for slot, tensor in enumerate(operands.tensors):
        if tensor:
            has_unit_stride = any(isinstance(stride, Constant) for stride in tensor.strides)
            parameters = f"{_TYPE_NAMES[tensor.data.dtype]}, {len(tensor.sizes)}, {int(has_unit_stride)}"
            members.append(f"Strided<{parameters}> tensor{slot};")
    for name, values in (("int", operands.ints), ("float", operands.floats)):
        if values:
            members.append(f"{name} {name}s[{len(values)}];")
    return f"struct Operands {{ {' '.join(members)} }};\nusing Scoring = ScoringWith<Operands>;"


def score_function(name: str, root: Expr, parameters: str = "float score") -> str:
    body = "".join(f"  {line}\n" for line in CudaPrinter().body(root))
    return f"INLINE float {name}({parameters}, Position at, const Operands& operands) {{\n{body}}}"


def gradient_function(name: str, root: Expr) -> str:
    return score_function(name, root, "float score, float grad")


# An asm statement must name each accumulator register, and no template can write that list for any width.


def mma_from_shared(dtype: torch.dtype, columns: int) -> str:
    """`d = a · bᵀ`, or `aᵀ · b` if TRANSPOSED, 16 deep, from shared memory. With ACCUMULATE it is `d +=`."""
    count = columns // 2
    inputs, transpose = '"l"(a), "l"(b), "n"(int(TRANSPOSED))', f"%{count + 2}"
    add, overwrite = (
        _wgmma(dtype, columns, constraint, f"%{count}, %{count + 1}, {keep}, 1, 1, {transpose}, {transpose}", inputs)
        for keep, constraint in ((1, "+f"), (0, "=f"))
    )
    signature = (
        f"template <bool ACCUMULATE, bool TRANSPOSED = false> INLINE void mma(float (&d)[{count}], u64 a, u64 b)"
    )
    return f"{signature} {{\n  if constexpr (ACCUMULATE) {add}\n  else {overwrite}\n}}"


def mma_from_registers(dtype: torch.dtype, columns: int) -> str:
    """`d += a · b`, for 16 columns of `a` in registers and 16 rows of `b` in shared memory."""
    count = columns // 2
    operands = f"{{{', '.join(f'%{count + k}' for k in range(4))}}}, %{count + 4}, 1, 1, 1, 1"
    inputs = ", ".join(f'"r"(a[{k}])' for k in range(4)) + ', "l"(b)'
    signature = f"INLINE void mma(float (&d)[{count}], const u32 (&a)[4], u64 b)"
    return f"{signature} {{\n  {_wgmma(dtype, columns, '+f', operands, inputs)}\n}}"


def _wgmma(dtype: torch.dtype, columns: int, constraint: str, operands: str, inputs: str) -> str:
    element = "f16" if dtype == torch.float16 else "bf16"
    instruction = f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{element}.{element}"
    registers = ", ".join(f"%{k}" for k in range(columns // 2))
    outputs = ", ".join(f'"{constraint}"(d[{k}])' for k in range(columns // 2))
    return f'asm volatile("{instruction} {{{registers}}}, {operands};" : {outputs} : {inputs});'
