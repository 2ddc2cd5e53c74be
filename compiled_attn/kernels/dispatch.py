"""Runs attention on the kernel that `plan` picks, through launchers that remember the choice."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_attn.kernels import choice, table_values
from compiled_attn.kernels.backend import Task
from compiled_attn.kernels.plan import candidates
from compiled_attn.kernels.reference.indices import check_indices_at_once
from compiled_attn.kernels.steps.run import copying
from compiled_attn.problem.call import Append, Call, Saved
from compiled_attn.problem.device import describe_device
from compiled_attn.problem.indices import index_check
from compiled_attn.problem.kernel_form import KernelForm
from compiled_attn.problem.layout import Layout
from compiled_attn.problem.pose import allows_tf32, checked_problem, problem_of, with_invariance
from compiled_attn.problem.ragged_validation import check_ragged
from compiled_attn.problem.records import BackwardProblem, Problem
from compiled_attn.problem.validation import check_devices, check_saved
from compiled_attn.runtime import faults
from compiled_attn.runtime.fallback import CompileError, warn_once
from compiled_attn.runtime.launch import BoundProgram, HostCall, Program
from compiled_attn.runtime.launcher import Launchers
from compiled_attn.settings import is_batch_invariant


def forward(call: Call[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """(out, row_max, log_sum)."""
    device, kernel = call.query.device, choice.forced_kernel()
    faults.raise_reported(device)
    if call.sequences is not None and table_values.are_checked(device):
        check_values(call)
    results = _forward(call, kernel, allows_tf32(call.query.dtype), is_batch_invariant())
    if kernel is not None:
        choice.remember_choice(results[2], kernel)
    return results


def check_forward_after(append: Append[Tensor], call: Call[Tensor]) -> None:
    """Raises now what `forward` would raise once the cache has been written."""
    _forward_check(call, choice.forced_kernel(), allows_tf32(call.query.dtype), is_batch_invariant())
    if table_values.are_checked(call.query.device):
        check_values(call, append)


def check_values(call: Call[Tensor], append: Append[Tensor] | None = None) -> None:
    """Those of a call's tables, as they will be after `append`."""
    check_ragged(call)
    problem = problem_of(call)
    if append is not None:
        table_values.check(table_values.append_rules(append))
        call = call.after(append, append.query, append.lengths + table_values.new_keys(append))
    table_values.check(table_values.attention_rules(problem, call))


def backward_settings(log_sum: Tensor, query: Tensor) -> tuple[str | None, bool, bool]:
    """The last arguments of `describe_backward`. It first raises what an earlier call's kernel has found."""
    faults.raise_reported(query.device)
    return choice.recall_choice(log_sum), allows_tf32(query.dtype), torch.are_deterministic_algorithms_enabled()


def _problem(call: Call[Layout], form: KernelForm, allow_tf32: bool) -> Problem:
    check_devices(call, call.query.device)
    return checked_problem(form.call(call), describe_device(call.query.device), allow_tf32)


def describe_forward(
    call: Call[Layout], kernel: str | None, allow_tf32: bool, is_invariant: bool, out: Layout | None = None
) -> BoundProgram:
    """Its first result is `out`, if a kernel can write there."""
    problem = with_invariance(_problem(call, form := KernelForm(), allow_tf32), is_invariant)
    first_steps = copying(form)
    if index_check(problem.scores):
        first_steps.append(HostCall(check_indices_at_once, (problem.call,)))
    fits = out is not None and out.starts_aligned and out.broadcast_strides == problem.out.broadcast_strides
    return _first_that_compiles(problem, kernel, first_steps, out if fits else None)


def describe_backward(
    saved: Saved[Layout], call: Call[Layout], kernel: str | None, allow_tf32: bool, deterministic: bool
) -> BoundProgram:
    """It gives the gradients of query, key and value; delta, which is dO·O less grad_lse; and the slots' gradients."""
    problem = _problem(call, form := KernelForm(), allow_tf32)
    check_devices(saved, call.query.device)
    check_saved(saved, problem)
    task = BackwardProblem(problem, form.saved(saved, problem.value), deterministic or problem.sequences.deterministic)
    return _first_that_compiles(task, kernel, copying(form))


def _first_that_compiles(
    task: Task, kernel: str | None, first_steps: Sequence[HostCall], out: Layout | None = None
) -> BoundProgram:
    def bound(program: Program) -> BoundProgram:
        program.steps[:0] = first_steps
        if out is not None and program.buffers:
            program.provide(program.results[0], out)
        return program.bind()

    backends = candidates(task, kernel)
    for backend, following in itertools.pairwise(backends):
        try:
            return bound(backend.describe(task))
        except CompileError as error:
            warn_once(backend.name, following.name, error)
    return bound(backends[-1].describe(task))


def _check_forward(call: Call[Layout], *settings: Any) -> bool:
    return bool(describe_forward(call, *settings))


_forward, _forward_check = Launchers(describe_forward), Launchers(_check_forward)
