"""Runs the jobs beside attention itself, with Triton where it can and otherwise with plain PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from compiled_attn.kernels import choice, table_values
from compiled_attn.kernels.backend import MAX_GPU_HEAD_DIM
from compiled_attn.kernels.reference import append as reference_append
from compiled_attn.kernels.reference import merge as reference_merge
from compiled_attn.kernels.reference.tile_map import make_tile_map
from compiled_attn.kernels.triton.backend import converts_fp8, runs_triton
from compiled_attn.problem.calls import in_kernel_form, layouts_on, make_scores, name_slots, traced_layouts
from compiled_attn.problem.device import Device, describe_device
from compiled_attn.problem.layout import FP8, Tensors
from compiled_attn.problem.memo import by_layouts
from compiled_attn.problem.ragged_validation import check_append
from compiled_attn.problem.records import AppendProblem
from compiled_attn.problem.validation import check_scores
from compiled_attn.runtime import faults
from compiled_attn.runtime.fallback import CompileError, warn_once
from compiled_attn.runtime.launch import Program, Runner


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
    faults.raise_reported(device)
    named = name_slots(tensors)
    run = _tile_map_runner(named, variant, tuple(shape), tuple(ints), tuple(floats), device, choice.forced_kernel())
    return run(named, device)["tile_map"]


def append(given: Tensors, rotary_interleaved: bool, rotary_per_query: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The rotated queries, and the sequences' new lengths."""
    tensors, device = in_kernel_form(given), given["query"].device
    faults.raise_reported(device)
    run = _append_runner(tensors, rotary_interleaved, rotary_per_query, choice.forced_kernel())
    if table_values.are_checked(device):
        task = AppendProblem(traced_layouts(tensors), rotary_interleaved, rotary_per_query, describe_device(device))
        table_values.check(table_values.append_rules(task, tensors))
    results = run(tensors, device)
    return results["rotated"], results["lengths"]


def merge(outs: torch.Tensor, lses: torch.Tensor, out_dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    faults.raise_reported(outs.device)
    tensors = {"outs": outs.contiguous(), "lses": lses.contiguous()}
    results = _merge_runner(tensors, out_dtype, choice.forced_kernel())(tensors, outs.device)
    return results["out"], results["lse"]


def accumulate(total: torch.Tensor, term: torch.Tensor) -> None:
    """`total += term`, for gradients of one shape. torch's kernel for two dtypes does not use wide loads."""
    tensors = {"total": total, "term": term}
    _accumulate_runner(tensors, choice.forced_kernel())(tensors, total.device)


def helps_with_triton(device: Device, kernel: str | None, *dtypes: torch.dtype) -> bool:
    """For tensors of these dtypes."""
    has_dtypes = torch.float64 not in dtypes and (FP8 not in dtypes or converts_fp8(device))
    return choice.wants_gpu_kernels(device, kernel) and runs_triton(device) and has_dtypes


def _compiled_or(plain: Runner, program: Program, kernel: str | None) -> Runner:
    try:
        return program.compiled()
    except CompileError as error:
        if kernel is not None:
            raise
        warn_once("triton", "reference", error)
        return plain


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
    scores = make_scores(layouts_on(device, tensors), variant, shape, ints, floats, describe_device(device))
    check_scores(scores, scores.variant.mask_slots)
    plain = functools.partial(make_tile_map, scores)
    if not (helps_with_triton(scores.device, kernel) and all(scores.shape)):
        return plain
    from compiled_attn.kernels.triton import describe_tile_map

    return _compiled_or(plain, describe_tile_map.tile_map(scores), kernel)


@by_layouts
def _append_runner(tensors: Tensors, rotary_interleaved: bool, rotary_per_query: bool, kernel: str | None) -> Runner:
    device = tensors["query"].device
    task = AppendProblem(layouts_on(device, tensors), rotary_interleaved, rotary_per_query, describe_device(device))
    check_append(task.tensors)
    plain = functools.partial(reference_append.append, task)
    if not (helps_with_triton(task.device, kernel, *(x.dtype for x in tensors.values())) and task.batch):
        return plain
    from compiled_attn.kernels.triton import describe_serving

    return _compiled_or(plain, describe_serving.append(task), kernel)


@by_layouts
def _merge_runner(tensors: Tensors, out_dtype: torch.dtype, kernel: str | None) -> Runner:
    outs, lses = layouts_on(tensors["outs"].device, tensors).values()
    device = describe_device(tensors["outs"].device)

    def plain(given: Tensors, _: torch.device) -> Tensors:
        return reference_merge.merge(given["outs"], given["lses"], out_dtype)

    if not (helps_with_triton(device, kernel, outs.dtype, lses.dtype, out_dtype) and all(outs.shape)):
        return plain
    from compiled_attn.kernels.triton import describe_serving

    return _compiled_or(plain, describe_serving.merge(outs, out_dtype, device), kernel)


@by_layouts
def _accumulate_runner(tensors: Tensors, kernel: str | None) -> Runner:
    total, term = layouts_on(tensors["total"].device, tensors).values()
    device = describe_device(tensors["total"].device)
    is_matrix = total.has_plain_rows and term.has_plain_rows and total.shape[-1] <= MAX_GPU_HEAD_DIM

    def plain(given: Tensors, _: torch.device) -> Tensors:
        return {"total": given["total"].add_(given["term"])}

    if not (helps_with_triton(device, kernel, total.dtype) and all(total.shape) and is_matrix):
        return plain
    from compiled_attn.kernels.triton import describe

    return _compiled_or(plain, describe.accumulate(total, term, device), kernel)
