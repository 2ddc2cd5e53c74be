"""Runs attention on the kernel that `plan` picks. GPU back ends are imported on first use."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

import torch

from compiled_attn.kernels import choice, table_values
from compiled_attn.kernels.plan import Plan, Refusal, has_few_queries, plan, plan_after, plan_backward
from compiled_attn.kernels.reference import attention as reference
from compiled_attn.kernels.reference import ragged as reference_ragged
from compiled_attn.kernels.reference.indices import with_index_check
from compiled_attn.problem.calls import (
    Options,
    RaggedOptions,
    layouts_on,
    make_problem,
    slots_in,
    traced_layouts,
    traced_problem,
    with_plain_rows,
)
from compiled_attn.problem.device import describe_device
from compiled_attn.problem.indices import index_check
from compiled_attn.problem.layout import Layout, Tensors
from compiled_attn.problem.memo import by_layouts
from compiled_attn.problem.records import AppendProblem, BackwardProblem, Problem
from compiled_attn.runtime import faults
from compiled_attn.runtime.fallback import CompileError, warn_once
from compiled_attn.runtime.launch import Program, Runner
from compiled_attn.variant.expression import AXES, ZERO, Expr

Task = TypeVar("Task", Problem, BackwardProblem)


def forward(tensors: Tensors, options: Options | RaggedOptions) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """(out, row_max, log_sum)."""
    run, device = _forward_runner(tensors, options, choice.forced_kernel()), tensors["query"].device
    faults.raise_reported(device)
    if isinstance(options, RaggedOptions) and table_values.are_checked(device):
        table_values.check(table_values.attention_rules(traced_problem(tensors, options), tensors))
    results = run(tensors, device)
    choice.remember_choice(results["log_sum"])
    return results["out"], results["row_max"], results["log_sum"]


def check_forward_after_append(tensors: Tensors, options: RaggedOptions, appended: Tensors) -> None:
    """Raises now what `forward` would raise once the cache has been written. `appended` are `append`'s tensors."""
    _forward_runner(tensors, options, choice.forced_kernel())
    if table_values.are_checked(tensors["query"].device):
        problem, lengths = traced_problem(tensors, options), tensors["cache_seqlens"]
        task = AppendProblem(traced_layouts(appended), False, False, problem.scores.device)
        table_values.check(table_values.append_rules(task, appended))
        afterwards = tensors | {"cache_seqlens": lengths + table_values.new_keys(task.batch, appended)}
        table_values.check(table_values.attention_rules(problem, afterwards))


def backward(
    tensors: Tensors,
    options: Options | RaggedOptions,
    out: torch.Tensor,
    row_max: torch.Tensor,
    log_sum: torch.Tensor,
    grad_out: torch.Tensor,
    grad_lse: torch.Tensor | None,
    grad_slots: int,
) -> Tensors:
    """grad_query, grad_key, grad_value, grad_tensor<slot>, and delta: each row's dO·O less its grad_lse."""
    faults.raise_reported(out.device)
    out, grad_out = with_plain_rows(out), with_plain_rows(grad_out)
    if grad_out.is_cuda and not Layout.of(grad_out).suits_tma and Layout.of(tensors["value"]).suits_tma:
        grad_out = grad_out.clone(memory_format=torch.contiguous_format)  # far cheaper than a slower kernel
    tensors.update(out=out, grad_out=grad_out, row_max=row_max.contiguous(), log_sum=log_sum.contiguous())
    if grad_lse is not None:
        tensors["grad_lse"] = grad_lse.contiguous()
    deterministic = torch.are_deterministic_algorithms_enabled() or options.deterministic
    run = _backward_runner(tensors, options, slots_in(grad_slots), deterministic, choice.recall_choice(log_sum))
    return run(tensors, out.device)


def _problem(tensors: Tensors, options: Options | RaggedOptions) -> Problem:
    device = tensors["query"].device
    return make_problem(layouts_on(device, tensors), options, describe_device(device))


def choose_plan(task: Problem | BackwardProblem, kernel: str | None) -> Plan:
    problem = task if isinstance(task, Problem) else task.forward
    sizes = *problem.scores.shape, problem.query.shape[-2], *problem.value.shape[-2:]
    if any(size == 0 for size in sizes):  # no kernel has anything to launch
        return Plan("reference")
    found = plan(task, kernel) if isinstance(task, Problem) else plan_backward(task, kernel)
    if isinstance(found, Refusal):
        raise RuntimeError(f"use_kernel({kernel!r}): {found.reason}")
    return found


def _first_that_compiles(task: Task, kernel: str | None, prepare: Callable[[Task, Plan], Runner]) -> Runner:
    found = choose_plan(task, kernel)
    while True:
        try:
            return prepare(task, found)
        except CompileError as error:
            if kernel is not None:
                raise
            failed, found = found.kernel, plan_after(task, found.kernel)
            warn_once(failed, found.kernel, error)


@by_layouts
def _forward_runner(tensors: Tensors, options: Options | RaggedOptions, kernel: str | None) -> Runner:
    return _first_that_compiles(_problem(tensors, options), kernel, _prepare_forward)


def _prepare_forward(problem: Problem, found: Plan) -> Runner:
    run: Runner = functools.partial((reference_ragged if problem.ragged else reference).forward, problem)
    if found.kernel != "reference":
        run = describe_forward(problem, found).compiled()
    check = index_check(problem.scores)
    return with_index_check(check, run, is_checked_by_run=found.kernel != "reference") if check else run


@by_layouts
def _backward_runner(
    tensors: Tensors,
    options: Options | RaggedOptions,
    grad_slots: tuple[int, ...],
    deterministic: bool,
    kernel: str | None,
) -> Runner:
    out, grad_out = Layout.of(tensors["out"]), Layout.of(tensors["grad_out"])
    task = BackwardProblem(_problem(tensors, options), out, grad_out, "grad_lse" in tensors, grad_slots, deterministic)
    return _first_that_compiles(task, kernel, _prepare_backward)


def _prepare_backward(task: BackwardProblem, found: Plan) -> Runner:
    if found.kernel == "reference":
        return functools.partial((reference_ragged if task.forward.ragged else reference).backward, task)
    launch = describe_backward(task, found).compiled()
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


def describe_forward(problem: Problem, found: Plan) -> Program:
    if found.kernel == "hopper":
        from compiled_attn.kernels.cuda.hopper import describe as hopper

        if found.decode is not None:
            return hopper.decode(problem, found.decode)
        assert found.hopper is not None
        return hopper.forward(problem, found.hopper)
    from compiled_attn.kernels.triton import describe, describe_serving

    if found.decode is not None:
        return describe_serving.decode(problem, found.decode)
    assert found.triton is not None
    return describe.forward(problem, found.triton.forward)


def describe_backward(task: BackwardProblem, found: Plan) -> Program:
    assert found.triton is not None
    if has_few_queries(task.forward) and task.forward.dtype.itemsize == 2:  # decoding may permute the columns
        task = task._replace(forward=task.forward._replace(sums_differently=True))
    if found.hopper_passes:
        from compiled_attn.kernels.cuda.hopper import describe as hopper

        return hopper.backward(task, found.hopper_passes, found.triton)
    from compiled_attn.kernels.triton import describe

    return describe.backward(task, found.triton)
