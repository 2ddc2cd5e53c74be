"""Values that are wider than a warpgroup's registers hold are taken in pieces, each with a launch of its own."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from compiled_attn.kernels.arguments import Matrix
from compiled_attn.kernels.backend import MAX_NARROW_HEAD_DIM
from compiled_attn.problem.layout import Layout, ceil_div, round_up
from compiled_attn.problem.records import Problem
from compiled_attn.runtime.launch import Pointer, TensorMap

_COLUMN_STEP = 64  # so that a piece's rows start at whole lines of the cache


class ValuePiece(NamedTuple):
    """Some columns of the values, and so of the output and of the gradients of both."""

    first: int
    width: int

    def of_layout(self, layout: Layout) -> Layout:
        return layout._replace(shape=(*layout.shape[:-1], self.width))

    def of_problem(self, problem: Problem) -> Problem:
        return problem._replace(call=problem.call._replace(value=self.of_layout(problem.value)))

    def move_map(self, tensor_map: TensorMap) -> TensorMap:
        return dataclasses.replace(tensor_map, byte_offset=tensor_map.byte_offset + 2 * self.first)

    def move_matrix(self, matrix: Matrix) -> Matrix:
        return matrix._replace(data=self.move_pointer(matrix.data))

    def move_pointer(self, pointer: Pointer) -> Pointer:
        return dataclasses.replace(
            pointer, byte_offset=pointer.tensor.dtype.itemsize * self.first if pointer.tensor else 0
        )


def value_pieces(problem: Problem) -> list[ValuePiece]:
    dim = problem.value_dim
    if problem.sequences.qv is not None:  # whose kernel has a consumer for each half
        return [ValuePiece(0, dim)]
    width = round_up(ceil_div(dim, ceil_div(dim, MAX_NARROW_HEAD_DIM)), _COLUMN_STEP)
    return [ValuePiece(first, min(width, dim - first)) for first in range(0, dim, width)]
