"""Whether a backward's kernel does most of the pre-pass and the post-pass on its way; see overlap.cuh."""

from __future__ import annotations

import math

import torch

from compiled_attn.kernels.cuda.hopper.arguments import Overlap
from compiled_attn.kernels.steps.pre_pass import Backward
from compiled_attn.kernels.workload import mean_visible_keys
from compiled_attn.problem.layout import Layout, ceil_div
from compiled_attn.runtime.driver import Clear
from compiled_attn.runtime.launch import NULL, Pointer

# With fewer queries or visible keys, the two warps cannot keep up with the products.
_SHORTEST = 512
# In items for each block: those that are prepared beforehand, how far the warps work ahead, and the fewest that pay.
_FIRST_WAVES, _WAVES_AHEAD, _FEWEST_WAVES = 2, 3, 5


def no_overlap(shared: Backward) -> Overlap:
    """It has all heads prepared beforehand."""
    heads = math.prod(shared.rows.shape[:-2])
    return Overlap(NULL, heads, 0, *shared.forward_results, shared.inputs.grad_out)


def add_overlap(shared: Backward, stationary_rows: int, heads_per_block: int) -> Overlap:
    """For a kernel that has the warps for it."""
    problem, without = shared.problem, no_overlap(shared)
    blocks, heads = problem.scores.device.multiprocessors, without.first_head
    tiles = ceil_div(problem.key.shape[-2], stationary_rows)
    first_head, lookahead, fewest = (
        ceil_div(waves * blocks, tiles) * heads_per_block for waves in (_FIRST_WAVES, _WAVES_AHEAD, _FEWEST_WAVES)
    )
    shortest = torch.sym_min(mean_visible_keys(problem), problem.query.shape[-2])
    if heads < fewest or shortest < _SHORTEST or not shared.task.saved.out.suits_tma:
        return without
    counts = shared.program.allocate("counts", Layout.packed(torch.int32, (blocks + 1 + 2 * heads,)))
    shared.program.steps.append(Clear(counts))
    return without._replace(counts=Pointer(counts), first_head=first_head, lookahead=lookahead)
