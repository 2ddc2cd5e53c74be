"""The reference back end, which takes every problem."""

from __future__ import annotations

from torch import Tensor

from compiled_attn.kernels.backend import Backend, Task
from compiled_attn.kernels.reference import attention, ragged
from compiled_attn.kernels.reference.indices import report_indices
from compiled_attn.problem.call import Call, Saved
from compiled_attn.problem.pose import problem_of
from compiled_attn.problem.records import Problem
from compiled_attn.runtime.launch import Program


class ReferenceBackend(Backend):
    name = "reference"

    def expected_speed(self, task: Task) -> float:
        return 0.01

    def describe(self, task: Task) -> Program:
        if isinstance(task, Problem):
            return Program.on_host(_forward, task.call)
        return Program.on_host(_backward, task.forward.call, task.saved)


def _forward(call: Call[Tensor]) -> tuple[Tensor, ...]:
    problem = problem_of(call)
    results = (ragged if problem.is_ragged else attention).forward(problem, call)
    report_indices(problem, call, results)
    return results


def _backward(call: Call[Tensor], saved: Saved[Tensor]) -> tuple[Tensor | None, ...]:
    problem = problem_of(call)
    return (ragged if problem.is_ragged else attention).backward(problem, call, saved)
