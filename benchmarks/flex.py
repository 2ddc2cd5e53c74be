"""FlexAttention programs, compiled with the pass and without it: forward plus backward, in milliseconds."""

from __future__ import annotations

import functools
import os
import sys
from pathlib import Path
from typing import Any

import contest
import report
import torch
from contest import OURS
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.lowering.flex_variants import VARIANTS, Sizes

SIZES, DIM = Sizes(batch=4, heads=16, length=4096, device="cuda"), 64


def measure(name: str) -> dict[str, Any]:
    torch.manual_seed(0)
    score_mod, mask_mod, learned = VARIANTS[name](SIZES)
    blocks = mask_mod and create_block_mask(mask_mod, SIZES.batch, None, SIZES.length, SIZES.length)
    attend = functools.partial(flex_attention, score_mod=score_mod, block_mask=blocks)
    inputs = contest.random_inputs(SIZES.batch, SIZES.length, *[(SIZES.heads, DIM)] * 3, dtype=torch.bfloat16)
    contenders = {OURS: contest.compiled(attend, is_fused=True), "Flex": contest.compiled(attend, is_fused=False)}
    forward, backward = contest.run(contenders, inputs, learned[-1:])  # a gate for each query has only noise
    totals = {contender: forward[contender] + backward[contender] for contender in forward}
    if "Flex" not in totals:  # its kernel does not fit for every table
        return {"variant": name} | totals
    ratios = {"forward": forward["Flex"] / forward[OURS], "both": totals["Flex"] / totals[OURS]}
    return {"variant": name} | totals | {f"over Flex, {part}": ratio for part, ratio in ratios.items()}


if __name__ == "__main__":
    parser = report.parser_for("flex", __doc__)
    parser.add_argument("variants", nargs="*", default=list(VARIANTS))
    options = parser.parse_args()
    os.environ["COMPILED_ATTN_FUSE"] = "always"  # CUDA graphs leave out the host time for which a call may be left
    torch._functorch.config.donated_buffer = False  # each backward runs many times
    report.write(list(map(measure, options.variants)), options.out)
