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
from compiled_attn.kernels.memo import by_layouts
from compiled_attn.kernels.plan import Plan, Refusal, plan, plan_backward, runs_triton
from compiled_attn.kernels.problem import BackwardProblem, Layout, Problem, Scores, statistic_dtype
from compiled_attn.kernels.reference import attention as reference
from compiled_attn.kernels.reference.tile_map import make_tile_map
from compiled_attn.kernels.validation import check_devices, check_problem, check_scores, check_tensors
from compiled_attn.variant.expression import AXES, ZERO, Expr
from compiled_attn.variant.variant import TENSOR_SLOTS, Variant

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


class _Options(NamedTuple):
    ints: tuple[int, ...]
    floats: tuple[float, ...]
    scale: float
    dropout_p: float
    heads_inner: bool
    variant: str
    allow_tf32: bool


def forward(inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """(out, row_max, log_sum)."""
    tensors, options = _separate(inputs)
    results = _forward_runner(tensors, options, choice.forced_kernel())(tensors, inputs.query.device)
    choice.remember_choice(results["log_sum"])
    return results["out"], results["row_max"], results["log_sum"]


def backward(
    inputs: Inputs,
    out: torch.Tensor,
    row_max: torch.Tensor,
    log_sum: torch.Tensor,
    grad_out: torch.Tensor,
    grad_lse: torch.Tensor | None,
    grad_slots: tuple[int, ...],
) -> Tensors:
    """grad_query, grad_key, grad_value, grad_tensor<slot>, and delta: each row's dO·O less its grad_lse."""
    tensors, options = _separate(inputs)
    out, grad_out = _with_plain_rows(out), _with_plain_rows(grad_out)
    tensors.update(out=out, grad_out=grad_out, row_max=row_max.contiguous(), log_sum=log_sum.contiguous())
    if grad_lse is not None:
        tensors["grad_lse"] = grad_lse.contiguous()
    deterministic = torch.are_deterministic_algorithms_enabled()
    run = _backward_runner(tensors, options, grad_slots, deterministic, choice.recall_choice(log_sum))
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
    named = _name_slots(tensors)
    run = _tile_map_runner(named, variant, tuple(shape), tuple(ints), tuple(floats), device, choice.forced_kernel())
    return run(named, device)["tile_map"]


def allows_tf32(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def _name_slots(tensors: Sequence[torch.Tensor | None]) -> Tensors:
    return {f"tensor{slot}": tensor for slot, tensor in enumerate(tensors) if tensor is not None}


def _separate(inputs: Inputs) -> tuple[Tensors, _Options]:
    """The tensors, by name and in a form that kernels read, and the rest."""
    query, key, value, sinks, seed, states, slots, ints, floats, *rest = inputs
    tensors = _name_slots(slots)
    tensors.update(query=_with_plain_rows(query), key=_with_plain_rows(key), value=_with_plain_rows(value))
    if sinks is not None:
        tensors["sinks"] = sinks.to(statistic_dtype(query.dtype)).contiguous()
    if seed is not None:
        tensors["seed"] = seed
    if states is not None:
        tensors["tile_map"] = states.contiguous()
    return tensors, _Options._make([tuple(ints), tuple(floats), *rest, allows_tf32(query.dtype)])


def _scores(
    tensors: Tensors,
    variant: str,
    shape: tuple[int, ...],
    ints: tuple[int, ...],
    floats: tuple[float, ...],
    device: torch.device,
) -> Scores:
    slots = (tensors.get(f"tensor{slot}") for slot in range(TENSOR_SLOTS))
    layouts = tuple(None if tensor is None else Layout.of(tensor) for tensor in slots)
    return Scores(Variant.parse(variant), shape, layouts, ints, floats, describe_device(device))


def _problem(tensors: Tensors, options: _Options) -> Problem:
    query, key, value = tensors["query"], tensors["key"], tensors["value"]
    shape = (*query.shape[:-1], key.shape[-2])
    problem = Problem(
        _scores(tensors, options.variant, shape, options.ints, options.floats, query.device),
        Layout.of(query),
        Layout.of(key),
        Layout.of(value),
        options.scale,
        options.dropout_p,
        has_sinks="sinks" in tensors,
        heads_inner=options.heads_inner,
        allow_tf32=options.allow_tf32,
    )
    check_tensors(problem, tensors)
    return problem


def _with_plain_rows(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, copied if its columns are not adjacent or its rows are very far apart."""
    strides = tensor.stride()
    return tensor if strides[-1] == 1 and strides[-2] < MAX_ROW_STRIDE else tensor.contiguous()


def _plan(task: Problem | BackwardProblem, kernel: str | None) -> Plan:
    problem = task if isinstance(task, Problem) else task.forward
    check_problem(problem)
    if math.prod(problem.scores.shape) * problem.value_dim == 0:  # no kernel has anything to launch
        return Plan("reference")
    found = plan(task, kernel) if isinstance(task, Problem) else plan_backward(task, kernel)
    if isinstance(found, Refusal):
        raise RuntimeError(f"use_kernel({kernel!r}): {found.reason}")
    return found


@by_layouts
def _forward_runner(tensors: Tensors, options: _Options, kernel: str | None) -> Runner:
    problem = _problem(tensors, options)
    found = _plan(problem, kernel)
    if found.kernel == "reference":
        return functools.partial(reference.forward, problem)
    return describe_forward(problem, found).run


@by_layouts
def _backward_runner(
    tensors: Tensors, options: _Options, grad_slots: tuple[int, ...], deterministic: bool, kernel: str | None
) -> Runner:
    out, grad_out = Layout.of(tensors["out"]), Layout.of(tensors["grad_out"])
    problem = BackwardProblem(
        _problem(tensors, options), out, grad_out, "grad_lse" in tensors, grad_slots, deterministic
    )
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
    scores = _scores(tensors, variant, shape, ints, floats, device)
    check_devices(tensors, device)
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
    if found.hopper_passes:
        from compiled_attn.kernels.hopper import describe as hopper

        return hopper.backward(task, found.hopper_passes, found.triton.tensor_gradient)
    from compiled_attn.kernels.triton import describe

    return describe.backward(task, found.triton)
