"""Ring attention: keys and values go round the ranks, and each step is sent while the one before is computed."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from compiled_attn.distributed.blocks import Blocks
from compiled_attn.distributed.chunks import Chunk, joined, overlaps, rows_in
from compiled_attn.distributed.gradients import KeyGradients
from compiled_attn.distributed.place import Place
from compiled_attn.distributed.sums import QuerySums, Term, add_gradients, add_results, rows_of
from compiled_attn.ops import core
from compiled_attn.ops.core.gradients import as_bits, sink_gradient, sink_weights
from compiled_attn.ops.core.signature import FIRST_SLOT, flatten, unflatten
from compiled_attn.ops.public.arguments import draw_seed, read_options
from compiled_attn.ops.public.request import Request
from compiled_attn.problem.call import Call, slots_in
from compiled_attn.problem.layout import RANK
from compiled_attn.settings import is_batch_invariant
from compiled_attn.torch_internals import eager
from compiled_attn.variant.variant import TENSOR_SLOTS


def forward(place: Place, inputs: Call[Tensor], starts: Sequence[int] | None) -> Term:
    """(out, row_max, log_sum)."""
    blocks = Blocks(place, inputs, starts)
    results = QuerySums(blocks.query_pieces, lambda: core.empty_results(inputs), add_results)
    for step, key, value in _circulate(blocks):
        for block in blocks.at(step, key, value):
            partial = core.attend(block.inputs)
            may_be_kept = not eager.are_ordinary(partial)  # by a mode, such as selective checkpointing
            results.add(block._replace(is_home=False) if may_be_kept else block, partial)

    for piece in results.by_piece:
        if inputs.sinks is not None or not piece.count:  # a sink is a part that has no value
            out, row_max, log_sum = map(torch.zeros_like, piece.total)
            sinks = -math.inf if inputs.sinks is None else inputs.sinks[:, None].to(row_max.dtype)
            piece.add((out, row_max + sinks, log_sum))
    return results.finish()


def backward(
    place: Place,
    inputs: Call[Tensor],
    starts: Sequence[int] | None,
    results: Term,
    grad_out: Tensor,
    grad_slots: int,
) -> list[Any]:
    """For query, key, value, sinks and then each slot."""
    (out, row_max, log_sum), blocks = results, Blocks(place._replace(gradient=grad_out), inputs, starts)
    if out.dtype.itemsize == 2 and any(_is_summed(inputs.tensors[slot]) for slot in slots_in(grad_slots)):
        out = _with_exact_delta(blocks, results, grad_out)

    def zeros_like(tensor: Any) -> Tensor:
        return torch.zeros_like(tensor, dtype=log_sum.dtype)

    query_grad = QuerySums(blocks.query_pieces, lambda: [torch.empty_like(inputs.query)], add_gradients)
    key_grads, delta = KeyGradients(blocks), zeros_like(log_sum)
    operands = {slot: zeros_like(inputs.tensors[slot]) for slot in slots_in(grad_slots)}
    for step, key, value in _circulate(blocks):
        terms = []
        for block in blocks.at(step, key, value):
            grads = _block_backward(block.inputs, block.queries, (out, row_max, log_sum), grad_out, grad_slots)
            query_grad.add(block, grads[:1])
            if inputs.sinks is not None:
                block.queries.of(delta, -1).copy_(grads[3])
            for slot, total in operands.items():
                block.of(total).add_(grads[4 + slot])
            terms.append((block, grads[1:3]))
        key_grads.add(step, terms)

    grad_sinks = None if inputs.sinks is None else sink_gradient(inputs.sinks, row_max, log_sum, delta)
    grads = *query_grad.finish(), *key_grads.totals(), grad_sinks, *map(operands.get, range(len(inputs.tensors)))
    return [None if grad is None else grad.to(x) for grad, x in zip(grads, (*inputs[:4], *inputs.tensors), strict=True)]


def _block_backward(inputs: Call[Tensor], rows: Chunk, results: Term, grad_out: Tensor, grad_slots: int) -> Any:
    """`results` and `grad_out` are the rank's, over all keys. The block has these `rows` of them."""
    return core.attention_backward(rows.of(grad_out), None, *rows_of(results, rows), grad_slots, *flatten(inputs))


def _is_summed(operand: Any) -> bool:
    return operand.ndim < 2 or any(size == 1 for size in operand.shape[-2:])


def _with_exact_delta(blocks: Blocks, results: Term, grad_out: Tensor) -> Tensor:
    """The output in float32, moved along `grad_out` until each row's score gradients add up to zero.

    The kernels correct dO·O only in a call that has the whole row, so here the keys go round once more for it.
    """
    (out, row_max, log_sum), inputs = results, blocks.inputs
    excess, slot = torch.zeros_like(log_sum), TENSOR_SLOTS - 1
    for step, key, value in _circulate(blocks):
        for block in blocks.at(step, key, value):
            grads = _block_backward(block.with_row_bias(slot), block.queries, results, grad_out, 1 << slot)
            block.queries.of(excess, -1).add_(grads[4 + slot])
    out, grad_out = out.float(), grad_out.float()
    if inputs.sinks is not None:
        excess -= sink_weights(inputs.sinks, row_max, log_sum) * (out * grad_out).sum(-1)
    direction = grad_out.sign()
    return out + direction * (excess / (direction * grad_out).sum(-1).clamp(min=torch.finfo(out.dtype).tiny))[..., None]


def _circulate(blocks: Blocks) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each step, with the keys and values that this rank then holds. The next are on their way meanwhile."""
    place, route = blocks.place, blocks.route
    held: Sequence[Tensor] = blocks.inputs.key, blocks.inputs.value
    for step in range(route.last_step):
        here, onward = (route.held(place.rank - step, each) for each in (step, step + 1))
        kept = [chunk for chunk, _ in overlaps(here, onward)] or [Chunk(0, 0, 0)]
        sent = held if here == onward else [joined(kept, x) for x in held]
        arrival = place.pass_on(sent, rows_in(route.held(place.rank - step - 1, step + 1)))
        yield step, held[0], held[1]
        held = arrival()
    yield route.last_step, held[0], held[1]


class _Ring(torch.autograd.Function):
    """Takes the place, the documents' starts, and then the forward op's arguments."""

    @staticmethod
    def forward(ctx: Any, place: Place, starts: Sequence[int] | None, *args: Any) -> Tensor:
        inputs = unflatten(args)
        results, count = forward(place, inputs, starts), FIRST_SLOT + len(inputs.tensors)
        ctx.save_for_backward(*results, *args[:count])
        ctx.place, ctx.starts, ctx.options = place, starts, args[count:]
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        inputs, grad_slots = unflatten([*saved[3:], *ctx.options]), as_bits(ctx.needs_input_grad[2 + FIRST_SLOT :])
        compute = functools.partial(backward, ctx.place, inputs, ctx.starts, saved[:3], grad_out, grad_slots)
        grads = _Gradients.apply(compute, grad_out, *saved[3:]) if torch.is_grad_enabled() else compute()
        return None, None, *grads[:4], *[None] * (FIRST_SLOT - 4), *grads[4:], *[None] * len(ctx.options)


class _Gradients(torch.autograd.Function):
    """Ties them to all that they depend on. `once_differentiable` does not, so a double backward may pass it by."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Sequence[Any]], *sources: Tensor | None) -> tuple[Any, ...]:
        return tuple(compute())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise NotImplementedError("ring_attention has no double backward; use all_to_all_attention")


def inputs_for(ranks: int, request: Request) -> Call[Tensor]:
    """The request is checked against the whole sequence's shape."""
    query, key, value = request[:3]
    if query.ndim > RANK:
        raise ValueError(f"ring_attention takes at most {RANK} dims, got query of shape {tuple(query.shape)}")
    shape = *query.shape[:-2], query.shape[-2] * ranks, key.shape[-2] * ranks
    numbers = read_options(query, request.terms, request.options, shape)
    seed = draw_seed(query.device) if request.options.dropout_p else None
    return request.call(numbers)._replace(query=query, key=key, value=value, seed=seed)


def attend(place: Place, request: Request, starts: Sequence[int] | None) -> Tensor:
    if place.ranks > 1 and is_batch_invariant():
        raise ValueError("a ring splits each row's keys, which batch_invariant() forbids; use all_to_all_attention")
    return _Ring.apply(place, starts, *flatten(inputs_for(place.ranks, request)))
