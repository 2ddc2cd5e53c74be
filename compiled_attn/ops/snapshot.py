"""A copy that no compiler pass can see through. Inductor drops a `clone`, and the backward then reads new values."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compiled_attn.ops.registration import KernelOp
from compiled_attn.ops.transforms import Derivatives
from compiled_attn.torch_internals import eager

if torch.distributed.is_available():
    from torch.distributed.tensor import DTensor


def copy(tensor: Tensor) -> Tensor:
    """What was expanded is copied once, and expanded again."""
    stored = tensor
    for dim, stride in enumerate(tensor.stride()):
        if statically_known_true(stride == 0) and not statically_known_true(tensor.shape[dim] == 0):
            stored = stored.narrow(dim, 0, 1)
    copied = stored.clone(memory_format=torch.contiguous_format)
    return copied if stored is tensor else copied.expand(tensor.shape).detach()


def _plain(tensor: Tensor) -> list[Tensor]:
    return [tensor.clone()]


snapshot = KernelOp(
    "snapshot", "(Tensor tensor) -> Tensor", copy, copy, Derivatives(_plain, lambda *_: None, lambda ctx, grad: [grad])
)
if torch.distributed.is_available():
    snapshot.custom_op.register_torch_dispatch(DTensor, lambda kind, op, types, args, _: eager.map_local(op, *args))
