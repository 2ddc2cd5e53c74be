"""The reference back end, which takes every problem."""

from __future__ import annotations

import functools

from compiled_attn.kernels.backend import Backend, Task
from compiled_attn.kernels.reference import attention, ragged
from compiled_attn.problem.records import Problem
from compiled_attn.runtime.launch import Runner


class ReferenceBackend(Backend):
    name = "reference"

    def expected_speed(self, task: Task) -> float:
        return 0.01

    def runner(self, task: Task) -> Runner:
        if isinstance(task, Problem):
            return functools.partial((ragged if task.ragged else attention).forward, task)
        return functools.partial((ragged if task.forward.ragged else attention).backward, task)
