"""One call, as the typed record that ops, checks, back ends and gradients all share.

A record holds tensors on its way down from an op, and their `Layout`s while it is checked and planned.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor
from typing_extensions import NamedTuple  # which can be generic in Python 3.10

from compiled_attn.problem.layout import Layout
from compiled_attn.variant.bounds import MAX_SIZE

T = TypeVar("T", bound=Tensor | Layout)


class Packed(NamedTuple, Generic[T]):
    """Sequences that lie one after another, in a tensor with a batch of 1."""

    starts: T  # cu_seqlens
    used: T | None = None  # seqused


class Cache(NamedTuple, Generic[T]):
    """Keys and values with a row for each sequence, or with `pages` a row for each page."""

    lengths: T | None = None  # cache_seqlens
    rows: T | None = None  # cache_batch_idx
    left_padding: T | None = None
    pages: T | None = None
    schedule: T | None = None  # scheduler_metadata

    def capacity(self, key: T) -> int:
        """How many keys a sequence has room for."""
        return key.shape[-2] * (1 if self.pages is None else self.pages.shape[-1])


class Descales(NamedTuple, Generic[T]):
    query: T | None = None
    key: T | None = None
    value: T | None = None


class Sequences(NamedTuple, Generic[T]):
    """The addressing of a call whose sequences have lengths of their own, with the options that only it has."""

    queries: Packed[T] | None  # None for a row of the batch each
    keys: Packed[T] | Cache[T]
    qv: T | None = None
    descales: Descales[T] = Descales()
    max_queries: int = MAX_SIZE  # hints: the result is right whatever they say
    max_keys: int = MAX_SIZE
    aligns_ends: bool = False  # each sequence adds its count of keys less that of queries to the variant's first int
    splits: int = 0  # of each sequence's keys; 0 leaves it to the plan
    spared_multiprocessors: int = 0
    deterministic: bool = False
    has_no_gradient: bool = False  # it was compiled with gradients on, and nothing that it was given needed one

    @property
    def packed_keys(self) -> Packed[T] | None:
        return self.keys if isinstance(self.keys, Packed) else None

    @property
    def cache(self) -> Cache[T]:
        """Beside packed keys, it has no table."""
        return self.keys if isinstance(self.keys, Cache) else Cache()

    def count(self, query: T) -> int:
        return query.shape[0] if self.queries is None else self.queries.starts.shape[0] - 1

    def capacity(self, key: T) -> int:
        return self.cache.capacity(key)


class Call(NamedTuple, Generic[T]):
    query: T
    key: T
    value: T
    sinks: T | None = None
    seed: T | None = None
    tile_map: T | None = None
    tensors: Sequence[T | None] = ()  # these three are what the variant reads, by slot
    ints: Sequence[int] = ()
    floats: Sequence[float] = ()
    scale: float = 1.0
    dropout_p: float = 0.0
    heads_inner: bool = False  # the layout of the output and the gradients
    variant: str = ""
    sequences: Sequences[T] | None = None  # None in a dense call

    @property
    def has_backward(self) -> bool:
        if (sequences := self.sequences) is None:
            return True
        is_packed = sequences.queries is not None and sequences.packed_keys is not None
        return is_packed and sequences.qv is None and self.key.dtype.itemsize > 1

    def after(self, append: Append[T], rotated: T, lengths: T) -> Call[T]:
        """The same call once `append` has given these results."""
        sequences = append.sequences._replace(keys=append.sequences.cache._replace(lengths=lengths))
        return self._replace(query=rotated if append.rotary else self.query, sequences=sequences)


class Saved(NamedTuple, Generic[T]):
    """What a backward takes beside its call."""

    grad_out: T
    grad_lse: T | None
    out: T
    row_max: T
    log_sum: T
    grad_slots: int  # has a bit for each of the variant's tensors that needs a gradient

    @property
    def slots(self) -> tuple[int, ...]:
        return slots_in(self.grad_slots)


class Masks(NamedTuple, Generic[T]):
    """What a tile map is made from. Only the slots that the variant's masks read need be filled."""

    tensors: Sequence[T | None]
    ints: Sequence[int]
    floats: Sequence[float]
    shape: Sequence[int]  # of the scores
    device: Any
    variant: str
    sequences: Sequences[T] | None = None


class Rotary(NamedTuple, Generic[T]):
    cos: T
    sin: T
    offsets: T | None  # rotary_seqlens
    interleaved: bool
    per_query: bool


class Append(NamedTuple, Generic[T]):
    """Writing new keys and values into a cache, after rotating those keys and the queries."""

    key_cache: T
    value_cache: T
    query: T
    key: T
    value: T
    sequences: Sequences[T]
    new_keys: Packed[T] | None  # None for a row of the batch each
    rotary: Rotary[T] | None

    @property
    def lengths(self) -> T:
        """Before the append."""
        lengths = self.sequences.cache.lengths
        assert lengths is not None
        return lengths

    @property
    def rotary_offsets(self) -> T:
        return self.lengths if self.rotary is None or self.rotary.offsets is None else self.rotary.offsets


def slots_in(grad_slots: int) -> tuple[int, ...]:
    return tuple(slot for slot in range(grad_slots.bit_length()) if grad_slots >> slot & 1)


def map_tensors(function: Callable[[Any], Any], record: Any) -> Any:
    if isinstance(record, Tensor | Layout):
        return function(record)
    if not isinstance(record, tuple | list):
        return record
    return getattr(record, "_make", tuple)([map_tensors(function, field) for field in record])


def tensors_in(record: Any) -> Iterator[Any]:
    if isinstance(record, Tensor | Layout):
        yield record
    elif isinstance(record, tuple | list):
        for field in record:
            yield from tensors_in(field)


def layouts_of(record: Any) -> Any:
    return map_tensors(Layout.of, record)
