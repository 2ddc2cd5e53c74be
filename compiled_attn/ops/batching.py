"""Rules for `torch.vmap`. A rule gets the op, the number of samples, each argument's batched dim, and the arguments."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_attn.variant.expression import AXES, Expr, load, transform, with_args
from compiled_attn.variant.variant import Variant

# Gives the results, and the batched dim of each or of all.
Rule = Callable[[Any, int, Sequence[Any], Sequence[Any]], tuple[Any, Any]]


def one_by_one(op: Any, count: int, dims: Sequence[Any], args: Sequence[Any]) -> tuple[Any, Any]:
    def sample(index: int) -> list[Any]:
        return [x.select(dim, index) if isinstance(dim, int) else x for x, dim in zip(args, dims, strict=True)]

    if count == 0:
        raise ValueError(f"vmap of {op} needs at least one sample, got none")
    results = [op(*sample(index)) for index in range(count)]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return first_dims([None if each[0] is None else torch.stack(each) for each in zip(*results, strict=True)])


def first_dims(results: Sequence[Tensor | None]) -> tuple[Any, Any]:
    return tuple(results), tuple(None if x is None else 0 for x in results)


def samples_at(place: int, tensor: Tensor, dim: int | None, count: int) -> Tensor:
    """`tensor` with its samples along dimension `place`. One that has none is repeated, without a copy."""
    tensor = tensor.expand(count, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
    return tensor.movedim(0, place)


def free_axis(rank: int) -> int | None:
    """Which of the kernels' axes can number the samples, beside scores of this rank."""
    return len(AXES) - rank - 1 if rank < len(AXES) else None


def batch_operands(
    variant: str, tensors: Sequence[Any], dims: Sequence[Any], count: int, axis: int, repeated: Collection[int] = ()
) -> tuple[str, list[Any]]:
    """The variant and its tensors, of which the batched and the `repeated` ones now have samples along `axis`."""
    slots = {slot for slot, dim in enumerate(dims) if dim is not None or slot in repeated}

    def rule(node: Expr, args: list[Expr]) -> Expr:
        is_batched = node.op == "load" and node.value in slots
        return load(node.value, node.kind, [AXES[axis], *args]) if is_batched else with_args(node, args)

    batched = [samples_at(0, x, dims[slot], count) if slot in slots else x for slot, x in enumerate(tensors)]
    return Variant.of(transform(Variant.parse(variant).score, rule)).text, batched
