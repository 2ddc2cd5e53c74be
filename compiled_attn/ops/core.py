"""The three ops that reach the kernels. `flash` and the pass both end here; exported programs hold these schemas."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_attn.kernels import auxiliary, dispatch
from compiled_attn.kernels.reference import differentiable
from compiled_attn.ops import core_batching, gradients
from compiled_attn.ops.registration import define, implement
from compiled_attn.ops.slots import FIRST_SLOT, in_slots, unflatten
from compiled_attn.problem.calls import Inputs, separate, traced_problem
from compiled_attn.problem.layout import Layout
from compiled_attn.problem.records import output_dtype, statistic_dtype
from compiled_attn.problem.tile_map import tile_map_shape
from compiled_attn.variant.variant import TENSOR_SLOTS, Variant

_OPERANDS = ", ".join(f"Tensor? tensor{slot}" for slot in range(TENSOR_SLOTS)) + ", SymInt[] ints, float[] floats"
INPUTS = (
    f"Tensor query, Tensor key, Tensor value, Tensor? sinks, Tensor? seed, Tensor? tile_map, {_OPERANDS}, "
    "float scale, float dropout_p, bool heads_inner, str variant"
)
GRADIENTS = ("grad_query", "grad_key", "grad_value", "delta", *(f"grad_tensor{slot}" for slot in range(TENSOR_SLOTS)))

tile_map = define("tile_map", f"({_OPERANDS}, SymInt[] shape, Device device, str variant) -> Tensor")


def define_both_directions(name: str, inputs: str, slots: int) -> tuple[Any, Any]:
    results = "Tensor out, Tensor row_max, Tensor log_sum"
    outputs = [f"Tensor{'?' * (index >= 4)} {each}" for index, each in enumerate(GRADIENTS[: 4 + slots])]
    backward = f"(Tensor grad_out, Tensor? grad_lse, {results}, int grad_slots, {inputs}) -> ({', '.join(outputs)})"
    return define(f"{name}_forward", f"({inputs}) -> ({results})"), define(f"{name}_backward", backward)


attention_forward, attention_backward = define_both_directions("attention", INPUTS, TENSOR_SLOTS)


def _tile_map(*args: Any) -> Tensor:
    """What the variant's masks do to each block of scores of `shape`. Only the masks' slots need be filled."""
    return auxiliary.tile_map(args[:TENSOR_SLOTS], *args[TENSOR_SLOTS:])


def _fake_tile_map(*args: Any) -> Tensor:
    *_, shape, device, variant = args
    return torch.empty(tile_map_shape(Variant.parse(variant), shape), dtype=torch.uint8, device=device)


def run_forward(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The log-sum-exp is `row_max + log_sum`, kept apart because float32 would lose the second beside a fill.

    `row_max` is only near the row's maximum. It counts as a constant, and `log_sum` carries the whole gradient.
    """
    return dispatch.forward(*separate(unflatten(args)))


def _fake_forward(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    inputs = unflatten(args)
    return empty_results(inputs.query, inputs.value, inputs.heads_inner)


def empty_results(query: Tensor, value: Tensor, heads_inner: bool) -> tuple[Tensor, Tensor, Tensor]:
    rows = query.shape[:-1]
    out = Layout.packed(output_dtype(query.dtype), (*rows, value.shape[-1]), heads_inner).empty(query.device)
    row_max = query.new_empty(rows, dtype=statistic_dtype(query.dtype))
    return out, row_max, torch.empty_like(row_max)


def _backward(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    row_max: Tensor,
    log_sum: Tensor,
    grad_slots: int,
    *args: Any,
) -> tuple[Tensor | None, ...]:
    """`grad_slots` has a bit for each slot that needs a gradient. `delta` is each row's dO·O, less its `grad_lse`."""
    results = dispatch.backward(*separate(unflatten(args)), out, row_max, log_sum, grad_out, grad_lse, grad_slots)
    return tuple(map(results.get, GRADIENTS))


def _fake_backward(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    row_max: Tensor,
    log_sum: Tensor,
    grad_slots: int,
    *args: Any,
) -> tuple[Tensor | None, ...]:
    inputs = unflatten(args)
    return empty_gradients(args[:3], inputs.tensors, grad_slots, log_sum, inputs.heads_inner)


def empty_gradients(
    inputs: Sequence[Tensor], slots: Sequence[Tensor | None], grad_slots: int, log_sum: Tensor, heads_inner: bool
) -> tuple[Tensor | None, ...]:
    return (
        *(Layout.packed(x.dtype, x.shape, heads_inner).empty(x.device) for x in inputs),
        log_sum.new_empty(log_sum.shape),
        *(x.new_empty(x.shape) if x is not None and grad_slots >> slot & 1 else None for slot, x in enumerate(slots)),
    )


def _plain(*args: Any) -> tuple[Tensor, Tensor]:
    tensors, options = separate(unflatten(args))
    return differentiable.forward(traced_problem(tensors, options), tensors)


def with_tile_map(inputs: Inputs) -> Inputs:
    if (variant := Variant.parse(inputs.variant)).masking is None:
        return inputs
    masks = [
        x.detach() if x is not None and slot in variant.mask_slots else None for slot, x in enumerate(inputs.tensors)
    ]
    shape, device = (*inputs.query.shape[:-1], inputs.key.shape[-2]), inputs.query.device
    return inputs._replace(tile_map=tile_map(*in_slots(masks), inputs.ints, inputs.floats, shape, device, variant.text))


_of_forward, _of_backward = gradients.derivatives(_plain, attention_backward, FIRST_SLOT, TENSOR_SLOTS)
implement(tile_map, _tile_map, _fake_tile_map, None, core_batching.tile_map)
implement(attention_forward, run_forward, _fake_forward, _of_forward, core_batching.forward)
implement(attention_backward, _backward, _fake_backward, _of_backward, core_batching.backward)
