"""Which keys go how far round the ring. Every rank works out the same, from the band and the documents."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence

from torch import SymInt, Tensor

from compiled_attn.distributed.chunks import Chunk, chunks_of, rows_in
from compiled_attn.distributed.place import Place
from compiled_attn.problem.call import Call
from compiled_attn.variant.band import Band, evaluate_band
from compiled_attn.variant.variant import Variant


class Route:
    """At step `t`, a rank holds those keys of the rank `t` before it that it or a rank after it will see."""

    def __init__(
        self, ranks: int, balanced: bool, rows: tuple[int, int], band: Band, starts: Sequence[int] | None
    ) -> None:
        """`rows` are each rank's queries and keys."""
        self._ranks, self._band, self._starts, self._length = ranks, band, starts, ranks * rows[1]
        self._queries, self._keys = ([chunks_of(rank, ranks, x, balanced) for rank in range(ranks)] for x in rows)
        self._held = [self._travels_of(source) for source in range(ranks)]
        self.last_step = max(step for steps in self._held for step, chunks in enumerate(steps) if chunks)

    def held(self, source: int, step: int) -> list[Chunk]:
        return self._held[source % self._ranks][step]

    def in_same_documents(self, chunk: Chunk, other: Chunk) -> Chunk | None:
        """The rows of `chunk` that may share a document with those of `other`."""
        if self._starts is None:
            return chunk
        first, last = self._document_at(other.position), self._document_at(other.end - 1)
        return chunk.between(first[0], min(last[1], self._starts[-1]))

    def are_one_document(self, chunk: Chunk, other: Chunk) -> bool:
        """Whether all their rows are known to be."""
        first, end = min(chunk.position, other.position), max(chunk.end, other.end)
        starts = self._starts
        return starts is not None and starts[0] <= first < starts[-1] and end <= self._document_at(first)[1]

    def count_documents(self, chunks: Sequence[Chunk]) -> int | None:
        """Those that have a row in any of them, if that is known."""
        if (starts := self._starts) is None:
            return None
        spans = ((max(bisect.bisect(starts, x.position) - 1, 0), bisect.bisect_left(starts, x.end)) for x in chunks)
        return len({start for first, end in spans for start in starts[first:end]} - {starts[-1]})

    def pieces(self, chunk: Chunk) -> list[Chunk]:
        """It is cut where its first document ends and its last starts, since only those reach other chunks."""
        if self._starts is None or not chunk.length:
            return [chunk]
        cuts = sorted([self._document_at(chunk.position)[1], self._document_at(chunk.end - 1)[0]])
        return list(filter(None, itertools.starmap(chunk.between, itertools.pairwise([0, *cuts, self._length]))))

    def _document_at(self, position: int) -> tuple[int, int]:
        """Its start and its end. The padding at either end counts as one."""
        assert self._starts is not None
        following = bisect.bisect(self._starts, position)
        start = self._starts[following - 1] if following else 0
        return start, self._starts[following] if following < len(self._starts) else self._length

    def _travels_of(self, source: int) -> list[list[Chunk]]:
        """What is left of its keys at each step."""
        own = self._keys[source]
        wanted: list[list[Chunk]] = [[] for _ in own]  # of each chunk
        steps = []
        for step in range(self._ranks - 1, 0, -1):
            rank = (source + step) % self._ranks
            wanted = [_hull([*later, *self._seen(keys, rank)]) for later, keys in zip(wanted, own, strict=True)]
            steps.append(_side_by_side(list(itertools.chain(*wanted))))
        return [own, *reversed(steps)]

    def _seen(self, keys: Chunk, rank: int) -> Iterator[Chunk]:
        for queries in self._queries[rank]:
            in_band = keys.between(queries.position + self._band.low, queries.end + self._band.high)
            if in_band and (seen := self.in_same_documents(in_band, queries)):
                yield seen


# A route takes time that grows with the square of the ranks, and a model's layers and their backwards have the same.
_recent_route = functools.lru_cache(maxsize=32)(Route)


def route_of(place: Place, inputs: Call[Tensor], starts: Sequence[int] | None) -> Route:
    ranks, rows = place.ranks, (inputs.query.shape[-2], inputs.key.shape[-2])
    band = evaluate_band(Variant.parse(inputs.variant).limits, inputs.ints, *(ranks * x for x in rows))
    is_symbolic = any(isinstance(number, SymInt) for number in (*rows, *band))
    return (Route if is_symbolic else _recent_route)(ranks, place.balanced, rows, band, starts and tuple(starts))


def _hull(chunks: Sequence[Chunk]) -> list[Chunk]:
    if not chunks:
        return []
    position = min(chunk.position for chunk in chunks)
    return [Chunk(0, max(chunk.end for chunk in chunks) - position, position)]


def _side_by_side(chunks: Sequence[Chunk]) -> list[Chunk]:
    return [chunk._replace(start=rows_in(chunks[:place])) for place, chunk in enumerate(chunks)]
