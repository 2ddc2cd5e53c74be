"""From an op's arguments to named tensors and the `Problem` that they pose."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from compiled_attn.kernels.arguments import MAX_ROW_STRIDE
from compiled_attn.kernels.device import Device
from compiled_attn.kernels.launch import Tensors
from compiled_attn.kernels.problem import Layout, Problem, Scores, statistic_dtype
from compiled_attn.kernels.validation import check_extras, check_problem
from compiled_attn.variant.variant import TENSOR_SLOTS, Variant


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


class Options(NamedTuple):
    ints: tuple[int, ...]
    floats: tuple[float, ...]
    scale: float
    dropout_p: float
    heads_inner: bool
    variant: str
    allow_tf32: bool


def allows_tf32(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def name_slots(tensors: Sequence[torch.Tensor | None]) -> Tensors:
    return {f"tensor{slot}": tensor for slot, tensor in enumerate(tensors) if tensor is not None}


def separate(inputs: Inputs) -> tuple[Tensors, Options]:
    """The tensors, by name and in a form that kernels read, and the rest."""
    query, key, value, sinks, seed, states, slots, ints, floats, *rest = inputs
    tensors = name_slots(slots)
    tensors.update(query=with_plain_rows(query), key=with_plain_rows(key), value=with_plain_rows(value))
    if sinks is not None:
        tensors["sinks"] = sinks.to(statistic_dtype(query.dtype)).contiguous()
    if seed is not None:
        tensors["seed"] = seed
    if states is not None:
        tensors["tile_map"] = states.contiguous()
    return tensors, Options._make([tuple(ints), tuple(floats), *rest, allows_tf32(query.dtype)])


def with_plain_rows(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, copied if its columns are not adjacent or its rows are very far apart."""
    strides = tensor.stride()
    return tensor if strides[-1] == 1 and strides[-2] < MAX_ROW_STRIDE else tensor.contiguous()


def make_scores(
    layouts: Mapping[str, Layout],
    variant: str,
    shape: tuple[int, ...],
    ints: tuple[int, ...],
    floats: tuple[float, ...],
    device: Device,
) -> Scores:
    slots = tuple(layouts.get(f"tensor{slot}") for slot in range(TENSOR_SLOTS))
    return Scores(Variant.parse(variant), shape, slots, ints, floats, device)


def make_problem(layouts: Mapping[str, Layout], options: Options, device: Device) -> Problem:
    """Checked, so that a kernel stays inside tensors of these layouts."""
    query, key, value = layouts["query"], layouts["key"], layouts["value"]
    shape = (*query.shape[:-1], key.shape[-2])
    scores = make_scores(layouts, options.variant, shape, options.ints, options.floats, device)
    switches = "sinks" in layouts, options.heads_inner, options.allow_tf32
    problem = Problem(scores, query, key, value, options.scale, options.dropout_p, *switches)
    check_extras(problem, layouts)
    check_problem(problem)
    return problem
