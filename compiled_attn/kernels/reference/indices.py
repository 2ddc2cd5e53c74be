"""Looks at each computed index in plain PyTorch; see problem/indices.py."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from compiled_attn.kernels import table_values
from compiled_attn.kernels.reference.blocks import Evaluator, padded, split_scores
from compiled_attn.problem.call import Call
from compiled_attn.problem.indices import IndexCheck, index_check
from compiled_attn.problem.pose import problem_of
from compiled_attn.problem.records import Problem
from compiled_attn.runtime import faults


def check_indices_at_once(call: Call[Tensor]) -> None:
    """Raises, where calls do so at once."""
    if not table_values.are_checked(call.query.device):
        return
    if (check := index_check(problem_of(call).scores)) and _faulty_rows(check, call).any():
        raise IndexError(faults.RULES[faults.Fault.INDEX])


def report_indices(problem: Problem, call: Call[Tensor], results: tuple[Tensor, ...]) -> None:
    """Elsewhere, does as `faults.py` says."""
    if table_values.are_checked(call.query.device) or not (check := index_check(problem.scores)):
        return
    is_faulty, (out, row_max, log_sum) = _faulty_rows(check, call), results
    faults.report(is_faulty.any((0, 2, 3, 4)) * faults.Fault.INDEX.value)
    for rows in (out, row_max[..., None], log_sum[..., None]):
        padded(rows).masked_fill_(is_faulty, math.nan)


def _faulty_rows(check: IndexCheck, call: Call[Tensor]) -> Tensor:
    device = call.query.device
    is_faulty = torch.zeros((*check.scores.shape[:-1], 1), dtype=torch.bool, device=device)
    evaluate = Evaluator(check.scores, call.tensors, torch.float32, device)
    for block in split_scores(check.scores.shape, 1, device):
        is_faulty[block.rows] = padded(evaluate(check.is_outside, block, {})).any(-1, keepdim=True)
    return is_faulty
