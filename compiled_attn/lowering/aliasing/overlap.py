"""Whether two views of one storage share an element. torch's own test says yes to most interleaved views."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from compiled_attn.lowering.graph.sizes import as_shape, estimate

# With more ways than this to take one stride, the views count as overlapping.
_MAX_CHOICES = 16


def may_overlap(first: Tensor, second: Tensor) -> bool:
    """Symbolic sizes count as they were traced."""
    if first.dtype.itemsize != second.dtype.itemsize:
        return True
    # They meet if some multiples of the strides, forward in one and backward in the other, add up to their distance.
    reach: dict[int, list[int]] = collections.defaultdict(lambda: [0, 0])
    for side, tensor in enumerate((first, second)):
        for size, stride in zip(_traced(tensor.shape, tensor), _traced(tensor.stride(), tensor), strict=True):
            reach[stride][side] += size - 1
    (start,), (other_start,) = (_traced([x.storage_offset()], x) for x in (first, second))
    steps = sorted(((stride, *counts) for stride, counts in reach.items() if stride), reverse=True)
    return _can_cover(other_start - start, steps)


def _traced(numbers: Sequence[Any], tensor: Tensor) -> list[int]:
    return [estimate(size, [*numbers, tensor]) for size in as_shape(numbers)]


def _can_cover(distance: int, steps: Sequence[tuple[int, ...]]) -> bool:
    """`steps` has each stride, the largest first, with how often it may be taken forward and backward."""
    if not steps:
        return distance == 0
    (stride, forward, backward), *rest = steps
    ahead, behind = (sum(step[0] * step[side] for step in rest) for side in (1, 2))
    counts = range(max(-backward, -((ahead - distance) // stride)), min(forward, (distance + behind) // stride) + 1)
    return len(counts) > _MAX_CHOICES or any(_can_cover(distance - count * stride, rest) for count in counts)
