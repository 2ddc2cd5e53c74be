"""What a back end must offer: which problems it takes, how fast it expects to be, and what runs them."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch

from compiled_attn.kernels.decoding import has_few_queries
from compiled_attn.problem.layout import Tensors
from compiled_attn.problem.records import BackwardProblem, Problem
from compiled_attn.runtime.launch import Program, Runner
from compiled_attn.variant.expression import AXES, ZERO, Expr

MAX_GPU_HEAD_DIM = 256

Task = Problem | BackwardProblem


def forward_of(task: Task) -> Problem:
    return task if isinstance(task, Problem) else task.forward


class Requirement(NamedTuple):
    need: str  # completes "the kernel needs ..."
    holds: Callable[[Problem], bool]


NARROW_HEADS = Requirement(
    f"head dims up to {MAX_GPU_HEAD_DIM}", lambda p: max(p.head_dim, p.value_dim) <= MAX_GPU_HEAD_DIM
)


class Backend(abc.ABC):
    name: ClassVar[str]  # as `use_kernel` takes it
    requirements: ClassVar[tuple[Requirement, ...]] = ()

    def refusal(self, problem: Problem) -> str | None:
        """The reason why it cannot take the problem, if there is one."""
        for need, holds in self.requirements:
            if not holds(problem):
                where = problem.scores.device.arch or problem.scores.device.type
                given = f"{problem.dtype} on {where}, with head dims {problem.head_dim} and {problem.value_dim}"
                return f"the {self.name} kernel needs {need}; got {given}"
        return None

    def differentiates(self, problem: Problem) -> bool:
        """Whether it has a backward for a problem that it takes."""
        return True

    @abc.abstractmethod
    def expected_speed(self, task: Task) -> float:
        """As a rough share of the best that the device allows. Only the order among back ends matters."""

    @abc.abstractmethod
    def runner(self, task: Task) -> Runner:
        """Raises `CompileError` if a kernel does not compile."""


class GpuBackend(Backend):
    """One that describes its launches as data, so that a package can hold them too."""

    @abc.abstractmethod
    def describe_forward(self, problem: Problem) -> Program: ...

    @abc.abstractmethod
    def describe_backward(self, task: BackwardProblem) -> Program:
        """It leaves "sums<slot>", with the scores' axes, for each tensor that needs a gradient."""

    def differentiates(self, problem: Problem) -> bool:
        return NARROW_HEADS.holds(problem)

    def describe(self, task: Task) -> Program:
        if isinstance(task, Problem):
            return self.describe_forward(task)
        if has_few_queries(task.forward) and task.forward.dtype.itemsize == 2:  # decoding may permute the columns
            task = task._replace(forward=task.forward._replace(sums_differently=True))
        return self.describe_backward(task)

    def runner(self, task: Task) -> Runner:
        launch = self.describe(task).compiled()
        if isinstance(task, Problem):
            return launch
        loads = {slot: task.forward.scores.variant.differentiable_load(slot) for slot in task.grad_slots}

        def run(tensors: Tensors, device: torch.device) -> Tensors:
            results = launch(tensors, device)
            for slot, node in loads.items():
                results[f"grad_tensor{slot}"] = _sum_to_operand(results[f"sums{slot}"], node, tensors[f"tensor{slot}"])
            return results

        return run


def _sum_to_operand(sums: torch.Tensor, node: Expr, tensor: torch.Tensor) -> torch.Tensor:
    """Turns sums that have the scores' axes into the gradient of the tensor that `node` loads."""
    sums = sums.sum_to_size([size if axis in node.args else 1 for axis, size in zip(AXES, sums.shape, strict=True)])
    order = [AXES.index(index) for index in node.args if index is not ZERO]
    return sums.movedim(order, list(range(len(order)))).reshape(tensor.shape).to(tensor.dtype).contiguous()
