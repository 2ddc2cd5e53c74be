"""What the Triton spellings of the primitives call."""

import triton
import triton.language as tl


@triton.jit
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (a - floor_remainder(a, b)) // b


@triton.jit
def floor_remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest = a % b
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a < b) | (a != a), a, b)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def least(rows: tl.tensor) -> tl.tensor:
    if rows.dtype == tl.int1:
        return tl.min(rows.to(tl.int32), 1) > 0
    else:
        return _unless_nan(tl.min(rows, 1), rows)


@triton.jit
def most(rows: tl.tensor) -> tl.tensor:
    if rows.dtype == tl.int1:
        return tl.max(rows.to(tl.int32), 1) > 0
    else:
        return _unless_nan(tl.max(rows, 1), rows)


@triton.jit
def _unless_nan(end: tl.tensor, rows: tl.tensor) -> tl.tensor:
    if rows.dtype == tl.float32:
        end = tl.where(tl.max((rows != rows).to(tl.int32), 1) > 0, float("nan"), end)
    return end


@triton.jit
def clamp_index(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(index, 0), size - 1)


@triton.jit
def precise_tanh(x: tl.tensor) -> tl.tensor:
    """The usual formula cancels near zero, where the series takes over."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.09, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def fast_tanh(x: tl.tensor) -> tl.tensor:
    """NVIDIA's instruction, good to 11 bits. The Hopper kernel uses the same one."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def is_nonzero(byte: tl.tensor) -> tl.tensor:
    return byte != 0


@triton.jit
def is_true_one_by_one(byte: tl.tensor) -> tl.tensor:
    """Left to itself, LLVM gathers neighbouring truth values into bit fields, at five instructions each."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [byte.to(tl.int32)], tl.int32, True, 1) != 0


# In both of these, the ratio makes up for the digits that 1 + x has lost.


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    whole = 1.0 + x
    return tl.where(whole == 1.0, x, tl.log(whole) * tl.where(tl.abs(x) < 0.5, x / (whole - 1.0), 1.0))


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    whole = tl.exp(x)
    return tl.where(whole == 1.0, x, (whole - 1.0) * tl.where(tl.abs(x) < 0.5, x / tl.log(whole), 1.0))
