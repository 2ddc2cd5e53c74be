"""The forward in blocks that autograd can see into. The derivatives that no kernel has are taken of this."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from compiled_attn.kernels.reference import whole
from compiled_attn.kernels.reference.blocks import Block, scores_per_block
from compiled_attn.kernels.reference.dropout import dropped
from compiled_attn.kernels.reference.summed import summed
from compiled_attn.problem.layout import Tensors, padded_shape
from compiled_attn.problem.records import Problem, statistic_dtype

# Each block also pays for whole tensors of gradients, which lower ones would not be worth.
_FEWEST_QUERIES = 32


def forward(problem: Problem, tensors: Tensors) -> tuple[Tensor, Tensor]:
    """(out, log_sum). The second is off by a constant in each row, and so good only for its derivatives."""
    dtype, rows = statistic_dtype(problem.dtype), problem.query.shape[:-1]
    read = {"query", "key", "value", "sinks", "seed", *(f"tensor{node.value}" for node in problem.scores.variant.loads)}
    wide = {name: x.to(dtype) if x.is_floating_point() else x for name, x in tensors.items() if name in read}
    terms = [functools.partial(_attend, problem, block, list(wide)) for block in _blocks(problem, wide["query"].device)]
    out, log_sum = summed(terms, *wide.values())
    return out.reshape(problem.out.shape).to(problem.dtype), log_sum.reshape(rows)


def _blocks(problem: Problem, device: torch.device) -> list[Block]:
    """At least one, each of all heads. Keys outside the band are left out."""
    *leading, queries, keys = map(int, padded_shape(problem.scores.shape))
    step = max(scores_per_block(device) // max(math.prod(leading) * keys, 1), _FEWEST_QUERIES)
    (low, high), blocks = map(int, problem.scores.band), []
    for first in range(0, max(queries, 1), step):
        end = min(first + step, queries)
        first_key = min(max(first + low, 0), keys)
        visible = slice(first_key, min(max(end + high, first_key), keys))
        blocks.append(Block._make([*(slice(0, size) for size in leading), slice(first, end), visible]))
    return blocks


def _attend(problem: Problem, block: Block, names: Sequence[str], *given: Tensor) -> tuple[Tensor, Tensor]:
    """The block's rows of the results, among zeros."""
    tensors = dict(zip(names, given, strict=True))
    is_dropped = dropped(problem, tensors["seed"], block) if problem.dropout_p else None
    out, _, total = whole.attend(problem, tensors, block, is_dropped)
    around = 0, 0, block.queries.start, problem.scores.shape[-2] - block.queries.stop
    return F.pad(out, around), F.pad(total.masked_fill(total == 0, 1).log(), around)
