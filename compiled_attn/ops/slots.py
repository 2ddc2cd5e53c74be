"""The order of the core ops' arguments.

A variant's tensors travel in a fixed number of optional slots, so that each has a gradient output of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from compiled_attn.problem.calls import Inputs
from compiled_attn.variant.variant import TENSOR_SLOTS

FIRST_SLOT = Inputs._fields.index("tensors")
# A backward takes grad_out, grad_lse, the forward's three results and grad_slots, and then the forward's arguments.
SAVED = 6


def in_slots(tensors: Sequence[Any]) -> list[Any]:
    return [*tensors, *[None] * (TENSOR_SLOTS - len(tensors))]


def flatten(inputs: Inputs) -> tuple[Any, ...]:
    """The forward op's arguments."""
    return (*inputs[:FIRST_SLOT], *in_slots(inputs.tensors), *inputs[FIRST_SLOT + 1 :])


def unflatten(args: Sequence[Any]) -> Inputs:
    end = FIRST_SLOT + TENSOR_SLOTS
    return Inputs._make([*args[:FIRST_SLOT], args[FIRST_SLOT:end], *args[end:]])
