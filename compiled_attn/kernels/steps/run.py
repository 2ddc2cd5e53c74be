"""Runs the steps that are ops of their own, with Triton where it can and otherwise with plain PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from compiled_attn.kernels import choice, table_values
from compiled_attn.kernels.backend import MAX_GPU_HEAD_DIM, after_its_forward
from compiled_attn.kernels.plan import plan, why_no_gpu_kernel
from compiled_attn.kernels.reference import append as reference_append
from compiled_attn.kernels.reference import attention as reference_attention
from compiled_attn.kernels.reference import merge as reference_merge
from compiled_attn.kernels.reference.tile_map import tile_map_of
from compiled_attn.kernels.triton_common.support import converts_fp8, runs_triton
from compiled_attn.problem.call import Append, Call, Masks, tensors_in
from compiled_attn.problem.device import Device, describe_device
from compiled_attn.problem.kernel_form import KernelForm, contiguous_as, with_known_width
from compiled_attn.problem.layout import FP8, Layout
from compiled_attn.problem.pose import allows_tf32, checked_problem, make_scores, problem_of
from compiled_attn.problem.ragged_validation import check_append, check_packed_masks
from compiled_attn.problem.tangents import Tangents, check_tangents
from compiled_attn.problem.validation import check_devices, check_scores
from compiled_attn.runtime import faults
from compiled_attn.runtime.fallback import CompileError, warn_once
from compiled_attn.runtime.launch import BoundProgram, HostCall, Program
from compiled_attn.runtime.launcher import Launchers


def tile_map(masks: Masks[Tensor]) -> Tensor:
    if masks.device.type == "cuda" and masks.device.index is None:
        masks = masks._replace(device=torch.device("cuda", torch.cuda.current_device()))
    faults.raise_reported(masks.device)
    return _tile_map(masks, choice.forced_kernel())


def append(given: Append[Tensor]) -> tuple[Tensor, Tensor]:
    """The rotated queries, and the sequences' new lengths."""
    faults.raise_reported(device := given.query.device)
    if table_values.are_checked(device):
        check_append(given)
        table_values.check(table_values.append_rules(given))
    return _append(given, choice.forced_kernel())


def merge(outs: Tensor, lses: Tensor, out_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    faults.raise_reported(outs.device)
    return _merge(outs.contiguous(), lses.contiguous(), out_dtype, choice.forced_kernel())


def tangents(given: Tangents[Tensor], call: Call[Tensor]) -> tuple[Tensor, Tensor]:
    """Those of the output and of the log-sum."""
    faults.raise_reported(call.query.device)
    return _tangents(given, call, choice.forced_kernel(), allows_tf32(call.query.dtype))


def accumulate(total: Tensor, term: Tensor) -> None:
    """`total += term`, for gradients of one shape. torch's kernel for two dtypes does not use wide loads."""
    _accumulate(total, term, choice.forced_kernel())


def merge_into(total: Sequence[Tensor], part: Sequence[Tensor]) -> None:
    """Joins the results of the same queries for other keys to `total`. Each is (out, row_max, log_sum)."""
    _merge_into(tuple(total), tuple(part), choice.forced_kernel())


def copying(form: KernelForm) -> list[HostCall]:
    """The steps that make its copies."""
    return [HostCall(contiguous_as, (source, copy.dtype), copy) for source, copy in form.copies]


def helps_with_triton(device: Device, kernel: str | None, *dtypes: torch.dtype) -> bool:
    """For tensors of these dtypes."""
    has_dtypes = torch.float64 not in dtypes and (FP8 not in dtypes or converts_fp8(device))
    return choice.wants_gpu_kernels(device, kernel) and runs_triton(device) and has_dtypes


def _bound(
    plain: Program, describe: Callable[[], Program] | None, kernel: str | None, form: KernelForm | None = None
) -> BoundProgram:
    """What `describe` gives, if there is one and it compiles."""
    bound = describe and _bound_if_it_compiles(describe(), "triton", "reference", kernel, form)
    return bound or _with_copies(plain, form).bind()


def _bound_if_it_compiles(
    program: Program, name: str, next_name: str, kernel: str | None, form: KernelForm | None
) -> BoundProgram | None:
    try:
        return _with_copies(program, form).bind()
    except CompileError as error:
        if kernel is not None:
            raise
        warn_once(name, next_name, error)
        return None


def _with_copies(program: Program, form: KernelForm | None) -> Program:
    program.steps[:0] = copying(form) if form else ()
    return program


def tile_map_program(masks: Masks[Layout], kernel: str | None) -> BoundProgram:
    check_devices(masks, masks.device)
    check_packed_masks(masks)
    form = KernelForm()
    masks = masks._replace(sequences=masks.sequences and form.sequences(masks.sequences))
    scores = make_scores(masks, describe_device(masks.device))
    check_scores(scores, scores.variant.mask_slots)

    def describe() -> Program:
        from compiled_attn.kernels.steps.tile_map import describe_tile_map

        return describe_tile_map(scores)

    has_kernel = helps_with_triton(scores.device, kernel) and all(scores.shape)
    return _bound(Program.on_host(tile_map_of, masks), describe if has_kernel else None, kernel, form)


def append_program(given: Append[Layout], kernel: str | None) -> BoundProgram:
    check_devices(given, given.query.device)
    check_append(given)
    device, given = describe_device(given.query.device), (form := KernelForm()).append(given)

    def describe() -> Program:
        from compiled_attn.kernels.steps.append import describe_append

        return describe_append(given, device)

    has_kernel = helps_with_triton(device, kernel, *(x.dtype for x in tensors_in(given))) and given.lengths.shape[0]
    return _bound(Program.on_host(reference_append.append, given), describe if has_kernel else None, kernel, form)


@Launchers
def _merge(outs: Layout, lses: Layout, out_dtype: torch.dtype, kernel: str | None) -> BoundProgram:
    check_devices(lses, outs.device, "lses")
    device = describe_device(outs.device)

    def describe() -> Program:
        from compiled_attn.kernels.steps.split_kv import describe_merge

        return describe_merge(with_known_width(outs), lses, out_dtype, device)

    has_kernel = helps_with_triton(device, kernel, outs.dtype, lses.dtype, out_dtype) and all(outs.shape)
    return _bound(
        Program.on_host(reference_merge.merge, outs, lses, out_dtype), describe if has_kernel else None, kernel
    )


@Launchers
def _tangents(given: Tangents[Layout], call: Call[Layout], kernel: str | None, allow_tf32: bool) -> BoundProgram:
    check_devices((given, call), call.query.device)
    device, form = describe_device(call.query.device), KernelForm()
    problem, given = checked_problem(form.call(call), device, allow_tf32), form.tangents(given)
    check_tangents(given, problem)

    def describe() -> Program:
        from compiled_attn.kernels.steps.tangent import describe_tangent

        return describe_tangent(after_its_forward(problem), given)

    def plain(given: Tangents[Tensor], call: Call[Tensor]) -> tuple[Tensor, Tensor]:
        return reference_attention.tangents(problem_of(call), call, given)

    is_taken = all((*problem.scores.shape, problem.head_dim, problem.value_dim)) and not why_no_gpu_kernel(problem)
    has_kernel = helps_with_triton(device, kernel, problem.dtype) and is_taken
    if has_kernel:
        backend = plan(problem, kernel)
        own = backend.describe_tangents(after_its_forward(problem), given)
        if own and (bound := _bound_if_it_compiles(own, backend.name, "triton", kernel, form)):
            return bound
    return _bound(Program.on_host(plain, given, problem.call), describe if has_kernel else None, kernel, form)


@Launchers
def _accumulate(total: Layout, term: Layout, kernel: str | None) -> BoundProgram:
    device = describe_device(total.device)

    def describe() -> Program:
        from compiled_attn.kernels.steps.in_place import describe_accumulation

        return describe_accumulation(with_known_width(total), term, device)

    has_kernel = _adds_with_triton(total, term, device, kernel)
    return _bound(Program.on_host(Tensor.add_, total, term), describe if has_kernel else None, kernel)


@Launchers
def _merge_into(total: tuple[Layout, ...], part: tuple[Layout, ...], kernel: str | None) -> BoundProgram:
    out, *statistics = total
    device = describe_device(out.device)

    def describe() -> Program:
        from compiled_attn.kernels.steps.in_place import describe_merge_into

        return describe_merge_into((with_known_width(out), *statistics), part, device)

    has_kernel = _adds_with_triton(out, part[0], device, kernel)
    return _bound(Program.on_host(reference_merge.merge_into, total, part), describe if has_kernel else None, kernel)


def _adds_with_triton(total: Layout, term: Layout, device: Device, kernel: str | None) -> bool:
    is_matrix = total.has_plain_rows and term.has_plain_rows and total.shape[-1] <= MAX_GPU_HEAD_DIM
    return helps_with_triton(device, kernel, total.dtype) and all(total.shape) and is_matrix


_tile_map, _append = Launchers(tile_map_program), Launchers(append_program)
