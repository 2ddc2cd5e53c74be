"""Looks up a problem's tiles in the tables of tuned.py."""

from __future__ import annotations

from compiled_attn.kernels.cuda.ampere import tuned
from compiled_attn.kernels.cuda.ampere.config import AmperePass, AmpereTiles
from compiled_attn.kernels.workload import workload
from compiled_attn.problem.device import Device
from compiled_attn.problem.records import BackwardProblem, Problem

# The KiB of shared memory that one block may use: on sm80, and on sm86, sm89 and sm120.
LARGE, SMALL = 163, 99
# A row of a table serves head dims and value dims up to these.
WIDTHS = (64, 128, 192, 256)
# They differ in the registers that the variant takes.
_WORKLOADS = {"masked": "masked", "biased": "heavy", "heavy": "heavy"}


def shared_memory_of(device: Device) -> int:
    return LARGE if device.shared_memory >= LARGE << 10 else SMALL


def _row(problem: Problem) -> tuple[int, int, str]:
    width = next(width for width in WIDTHS if problem.width <= width)
    return shared_memory_of(problem.scores.device), width, _WORKLOADS.get(workload(problem), "plain")


def forward_tiles(problem: Problem) -> AmpereTiles:
    return tuned.FORWARD[_row(problem)]


def backward_passes(task: BackwardProblem) -> tuple[AmperePass, ...]:
    return (tuned.DETERMINISTIC if task.deterministic else tuned.BACKWARD)[_row(task.forward)]
