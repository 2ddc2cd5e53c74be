"""The launch description of common/decode.cu, which needs no instruction newer than Ampere's."""

from __future__ import annotations

import dataclasses
import math

import torch

from compiled_attn.kernels import arguments
from compiled_attn.kernels.arguments import SCHEDULE_BITS, Results, matrix
from compiled_attn.kernels.cuda.arguments import DecodeArguments, PartialResults
from compiled_attn.kernels.cuda.compiler import Source
from compiled_attn.kernels.cuda.generate import (
    TYPE_NAMES,
    call_constants,
    header,
    operands_struct,
    variant_function,
    warp_mma,
)
from compiled_attn.kernels.cuda.kernel import CudaKernel
from compiled_attn.kernels.cuda.structs import arguments_struct
from compiled_attn.kernels.decoding import DecodeTiles, decode_rows
from compiled_attn.kernels.steps.finish import finish_results
from compiled_attn.kernels.steps.split_kv import Decoding
from compiled_attn.problem.records import Problem
from compiled_attn.runtime.faults import FAULT_BITS, REPORTED_LENGTH, Fault
from compiled_attn.runtime.launch import NULL, Pointer, Program

# The kernel schedules so many sequences itself, one in each lane, which saves a launch.
_SELF_SCHEDULED = 32


def decode(problem: Problem, architecture: str) -> Program:
    tiles = _tiles(problem)
    decoding = Decoding(problem, tiles)
    if decoding.is_unscheduled and problem.scores.shape[0] > _SELF_SCHEDULED:
        decoding.add_schedule()
    out, *statistics = decoding.results
    args = DecodeArguments(
        query=matrix(problem.query),
        key=matrix(problem.key),
        value=matrix(problem.value),
        results=Results(out, *(dataclasses.replace(each, is_optional=True) for each in statistics)),
        partial=PartialResults._make(decoding.partial),
        sinks=Pointer(problem.call.sinks),
        split_kv=decoding.split_kv,
        unmade_schedule=decoding.split_kv.schedule if decoding.is_unscheduled else NULL,
        scoring=decoding.scoring,
    )
    decoding.program.launch(_kernel(problem, tiles, architecture), decoding.blocks, args)
    decoding.add_merge()
    if problem.sequences.queries or not problem.is_ragged:  # the kernel itself finds the faults of any other cache
        finish_results(decoding.program, problem)
    return decoding.program


def _tiles(problem: Problem) -> DecodeTiles:
    """Eight warps to a multiprocessor, each with 8 KiB of loads in flight. More measured slower on Hopper, except
    that two more cover the wait for a page number.

    They are one block if the call has so few, which saves splits. Otherwise one block starts while others read.
    """
    width = problem.width
    rows = 16 if decode_rows(problem) > 8 and width <= 128 else 8
    keys = 32 if width * problem.key.dtype.itemsize <= 128 else 16
    blocks = math.prod(problem.scores.shape[:-2]) // problem.group_size
    multiprocessors = problem.scores.device.multiprocessors
    residents = 1 if blocks <= multiprocessors else 2 if blocks <= 2 * multiprocessors else 4
    has_spare_registers = rows == 8 and width <= 128 and problem.key.dtype.itemsize == 2
    warps = 10 if problem.sequences.cache.pages and residents == 1 and has_spare_registers else 8 // residents
    return DecodeTiles(rows, keys, warps, residents)


def _kernel(problem: Problem, tiles: DecodeTiles, architecture: str) -> CudaKernel:
    scores = problem.scores
    shared_bytes = tiles.warps * tiles.rows * (problem.value_dim + 4 + 2) * 4
    constants = {
        "TILE_ROWS": tiles.rows,
        "TILE_KEYS": tiles.keys,
        "WARPS": tiles.warps,
        "RESIDENTS": tiles.residents,
        "SHARED_BYTES": shared_bytes,
        "SCHEDULE_BITS": SCHEDULE_BITS,
        "IS_BFLOAT16": problem.dtype == torch.bfloat16,
        "PACKS_QUERIES": problem.sequences.queries is not None,
        "FAULT_BITS": FAULT_BITS,
        "REPORTED_LENGTH": REPORTED_LENGTH,
        **{f"{fault.name}_FAULT": fault.value for fault in Fault},
    }
    mixed = scores.variant.mixed_score
    generated = header(
        problem.out.dtype,
        call_constants(problem) | constants,
        *_types(problem.dtype, problem.key.dtype),
        operands_struct(arguments.operands(scores)),
        variant_function("variant_score(float score", mixed, mixed, scores),
        arguments_struct(DecodeArguments),
    )
    return CudaKernel(
        Source("common", "decode.cu", architecture), "cuda_attention_decode", generated, 32 * tiles.warps, shared_bytes
    )


def _types(query: torch.dtype, cached: torch.dtype) -> list[str]:
    """`Factor` is what the products take."""
    factor = query if cached.itemsize == 2 else torch.float16
    names = {
        "Query": TYPE_NAMES[query],
        "Cached": "Int8" if cached == torch.int8 else TYPE_NAMES[cached],
        "Factor": TYPE_NAMES[factor],
    }
    return [*(f"using {alias} = {name};" for alias, name in names.items()), warp_mma(factor)]
