"""Looks at each computed index in plain PyTorch; see problem/indices.py."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from compiled_attn.kernels import table_values
from compiled_attn.kernels.reference.blocks import Evaluator, padded, split_scores
from compiled_attn.problem.indices import IndexCheck
from compiled_attn.problem.layout import Tensors
from compiled_attn.runtime import faults
from compiled_attn.runtime.launch import Runner


def with_index_check(check: IndexCheck, run: Runner, is_checked_by_run: bool) -> Runner:
    """A forward that raises at once where calls do, and otherwise as `faults.py` says."""

    def checked(tensors: Tensors, device: torch.device) -> Tensors:
        if table_values.are_checked(device):
            if _faulty_rows(check, tensors, device).any():
                raise IndexError(faults.RULES[faults.Fault.INDEX])
            return run(tensors, device)
        results = run(tensors, device)
        if not is_checked_by_run:
            is_faulty = _faulty_rows(check, tensors, device)
            faults.report(is_faulty.any((0, 2, 3, 4)) * faults.Fault.INDEX.value)
            for rows in (results["out"], results["row_max"][..., None], results["log_sum"][..., None]):
                padded(rows).masked_fill_(is_faulty, math.nan)
        return results

    return checked


def _faulty_rows(check: IndexCheck, tensors: Tensors, device: torch.device) -> Tensor:
    is_faulty = torch.zeros((*check.scores.shape[:-1], 1), dtype=torch.bool, device=device)
    evaluate = Evaluator(check.scores, tensors, torch.float32, device)
    for block in split_scores(check.scores.shape, 1, device):
        is_faulty[block.rows] = padded(evaluate(check.is_outside, block, {})).any(-1, keepdim=True)
    return is_faulty
