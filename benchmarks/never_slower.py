"""Seeded SDPA calls of all sizes, without this package and with it, in microseconds that include the host's.

It fails if a call loses more than 3% and more than 5 µs. Uncompiled calls are timed with and without `install()`.
A host's noise is larger than that, so a call that seems to lose is timed anew for ten times as long, and that counts.
"""

from __future__ import annotations

import contextlib
import functools
import random
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import contest
import report
import torch
import torch.nn.functional as F
from contest import OURS, Attend

from compiled_attn.adoption import torch_ops
from compiled_attn.diagnostics import timing

LENGTHS = (1, 16, 49, 77, 128, 197, 256, 512, 1024, 2048, 4096, 16384)
ROUNDS, TURN_MS = 6, 4


class Case(NamedTuple):
    batch: int
    heads: int
    queries: int
    keys: int
    dim: int
    mask: str
    is_training: bool


def random_case(seed: int) -> Case:
    draw = random.Random(seed)
    queries = draw.choice(LENGTHS)
    keys = queries if draw.random() < 0.6 else draw.choice(LENGTHS)
    batch = max(min(2 ** draw.randint(8, 16) // max(queries, keys), 2**27 // (queries * keys)), 1)
    mask = draw.choice(["none", "padding", "causal" if queries == keys else "none"])
    return Case(batch, draw.choice([2, 8, 12, 32]), queries, keys, draw.choice([64, 128]), mask, draw.random() < 0.5)


def program(case: Case) -> tuple[Attend, Callable[[Attend], Callable[[], Any]]]:
    """The call, and what makes a step of it."""
    lengths = case.queries, case.keys, case.keys
    inputs = [contest.random_inputs(case.batch, n, (case.heads, case.dim), dtype=torch.bfloat16)[0] for n in lengths]
    inputs = [x.detach().requires_grad_(case.is_training) for x in inputs]
    used = torch.randint(case.keys // 2, case.keys, (case.batch, 1, 1, 1), device="cuda")
    mask = torch.arange(case.keys, device="cuda") <= used if case.mask == "padding" else None

    def step(attend: Attend) -> Callable[[], Any]:
        if case.is_training:
            return lambda: torch.autograd.grad(attend(*inputs), inputs, inputs[0].detach())
        return lambda: attend(*inputs)

    return functools.partial(F.scaled_dot_product_attention, attn_mask=mask, is_causal=case.mask == "causal"), step


@contextlib.contextmanager
def installed() -> Iterator[None]:
    libraries = torch_ops.install()
    yield
    for library in libraries:
        library._destroy()
    torch_ops.install.cache_clear()


def uncompiled(call: Callable[[], Any], rounds: int) -> dict[str, float]:
    turns: dict[str, list[float]] = {"SDPA": [], OURS: []}
    for name in ["SDPA", OURS, OURS, "SDPA"] * (rounds // 2):
        with installed() if name == OURS else contextlib.nullcontext():
            call()
            turns[name].append(timing.milliseconds({name: call}, rounds=1, turn_ms=TURN_MS)[name])
    return {name: statistics.median(times) for name, times in turns.items()}


def timer(case: Case, is_compiled: bool) -> Callable[[int], dict[str, float]]:
    """It takes a number of rounds."""
    attend, step = program(case)
    if not is_compiled:
        return functools.partial(uncompiled, step(attend))
    calls = {name: step(contest.compiled(attend, is_fused=name == OURS)) for name in ("SDPA", OURS)}
    for call in calls.values():
        call()
    return functools.partial(timing.milliseconds, calls, turn_ms=TURN_MS)


def loses(times: dict[str, float]) -> bool:
    return times[OURS] > max(1.03 * times["SDPA"], times["SDPA"] + 0.005)


def measure(case: Case, is_compiled: bool) -> dict[str, Any]:
    time_for = timer(case, is_compiled)
    if loses(times := time_for(ROUNDS)):
        times = time_for(10 * ROUNDS)
    microseconds = {name: 1000 * ms for name, ms in times.items()}
    return case._asdict() | {"compiled": is_compiled} | microseconds | {"loses": loses(times)}


if __name__ == "__main__":
    parser = report.parser_for("never_slower", __doc__)
    parser.add_argument("--calls", type=int, default=100)
    options = parser.parse_args()
    rows = [measure(random_case(seed), is_compiled) for seed in range(options.calls) for is_compiled in (False, True)]
    report.write(rows, options.out)
    sys.exit(any(row["loses"] for row in rows))
