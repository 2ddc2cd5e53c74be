"""Prints "generated.cuh": a kernel's constants and its variant."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch

from compiled_attn.kernels.arguments import Operands
from compiled_attn.problem.records import Scores
from compiled_attn.runtime.launch import Constant
from compiled_attn.variant.expression import KEY, QUERY, Expr
from compiled_attn.variant.spelling import CudaPrinter

TYPE_NAMES = {
    torch.bool: "unsigned char",
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "i64",
    torch.float8_e4m3fn: "Float8",
    torch.float16: "Float16",
    torch.bfloat16: "Bfloat16",
    torch.float32: "float",
    torch.float64: "double",
}


def header(dtype: torch.dtype, constants: Mapping[str, int], *definitions: str) -> str:
    lines = ["#pragma once", '#include "arguments.cuh"', '#include "functions.cuh"']
    lines.append(f"using Element = {TYPE_NAMES[dtype]};")
    lines += [f"constexpr {type(value).__name__} {name} = {int(value)};" for name, value in constants.items()]
    return "\n".join([*lines, *definitions, ""])


def operands_struct(operands: Operands) -> str:
    members = []
    for slot, tensor in enumerate(operands.tensors):
        if tensor:
            has_unit_stride = any(isinstance(stride, Constant) for stride in tensor.strides)
            parameters = f"{TYPE_NAMES[tensor.data.tensor.dtype]}, {len(tensor.sizes)}, {int(has_unit_stride)}"
            members.append(f"Strided<{parameters}> tensor{slot};")
    for name, values in (("int", operands.ints), ("float", operands.floats)):
        if values:
            members.append(f"{name} {name}s[{len(values)}];")
    return f"struct Operands {{ {' '.join(members)} }};\nusing Scoring = ScoringWith<Operands>;"


def variant_function(
    signature: str, mixed: Expr, clear: Expr, scores: Scores, staged_loads: Iterable[Expr] = ()
) -> str:
    """`signature` is the function's name and its first parameters, without the closing parenthesis."""
    staged = {
        node: f"staged.template read<{TYPE_NAMES[layout.dtype]}, {index}>()"
        for index, node in enumerate(staged_loads)
        if (layout := scores.tensors[node.value])
    }
    # A clear tile may overhang the last query, but never the last key.
    when_mixed, when_clear = (
        "".join(f"    {line}\n" for line in CudaPrinter(staged, overhanging).body(root))
        for root, overhanging in ((mixed, (QUERY, KEY)), (clear, (QUERY,)))
    )
    return (
        "template <bool MIXED, typename At, typename Staged>\n"
        f"INLINE float {signature}, At at, const Operands& operands, const Staged& staged) {{\n"
        f"  if constexpr (MIXED) {{\n{when_mixed}  }} else {{\n{when_clear}  }}\n}}"
    )
