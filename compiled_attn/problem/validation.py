"""Checks that keep a kernel inside its tensors. `flash` checks more kindly, but exported programs call the ops bare."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import torch

from compiled_attn.problem.layout import RANK, Layout, padded_shape
from compiled_attn.problem.records import Problem, Scores, capacity, statistic_dtype
from compiled_attn.problem.tile_map import tile_map_shape
from compiled_attn.variant import bounds
from compiled_attn.variant.expression import AXES, Expr, is_direct
from compiled_attn.variant.primitives import Kind

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INT_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
KINDS = {torch.bool: Kind.BOOL} | dict.fromkeys(_INT_DTYPES, Kind.INT) | dict.fromkeys(FLOAT_DTYPES, Kind.FLOAT)


def check_problem(problem: Problem) -> None:
    (_check_bounds if problem.ragged else _check_inputs)(problem)
    if not 0 <= problem.dropout_p <= 1:
        raise ValueError(f"dropout_p must be between 0 and 1, got {problem.dropout_p}")
    check_scores(problem.scores, {node.value for node in problem.scores.variant.loads})


def _check_bounds(problem: Problem) -> None:
    """What a ragged call must meet beside the checks of ragged_validation.py."""
    scores, rows = problem.scores, (problem.query.shape[-2], capacity(problem.tables, problem.key))
    if any(count >= bounds.MAX_SIZE for count in rows):
        raise ValueError(f"there must be fewer than {bounds.MAX_SIZE} rows of queries and of keys, got {rows}")
    if not (problem.has("cu_seqlens_q") or scores.shape[-2] == rows[0]):
        raise ValueError(f"a mask or a bias must have a row for each of {rows[0]} queries, got {scores.shape[-2]}")
    if not (scores.ints and all(dict(x.weights).get(0) == x.direction for x in scores.variant.limits)):
        raise ValueError("the first of a ragged call's ints must be the position of its first query")
    if scores.ints[0] != 0 or not all(map(is_direct, scores.variant.loads)):
        raise ValueError("a ragged call's positions must start at 0, and its variant must not gather")


def _check_inputs(problem: Problem) -> None:
    query, key, value = problem.query, problem.key, problem.value
    if query.dtype not in FLOAT_DTYPES or not query.dtype == key.dtype == value.dtype:
        raise TypeError(f"query, key and value must share a float dtype, got {query.dtype}, {key.dtype}, {value.dtype}")
    fits = (
        3 <= len(query.shape) == len(key.shape) <= RANK
        and query.shape[:-3] == key.shape[:-3]
        and key.shape[:-1] == value.shape[:-1]
        and query.shape[-1] == key.shape[-1]
        and query.shape[-3] == problem.group_size * key.shape[-3]
    )
    if not fits:
        shapes = ", ".join(str(tuple(layout.shape)) for layout in (query, key, value))
        raise ValueError(
            f"query, key and value must be (..., H, L, D), (..., Hkv, S, D), (..., Hkv, S, Dv), got {shapes}"
        )


def check_extras(problem: Problem, layouts: Mapping[str, Layout]) -> None:
    """Checks what `problem` does not describe."""
    for name, (dtype, shape) in _expected_extras(problem).items():
        given = (layouts[name].dtype, tuple(layouts[name].shape)) if name in layouts else None
        if given != (dtype, shape):
            raise ValueError(f"{name} must be {dtype} of shape {shape}, got {given}")


def check_devices(tensors: Mapping[str, torch.Tensor], device: torch.device) -> None:
    for name, tensor in tensors.items():
        if tensor.device != device:
            raise ValueError(f"{name} must be on {device}, got {tensor.device}")


def _expected_extras(problem: Problem) -> Mapping[str, tuple[torch.dtype, tuple[int, ...]]]:
    scores = problem.scores
    expected: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {}
    if scores.variant.masking is not None:
        expected["tile_map"] = torch.uint8, tile_map_shape(scores.variant, scores.shape)
    if problem.dropout_p:
        expected["seed"] = torch.int64, ()
    if problem.has_sinks:
        expected["sinks"] = statistic_dtype(problem.dtype), scores.shape[-3:-2]
    return expected


def check_scores(scores: Scores, slots: Collection[int]) -> None:
    """Checks the sizes, the scalars, and the tensors in `slots` against the variant."""
    if len(scores.shape) > RANK or any(size >= bounds.MAX_SIZE for size in scores.shape):
        raise ValueError(f"scores must have at most {RANK} dims, each below {bounds.MAX_SIZE}, got {scores.shape}")
    for node in scores.variant.scalars:
        if node.value >= len(scores.ints if node.kind is Kind.INT else scores.floats):
            raise ValueError(f"the variant reads {node!r}, which was not given")
    if not all(-bounds.MAX_SIZE < scores.ints[slot] < bounds.MAX_SIZE for slot in scores.variant.computed_ints):
        raise ValueError(f"a package's dynamic ints must be below {bounds.MAX_SIZE} in magnitude, got {scores.ints}")
    for node in scores.variant.loads:
        if node.value in slots:
            _check_load(scores, node)


def _check_load(scores: Scores, node: Expr) -> None:
    layout = scores.tensors[node.value] if node.value < len(scores.tensors) else None
    if layout is None or KINDS.get(layout.dtype) is not node.kind or len(layout.shape) != len(node.args):
        given = layout and f"{layout.dtype} of shape {tuple(layout.shape)}"
        raise ValueError(f"tensor{node.value} must be a {node.kind.value} tensor of rank {len(node.args)}, got {given}")
    axis_sizes = dict(zip(AXES, padded_shape(scores.shape), strict=True))
    needed = [axis_sizes.get(index, 1) for index in node.args]
    if 0 not in scores.shape and any(size < need for size, need in zip(layout.shape, needed, strict=True)):
        raise ValueError(f"tensor{node.value} must have shape {tuple(needed)} or larger, got {tuple(layout.shape)}")
