"""`flash_varlen` with its weights stored, for flash-attn's `return_attn_probs`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from compiled_attn.kernels.reference.ragged import signed_weights
from compiled_attn.ops import core
from compiled_attn.ops.public import ragged_composite
from compiled_attn.ops.registration import CompositeOp
from compiled_attn.problem.call import map_tensors
from compiled_attn.problem.pose import problem_of
from compiled_attn.problem.records import output_dtype


def attend(*args: Any, **given: Any) -> tuple[Tensor, Tensor, Tensor]:
    """(out, lse, probabilities). The last are `(B, H, max_seqlen_q, max_seqlen_k)`, and negative where dropped."""
    request = ragged_composite.read_varlen(*args, **given)
    call = ragged_composite.varlen_call(request)
    out, row_max, log_sum = request.with_public_axes(core.attend(call))
    weights = signed_weights(problem_of(call), map_tensors(Tensor.detach, call))
    return out, row_max + log_sum, weights.to(output_dtype(call.query.dtype))


varlen_with_probabilities = CompositeOp(
    "_varlen_with_probabilities", f"({ragged_composite.VARLEN}) -> (Tensor, Tensor, Tensor)", attend
).op
