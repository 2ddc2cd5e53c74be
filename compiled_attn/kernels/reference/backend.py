"""The reference back end, which takes any sizes, dtypes and strides."""

from __future__ import annotations

from torch import Tensor

from compiled_attn.kernels.backend import Backend, Requirement, Task
from compiled_attn.kernels.reference import attention, ragged
from compiled_attn.kernels.reference.indices import report_indices
from compiled_attn.problem.call import Call, Saved
from compiled_attn.problem.pose import problem_of, with_invariance
from compiled_attn.problem.records import Problem
from compiled_attn.runtime.launch import Program
from compiled_attn.variant.expression import walk


def _keeps_bits(problem: Problem) -> bool:
    """There, torch computes a tensor's last few sigmoids in another way."""
    is_at_risk = problem.is_batch_invariant and problem.scores.device.type == "cpu"
    return not (is_at_risk and any(node.op == "sigmoid" for node in walk(problem.scores.variant.score)))


class ReferenceBackend(Backend):
    name = "reference"
    requirements = (Requirement("a variant without a sigmoid for batch invariance on a CPU", _keeps_bits),)

    def expected_speed(self, task: Task) -> float:
        return 0.01

    def describe(self, task: Task) -> Program:
        if isinstance(task, Problem):
            return Program.on_host(_forward, task.call, task.is_batch_invariant)
        return Program.on_host(_backward, task.forward.call, task.saved)


def _forward(call: Call[Tensor], is_batch_invariant: bool) -> tuple[Tensor, ...]:
    problem = with_invariance(problem_of(call), is_batch_invariant)
    results = (ragged if problem.is_ragged else attention).forward(problem, call)
    report_indices(problem, call, results)
    return results


def _backward(call: Call[Tensor], saved: Saved[Tensor]) -> tuple[Tensor | None, ...]:
    problem = problem_of(call)
    return (ragged if problem.is_ragged else attention).backward(problem, call, saved)
