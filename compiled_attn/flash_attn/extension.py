"""The entry points of flash-attn 2's compiled extension, `flash_attn_2_cuda`, which xFormers calls itself."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compiled_attn.flash_attn import flash_attn_varlen_func, passes
from compiled_attn.flash_attn.conventions import length_hint, scoring_options

__all__ = ["bwd", "fwd", "varlen_bwd", "varlen_fwd"]

Results = tuple[Tensor, ...]


# fmt: off
def fwd(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, alibi_slopes: Tensor | None, dropout_p: float,
    scale: float | None, causal: bool, left: int, right: int, softcap: float, return_softmax: bool,
    generator: torch.Generator | None,
) -> Results:
    """`(out, lse, probabilities, rng_state)`."""
    return varlen_fwd(
        q, k, v, out, None, None, None, None, None, alibi_slopes, q.shape[1], k.shape[1], dropout_p, scale, False,
        causal, left, right, softcap, return_softmax, generator,
    )


def varlen_fwd(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, cu_seqlens_q: Any, cu_seqlens_k: Any,
    seqused_k: Tensor | None, leftpad_k: Tensor | None, block_table: Tensor | None, alibi_slopes: Tensor | None,
    max_seqlen_q: int, max_seqlen_k: int, dropout_p: float, scale: float | None, zero_tensors: bool, causal: bool,
    left: int, right: int, softcap: float, return_softmax: bool, generator: torch.Generator | None,
) -> Results:
    """Rows outside every sequence are zeros, whatever `zero_tensors` says."""
    if generator is not None:
        raise NotImplementedError("dropout draws from torch's default generator, and takes no other")
    if leftpad_k is not None:
        if block_table is not None:
            raise ValueError("leftpad_k does not go with block_table")
        seqused_k = (cu_seqlens_k.diff() if seqused_k is None else seqused_k) - leftpad_k
        cu_seqlens_k = cu_seqlens_k + F.pad(leftpad_k, (0, 1))
    if block_table is None:
        result, *others = passes.forward(
            q, k, v, (cu_seqlens_q, cu_seqlens_k), bool(return_softmax and dropout_p), seqused_k=seqused_k,
            max_seqlen_q=length_hint(max_seqlen_q), max_seqlen_k=length_hint(max_seqlen_k), dropout_p=dropout_p,
            **scoring_options(scale, causal, (left, right), softcap, alibi_slopes),
        )
    else:
        result, *others = flash_attn_varlen_func(
            q.detach(), k.detach(), v.detach(), cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p,
            scale, causal, (left, right), softcap, alibi_slopes, False, True, block_table, seqused_k=seqused_k,
        )
        others.append(q.new_zeros(2, dtype=torch.int64))
    return result if out is None else out.copy_(result), *others


def bwd(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dq: Tensor | None, dk: Tensor | None,
    dv: Tensor | None, alibi_slopes: Tensor | None, dropout_p: float, scale: float | None, causal: bool, left: int,
    right: int, softcap: float, deterministic: bool, generator: torch.Generator | None, rng_state: Tensor | None,
) -> Results:
    """`(dq, dk, dv, softmax_d)`."""
    return varlen_bwd(
        dout, q, k, v, out, lse, dq, dk, dv, None, None, alibi_slopes, q.shape[1], k.shape[1], dropout_p, scale, False,
        causal, left, right, softcap, deterministic, generator, rng_state,
    )


def varlen_bwd(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dq: Tensor | None, dk: Tensor | None,
    dv: Tensor | None, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None, alibi_slopes: Tensor | None,
    max_seqlen_q: int, max_seqlen_k: int, dropout_p: float, scale: float | None, zero_tensors: bool, causal: bool,
    left: int, right: int, softcap: float, deterministic: bool, generator: torch.Generator | None,
    rng_state: Tensor | None,
) -> Results:
    return passes.backward(
        dout, (q, k, v), out, lse, (dq, dk, dv), (cu_seqlens_q, cu_seqlens_k), rng_state,
        max_seqlen_q=length_hint(max_seqlen_q), max_seqlen_k=length_hint(max_seqlen_k), dropout_p=dropout_p,
        deterministic=deterministic, **scoring_options(scale, causal, (left, right), softcap, alibi_slopes),
    )
# fmt: on
