"""Runs a call on the kernel that `plan` picks. GPU back ends are imported on first use."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from compiled_attn.kernels import choice, table_values
from compiled_attn.kernels.calls import (
    Options,
    RaggedOptions,
    in_kernel_form,
    make_problem,
    make_scores,
    name_slots,
    slots_in,
    with_plain_rows,
)
from compiled_attn.kernels.device import Device, describe_device
from compiled_attn.kernels.launch import Program, Tensors
from compiled_attn.kernels.memo import by_layouts
from compiled_attn.kernels.plan import MAX_GPU_HEAD_DIM, Plan, Refusal, converts_fp8, plan, plan_backward, runs_triton
from compiled_attn.kernels.problem import FP8, AppendProblem, BackwardProblem, Layout, Problem
from compiled_attn.kernels.ragged_validation import check_append
from compiled_attn.kernels.reference import append as reference_append
from compiled_attn.kernels.reference import attention as reference
from compiled_attn.kernels.reference import merge as reference_merge
from compiled_attn.kernels.reference import ragged as reference_ragged
from compiled_attn.kernels.reference.tile_map import make_tile_map
from compiled_attn.kernels.validation import check_devices, check_scores
from compiled_attn.variant.expression import AXES, ZERO, Expr

Runner = Callable[[Tensors, torch.device], Tensors]


def forward(tensors: Tensors, options: Options | RaggedOptions) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """(out, row_max, log_sum)."""
    run, device = _forward_runner(tensors, options, choice.forced_kernel()), tensors["query"].device
    if isinstance(options, RaggedOptions) and table_values.are_checked(device):
        table_values.check_attention(tensors, options.max_queries, options.max_keys)
    results = run(tensors, device)
    choice.remember_choice(results["log_sum"])
    return results["out"], results["row_max"], results["log_sum"]


def check_forward_after_append(tensors: Tensors, options: RaggedOptions, appended: Tensors) -> None:
    """Raises now what `forward` would raise once the cache has been written. `appended` are `append`'s tensors."""
    _forward_runner(tensors, options, choice.forced_kernel())
    if table_values.are_checked(tensors["query"].device):
        table_values.check_attention(tensors, options.max_queries, options.max_keys, table_values.new_keys(appended))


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
    out, grad_out = with_plain_rows(out), with_plain_rows(grad_out)
    tensors.update(out=out, grad_out=grad_out, row_max=row_max.contiguous(), log_sum=log_sum.contiguous())
    if grad_lse is not None:
        tensors["grad_lse"] = grad_lse.contiguous()
    deterministic = torch.are_deterministic_algorithms_enabled() or options.deterministic
    run = _backward_runner(tensors, options, slots_in(grad_slots), deterministic, choice.recall_choice(log_sum))
    return run(tensors, out.device)


def tile_map(
    tensors: Sequence[torch.Tensor | None],
    ints: Sequence[int],
    floats: Sequence[float],
    shape: Sequence[int],
    device: torch.device,
    variant: str,
) -> torch.Tensor:
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    named = name_slots(tensors)
    run = _tile_map_runner(named, variant, tuple(shape), tuple(ints), tuple(floats), device, choice.forced_kernel())
    return run(named, device)["tile_map"]


def append(given: Tensors, rotary_interleaved: bool, rotary_per_query: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The rotated queries, and the sequences' new lengths."""
    tensors, device = in_kernel_form(given), given["query"].device
    run = _append_runner(tensors, rotary_interleaved, rotary_per_query, choice.forced_kernel())
    if table_values.are_checked(device):
        table_values.check_append(tensors, rotary_per_query)
    results = run(tensors, device)
    return results["rotated"], results["lengths"]


def merge(outs: torch.Tensor, lses: torch.Tensor, out_dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    tensors = {"outs": outs.contiguous(), "lses": lses.contiguous()}
    results = _merge_runner(tensors, out_dtype, choice.forced_kernel())(tensors, outs.device)
    return results["out"], results["lse"]


def accumulate(total: torch.Tensor, term: torch.Tensor) -> None:
    """`total += term`, for gradients of one shape. torch's kernel for two dtypes does not use wide loads."""
    tensors = {"total": total, "term": term}
    _accumulate_runner(tensors, choice.forced_kernel())(tensors, total.device)


def helps_with_triton(device: Device, kernel: str | None, *dtypes: torch.dtype) -> bool:
    """Whether Triton does a job beside attention itself, on tensors of these dtypes. Otherwise plain PyTorch does."""
    is_wanted = kernel == "triton" or (kernel != "reference" and device.type == "cuda")
    has_dtypes = torch.float64 not in dtypes and (FP8 not in dtypes or converts_fp8(device))
    return is_wanted and runs_triton(device) and has_dtypes


def _layouts(tensors: Tensors, device: torch.device) -> dict[str, Layout]:
    check_devices(tensors, device)
    return {name: Layout.of(tensor) for name, tensor in tensors.items()}


def _problem(tensors: Tensors, options: Options | RaggedOptions) -> Problem:
    device = tensors["query"].device
    return make_problem(_layouts(tensors, device), options, describe_device(device))


def choose_plan(task: Problem | BackwardProblem, kernel: str | None) -> Plan:
    problem = task if isinstance(task, Problem) else task.forward
    sizes = *problem.scores.shape, problem.query.shape[-2], *problem.value.shape[-2:]
    if any(size == 0 for size in sizes):  # no kernel has anything to launch
        return Plan("reference")
    found = plan(task, kernel) if isinstance(task, Problem) else plan_backward(task, kernel)
    if isinstance(found, Refusal):
        raise RuntimeError(f"use_kernel({kernel!r}): {found.reason}")
    return found


@by_layouts
def _forward_runner(tensors: Tensors, options: Options | RaggedOptions, kernel: str | None) -> Runner:
    problem = _problem(tensors, options)
    found = choose_plan(problem, kernel)
    if found.kernel == "reference":
        return functools.partial((reference_ragged if problem.ragged else reference).forward, problem)
    return describe_forward(problem, found).run


@by_layouts
def _backward_runner(
    tensors: Tensors,
    options: Options | RaggedOptions,
    grad_slots: tuple[int, ...],
    deterministic: bool,
    kernel: str | None,
) -> Runner:
    out, grad_out = Layout.of(tensors["out"]), Layout.of(tensors["grad_out"])
    problem = BackwardProblem(
        _problem(tensors, options), out, grad_out, "grad_lse" in tensors, grad_slots, deterministic
    )
    found = choose_plan(problem, kernel)
    if found.kernel == "reference":
        return functools.partial((reference_ragged if problem.forward.ragged else reference).backward, problem)
    program = describe_backward(problem, found)
    loads = {slot: problem.forward.scores.variant.differentiable_load(slot) for slot in problem.grad_slots}

    def run(tensors: Tensors, device: torch.device) -> Tensors:
        results = program.run(tensors, device)
        for slot, node in loads.items():
            results[f"grad_tensor{slot}"] = _sum_to_operand(results[f"sums{slot}"], node, tensors[f"tensor{slot}"])
        return results

    return run


def _sum_to_operand(sums: torch.Tensor, node: Expr, tensor: torch.Tensor) -> torch.Tensor:
    """Turns sums that have the scores' axes into the gradient of the tensor that `node` loads."""
    sums = sums.sum_to_size([size if axis in node.args else 1 for axis, size in zip(AXES, sums.shape, strict=True)])
    order = [AXES.index(index) for index in node.args if index is not ZERO]
    return sums.movedim(order, list(range(len(order)))).reshape(tensor.shape).to(tensor.dtype).contiguous()


@by_layouts
def _tile_map_runner(
    tensors: Tensors,
    variant: str,
    shape: tuple[int, ...],
    ints: tuple[int, ...],
    floats: tuple[float, ...],
    device: torch.device,
    kernel: str | None,
) -> Runner:
    scores = make_scores(_layouts(tensors, device), variant, shape, ints, floats, describe_device(device))
    check_scores(scores, scores.variant.mask_slots)
    if not (helps_with_triton(scores.device, kernel) and all(scores.shape)):
        return functools.partial(make_tile_map, scores)
    from compiled_attn.kernels.triton import describe

    return describe.tile_map(scores).run


@by_layouts
def _append_runner(tensors: Tensors, rotary_interleaved: bool, rotary_per_query: bool, kernel: str | None) -> Runner:
    device = tensors["query"].device
    task = AppendProblem(_layouts(tensors, device), rotary_interleaved, rotary_per_query, describe_device(device))
    check_append(task.tensors)
    if not (helps_with_triton(task.device, kernel, *(x.dtype for x in tensors.values())) and task.batch):
        return functools.partial(reference_append.append, task)
    from compiled_attn.kernels.triton import describe_serving

    return describe_serving.append(task).run


@by_layouts
def _merge_runner(tensors: Tensors, out_dtype: torch.dtype, kernel: str | None) -> Runner:
    outs, lses = _layouts(tensors, tensors["outs"].device).values()
    device = describe_device(tensors["outs"].device)
    if not (helps_with_triton(device, kernel, outs.dtype, lses.dtype, out_dtype) and all(outs.shape)):
        return lambda given, _: reference_merge.merge(given["outs"], given["lses"], out_dtype)
    from compiled_attn.kernels.triton import describe_serving

    return describe_serving.merge(outs, out_dtype, device).run


@by_layouts
def _accumulate_runner(tensors: Tensors, kernel: str | None) -> Runner:
    total, term = _layouts(tensors, tensors["total"].device).values()
    device = describe_device(tensors["total"].device)
    is_matrix = total.has_plain_rows and term.has_plain_rows and total.shape[-1] <= MAX_GPU_HEAD_DIM
    if not (helps_with_triton(device, kernel, total.dtype) and all(total.shape) and is_matrix):
        return lambda given, _: {"total": given["total"].add_(given["term"])}
    from compiled_attn.kernels.triton import describe

    return describe.accumulate(total, term, device).run


def describe_forward(problem: Problem, found: Plan) -> Program:
    if found.kernel == "hopper":
        from compiled_attn.kernels.hopper import describe as hopper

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
    if found.hopper_passes:
        from compiled_attn.kernels.hopper import describe as hopper

        return hopper.backward(task, found.hopper_passes, found.triton.tensor_gradient)
    from compiled_attn.kernels.triton import describe

    return describe.backward(task, found.triton)
