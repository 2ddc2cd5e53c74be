"""Launches a Triton kernel that computes scores."""

from __future__ import annotations

from typing import Any

import torch

from compiled_attn.kernels import arguments
from compiled_attn.kernels.triton_common.config import TritonTiles
from compiled_attn.kernels.triton_common.kernel import TritonKernel
from compiled_attn.kernels.triton_common.spec import Spec, jit_expression
from compiled_attn.problem.records import Problem
from compiled_attn.runtime.launch import Constant, Program
from compiled_attn.variant.derivative import gradient
from compiled_attn.variant.expression import GRAD, Expr


def launch_on_scores(
    program: Program,
    function: Any,
    problem: Problem,
    tiles: TritonTiles,
    blocks: int,
    args: tuple[Any, ...],
    differentiated: Expr | None = None,
    spare: int = 1,
    **switches: Any,
) -> None:
    """Appends the last two arguments of every attention kernel: its `Scoring` and its `Spec`.

    `differentiated` is the score, a load, or `GRAD` for the variant's result.
    """
    variant = problem.scores.variant
    is_nvidia = problem.scores.device.is_nvidia
    nvidia_precision = "tf32x3" if problem.dtype == torch.float32 and not problem.allow_tf32 else "tf32"
    roots = {"mixed_score": variant.mixed_score, "clear_score": variant.clear_score}
    if differentiated is not None:
        for name, root in (("mixed_gradient", variant.shown_score), ("clear_gradient", variant.clear_score)):
            roots[name] = GRAD if differentiated is GRAD else gradient(root, differentiated)
        switches["gradient_is_identity"] = roots["mixed_gradient"] is GRAD
    spec = Spec(
        queries=tiles.queries,
        keys=tiles.keys,
        head_dim=problem.head_dim,
        value_dim=problem.value_dim,
        precision=nvidia_precision if is_nvidia else "ieee",
        sums_differently=problem.sums_differently,
        aligns_ends=problem.sequences.aligns_ends,
        skips_first_keys=problem.skips_first_keys,
        has_band=bool(variant.limits),
        has_tile_map=variant.masking is not None,
        **switches,
        **{name: jit_expression(root, is_nvidia, problem.dtype.itemsize <= 2) for name, root in roots.items()},
    )
    kernel = TritonKernel(function, tiles.warps, tiles.stages, contracts=not problem.is_batch_invariant)
    program.launch(kernel, blocks, *args, arguments.scoring(problem, spare), Constant(spec))
