"""A copy that no compiler pass can see through. Inductor drops a `clone`, and the backward then reads new values."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compiled_attn.ops.registration import let_inductor_call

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


def _copy_share(kind: Any, op: Any, types: Any, args: tuple[Any, ...], kwargs: Any) -> Tensor:
    (tensor,) = args
    return DTensor(op(tensor._local_tensor), tensor._spec, requires_grad=False)


snapshot = torch.library.custom_op("compiled_attn::snapshot", copy, mutates_args=())
snapshot.register_fake(copy)
snapshot.register_autograd(lambda ctx, grad: grad)
let_inductor_call(torch.ops.compiled_attn.snapshot.default, copy)
if torch.distributed.is_available():
    snapshot.register_torch_dispatch(DTensor, _copy_share)
