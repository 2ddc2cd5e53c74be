"""`torch.vmap` of the core ops, whose samples become one more batch dimension of the same launch."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from compiled_attn.ops.batching import batch_operands, first_dims, free_axis, one_by_one, samples_at
from compiled_attn.ops.core.signature import SAVED, TANGENTS, flatten, unflatten, unflatten_masks, unflatten_tangents
from compiled_attn.problem.call import Call, slots_in
from compiled_attn.problem.tile_map import tile_map_shape
from compiled_attn.variant.variant import TENSOR_SLOTS, Variant


def tile_map(op: Any, count: int, dims: Sequence[Any], args: Sequence[Any]) -> tuple[Any, Any]:
    tensors, ints, floats, shape, device, variant, sequences = unflatten_masks(args)
    if (axis := free_axis(len(shape))) is None or sequences:
        return one_by_one(op, count, dims, args)
    variant, tensors = batch_operands(variant, tensors, dims[:TENSOR_SLOTS], count, axis)
    states = op(*tensors, ints, floats, [count, *shape], device, variant)
    return (states.unsqueeze(axis + 1), axis) if states.shape[axis] == count else (states, None)


def forward(op: Any, count: int, dims: Sequence[Any], args: Sequence[Any]) -> tuple[Any, Any]:
    call = _batched(unflatten(args), unflatten(dims), count)
    return one_by_one(op, count, dims, args) if call is None else first_dims(op(*flatten(call)))


def backward(op: Any, count: int, dims: Sequence[Any], args: Sequence[Any]) -> tuple[Any, Any]:
    *saved, grad_slots = args[:SAVED]
    call = _batched(unflatten(args[SAVED:]), unflatten(dims[SAVED:]), count, slots_in(grad_slots))
    if call is None:
        return one_by_one(op, count, dims, args)
    saved = [None if x is None else samples_at(0, x, dim, count) for x, dim in zip(saved, dims, strict=False)]
    return first_dims(op(*saved, grad_slots, *flatten(call)))


def tangent(op: Any, count: int, dims: Sequence[Any], args: Sequence[Any]) -> tuple[Any, Any]:
    given, call = unflatten_tangents(args)
    given_dims, call_dims = unflatten_tangents(dims)
    slots = [slot for slot, x in enumerate(given.tensors) if x is not None]
    batched = None if given_dims.sinks is not None else _batched(call, call_dims, count, slots)
    if batched is None:
        return one_by_one(op, count, dims, args)
    first = [None if x is None else samples_at(0, x, dim, count) for x, dim in zip(args[:TANGENTS], dims, strict=False)]
    first[given._fields.index("sinks")] = given.sinks
    return first_dims(op(*first, *flatten(batched)))


def _batched(call: Call[Any], dims: Any, count: int, differentiated: Collection[int] = ()) -> Call[Any] | None:
    """None if samples need calls of their own.

    Sinks have no batch dimension, sequences take the only one that their tables have, and dropout follows the position.
    """
    axis = free_axis(call.query.ndim - (dims.query is not None))
    if axis is None or dims.sinks is not None or call.sequences or call.dropout_p:
        return None
    query, key, value = (samples_at(0, x, dim, count) for x, dim in zip(call[:3], dims, strict=False))
    variant, tensors = batch_operands(call.variant, call.tensors, dims.tensors, count, axis, differentiated)
    if (states := call.tile_map) is not None:
        shape = tile_map_shape(Variant.parse(variant), (*query.shape[:-1], key.shape[-2]))
        states = samples_at(axis, states, dims.tile_map, 1).squeeze(axis + 1).expand(shape)
    return call._replace(query=query, key=key, value=value, tile_map=states, tensors=tensors, variant=variant)
