"""The float32 sums of the queries' gradient, to which a backward's blocks add; see common/query_pieces.cuh."""

from __future__ import annotations

import math

import torch

from compiled_attn.kernels import arguments
from compiled_attn.kernels.cuda.arguments import QueryGradientArguments
from compiled_attn.kernels.cuda.compiler import Source
from compiled_attn.kernels.cuda.generate import call_constants, header
from compiled_attn.kernels.cuda.kernel import CudaKernel
from compiled_attn.kernels.cuda.structs import arguments_struct
from compiled_attn.kernels.steps.pre_pass import Backward
from compiled_attn.problem.layout import Layout, round_up
from compiled_attn.runtime.launch import Pointer

_PIECE_WARPS = 4  # of 16 rows each


def add_query_sums(shared: Backward, piece_columns: int) -> Layout:
    """For the pre-pass to clear."""
    *leading, _, padded_queries = shared.rows.shape
    shape = *leading, padded_queries, round_up(shared.problem.head_dim, piece_columns)
    return shared.program.allocate("query_sums", Layout.packed(torch.float32, shape))


def add_query_gradient(shared: Backward, sums: Layout, piece_columns: int, source: Source, **constants: int) -> None:
    """The launch that scales and rounds them. `constants` are for the back end's query_sums.cuh."""
    problem, call = shared.problem, arguments.scoring(shared.problem, shared.spare_slots)
    constants |= call_constants(problem) | {"PIECE_COLUMNS": piece_columns, "ROW_WARPS": _PIECE_WARPS}
    generated = header(problem.dtype, constants, arguments_struct(QueryGradientArguments))
    kernel = CudaKernel(source, "cuda_attention_query_gradient", generated, 32 * _PIECE_WARPS, 0)
    args = QueryGradientArguments(
        Pointer(sums), arguments.matrix(shared.grad_query), call.sizes, call.addressing, sums.shape[-2], call.scale
    )
    shared.program.launch(kernel, math.prod(sums.shape) // (16 * _PIECE_WARPS * piece_columns), args)
