"""The backward op under the older vmap, on which `is_grads_batched` and a vectorised `jacobian` run.

That vmap takes no rules. It loops over the samples of any op, but only if none of the op's results is optional.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from compiled_attn.ops.core import signature
from compiled_attn.ops.registration import CompositeOp, library
from compiled_attn.problem.call import Saved
from compiled_attn.torch_internals import eager
from compiled_attn.variant.variant import TENSOR_SLOTS


def register(backward_op: Any) -> None:
    def for_one_sample(*args: Any) -> tuple[Tensor, ...]:
        return tuple(args[0].new_empty(0) if grad is None else grad for grad in backward_op(*args))

    arguments, results = signature.backward_schema(signature.CALL, TENSOR_SLOTS).split(" -> ")
    looped = CompositeOp("_backward_of_a_sample", f"{arguments} -> {results.replace('?', '')}", for_one_sample).op

    def for_all_samples(*args: Any) -> tuple[Tensor | None, ...]:
        grads, slots = looped(*args), Saved._make(args[: signature.SAVED]).slots
        return *grads[:-TENSOR_SLOTS], *(x if slot in slots else None for slot, x in enumerate(grads[-TENSOR_SLOTS:]))

    library.impl(backward_op, for_all_samples, "Batched")


def may_be_batched(grad: Tensor) -> bool:
    """In a thread that is not ordinary. An `autograd.Function` would record its graph on the batch, which drops it."""
    return type(grad) is Tensor and not (eager.are_transforms_active() or eager.is_in_dual_level())
