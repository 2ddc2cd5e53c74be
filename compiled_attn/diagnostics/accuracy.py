"""Judges the kernel that runs a call, by the rule of the tests."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


class Errors(NamedTuple):
    """The worst elements of the output and the gradients, against float64."""

    ours: float
    eager: float
    rounding: float

    @property
    def are_allowed(self) -> bool:
        return self.ours <= 2 * self.eager + self.rounding

    def __str__(self) -> str:
        return f"the output and gradients are off by {self.ours:.1e}, and eager's by {self.eager:.1e}"


def errors_of(attend: Attention, visible: Tensor, dim: int, dtype: torch.dtype) -> Errors:
    """`visible` is the square mask that `attend` applies."""

    def results(function: Attention, tensors: Tensor) -> Tensor:
        inputs = tensors[:3].detach().requires_grad_()
        out = function(*inputs)
        return torch.cat([out[None], *torch.autograd.grad(out, inputs, tensors[3])])

    tensors = torch.randn(4, 2, 2, len(visible), dim, dtype=dtype, device=visible.device)
    written_out = functools.partial(_written_out, visible)
    exact = results(written_out, tensors.double())
    ours, eager = ((results(each, tensors) - exact).abs().max().item() for each in (attend, written_out))
    return Errors(ours, eager, torch.finfo(dtype).eps * exact.abs().max().item())


def _written_out(visible: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return (query @ key.mT * query.shape[-1] ** -0.5).masked_fill(~visible, -torch.inf).softmax(-1) @ value
