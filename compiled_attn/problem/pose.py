"""From a call to the `Problem` that it poses."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch

from compiled_attn.problem.call import Call, Masks, Sequences, layouts_of
from compiled_attn.problem.device import Device, describe_device
from compiled_attn.problem.layout import Layout
from compiled_attn.problem.ragged_validation import check_ragged
from compiled_attn.problem.records import Problem, Scores
from compiled_attn.problem.validation import check_problem
from compiled_attn.variant.bounds import is_wide
from compiled_attn.variant.expression import KEY, QUERY
from compiled_attn.variant.masking import largest_safe_product
from compiled_attn.variant.variant import TENSOR_SLOTS, Variant, pieces


def allows_tf32(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def checked_problem(call: Call[Layout], device: Device, allow_tf32: bool) -> Problem:
    """A kernel then stays inside tensors of these layouts."""
    if call.sequences is not None:
        check_ragged(call)
    problem = pose_problem(call, device, allow_tf32)
    check_problem(problem)
    return problem


def problem_of(call: Call[Any]) -> Problem:
    """Unchecked, and for tensors that may be traced."""
    return pose_problem(layouts_of(call), describe_device(call.query.device), allows_tf32(call.query.dtype))


def pose_problem(call: Call[Layout], device: Device, allow_tf32: bool = False) -> Problem:
    if call.sequences is not None:
        spared = operator.index(call.sequences.spared_multiprocessors)
        device = device._replace(multiprocessors=max(device.multiprocessors - spared, 1))
    masks = Masks(call.tensors, call.ints, call.floats, scores_shape(call), None, call.variant, call.sequences)
    problem = Problem(call, make_scores(masks, device), allow_tf32)
    return problem if has_tile_map(call) else problem.without_tile_map


def has_tile_map(call: Call[Any]) -> bool:
    """Packed sequences have one if a mask bounds both their lengths. Otherwise each one's would span all rows."""
    variant = Variant.parse(call.variant)
    if variant.masking is None or call.sequences is None:
        return variant.masking is not None
    indices = {index for node in variant.mask_sources if node.op == "load" for index in node.args}
    return call.has_backward and {QUERY, KEY} <= indices


def masks_of(call: Call[Any]) -> Masks[Any]:
    """What its tile map is made from."""
    slots, given = Variant.parse(call.variant).mask_slots, call.sequences
    tensors = [tensor if slot in slots else None for slot, tensor in enumerate(call.tensors)]
    sequences = given and Sequences(given.queries, given.keys, aligns_ends=given.aligns_ends)
    return Masks(tensors, call.ints, call.floats, scores_shape(call), call.query.device, call.variant, sequences)


def scores_shape(call: Call[Any]) -> tuple[int, ...]:
    """No sequence has more queries or keys than there are rows, or than a mask or a bias covers."""
    if call.sequences is None:
        return *call.query.shape[:-1], call.key.shape[-2]
    sizes = {QUERY: call.query.shape[-2], KEY: call.sequences.capacity(call.key)}
    for node in Variant.parse(call.variant).loads:
        if node.value < len(call.tensors) and (tensor := call.tensors[node.value]) is not None:
            sizes |= dict(zip(node.args, tensor.shape, strict=False))
    return call.sequences.count(call.query), call.query.shape[1], sizes[QUERY], sizes[KEY]


def make_scores(masks: Masks[Layout], device: Device) -> Scores:
    slots = (*masks.tensors, *[None] * (TENSOR_SLOTS - len(masks.tensors)))
    variant, ints, floats = Variant.parse(masks.variant), tuple(masks.ints), tuple(masks.floats)
    if _has_near_fills(variant, slots) and largest_safe_product(variant.mixed_score, floats):
        variant = variant.with_near_fills
    wide = [slot for slot in variant.computed_ints if slot < len(ints) and is_wide(ints[slot])]
    if wide:
        variant = variant.with_wide_ints(wide, len(ints))
        ints = (*ints, *(piece for slot in wide for piece in pieces(ints[slot])))
    return Scores(variant, tuple(masks.shape), slots, ints, floats, device, masks.sequences)


def _has_near_fills(variant: Variant, slots: Sequence[Layout | None]) -> bool:
    """Any other dtype has room for a far fill, and so is spared a look at the products."""
    if variant.masking is None or variant.masking.filled is None:
        return False
    masks = (layout for slot, layout in enumerate(slots) if layout and slot in variant.mask_slots)
    return variant.has_near_constant or any(layout.dtype == torch.float16 for layout in masks)


def with_invariance(problem: Problem, is_asked_for: bool) -> Problem:
    """For a forward, whose `num_splits=1` asks for batch invariance too. A tile map would reorder the keys."""
    if problem.call.dropout_p:
        if is_asked_for:
            raise ValueError("dropout_p must be 0 under batch_invariant(), since a row's mask depends on its place")
        return problem
    if is_asked_for or problem.sequences.splits == 1:
        return problem.without_tile_map._replace(is_batch_invariant=True)
    return problem
