"""Judges the kernel that runs a call, against attention that is written out in float64."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
_RESULTS = "the output", "the query's gradient", "the key's gradient", "the value's gradient"


def check_accuracy(attend: Attention, inputs: Sequence[Tensor], visible: Tensor, heads: tuple[int, ...] = ()) -> str:
    """Raises unless the output and each gradient are about as near to float64 as eager's.

    `visible` is the mask that `attend` applies. `heads` indexes those to check, where float64 has no room for all.
    """
    grad_out, written_out = torch.randn_like(inputs[0]), functools.partial(_written_out, visible)
    checked = [x[heads] for x in (*inputs, grad_out)]
    got = [x[heads] for x in _results(attend, *inputs, grad_out)]
    eager, exact = _results(written_out, *checked), _results(written_out, *(x.double() for x in checked))
    errors = []
    for name, ours, theirs, truth in zip(_RESULTS, got, eager, exact, strict=True):
        error, eagers = ((x - truth).abs().max().item() for x in (ours, theirs))
        if not error <= 2 * eagers + torch.finfo(ours.dtype).eps * truth.abs().max().item():
            raise AssertionError(f"{name} is off by {error:.1e}, and eager's by {eagers:.1e}")
        errors.append((error, eagers))
    return "the output and gradients are off by {:.1e}, and eager's by {:.1e}".format(*map(max, *errors))


def _results(attend: Attention, *tensors: Tensor) -> tuple[Tensor, ...]:
    *inputs, grad_out = tensors
    out = attend(*(leaves := [x.detach().requires_grad_() for x in inputs]))
    return out.detach(), *torch.autograd.grad(out, leaves, grad_out)


def _written_out(visible: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return (query @ key.mT * query.shape[-1] ** -0.5).masked_fill(~visible, -torch.inf).softmax(-1) @ value
