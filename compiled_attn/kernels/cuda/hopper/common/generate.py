"""Prints what only Hopper's kernels have in "generated.cuh": their staged loads, and their matrix products."""

from __future__ import annotations

import torch

from compiled_attn.kernels.cuda.generate import PTX_NAMES
from compiled_attn.kernels.cuda.hopper.common.staging import Staging


def staged_loads(staging: Staging) -> str:
    """The entry after the last load has the end of them all as its offset."""
    entries = [", ".join(str(int(field)) for field in load) for load in staging.loads.values()]
    table = ", ".join(f"{{{entry}}}" for entry in (*entries, staging.stage_bytes))
    return f"constexpr StagedLoad staged_load(int index) {{ const StagedLoad all[] = {{{table}}}; return all[index]; }}"


# An asm statement must name each accumulator register, and no template can write that list for any width.


def mma_functions(dtype: torch.dtype, columns: int) -> str:
    """`d = a · bᵀ`, 32 bytes deep, with `b` in shared memory and `a` there or in registers.

    With ACCUMULATE it is `d +=`. TRANSPOSED transposes whichever of the two are in shared memory, except in FP8.
    """
    first = columns // 2
    in_registers = (
        f"{{{', '.join(f'%{first + 2 + k}' for k in range(4))}}}",
        ", ".join(f'"r"(a[{k}])' for k in range(4)),
    )
    functions = []
    for parameter, (a, inputs), transposes in (
        ("u64 a", (f"%{first + 2}", '"l"(a)'), f"%{first + 1}, %{first + 1}"),
        ("const u32 (&a)[4]", in_registers, f"%{first + 1}"),
    ):
        inputs = f'"l"(b), "n"(int(TRANSPOSED)), {inputs}'
        modifiers = "1, 1" if dtype.itemsize == 1 else f"1, 1, {transposes}"
        add, overwrite = (
            _wgmma(dtype, columns, constraint, f"{a}, %{first}, {keep}, {modifiers}", inputs)
            for keep, constraint in ((1, "+f"), (0, "=f"))
        )
        functions.append(
            f"template <bool ACCUMULATE, bool TRANSPOSED> INLINE void mma(float (&d)[{first}], {parameter}, u64 b) {{\n"
            f"  if constexpr (ACCUMULATE) {add}\n  else {overwrite}\n}}"
        )
    return "\n".join(functions)


def _wgmma(dtype: torch.dtype, columns: int, constraint: str, operands: str, inputs: str) -> str:
    element, depth = PTX_NAMES[dtype], 32 // dtype.itemsize
    instruction = f"wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.f32.{element}.{element}"
    registers = ", ".join(f"%{k}" for k in range(columns // 2))
    outputs = ", ".join(f'"{constraint}"(d[{k}])' for k in range(columns // 2))
    return f'asm volatile("{instruction} {{{registers}}}, {operands};" : {outputs} : {inputs});'
