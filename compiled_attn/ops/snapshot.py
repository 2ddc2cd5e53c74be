"""A copy that no compiler pass can see through."""

from __future__ import annotations

import torch
from torch import Tensor


@torch.library.custom_op("compiled_attn::snapshot", mutates_args=())
def snapshot(tensor: Tensor) -> Tensor:
    """Keeps an operand that the graph overwrites later. Inductor drops a `clone`, and the backward reads new values."""
    return tensor.clone(memory_format=torch.contiguous_format)


snapshot.register_fake(lambda tensor: tensor.new_empty(tensor.shape))
snapshot.register_autograd(lambda ctx, grad: grad)
