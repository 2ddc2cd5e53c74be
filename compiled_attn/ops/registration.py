"""Registers an op with torch.library, as `custom_op` does, in half the host time per call.

`custom_op` crosses the dispatcher twice, converting every argument each time. Here a call on ordinary tensors goes
from autograd's turn straight to the kernel.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet

library = torch.library.Library("compiled_attn", "FRAGMENT")

_is_ordinary: dict[int, bool] = {}  # by a key set's bits


def define(name: str, schema: str) -> Any:
    library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    return getattr(torch.ops.compiled_attn, name).default


def implement(
    op: Any,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., tuple[Any, ...]] | None = None,
    save: Callable[[Any, tuple[Any, ...], Any], None] | None = None,
) -> None:
    """`backward` and `save` are as for `torch.library.register_autograd`; an op without gradients has neither.

    `ctx.needs_input_grad` has one more entry, at the end, than the op has arguments.
    """
    # Dynamo would trace what is registered here, when a frame that it skips calls the op.
    library.impl(op, torch.compiler.disable(kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=library)
    if backward is None:
        library.impl(op, torch.library.fallthrough_kernel, "Autograd")
        return

    def below_autograd(keys: DispatchKeySet, args: tuple[Any, ...]) -> Any:
        if _reaches_kernel_next(keys):
            return kernel(*args)
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & torch._C._after_autograd_keyset, *args)

    def forward(ctx: Any, *args: Any) -> Any:
        results = below_autograd(args[-1], args[:-1])
        if save is not None:
            save(ctx, args[:-1], results)
        return results

    methods = {"forward": staticmethod(forward), "backward": staticmethod(lambda *args: (*backward(*args), None))}
    function: Any = type(op._opname, (torch.autograd.Function,), methods)

    def autograd(keys: DispatchKeySet, *args: Any) -> Any:
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
            return function.apply(*args, keys)
        return below_autograd(keys, args)

    library.impl(op, torch.compiler.disable(autograd), "Autograd", with_keyset=True)


def _reaches_kernel_next(keys: DispatchKeySet) -> bool:
    """False where a mode, a subclass or a transform waits below autograd."""
    bits = keys.raw_repr()
    if bits not in _is_ordinary:
        below = (keys & torch._C._after_autograd_keyset).highestPriorityTypeId()
        _is_ordinary[bits] = below in (DispatchKey.CPU, DispatchKey.CUDA)
    return _is_ordinary[bits]
