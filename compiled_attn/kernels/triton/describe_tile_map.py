"""Launch descriptions for a tile map, and for the lists that kernels derive from it."""

from __future__ import annotations

import math
from typing import Any

import torch

from compiled_attn.kernels import arguments
from compiled_attn.kernels.arguments import NO_MATRIX, Matrix, Sizes, matrix
from compiled_attn.kernels.triton.runtime import TritonKernel
from compiled_attn.kernels.triton.spec import Spec, jit_expression
from compiled_attn.kernels.triton.tile_map import (
    ProductBound,
    triton_boolean_tile_map,
    triton_largest_norms,
    triton_tile_lists,
    triton_tile_map,
)
from compiled_attn.problem.layout import Layout, ceil_div
from compiled_attn.problem.records import Problem, Scores
from compiled_attn.problem.tile_map import BLOCK, MIN_BLOCKS, tile_map_shape
from compiled_attn.runtime.launch import Constant, Launch, Pointer, Program
from compiled_attn.variant.spelling import to_float32

NO_COUNTER = Pointer(None, torch.int32)

_KEYS_IN_WORDS = 1024
_NORM_ROWS, _MOST_NORMS = 64, 1024


def tile_map(scores: Scores) -> Program:
    assert scores.variant.masking is not None
    program = Program(scores.device)
    layout = tile_map_layout(scores)
    program.allocate("tile_map", layout)
    states, sizes = matrix("tile_map", layout, aligned=False), _tile_map_sizes(scores)
    rows = math.prod(layout.shape[:-1])
    if mask := _mask_in_words(scores):
        args: tuple[Any, ...] = states, mask, sizes, Constant(Spec(keys=_KEYS_IN_WORDS))
        launch = Launch(TritonKernel(triton_boolean_tile_map), rows * ceil_div(scores.shape[-1], _KEYS_IN_WORDS), args)
    else:
        roots = scores.variant.masking._asdict()
        conditions = {
            name: None if root is None else jit_expression(root, scores.device.is_nvidia)
            for name, root in roots.items()
        }
        beyond_masks = scores.variant.mask_sources - scores.variant.masking.clear.sources
        reads_biases = any(node.op == "load" for node in beyond_masks)
        spec = Spec(keys=256, has_band=bool(scores.variant.limits), reads_biases=reads_biases, **conditions)
        args = states, sizes, arguments.operands(scores), Constant(spec)
        launch = Launch(TritonKernel(triton_tile_map), rows, args)
    program.launches.append(launch)
    return program


def _mask_in_words(scores: Scores) -> Matrix | None:
    """The variant's one mask as int32, if it is an aligned boolean tensor that hides whatever it does not show."""
    variant = scores.variant
    assert variant.masking is not None
    view = scores.view(variant.masking.clear)
    if view is None or variant.shown_score is not variant.clear_score or variant.masking.filled is not None:
        return None
    if not view.suits_tma or view.shape[-1] % BLOCK or min(view.shape[-1], scores.shape[-2]) < MIN_BLOCKS * BLOCK:
        return None
    words = Layout(torch.int32, view.shape, tuple(stride // 4 for stride in view.strides))
    return matrix(f"tensor{variant.masking.clear.value}", words)


def add_tile_lists(
    program: Program, problem: Problem, own: int, step: int, by_key: bool = False, counter: Pointer = NO_COUNTER
) -> Matrix:
    """For each tile of `own` queries, lists the tiles of `step` keys to visit; with `by_key`, the other way round.

    The same launch zeroes `counter`, which saves one.
    """
    if (scores := problem.scores).variant.masking is None:
        return NO_MATRIX
    products = _add_product_bound(program, problem)
    states = tile_map_layout(scores)
    own_length, length = reversed(scores.shape[-2:]) if by_key else scores.shape[-2:]
    layout = Layout.packed(torch.int32, (*states.shape[:3], ceil_div(own_length, own), 2 + ceil_div(length, step)))
    name = f"lists{len(program.launches)}"
    program.allocate(name, layout)
    lists = matrix(name, layout, aligned=False)
    spec = Spec(own=own, step=step, by_key=by_key, chunk=32, most_norms=_MOST_NORMS)
    args = matrix("tile_map", states, aligned=False), lists, counter, products, _tile_map_sizes(scores), Constant(spec)
    program.launches.append(Launch(TritonKernel(triton_tile_lists), math.prod(layout.shape[:-1]), args))
    return lists


def _add_product_bound(program: Program, problem: Problem) -> ProductBound:
    scores = problem.scores
    if scores.largest_product == math.inf or not problem.scale:
        return ProductBound(Pointer(None, torch.float32), 0, 0.0)
    tiles = math.prod(scores.shape[:-2]) * ceil_div(sum(scores.shape[-2:]), _NORM_ROWS)
    count: Any = torch.sym_min(tiles, _MOST_NORMS)
    if "norms" not in program.buffers:
        norms = program.allocate("norms", Layout.packed(torch.float32, (count, 2)))
        inputs = matrix("query", problem.query), matrix("key", problem.key)
        spec = Spec(rows=_NORM_ROWS, head_dim=problem.head_dim)
        args = *inputs, norms, arguments.sizes(scores, problem.group_size), Constant(spec)
        program.launches.append(Launch(TritonKernel(triton_largest_norms), count, args))
    return ProductBound(Pointer("norms", torch.float32), count, to_float32(scores.largest_product / abs(problem.scale)))


def tile_map_layout(scores: Scores) -> Layout:
    return Layout.packed(torch.uint8, tile_map_shape(scores.variant, scores.shape))


def _tile_map_sizes(scores: Scores) -> Sizes:
    return arguments.sizes(scores._replace(shape=(*tile_map_layout(scores).shape[:3], *scores.shape[-2:])))
