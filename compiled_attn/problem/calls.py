"""From an op's arguments to named tensors and the `Problem` that they pose."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from compiled_attn.problem.device import Device, describe_device
from compiled_attn.problem.layout import MAX_ROW_STRIDE, Layout, Tensors
from compiled_attn.problem.ragged_validation import TABLES, check_ragged
from compiled_attn.problem.records import Problem, Ragged, Scores, capacity, sequence_count, statistic_dtype
from compiled_attn.problem.validation import check_devices, check_extras, check_problem
from compiled_attn.variant.bounds import is_wide
from compiled_attn.variant.expression import KEY, QUERY
from compiled_attn.variant.masking import largest_safe_product
from compiled_attn.variant.variant import TENSOR_SLOTS, Variant, pieces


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
    deterministic: bool = False  # only torch's setting makes a dense call so


class RaggedOptions(NamedTuple):
    """The ragged forward's arguments after its tensors."""

    ints: tuple[int, ...]
    floats: tuple[float, ...]
    max_queries: int
    max_keys: int
    scale: float
    dropout_p: float
    heads_inner: bool
    aligns_ends: bool
    num_splits: int
    sm_margin: int
    deterministic: bool
    variant: str
    allow_tf32: bool = False  # no argument, but torch's setting


def allows_tf32(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def name_slots(tensors: Sequence[torch.Tensor | None]) -> Tensors:
    return {f"tensor{slot}": tensor for slot, tensor in enumerate(tensors) if tensor is not None}


def slots_in(grad_slots: int) -> tuple[int, ...]:
    return tuple(slot for slot in range(grad_slots.bit_length()) if grad_slots >> slot & 1)


def separate(inputs: Inputs) -> tuple[Tensors, Options]:
    """The tensors, by name and in a form that kernels read, and the rest."""
    query, key, value, sinks, seed, states, slots, *_ = inputs
    tensors = name_slots(slots)
    tensors.update(query=with_plain_rows(query), key=with_plain_rows(key), value=with_plain_rows(value))
    if sinks is not None:
        tensors["sinks"] = sinks.to(statistic_dtype(query.dtype)).contiguous()
    if seed is not None:
        tensors["seed"] = seed
    if states is not None:
        tensors["tile_map"] = states.contiguous()
    return tensors, options_of(inputs)


def options_of(inputs: Inputs) -> Options:
    return Options._make(
        [tuple(inputs.ints), tuple(inputs.floats), *inputs[-4:], allows_tf32(inputs.query.dtype), False]
    )


def separate_ragged(given: Tensors, numbers: Sequence[Any]) -> tuple[Tensors, RaggedOptions]:
    ints, floats, *rest = numbers
    return in_kernel_form(given), RaggedOptions._make(
        [tuple(ints), tuple(floats), *rest, allows_tf32(given["query"].dtype)]
    )


def in_kernel_form(given: Tensors) -> Tensors:
    """For the ops on ragged sequences. A cache is never copied."""
    tensors = dict(given)
    has_cache = "cu_seqlens_k" not in given and "key_cache" not in given
    for name, tensor in given.items():
        if name in ("query", "qv") or (name in ("key", "value") and not has_cache):
            tensors[name] = with_plain_rows(tensor)
        elif name == "sinks":
            tensors[name] = tensor.to(statistic_dtype(given["query"].dtype)).contiguous()
        elif name in TABLES and tensor.dtype in (torch.int32, torch.int64):
            tensor = narrowed(tensor)
            tensors[name] = tensor.contiguous() if tensor.ndim == 1 else tensor
    return tensors


def narrowed(table: torch.Tensor) -> torch.Tensor:
    """As int32. A value that does not fit stays wrong, where a cast could wrap it into range."""
    return table.clamp(-1, 2**31 - 1).int() if table.dtype == torch.int64 else table


def with_plain_rows(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, copied if its columns are not adjacent or its rows are very far apart."""
    strides = tensor.stride()
    return tensor if strides[-1] == 1 and strides[-2] < MAX_ROW_STRIDE else tensor.contiguous()


def layouts_on(device: torch.device, tensors: Tensors) -> dict[str, Layout]:
    check_devices(tensors, device)
    return {name: Layout.of(tensor) for name, tensor in tensors.items()}


def traced_layouts(tensors: Tensors) -> dict[str, Layout]:
    """For tensors that may have no address."""
    return {name: Layout(x.dtype, x.shape, x.stride()) for name, x in tensors.items()}


def traced_problem(tensors: Tensors, options: Options | RaggedOptions) -> Problem:
    return pose_problem(traced_layouts(tensors), options, describe_device(tensors["query"].device))


def make_scores(
    layouts: Mapping[str, Layout],
    variant: str,
    shape: tuple[int, ...],
    ints: tuple[int, ...],
    floats: tuple[float, ...],
    device: Device,
) -> Scores:
    slots = tuple(layouts.get(f"tensor{slot}") for slot in range(TENSOR_SLOTS))
    parsed = Variant.parse(variant)
    if _has_near_fills(parsed, slots) and largest_safe_product(parsed.mixed_score, floats):
        parsed = parsed.with_near_fills
    wide = [slot for slot in parsed.computed_ints if slot < len(ints) and is_wide(ints[slot])]
    if wide:
        parsed = parsed.with_wide_ints(wide, len(ints))
        ints = (*ints, *(piece for slot in wide for piece in pieces(ints[slot])))
    return Scores(parsed, shape, slots, ints, floats, device)


def _has_near_fills(variant: Variant, slots: Sequence[Layout | None]) -> bool:
    """Any other dtype has room for a far fill, and so is spared a look at the products."""
    if variant.masking is None or variant.masking.filled is None:
        return False
    masks = (layout for slot, layout in enumerate(slots) if layout and slot in variant.mask_slots)
    return variant.has_near_constant or any(layout.dtype == torch.float16 for layout in masks)


def pose_problem(layouts: Mapping[str, Layout], options: Options | RaggedOptions, device: Device) -> Problem:
    query, key, value = layouts["query"], layouts["key"], layouts["value"]
    shape, ragged = (*query.shape[:-1], key.shape[-2]), None
    if isinstance(options, RaggedOptions):
        queries, keys = _longest_possible(layouts, Variant.parse(options.variant))
        shape = sequence_count(layouts, query), query.shape[1], queries, keys
        hints = options.max_queries if "cu_seqlens_q" in layouts else queries, options.max_keys
        expected: Any = (torch.sym_max(torch.sym_min(*pair), 1) for pair in zip(hints, shape[2:], strict=True))
        ragged = Ragged(layouts, options.aligns_ends, options.num_splits, tuple(expected))
        device = device._replace(multiprocessors=max(device.multiprocessors - options.sm_margin, 1))
    scores = make_scores(layouts, options.variant, shape, options.ints, options.floats, device)
    if ragged:
        scores = scores._replace(variant=scores.variant.unmapped)
    switches = "sinks" in layouts, options.heads_inner, options.allow_tf32
    return Problem(scores, query, key, value, options.scale, options.dropout_p, *switches, ragged)


def _longest_possible(layouts: Mapping[str, Layout], variant: Variant) -> tuple[int, int]:
    """No sequence has more queries or keys than there are rows, or than a mask or a bias covers."""
    sizes = {QUERY: layouts["query"].shape[-2], KEY: capacity(layouts, layouts["key"])}
    for node in variant.loads:
        if layout := layouts.get(f"tensor{node.value}"):
            sizes |= dict(zip(node.args, layout.shape, strict=False))
    return sizes[QUERY], sizes[KEY]


def make_problem(layouts: Mapping[str, Layout], options: Options | RaggedOptions, device: Device) -> Problem:
    """Checked, so that a kernel stays inside tensors of these layouts."""
    if isinstance(options, RaggedOptions):
        check_ragged(layouts, options.dropout_p)
    problem = pose_problem(layouts, options, device)
    check_extras(problem, layouts)
    check_problem(problem)
    return problem
