"""Regenerates the back ends' tuned.py on a Hopper GPU. Rows that are not selected keep their tiles.

A candidate is timed only if it passes the tests' accuracy rule, on a ragged version of the calls that it is timed on.
One for Ampere must also compile without spills for the chips that it is meant for.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import multiprocessing
import re
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import search_space
import torch
from search_space import Case
from tuned_source import write_tables

import compiled_attn
from compiled_attn.diagnostics import timing
from compiled_attn.kernels.cuda.ampere import tuned as ampere_tuned
from compiled_attn.kernels.cuda.ampere import tuning as ampere_tuning
from compiled_attn.kernels.cuda.hopper import tuned as hopper_tuned
from compiled_attn.kernels.cuda.hopper import tuning as hopper_tuning
from compiled_attn.kernels.triton_common import tuned as triton_tuned
from compiled_attn.kernels.triton_common import tuning as triton_tuning
from compiled_attn.kernels.triton_common.config import TritonConfig
from compiled_attn.runtime.launcher import Launchers

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.kernels import test_ampere
from tests.support import assert_flash_matches

RAGGED_LENGTH = 464
# A challenger must win by this much, or noise would rewrite the tables at every run.
MARGIN = 1.01
TABLES: dict[str, Any] = {"hopper": hopper_tuned, "ampere": ampere_tuned, "triton": triton_tuned}
TUNINGS = {"hopper": hopper_tuning, "ampere": ampere_tuning}


class Contest(NamedTuple):
    """One row of a table. `part` is "forward" or "backward", or for Triton a field of `TritonConfig`."""

    kernel: str
    part: str
    dtype: torch.dtype
    dim: int
    value_dim: int
    workload: str
    shared_memory: int = 0  # in KiB, for Ampere

    def __str__(self) -> str:
        kernel = f"{self.kernel} {self.shared_memory} KiB" if self.shared_memory else self.kernel
        return f"{kernel} {self.part} {8 * self.dtype.itemsize}-bit {self.dim}/{self.value_dim} {self.workload}"

    @property
    def row(self) -> tuple[int, int, str]:
        first = {"hopper": self.dim, "ampere": self.shared_memory, "triton": self.dtype.itemsize}[self.kernel]
        return first, self.value_dim, self.workload

    @property
    def cases(self) -> Sequence[Case]:
        if self.kernel != "triton":
            return search_space.CASES[self.workload]
        return search_space.TRITON_CASES.get(self.part) or search_space.TRITON_CASES[self.workload]

    def candidates(self) -> list[Any]:
        """The holder first."""
        tables = TABLES[self.kernel]
        if self.kernel == "triton":
            holder = getattr(tables.CONFIGS[self.row], self.part)
            found = [holder, *search_space.triton_candidates(self.part, self.dtype.itemsize, self.dim)]
        else:
            names = ["FORWARD"] if self.part == "forward" else ["BACKWARD", "DETERMINISTIC"]
            challengers = search_space.CUDA_CANDIDATES[self.kernel, self.part](*self.row[:2])
            found = [*(getattr(tables, name)[self.row] for name in names), *challengers]
        return list(dict.fromkeys(found))

    def arguments(self, case: Case) -> tuple[list[torch.Tensor], dict[str, Any]]:
        inputs, options = case.inputs(self.dim, self.value_dim, self.dtype), case.options(self.dtype)
        if "bias" in options and self.part != "forward":
            options["bias"].requires_grad_()
        return [x.requires_grad_(self.part != "forward") for x in inputs], options

    @contextlib.contextmanager
    def using(self, candidate: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.kernel == "triton":
                config = triton_tuned.CONFIGS[self.row]._replace(**{self.part: candidate})
                stack.enter_context(mock.patch.object(triton_tuning, "config_for", lambda _: config))
            else:
                lookup = "forward_tiles" if self.part == "forward" else "backward_passes"
                stack.enter_context(mock.patch.object(TUNINGS[self.kernel], lookup, lambda _: candidate))
            stack.enter_context(compiled_attn.use_kernel(self.kernel))
            Launchers.forget()
            yield

    def record(self, times: dict[Any, float]) -> None:
        tables = TABLES[self.kernel]
        if self.kernel == "triton":
            tables.CONFIGS[self.row] = tables.CONFIGS[self.row]._replace(**{self.part: winner(times)})
        elif self.part == "forward":
            tables.FORWARD[self.row] = winner(times)
        else:
            without_sums = {passes: time for passes, time in times.items() if not passes[0].sums_queries}
            tables.BACKWARD[self.row], tables.DETERMINISTIC[self.row] = winner(times), winner(without_sums)


def winner(times: dict[Any, float]) -> Any:
    holder, best = next(iter(times)), min(times, key=times.__getitem__)
    return best if times[best] * MARGIN < times[holder] else holder


def all_contests() -> Iterator[Contest]:
    for (size, dim, workload), part in itertools.product(triton_tuned.CONFIGS, TritonConfig._fields):
        if part != "tensor_gradient" or workload == "heavy":
            yield Contest("triton", part, torch.bfloat16 if size == 2 else torch.float32, dim, dim, workload)
    for row, part in itertools.product(hopper_tuned.FORWARD, ("forward", "backward")):
        yield Contest("hopper", part, torch.bfloat16, *row)
    for (room, dim, workload), part in itertools.product(ampere_tuned.FORWARD, ("forward", "backward")):
        yield Contest("ampere", part, torch.bfloat16, dim, dim, workload, room)


def objection(contest: Contest, candidate: Any) -> str | None:
    """Why a candidate is unfit, if it is. This also leaves its kernels in the disk caches."""
    try:
        with contest.using(candidate):
            if contest.kernel == "ampere":
                arch = "sm80" if contest.shared_memory == ampere_tuning.LARGE else "sm86"
                test_ampere.assert_fits(arch, contest.dim, test_ampere.CASES[contest.workload])
            for case in contest.cases:
                inputs, options = contest.arguments(case._replace(length=RAGGED_LENGTH, batch=3))
                if "dropout_p" not in options:  # which the oracle cannot draw
                    assert_flash_matches(*inputs, **options)
                inputs, options = contest.arguments(case)
                out = compiled_attn.flash(*inputs, **options)
                if out.requires_grad:
                    out.backward(out)
    except (AssertionError, RuntimeError) as error:
        return f"{type(error).__name__}: {error}"
    return None


def replay(contest: Contest, candidate: Any, inputs: list[torch.Tensor], options: dict[str, Any]) -> Callable[[], None]:
    forward = functools.partial(compiled_attn.flash, *inputs, **options)
    with contest.using(candidate):
        if contest.part == "forward":
            return timing.captured(forward)
        with torch.cuda.stream(timing.capture_stream()):
            out = forward()
        leaves = [x for x in (*inputs, options.get("bias")) if x is not None and x.requires_grad]
        return timing.captured(functools.partial(torch.autograd.grad, out, leaves, out.detach(), retain_graph=True))


def race(contest: Contest, candidates: list[Any], turn_ms: float) -> dict[Any, float]:
    """Each candidate's geometric mean over the cases, in milliseconds."""
    by_case = []
    for case in contest.cases:
        arguments = contest.arguments(case)
        replays = {candidate: replay(contest, candidate, *arguments) for candidate in candidates}
        by_case.append(timing.milliseconds(replays, rounds=3, turn_ms=turn_ms))
    print(contest)
    for candidate in candidates:
        print("   ", *(f"{times[candidate]:.3f}" for times in by_case), candidate, flush=True)
    return {candidate: statistics.geometric_mean(times[candidate] for times in by_case) for candidate in candidates}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", default="", help='a regular expression for rows like "hopper forward 16-bit 64/64 plain"'
    )
    parser.add_argument("--jobs", type=int, default=8, help="processes that compile and check candidates")
    parser.add_argument("--turn-ms", type=float, default=20, help="how long a candidate runs at a time")
    parser.add_argument("--out", type=Path, default=Path(compiled_attn.__file__).parent, help="the package's folder")
    options = parser.parse_args()

    contests = [contest for contest in all_contests() if re.search(options.only, str(contest))]
    trials = [(contest, candidate) for contest in contests for candidate in contest.candidates()]
    fit: dict[Contest, list[Any]] = {contest: [] for contest in contests}
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for (contest, candidate), reason in zip(trials, pool.map(objection, *zip(*trials, strict=True)), strict=True):
            if reason is None:
                fit[contest].append(candidate)
            else:
                print(f"rejected {contest} {candidate}: {reason}", flush=True)
    for contest, candidates in fit.items():
        contest.record(race(contest, candidates, options.turn_ms))
        write_tables(TABLES[contest.kernel], options.out, torch.cuda.get_device_name())
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
