"""The three ops that reach the kernels. `flash` and the pass both end here; exported programs hold these schemas.

A variant's tensors travel in a fixed number of optional slots, each with a gradient output of its own, because
DTensor cannot shard a list of outputs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from compiled_attn.kernels import dispatch
from compiled_attn.kernels.calls import Inputs, separate
from compiled_attn.kernels.problem import Layout, output_dtype, statistic_dtype
from compiled_attn.kernels.tile_map import tile_map_shape
from compiled_attn.ops.forward_mode import refuse_forward_mode
from compiled_attn.ops.registration import define, implement
from compiled_attn.variant.variant import TENSOR_SLOTS, Variant

_OPERANDS = ", ".join(f"Tensor? tensor{slot}" for slot in range(TENSOR_SLOTS)) + ", SymInt[] ints, float[] floats"
_INPUTS = (
    f"Tensor query, Tensor key, Tensor value, Tensor? sinks, Tensor? seed, Tensor? tile_map, {_OPERANDS}, "
    "float scale, float dropout_p, bool heads_inner, str variant"
)
_FIRST_SLOT = Inputs._fields.index("tensors")
_TENSOR_COUNT = _FIRST_SLOT + TENSOR_SLOTS
GRADIENTS = ("grad_query", "grad_key", "grad_value", "delta", *(f"grad_tensor{slot}" for slot in range(TENSOR_SLOTS)))

tile_map = define("tile_map", f"({_OPERANDS}, SymInt[] shape, Device device, str variant) -> Tensor")


def define_both_directions(name: str, inputs: str, slots: int) -> tuple[Any, Any]:
    results = "Tensor out, Tensor row_max, Tensor log_sum"
    gradients = [f"Tensor{'?' * (index >= 4)} {each}" for index, each in enumerate(GRADIENTS[: 4 + slots])]
    backward = f"(Tensor grad_out, Tensor? grad_lse, {results}, int grad_slots, {inputs}) -> ({', '.join(gradients)})"
    return define(f"{name}_forward", f"({inputs}) -> ({results})"), define(f"{name}_backward", backward)


attention_forward, attention_backward = define_both_directions("attention", _INPUTS, TENSOR_SLOTS)


def in_slots(tensors: Sequence[Any]) -> list[Any]:
    return [*tensors, *[None] * (TENSOR_SLOTS - len(tensors))]


def flatten(inputs: Inputs) -> tuple[Any, ...]:
    """The forward op's arguments."""
    return (*inputs[:_FIRST_SLOT], *in_slots(inputs.tensors), *inputs[_FIRST_SLOT + 1 :])


def unflatten(args: Sequence[Any]) -> Inputs:
    return Inputs._make([*args[:_FIRST_SLOT], args[_FIRST_SLOT:_TENSOR_COUNT], *args[_TENSOR_COUNT:]])


def _tile_map(*args: Any) -> Tensor:
    """What the variant's masks do to each block of scores of `shape`. Only the masks' slots need be filled."""
    return dispatch.tile_map(args[:TENSOR_SLOTS], *args[TENSOR_SLOTS:])


def _fake_tile_map(*args: Any) -> Tensor:
    *_, shape, device, variant = args
    return torch.empty(tile_map_shape(Variant.parse(variant), shape), dtype=torch.uint8, device=device)


def run_forward(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The log-sum-exp is `row_max + log_sum`, kept apart because float32 would lose the second beside a fill.

    `row_max` is only near the row's maximum. It counts as a constant, and `log_sum` carries the whole gradient.
    """
    refuse_forward_mode()
    return dispatch.forward(*separate(unflatten(args)))


def _fake_forward(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    refuse_forward_mode()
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
    refuse_forward_mode()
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


def autograd_formula(backward: Callable[..., Any], first_slot: int, slots: int) -> tuple[Any, Any]:
    """`implement`'s last two arguments, for a forward whose tensors are query, key, value, sinks, others, and slots."""
    end = first_slot + slots

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
        ctx.save_for_backward(*output, *inputs[:end])
        ctx.options = inputs[end:]
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)

    def differentiate(ctx: Any, grad_out: Tensor | None, _: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, ...]:
        out, row_max, log_sum, *tensors = ctx.saved_tensors
        grad_slots = sum(1 << slot for slot, needed in enumerate(ctx.needs_input_grad[first_slot:end]) if needed)
        grad_out = torch.zeros_like(out) if grad_out is None else grad_out
        results = backward(grad_out, grad_lse, out, row_max, log_sum, grad_slots, *tensors, *ctx.options)
        grad_sinks = _sink_gradient(tensors[3], row_max, log_sum, results[3]) if ctx.needs_input_grad[3] else None
        return (*results[:3], grad_sinks, *[None] * (first_slot - 4), *results[4:], *[None] * len(ctx.options))

    return differentiate, save


def _sink_gradient(sinks: Any, row_max: Tensor, log_sum: Tensor, delta: Tensor) -> Tensor:
    weights = (sinks[:, None] - row_max - log_sum).exp().masked_fill(log_sum == float("-inf"), 0)
    return -(weights * delta).sum(-1).sum_to_size(sinks.shape).to(sinks.dtype)


def refuse_double_backward(ctx: Any, *grads: Tensor) -> NoReturn:
    raise NotImplementedError("compiled_attn has no double backward; write this attention in plain PyTorch instead")


implement(tile_map, _tile_map, _fake_tile_map)
implement(
    attention_forward, run_forward, _fake_forward, *autograd_formula(attention_backward, _FIRST_SLOT, TENSOR_SLOTS)
)
implement(attention_backward, _backward, _fake_backward, refuse_double_backward)
