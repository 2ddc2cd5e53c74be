"""Runs attention on the kernel that `plan` picks."""

from __future__ import annotations

import itertools

import torch

from compiled_attn.kernels import choice, table_values
from compiled_attn.kernels.backend import Backend, GpuBackend, Task
from compiled_attn.kernels.plan import candidates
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
from compiled_attn.runtime.launch import Runner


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


def _first_that_compiles(task: Task, kernel: str | None) -> tuple[Backend, Runner]:
    backends = candidates(task, kernel)
    for backend, following in itertools.pairwise(backends):
        try:
            return backend, backend.runner(task)
        except CompileError as error:
            warn_once(backend.name, following.name, error)
    return backends[-1], backends[-1].runner(task)


@by_layouts
def _forward_runner(tensors: Tensors, options: Options | RaggedOptions, kernel: str | None) -> Runner:
    problem = _problem(tensors, options)
    (backend, run), check = _first_that_compiles(problem, kernel), index_check(problem.scores)
    return with_index_check(check, run, is_checked_by_run=isinstance(backend, GpuBackend)) if check else run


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
    return _first_that_compiles(task, kernel)[1]
