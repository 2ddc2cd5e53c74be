"""The backward's last steps, once a back end's kernels have given the gradients of queries, keys and values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch

from compiled_attn.kernels.steps.exact_delta import add_exact_delta
from compiled_attn.kernels.steps.finish import finish_gradients
from compiled_attn.kernels.steps.operand_gradient import add_operand_sums
from compiled_attn.kernels.steps.pre_pass import Backward
from compiled_attn.problem.layout import Layout
from compiled_attn.problem.records import BackwardProblem
from compiled_attn.runtime.launch import HostCall, Program
from compiled_attn.variant.derivative import gradient
from compiled_attn.variant.expression import AXES, KEY, QUERY, SCORE, ZERO, Expr, is_direct
from compiled_attn.variant.variant import TENSOR_SLOTS


def added_matrices(task: BackwardProblem) -> Iterator[Expr]:
    """The loads that need a gradient which is the products' own, so that a kernel can add it up on its way."""
    variant = task.forward.scores.variant
    for node in map(variant.differentiable_load, task.saved.slots):
        is_added = gradient(variant.shown_score, node) is gradient(variant.shown_score, SCORE)
        if is_added and is_direct(node) and QUERY in node.args and KEY in node.args:
            yield node


def add_post_pass(backward: Backward, known_sums: Mapping[int, Layout] | None = None) -> Program:
    """`known_sums` are those of `add_operand_sums` that the back end has made itself, by slot."""
    scores, gradients = backward.problem.scores, {}
    finish_gradients(backward)
    known_sums = {**add_exact_delta(backward), **(known_sums or {})}
    for slot in backward.task.saved.slots:
        sums = known_sums.get(slot) or add_operand_sums(backward, slot)
        args = sums, scores.variant.differentiable_load(slot), scores.tensors[slot]
        gradients[slot] = HostCall(_sum_to_operand, args)
    of_inputs = backward.grad_query, backward.grad_key, backward.grad_value
    backward.program.results = *of_inputs, backward.delta, *map(gradients.get, range(TENSOR_SLOTS))
    return backward.program


def _sum_to_operand(sums: torch.Tensor, node: Expr, tensor: torch.Tensor) -> torch.Tensor:
    """Turns those of `add_operand_sums` into the gradient of the tensor that `node` loads."""
    if not is_direct(node):
        return sums.sum(0).view(tensor.shape).to(tensor.dtype)
    sums = sums.sum_to_size([size if axis in node.args else 1 for axis, size in zip(AXES, sums.shape, strict=True)])
    order = [AXES.index(index) for index in node.args if index is not ZERO]
    return sums.movedim(order, list(range(len(order)))).reshape(tensor.shape).to(tensor.dtype).contiguous()
