"""torch's own attention ops."""

from __future__ import annotations

import torch
import torch.nn.attention.varlen  # which defines its op
from torch._higher_order_ops.flex_attention import flex_attention as flex_attention

ANY_DISPATCH_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
varlen_op = torch.ops.torch_attn._varlen_attn.default
# The number of the `SDPBackend` that SDPA would choose for these arguments.
sdpa_backend = torch._fused_sdp_choice
