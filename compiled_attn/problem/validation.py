"""Checks that keep a kernel inside its tensors. `flash` checks more kindly, but exported programs call the ops bare."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from compiled_attn.problem.call import Saved
from compiled_attn.problem.layout import RANK, Layout, padded_shape
from compiled_attn.problem.records import Problem, Scores, statistic_dtype
from compiled_attn.variant import bounds
from compiled_attn.variant.expression import AXES, Expr, is_direct
from compiled_attn.variant.primitives import Kind

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INT_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
KINDS = {torch.bool: Kind.BOOL} | dict.fromkeys(_INT_DTYPES, Kind.INT) | dict.fromkeys(FLOAT_DTYPES, Kind.FLOAT)


def check_problem(problem: Problem) -> None:
    (_check_bounds if problem.is_ragged else _check_inputs)(problem)
    if not 0 <= problem.call.dropout_p <= 1:
        raise ValueError(f"dropout_p must be between 0 and 1, got {problem.call.dropout_p}")
    _check_extras(problem)
    check_scores(problem.scores, {node.value for node in problem.scores.variant.loads})


def _check_bounds(problem: Problem) -> None:
    """What a ragged call must meet beside the checks of ragged_validation.py."""
    scores, rows = problem.scores, (problem.query.shape[-2], problem.sequences.capacity(problem.key))
    if any(count >= bounds.MAX_SIZE for count in rows):
        raise ValueError(f"there must be fewer than {bounds.MAX_SIZE} rows of queries and of keys, got {rows}")
    if not (problem.sequences.queries or scores.shape[-2] == rows[0]):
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


def _check_extras(problem: Problem) -> None:
    call, scores = problem.call, problem.scores
    if scores.variant.masking is not None:
        _expect("tile_map", call.tile_map, torch.uint8, scores.tile_map.shape)
    if call.dropout_p:
        _expect("seed", call.seed, torch.int64, ())
    if call.sinks is not None:
        _expect("sinks", call.sinks, statistic_dtype(problem.dtype), scores.shape[-3:-2])


def check_saved(saved: Saved[Layout], problem: Problem) -> None:
    """A wider `out` is allowed, which a ring of ranks passes."""
    for name, layout in (("out", saved.out), ("grad_out", saved.grad_out)):
        _expect(name, layout, layout.dtype if layout is saved.out else problem.out.dtype, problem.out.shape)
    for name, rows in (("row_max", saved.row_max), ("log_sum", saved.log_sum), ("grad_lse", saved.grad_lse)):
        if rows is not None:
            _expect(name, rows, problem.row_statistic.dtype, problem.row_statistic.shape)


def _expect(name: str, layout: Layout | None, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    if (given := layout and (layout.dtype, tuple(layout.shape))) != (dtype, shape):
        raise ValueError(f"{name} must be {dtype} of shape {shape}, got {given}")


def check_devices(record: Any, device: torch.device | None, name: str = "") -> None:
    """Names a tensor by its place in the record."""
    if isinstance(record, torch.Tensor | Layout):
        if record.device != device:
            raise ValueError(f"{name} must be on {device}, got {record.device}")
    elif isinstance(record, tuple | list):
        for index, field in enumerate(record):
            place = f"{name}.{record._fields[index]}" if hasattr(record, "_fields") else f"{name}[{index}]"
            check_devices(field, device, place.lstrip("."))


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
