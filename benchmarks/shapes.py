"""Causal attention in TFLOP/s at odd lengths, with grouped heads, in small batches and at other head dims."""

from __future__ import annotations

from typing import Any, NamedTuple

import contest
import report
import torch
from contest import OURS
from torch.nn.attention import SDPBackend


class Shape(NamedTuple):
    batch: int = 4
    length: int = 4096
    heads: int = 16
    key_heads: int = 16
    dim: int = 128
    value_dim: int = 128
    dtype: torch.dtype = torch.bfloat16


SHAPES = {
    "4 x 4,096, 16 heads of 128": Shape(),
    "float16": Shape(dtype=torch.float16),
    "length 4,001": Shape(length=4001),
    "batch 3": Shape(batch=3),
    "1 x 1,024": Shape(batch=1, length=1024),
    "4 key heads": Shape(key_heads=4),
    "batch 1, 1 key head": Shape(batch=1, key_heads=1),
    **{f"head dim {dim}": Shape(dim=dim, value_dim=dim) for dim in (32, 80, 96, 160, 192)},
    "head dims 192 and 128": Shape(dim=192),
}


def measure(shape: Shape) -> dict[str, Any]:
    options = {"is_causal": True, "enable_gqa": shape.key_heads < shape.heads}
    contenders = {
        OURS: contest.ours(**options),
        **contest.flash_attention_3(is_causal=True),
        "cuDNN": contest.sdpa(SDPBackend.CUDNN_ATTENTION, **options),
    }
    widths = (shape.heads, shape.dim), (shape.key_heads, shape.dim), (shape.key_heads, shape.value_dim)
    inputs = contest.random_inputs(shape.batch, shape.length, *widths, dtype=shape.dtype)
    forward, backward = contest.run(contenders, inputs)
    torch.use_deterministic_algorithms(True)
    backward["deterministic"] = contest.run({OURS: contenders[OURS]}, inputs)[1][OURS]
    torch.use_deterministic_algorithms(False)

    per_column = shape.batch * shape.heads * shape.length**2 / 1e9
    forward_work, backward_work = (per_column * (a * shape.dim + b * shape.value_dim) for a, b in ((1, 1), (3, 2)))
    rates = {f"{name} forward": forward_work / time for name, time in forward.items()}
    return rates | {f"{name} backward": backward_work / time for name, time in backward.items()}


if __name__ == "__main__":
    options = report.parser_for("shapes", __doc__).parse_args()
    torch.utils.deterministic.fill_uninitialized_memory = False
    report.write([{"shape": name} | measure(shape) for name, shape in SHAPES.items()], options.out)
