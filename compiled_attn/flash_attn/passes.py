"""The forward and the backward as separate calls, for libraries that write their own autograd around flash-attn's.

A ring gives the backward some of the keys, with the output and the log-sum-exp of them all.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_attn.flash_attn.conventions import as_in_flash_attn, as_packed, by_batch
from compiled_attn.kernels.reference.ragged import signed_weights
from compiled_attn.ops import core
from compiled_attn.ops.core.signature import flatten
from compiled_attn.ops.public.arguments import draw_seed
from compiled_attn.ops.public.ragged_composite import VARLEN, read_varlen
from compiled_attn.ops.public.request import Request, call_for
from compiled_attn.ops.registration import CompositeOp
from compiled_attn.problem.call import Call, tensors_in
from compiled_attn.problem.pose import problem_of
from compiled_attn.torch_internals import eager

Starts = tuple[Tensor | None, Tensor | None]  # of the queries and of the keys; None for a row of the batch each


@as_in_flash_attn
def forward(
    q: Tensor, k: Tensor, v: Tensor, starts: Starts, with_probabilities: bool, **options: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`(out, lse, probabilities, rng_state)`. The options are `flash_varlen`'s."""
    seed = draw_seed(q.device) if options["dropout_p"] else None
    inputs = _inputs(q, k, v, starts)
    out, lse, probabilities = _forward_op(seed, with_probabilities, *inputs, align="bottom_right", **options)
    rng_state = q.new_zeros(2, dtype=torch.int64) if seed is None else seed.repeat(2)
    return out.contiguous().view(*q.shape[:-1], v.shape[-1]), by_batch(lse, q), probabilities, rng_state


@as_in_flash_attn
def backward(
    dout: Tensor,
    inputs: tuple[Tensor, Tensor, Tensor],
    out: Tensor,
    lse: Tensor,
    buffers: Sequence[Tensor | None],
    starts: Starts,
    rng_state: Tensor | None,
    **options: Any,
) -> tuple[Tensor, ...]:
    """`(dq, dk, dv, softmax_d)`. Each gradient is written to its buffer, if it has one."""
    q, seed = inputs[0], None
    if options["dropout_p"]:
        if rng_state is None:
            raise ValueError("with dropout, the backward needs the rng_state that the forward gave")
        seed = rng_state[0].to(q.device)
    out_shape, lse_shape = (*q.shape[:-1], inputs[2].shape[-1]), (*q.shape[:-3], q.shape[-2], q.shape[-3])
    names = "dout", "out", "softmax_lse", "dq", "dk", "dv"
    shapes = out_shape, out_shape, lse_shape, *(x.shape for x in inputs)
    for name, tensor, shape in zip(names, (dout, out, lse, *buffers), shapes, strict=True):
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}")
    dout, out = (x.detach().flatten(0, -3).to(q.dtype) for x in (dout, out))
    lse = lse.detach().movedim(-2, 0).flatten(1)
    results = _backward_op(dout, out, lse, seed, *_inputs(*inputs, starts), align="bottom_right", **options)
    grads = (grad.reshape(x.shape) for grad, x in zip(results, inputs, strict=False))
    return *(x if to is None else to.copy_(x) for x, to in zip(grads, buffers, strict=True)), by_batch(results[3], q)


def _inputs(q: Tensor, k: Tensor, v: Tensor, starts: Starts) -> tuple[Tensor, ...]:
    (q, query_starts), (k, key_starts) = as_packed(q.detach(), starts[0]), as_packed(k.detach(), starts[1])
    return q, k, v.detach().flatten(0, -3), query_starts, key_starts


def _call(request: Request, seed: Tensor | None) -> Call[Tensor]:
    return call_for(request, eager.are_ordinary(tensors_in(request)))._replace(seed=seed)


def _forward(seed: Tensor | None, with_probabilities: bool, *args: Any, **options: Any) -> tuple[Tensor, ...]:
    call = _call(request := read_varlen(*args, **options), seed)
    out, row_max, log_sum = request.with_public_axes(core.attend(call))
    weights = signed_weights(problem_of(call), call).to(out.dtype) if with_probabilities else out.new_empty(0)
    return out, row_max + log_sum, weights


def _backward(dout: Tensor, out: Tensor, lse: Tensor, seed: Tensor | None, *args: Any, **options: Any) -> Any:
    call = core.with_tile_map(_call(read_varlen(*args, **options), seed))
    lse = lse[None].to(torch.promote_types(out.dtype, torch.float32)).contiguous()
    is_empty = lse.isinf()  # flash-attn 2 gives such a row +inf
    row_max, log_sum = lse.masked_fill(is_empty, 0), torch.zeros_like(lse).masked_fill(is_empty, -math.inf)
    dout, out = (x.contiguous().transpose(0, 1)[None] for x in (dout, out))
    *grads, delta = core.attention_backward(dout, None, out, row_max, log_sum, 0, *flatten(call))[:4]
    return *(grad[0].transpose(0, 1) for grad in grads), delta[0]


# As ops, since Dynamo cannot trace the checks.
_forward_op = CompositeOp(
    "_varlen_forward", f"(Tensor? seed, bool with_probabilities, {VARLEN}) -> (Tensor, Tensor, Tensor)", _forward
).op
_backward_op = CompositeOp(
    "_varlen_backward",
    f"(Tensor grad_out, Tensor out, Tensor lse, Tensor? seed, {VARLEN}) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
).op
