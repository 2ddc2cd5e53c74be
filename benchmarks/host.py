"""Microseconds for calls so short that only the host's time counts, beside SDPA's."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import report
import torch
import torch.nn.functional as F
from contest import OURS

import compiled_attn
from compiled_attn.diagnostics import timing

Contenders = dict[str, Callable[[], Any]]


def contests() -> Iterator[tuple[str, Contenders]]:
    inputs = torch.randn(3, 1, 128, 2, 64, device="cuda", dtype=torch.bfloat16).transpose(2, 3).unbind()
    query, key, value = inputs
    functions = {OURS: compiled_attn.flash, "SDPA": F.scaled_dot_product_attention}
    yield "forward", {name: lambda f=f: f(query, key, value, is_causal=True) for name, f in functions.items()}

    leaves = [x.detach().requires_grad_() for x in inputs]

    def step(attend: Callable[..., torch.Tensor]) -> Callable[[], Any]:
        return lambda: torch.autograd.grad(attend(*leaves, is_causal=True), leaves, query)

    yield "forward and backward", {name: step(f) for name, f in functions.items()}

    one, lengths = query[:, :, :1], torch.tensor([128], dtype=torch.int32, device="cuda")
    decoding: Contenders = {OURS: lambda: compiled_attn.flash_kvcache(one, key, value, lengths)}
    yield "decoding", decoding | {"SDPA": lambda: F.scaled_dot_product_attention(one, key, value)}

    cache = key.new_zeros(1, 2, 100_000, 64)
    for label, sizes in (("a known length", itertools.repeat(1000)), ("a new length", itertools.count(1000))):
        yield label, {OURS: lambda sizes=sizes: compiled_attn.flash(one, *[cache[:, :, : next(sizes)]] * 2)}


def measure(label: str, calls: Contenders) -> dict[str, Any]:
    for call, _ in itertools.product(calls.values(), range(3)):
        call()
    return {"call": label} | {name: 1000 * ms for name, ms in timing.milliseconds(calls).items()}


if __name__ == "__main__":
    options = report.parser_for("host", __doc__).parse_args()
    report.write([measure(*contest) for contest in contests()], options.out)
