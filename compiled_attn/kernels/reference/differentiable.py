"""The forward in blocks that autograd can see into. The derivatives that no kernel has are taken of this."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compiled_attn.kernels.reference import whole
from compiled_attn.kernels.reference.blocks import Block, scores_per_block
from compiled_attn.kernels.reference.dropout import dropped
from compiled_attn.kernels.reference.summed import summed
from compiled_attn.problem.call import (
    Call,
    layouts_of,
    map_tensors,
    tensors_in,
)
from compiled_attn.problem.layout import padded_shape
from compiled_attn.problem.records import Problem, statistic_dtype

# Each block also pays for whole tensors of gradients, which lower ones would not be worth.
_FEWEST_QUERIES = 32


def forward(problem: Problem, call: Call[Tensor]) -> tuple[Tensor, Tensor]:
    """(out, log_sum). The second is off by a constant in each row, and so good only for its derivatives."""
    dtype, rows = statistic_dtype(problem.dtype), problem.query.shape[:-1]
    call = call._replace(tile_map=None)
    terms = [
        functools.partial(_attend, problem, block, layouts_of(call)) for block in _blocks(problem, call.query.device)
    ]
    out, log_sum = summed(terms, *(x.to(dtype) if x.is_floating_point() else x for x in tensors_in(call)))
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


def _attend(problem: Problem, block: Block, form: Call[Any], *given: Tensor) -> tuple[Tensor, Tensor]:
    """The block's rows of the results, among zeros. `given` are the tensors of a call of this `form`."""
    tensors = iter(given)
    call = map_tensors(lambda _: next(tensors), form)
    is_dropped = dropped(problem, call.seed, block) if problem.call.dropout_p else None
    out, _, total = whole.attend(problem, call, block, is_dropped)
    around = 0, 0, block.queries.start, problem.scores.shape[-2] - block.queries.stop
    return F.pad(out, around), F.pad(total.masked_fill(total == 0, 1).log(), around)
