"""`flash_varlen` with its weights stored, for flash-attn's `return_attn_probs`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from compiled_attn.kernels.reference.ragged import signed_weights
from compiled_attn.ops import ragged, ragged_composite
from compiled_attn.ops.registration import define_composite
from compiled_attn.problem.calls import traced_problem
from compiled_attn.problem.records import output_dtype


def attend(*args: Any, **given: Any) -> tuple[Tensor, Tensor, Tensor]:
    """(out, lse, probabilities). The last are `(B, H, max_seqlen_q, max_seqlen_k)`, and negative where dropped."""
    arguments, is_direct = ragged_composite.varlen_arguments(*args, **given)
    out, row_max, log_sum = ragged_composite.attend(arguments, is_direct)
    tensors, options = ragged.separate(arguments)
    problem = traced_problem(tensors, options)
    weights = signed_weights(problem, {name: x.detach() for name, x in tensors.items()})
    return out, row_max + log_sum, weights.to(output_dtype(problem.dtype))


varlen_with_probabilities = define_composite(
    "_varlen_with_probabilities", f"({ragged_composite.VARLEN}) -> (Tensor, Tensor, Tensor)", attend
)
