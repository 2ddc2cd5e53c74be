"""Attention, forward and backward, one block of whole rows at a time."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import torch

from compiled_attn.kernels.dropout import keep_scale
from compiled_attn.kernels.reference.blocks import Block, Evaluator, operand_view, padded, split_scores, trim_keys
from compiled_attn.kernels.reference.dropout import dropped
from compiled_attn.problem.layout import Layout, Tensors
from compiled_attn.problem.records import BackwardProblem, Problem, statistic_dtype
from compiled_attn.problem.tile_map import MIXED
from compiled_attn.variant.derivative import gradient
from compiled_attn.variant.expression import GRAD, SCORE, Expr

_NEG_INF = float("-inf")


class _Blocks:
    """What both directions do to a block. Arithmetic is in float32, or float64 for float64 inputs."""

    def __init__(self, problem: Problem, tensors: Tensors, device: torch.device) -> None:
        self.problem, self.tensors, self.device = problem, tensors, device
        self.variant, self.dtype = problem.scores.variant, statistic_dtype(problem.dtype)
        self.evaluate = Evaluator(problem.scores, tensors, self.dtype, device)
        self.query = padded(tensors["query"]).to(self.dtype) * problem.scale
        self.key, self.value = (padded(tensors[name]).to(self.dtype) for name in ("key", "value"))
        if (largest := problem.scores.largest_product) < math.inf and self.query.numel() and self.key.numel():
            is_safe = self.query.norm(dim=-1).amax() * self.key.norm(dim=-1).amax() < largest
            self.tensors = tensors | {"tile_map": tensors["tile_map"].where(is_safe, MIXED)}

    def __iter__(self) -> Iterator[tuple[Block, list[slice]]]:
        for whole_rows in split_scores(self.problem.scores.shape, self.problem.group_size, self.device):
            block, edges = trim_keys(whole_rows, self.problem.scores, self.tensors)
            if block.shape[-1]:
                yield block, edges

    def key_rows(self, block: Block) -> tuple[slice, ...]:
        group = self.problem.group_size
        return block.outer, block.batch, slice(block.heads.start // group, block.heads.stop // group), block.keys

    def by_key_head(self, rows: torch.Tensor) -> torch.Tensor:
        """Stacks the rows of the query heads that share a key head, so that keys need no copy per head."""
        return rows.unflatten(2, (-1, self.problem.group_size)).flatten(3, 4)

    def product(self, rows: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        return (self.by_key_head(rows) @ matrix).view(*rows.shape[:-1], matrix.shape[-1])

    def raw_scores(self, block: Block) -> torch.Tensor:
        return self.product(self.query[block.rows], self.key[self.key_rows(block)].mT)

    def apply(
        self,
        clear: Expr,
        mixed: Expr,
        outside: float,
        block: Block,
        edges: list[slice],
        inputs: dict[Expr, torch.Tensor],
    ) -> torch.Tensor:
        """`mixed` on the edges, `outside` beyond the band, and `clear` elsewhere. Overwrites the last input."""
        result = list(inputs.values())[-1]
        ends = sorted({block.keys.start, block.keys.stop, *(end for edge in edges for end in (edge.start, edge.stop))})
        for keys in map(slice, ends, ends[1:]):
            columns = slice(keys.start - block.keys.start, keys.stop - block.keys.start)
            part, root = block._replace(keys=keys), mixed if keys in edges else clear
            if inputs.get(root) is not result:
                known = {node: tensor[..., columns] for node, tensor in inputs.items()}
                result[..., columns] = self.evaluate(root, part, known)
            if keys in edges and self.evaluate.has_band:
                result[..., columns].masked_fill_(self.evaluate.outside_band(part), outside)
        return result

    def scores(self, block: Block, edges: list[slice], raw: torch.Tensor) -> torch.Tensor:
        return self.apply(self.variant.clear_score, self.variant.mixed_score, _NEG_INF, block, edges, {SCORE: raw})


def _exp_(scores: torch.Tensor) -> torch.Tensor:
    """On some CPUs, `exp` takes ten times as long as `exp2`, and longer still on a fill."""
    return scores.mul_(math.log2(math.e)).exp2_()


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else contextlib.nullcontext()


def forward(problem: Problem, tensors: Tensors, device: torch.device) -> Tensors:
    blocks = _Blocks(problem, tensors, device)
    results = {
        "out": problem.out.empty(device).zero_(),
        "row_max": problem.row_statistic.empty(device).fill_(_NEG_INF),
        "log_sum": problem.row_statistic.empty(device).zero_(),
    }
    out = padded(results["out"])
    row_max, row_sum = (padded(results[name][..., None]) for name in ("row_max", "log_sum"))
    if problem.has_sinks:
        row_max.copy_(tensors["sinks"][:, None, None])
        row_sum.copy_(row_max != _NEG_INF)
    with _without_autocast(device):
        for block, edges in blocks:
            scores = blocks.scores(block, edges, blocks.raw_scores(block))
            sink = row_max[block.rows]
            highest = torch.maximum(scores.amax(-1, keepdim=True), sink)
            highest.masked_fill_(highest == _NEG_INF, 0)
            weights = _exp_(scores.sub_(highest))
            total = weights.sum(-1, keepdim=True) + (sink - highest).exp()
            if problem.dropout_p:
                weights.masked_fill_(dropped(problem, tensors["seed"], block), 0)
            factor = (keep_scale(problem.dropout_p) / total).masked_fill_(total == 0, 0)
            out[block.rows] = blocks.product(weights, blocks.value[blocks.key_rows(block)]).mul_(factor)
            row_max[block.rows], row_sum[block.rows] = highest, total
    row_max.masked_fill_(row_max == _NEG_INF, 0)
    row_sum.log_()
    return results


def backward(task: BackwardProblem, tensors: Tensors, device: torch.device) -> Tensors:
    problem, variant = task.forward, task.forward.scores.variant
    blocks = _Blocks(problem, tensors, device)
    grad_out = padded(tensors["grad_out"]).to(blocks.dtype) * keep_scale(problem.dropout_p)
    row_max, log_sum = (padded(tensors[name][..., None]) for name in ("row_max", "log_sum"))
    log_sum = log_sum.masked_fill(log_sum == _NEG_INF, float("inf"))  # gives an empty row zero weights, not NaN
    row_delta = (tensors["grad_out"].to(blocks.dtype) * tensors["out"]).sum(-1).contiguous()
    delta = padded(row_delta[..., None])
    grad_lse = padded(tensors["grad_lse"][..., None]) if task.has_grad_lse else torch.zeros_like(delta)
    sink = (tensors["sinks"][:, None, None] - row_max - log_sum).exp() if problem.has_sinks else torch.zeros_like(delta)

    layouts = {"query": problem.query, "key": problem.key, "value": problem.value}
    sums = {
        name: Layout.packed(blocks.dtype, x.shape, problem.heads_inner).empty(device) for name, x in layouts.items()
    }
    grad_query, grad_key, grad_value = (padded(total.zero_()) for total in sums.values())
    loads = {f"tensor{slot}": variant.differentiable_load(slot) for slot in task.grad_slots}
    sums |= {name: torch.zeros(tensors[name].shape, dtype=blocks.dtype, device=device) for name in loads}
    clear_gradient, mixed_gradient = gradient(variant.clear_score, SCORE), gradient(variant.mixed_score, SCORE)

    with _without_autocast(device):
        for block, edges in blocks:
            rows, key_rows = block.rows, blocks.key_rows(block)
            raw = blocks.raw_scores(block)
            weights = _exp_(blocks.scores(block, edges, raw.clone()).sub_(row_max[rows]).sub_(log_sum[rows]))
            kept = weights.masked_fill(dropped(problem, tensors["seed"], block), 0) if problem.dropout_p else weights
            grad_value[key_rows] += blocks.by_key_head(kept).mT @ blocks.by_key_head(grad_out[rows])

            grad_scores = blocks.product(grad_out[rows], blocks.value[key_rows].mT).mul_(kept)
            # The weights give dO·O without the output's rounding, unless a ring passed only some of the row's keys.
            is_whole = weights.sum(-1, keepdim=True) + sink[rows] >= 1 - 16 * torch.finfo(blocks.dtype).eps
            delta[rows] = torch.where(is_whole, grad_scores.sum(-1, keepdim=True), delta[rows])
            grad_scores.addcmul_(weights, delta[rows] - grad_lse[rows], value=-1)
            for name, node in loads.items():
                root = gradient(variant.mixed_score, node)
                grad = blocks.apply(root, root, 0, block, edges, {SCORE: raw, GRAD: grad_scores.clone()})
                target = operand_view(sums[name], node, block)
                target += grad.sum_to_size(target.shape)

            grad_raw = blocks.apply(clear_gradient, mixed_gradient, 0, block, edges, {SCORE: raw, GRAD: grad_scores})
            grad_query[rows] = blocks.product(grad_raw, blocks.key[key_rows]).mul_(problem.scale)
            grad_key[key_rows] += blocks.by_key_head(grad_raw).mT @ blocks.by_key_head(blocks.query[rows])
    delta -= grad_lse
    return {f"grad_{name}": total.to(tensors[name].dtype) for name, total in sums.items()} | {"delta": row_delta}
