"""Runs a call on the kernel that `plan` picks. GPU back ends are imported on first use."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from compiled_attn.kernels import choice
from compiled_attn.kernels.arguments import MAX_ROW_STRIDE
from compiled_attn.kernels.device import describe_device
from compiled_attn.kernels.launch import Program, Tensors
from compiled_attn.kernels.plan import Plan, Refusal, plan, plan_backward, runs_triton
from compiled_attn.kernels.problem import BackwardProblem, Layout, Problem, Scores, statistic_dtype
from compiled_attn.kernels.reference import attention as reference
from compiled_attn.kernels.reference.tile_map import make_tile_map
from compiled_attn.kernels.validation import check_problem, check_scores, check_tensors
from compiled_attn.variant.expression import AXES, ZERO, Expr
from compiled_attn.variant.variant import Variant

# Describing a launch costs more than a short kernel takes, so the latest descriptions are kept.
_RECENT_PROBLEMS = 256

Runner = Callable[[Tensors, torch.device], Tensors]


class Inputs(NamedTuple):
    """The forward op's arguments."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    sinks: torch.Tensor | None
    seed: torch.Tensor | None
    tile_map: torch.Tensor | None
    tensors: Sequence[torch.Tensor | None]
    ints: Sequence[int]
    floats: Sequence[float]
    scale: float
    dropout_p: float
    heads_inner: bool
    variant: str


def forward(inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """(out, row_max, log_sum)."""
    problem, tensors = _prepare(inputs)
    results = _forward_runner(problem, choice.forced_kernel())(tensors, inputs.query.device)
    choice.remember_choice(results["log_sum"])
    return results["out"], results["row_max"], results["log_sum"]


def backward(
    inputs: Inputs,
    out: torch.Tensor,
    row_max: torch.Tensor,
    log_sum: torch.Tensor,
    grad_out: torch.Tensor,
    grad_lse: torch.Tensor | None,
    grad_slots: Sequence[int],
) -> Tensors:
    """grad_query, grad_key, grad_value, grad_tensor<slot>, and delta: each row's dO·O less its grad_lse."""
    problem, tensors = _prepare(inputs)
    out, grad_out = _with_plain_rows(out), _with_plain_rows(grad_out)
    tensors.update(out=out, grad_out=grad_out, row_max=row_max.contiguous(), log_sum=log_sum.contiguous())
    if grad_lse is not None:
        tensors["grad_lse"] = grad_lse.contiguous()
    task = BackwardProblem(
        problem,
        Layout.of(out),
        Layout.of(grad_out),
        grad_lse is not None,
        tuple(grad_slots),
        torch.are_deterministic_algorithms_enabled(),
    )
    return _backward_runner(task, choice.recall_choice(log_sum))(tensors, out.device)


def tile_map(
    tensors: Sequence[torch.Tensor | None],
    ints: Sequence[int],
    floats: Sequence[float],
    shape: Sequence[int],
    device: torch.device,
    variant: str,
) -> torch.Tensor:
    scores, named = _prepare_scores(variant, tuple(shape), tensors, ints, floats, device)
    return _tile_map_runner(scores, choice.forced_kernel())(named, device)["tile_map"]


def allows_tf32(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def _prepare_scores(
    variant: str,
    shape: tuple[int, ...],
    tensors: Sequence[torch.Tensor | None],
    ints: Sequence[int],
    floats: Sequence[float],
    device: torch.device,
) -> tuple[Scores, Tensors]:
    layouts = tuple(None if tensor is None else Layout.of(tensor) for tensor in tensors)
    named = {f"tensor{slot}": tensor for slot, tensor in enumerate(tensors) if tensor is not None}
    return Scores(Variant.parse(variant), shape, layouts, tuple(ints), tuple(floats), describe_device(device)), named


def _prepare(inputs: Inputs) -> tuple[Problem, Tensors]:
    query, key, value = map(_with_plain_rows, inputs[:3])
    shape = (*query.shape[:-1], key.shape[-2])
    scores, tensors = _prepare_scores(inputs.variant, shape, inputs.tensors, inputs.ints, inputs.floats, query.device)
    tensors.update(query=query, key=key, value=value)
    if inputs.sinks is not None:
        tensors["sinks"] = inputs.sinks.to(statistic_dtype(query.dtype)).contiguous()
    if inputs.seed is not None:
        tensors["seed"] = inputs.seed
    if inputs.tile_map is not None:
        tensors["tile_map"] = inputs.tile_map.contiguous()
    problem = Problem(
        scores,
        Layout.of(query),
        Layout.of(key),
        Layout.of(value),
        inputs.scale,
        inputs.dropout_p,
        has_sinks=inputs.sinks is not None,
        heads_inner=inputs.heads_inner,
        allow_tf32=allows_tf32(query.dtype),
    )
    check_tensors(problem, tensors)
    return problem, tensors


def _with_plain_rows(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, copied if its columns are not adjacent or its rows are very far apart."""
    *_, row_stride, column_stride = tensor.stride()
    return tensor if column_stride == 1 and row_stride < MAX_ROW_STRIDE else tensor.contiguous()


def _plan(task: Problem | BackwardProblem, kernel: str | None) -> Plan:
    problem = task if isinstance(task, Problem) else task.forward
    check_problem(problem)
    if math.prod(problem.scores.shape) * problem.value_dim == 0:  # no kernel has anything to launch
        return Plan("reference")
    found = plan(task, kernel) if isinstance(task, Problem) else plan_backward(task, kernel)
    if isinstance(found, Refusal):
        raise RuntimeError(f"use_kernel({kernel!r}): {found.reason}")
    return found


@functools.lru_cache(_RECENT_PROBLEMS)
def _forward_runner(problem: Problem, kernel: str | None) -> Runner:
    found = _plan(problem, kernel)
    if found.kernel == "reference":
        return functools.partial(reference.forward, problem)
    return describe_forward(problem, found).run


@functools.lru_cache(_RECENT_PROBLEMS)
def _backward_runner(problem: BackwardProblem, kernel: str | None) -> Runner:
    found = _plan(problem, kernel)
    if found.kernel == "reference":
        return functools.partial(reference.backward, problem)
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


@functools.lru_cache(_RECENT_PROBLEMS)
def _tile_map_runner(scores: Scores, kernel: str | None) -> Runner:
    check_scores(scores, scores.variant.mask_slots)
    wants_triton = kernel == "triton" or (kernel != "reference" and scores.device.type == "cuda")
    if not (wants_triton and runs_triton(scores.device) and all(scores.shape)):
        return functools.partial(make_tile_map, scores)
    from compiled_attn.kernels.triton import describe

    return describe.tile_map(scores).run


def describe_forward(problem: Problem, found: Plan) -> Program:
    if found.hopper is not None:
        from compiled_attn.kernels.hopper import describe as hopper

        return hopper.forward(problem, found.hopper)
    from compiled_attn.kernels.triton import describe

    assert found.triton is not None
    return describe.forward(problem, found.triton.forward)


def describe_backward(task: BackwardProblem, found: Plan) -> Program:
    assert found.triton is not None
    if found.hopper is not None:
        from compiled_attn.kernels.hopper import describe as hopper

        return hopper.backward(task, found.hopper, found.triton.tensor_gradient)
    from compiled_attn.kernels.triton import describe

    return describe.backward(task, found.triton)
