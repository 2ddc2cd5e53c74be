"""A public op's arguments as one record, and the checked `Call` that they ask for."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiled_attn.ops.public import checks
from compiled_attn.ops.public.arguments import Numbers, Options, Terms, autocast, read_options
from compiled_attn.problem.call import Append, Call, Sequences
from compiled_attn.problem.ragged_validation import check_append, check_ragged
from compiled_attn.problem.validation import check_devices
from compiled_attn.runtime.launcher import Launchers
from compiled_attn.variant.expression import HIDDEN, Expr
from compiled_attn.variant.variant import Variant


class Condition(NamedTuple):
    """A further mask, as an expression. Its slots follow those of `flash`'s own variant."""

    visible: Expr
    tensors: Sequence[Any]
    ints: Sequence[int]
    tile_map: Any = None  # of the whole call, if an earlier one has made it


class Request(NamedTuple):
    """Of tensors or of their layouts. Packed ones already have the core ops' axes."""

    query: Any
    key: Any
    value: Any
    terms: Terms
    options: Options
    sequences: Sequences[Any] | None = None
    append: Append[Any] | None = None
    condition: Condition | None = None

    @property
    def is_packed(self) -> bool:
        return self.sequences is not None and self.sequences.queries is not None

    @property
    def follows_autocast(self) -> bool:
        """A cache is never cast."""
        return self.sequences is None or self.sequences.packed_keys is not None

    def call(self, numbers: Numbers) -> Call[Any]:
        """Without its seed."""
        tensors, tile_map = self.terms.in_slots(), None
        if condition := self.condition:
            tensors, variant = (*tensors, *condition.tensors), _masked(numbers.variant, condition.visible)
            numbers = numbers._replace(ints=(*numbers.ints, *condition.ints), variant=variant)
            tile_map = condition.tile_map
        return Call._make([*self[:3], self.terms.sinks, None, tile_map, tensors, *numbers, self.sequences])

    def with_public_axes(self, results: Sequence[Any]) -> Sequence[Any]:
        if not self.is_packed:
            return results
        out, row_max, log_sum = (result.squeeze(0) for result in results)  # the backward of an index would copy
        return out.transpose(0, 1), row_max, log_sum


@functools.lru_cache(maxsize=256)
def _masked(variant: str, visible: Expr) -> str:
    return Variant.of(visible.where(Variant.parse(variant).score, HIDDEN)).text


def call_for(request: Request, is_ordinary: bool) -> Call[Tensor]:
    """After autocast and broadcasting. The checks of ordinary tensors are remembered."""
    read = _remembered_numbers if is_ordinary else numbers_of
    if request.follows_autocast:
        request = Request._make([*autocast(*request[:3]), *request[3:]])
        if (sequences := request.sequences) is not None and sequences.qv is not None:
            request = request._replace(sequences=sequences._replace(qv=autocast(sequences.qv)[0]))
    if not (numbers := read(request)):
        request = Request._make([*broadcast(*request[:3]), *request[3:]])
        numbers = read(request)
    assert numbers
    return request.call(numbers)


def numbers_of(request: Request) -> Numbers | tuple[()]:
    """It makes all the checks that need no value. The result is empty if the inputs must be broadcast first."""
    query, key, value, terms, options, sequences, append, _ = request
    if sequences is not None:
        return _ragged_numbers(query, key, value, sequences, terms, options, append)
    if not _are_broadcast(query, key, value):
        return ()
    checks.check_inputs(query, key, value)
    checks.check_heads(query, key)
    return read_options(query, terms, options, (*query.shape[:-1], key.shape[-2]))


_remembered_numbers = Launchers(numbers_of)


def _are_broadcast(query: Any, key: Any, value: Any) -> bool:
    if not (key.ndim == value.ndim == query.ndim > 2 and key.shape[:-2] == value.shape[:-2]):
        return False
    return query.shape[:-3] == key.shape[:-3] and not query.shape[-3] == 1 != key.shape[-3]


def broadcast(*tensors: Tensor) -> Sequence[Tensor]:
    """Query, key and value with a head dimension and the same leading ones, checked."""
    for name, tensor in zip(("query", "key", "value"), tensors, strict=True):
        if tensor.ndim < 2:
            raise ValueError(f"{name} must have shape (..., length, head dim), got {tuple(tensor.shape)}")
    query, key, value = (x.unsqueeze(0) if x.ndim == 2 else x for x in tensors)
    checks.check_inputs(query, key, value)
    if not _are_broadcast(query, key, value):
        try:
            *leading, key_heads = torch.broadcast_shapes((*query.shape[:-3], 1), key.shape[:-2], value.shape[:-2])
        except RuntimeError:
            shapes = ", ".join(str(tuple(x.shape)) for x in tensors)
            raise ValueError(f"the leading dims of query, key and value must broadcast, got shapes {shapes}") from None
        query = query.expand(*leading, key_heads if query.shape[-3] == 1 else -1, -1, -1)
        key, value = (x.expand(*leading, key_heads, -1, -1) for x in (key, value))
    checks.check_heads(query, key)
    return query, key, value


def _ragged_numbers(
    query: Any,
    key: Any,
    value: Any,
    sequences: Sequences[Any],
    terms: Terms,
    options: Options,
    append: Append[Any] | None,
) -> Numbers:
    checks.check_counts(
        max_seqlen_q=sequences.max_queries,
        max_seqlen_k=sequences.max_keys,
        num_splits=sequences.splits,
        sm_margin=sequences.spared_multiprocessors,
    )
    if query.shape[-1] == 0:
        raise ValueError("query must have a head dim of at least 1, got 0")
    call = Call(query, key, value, dropout_p=options.dropout_p, sequences=sequences)
    check_devices(append or call, query.device)
    if append is None:
        check_ragged(call, "" if sequences.packed_keys else "_cache")
    else:
        check_append(append)
        if append.new_keys is None and (added := append.key.shape[2]) > (room := sequences.capacity(key)):
            raise ValueError(f"key must fit into a cache of {room}, got {added} rows")
    queries = _longest(terms, -2, query.shape[2]) if sequences.queries else query.shape[2]
    shape = sequences.count(query), query.shape[1], queries, _longest(terms, -1, sequences.capacity(key))
    numbers = read_options(query, terms, options, shape, is_ragged=True, is_packed=bool(sequences.queries))
    if sequences.qv is not None and options.scale is None:
        numbers = numbers._replace(scale=1 / math.sqrt(query.shape[-1] + sequences.qv.shape[-1]))
    return numbers


def _longest(terms: Terms, axis: int, rows: int) -> int:
    """A bound on the sequences' lengths. No sequence is longer than a mask or a bias."""
    for tensor in (terms.attn_mask, terms.bias):
        if tensor is not None and tensor.ndim >= -axis and tensor.shape[axis] != 1:
            return tensor.shape[axis]
    return rows
