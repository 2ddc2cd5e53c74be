"""How a forward op and its backward op make up attention's derivatives, for dense and for ragged calls alike."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_attn.kernels.reference.summed import among, linearised
from compiled_attn.ops.slots import SAVED
from compiled_attn.ops.transforms import Derivatives


def derivatives(
    plain: Callable[..., tuple[Tensor, Tensor]], backward: Callable[..., Any], first_slot: int, slots: int
) -> tuple[Derivatives, Derivatives]:
    """Of the forward and of the backward. `plain` gives `out` and `log_sum`.

    The forward's tensors are query, key, value, sinks, some others, and the slots.
    """
    end = first_slot + slots

    def plain_forward(*args: Any) -> tuple[Tensor, None, Tensor]:
        out, log_sum = plain(*args)
        return out, None, log_sum

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
        ctx.save_for_backward(*output, *inputs[:end])
        ctx.options = inputs[end:]
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)

    def differentiate(ctx: Any, grad_out: Tensor | None, _: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, ...]:
        out, row_max, log_sum, *tensors = ctx.saved_tensors
        grad_slots = as_bits(ctx.needs_input_grad[first_slot:end])
        grad_out = torch.zeros_like(out) if grad_out is None else grad_out
        results = backward(grad_out, grad_lse, out, row_max, log_sum, grad_slots, *tensors, *ctx.options)
        grad_sinks = sink_gradient(tensors[3], row_max, log_sum, results[3]) if ctx.needs_input_grad[3] else None
        return (*results[:3], grad_sinks, *[None] * (first_slot - 4), *results[4:], *[None] * len(ctx.options))

    def plain_backward(*given: Any) -> list[Tensor | None]:
        """It takes the forward's results anew, so that the saved ones get no gradient."""
        (grad_out, grad_lse, *_, grad_slots), args = given[:SAVED], given[SAVED:]
        wanted = [
            index < 3 or (index >= first_slot and grad_slots >> index - first_slot & 1) for index in range(len(args))
        ]
        (out, log_sum), pull_back = linearised(plain, args, wanted)
        grad_lse = torch.zeros_like(log_sum) if grad_lse is None else grad_lse
        grads = among(pull_back((grad_out, grad_lse)), wanted)
        delta = (grad_out.to(log_sum.dtype) * out).sum(-1) - grad_lse
        return [*grads[:3], delta, *grads[first_slot:end]]

    return Derivatives(plain_forward, save, differentiate), Derivatives(plain_backward)


def as_bits(needed: Sequence[bool]) -> int:
    """A backward's `grad_slots`."""
    return sum(1 << slot for slot, is_needed in enumerate(needed) if is_needed)


def sink_weights(sinks: Any, row_max: Tensor, log_sum: Tensor) -> Tensor:
    return (sinks[:, None] - row_max - log_sum.masked_fill(log_sum == -math.inf, math.inf)).exp()


def sink_gradient(sinks: Any, row_max: Tensor, log_sum: Tensor, delta: Tensor) -> Tensor:
    return -(sink_weights(sinks, row_max, log_sum) * delta).sum(-1).sum_to_size(sinks.shape).to(sinks.dtype)
