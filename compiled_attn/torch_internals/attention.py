"""torch's own attention ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.attention.varlen  # which defines its op
from torch import Tensor
from torch._higher_order_ops.flex_attention import flex_attention as flex_attention

ANY_DISPATCH_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
varlen_op = torch.ops.torch_attn._varlen_attn.default
# The number of the `SDPBackend` that SDPA would choose for these arguments.
sdpa_backend = torch._fused_sdp_choice


class FusedKernel(NamedTuple):
    """One of SDPA's, without mask or dropout. The last two arguments of each function are `is_causal` and `scale`."""

    # From query, key and value to the output and the log-sum-exp.
    forward: Callable[[Sequence[Tensor], bool, float], Sequence[Tensor]]
    # From the output's gradient, those three and the output, and then the log-sum-exp, to the three gradients.
    backward: Callable[[Sequence[Tensor], Tensor, bool, float], Sequence[Tensor]]


def _unpacked(given: Sequence[Tensor]) -> tuple[None, None, int, int]:
    """The tables and the longest lengths of sequences that are not packed."""
    return None, None, given[1].shape[-2], given[2].shape[-2]


def _no_seed(given: Sequence[Tensor]) -> list[Tensor]:
    return [given[0].new_empty((), dtype=torch.int64)] * 2


_aten = torch.ops.aten
CPU_FLASH = FusedKernel(
    lambda x, causal, scale: _aten._scaled_dot_product_flash_attention_for_cpu(*x, 0.0, causal, scale=scale),
    lambda x, lse, causal, scale: _aten._scaled_dot_product_flash_attention_for_cpu_backward(
        *x, lse, 0.0, causal, scale=scale
    ),
)
FLASH = FusedKernel(
    lambda x, causal, scale: _aten._scaled_dot_product_flash_attention(*x, 0.0, causal, scale=scale)[:2],
    lambda x, lse, causal, scale: _aten._scaled_dot_product_flash_attention_backward(
        *x, lse, *_unpacked(x), 0.0, causal, *_no_seed(x), scale=scale
    ),
)
CUDNN = FusedKernel(
    lambda x, causal, scale: _aten._scaled_dot_product_cudnn_attention(*x, None, True, 0.0, causal, scale=scale)[:2],
    lambda x, lse, causal, scale: _aten._scaled_dot_product_cudnn_attention_backward(
        *x, lse[..., None], *_no_seed(x), None, *_unpacked(x), 0.0, causal, scale=scale
    ),
)
