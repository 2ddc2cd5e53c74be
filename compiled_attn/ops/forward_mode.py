"""Forward-mode differentiation is refused. Left alone, a custom op drops tangents, which then read as zeros."""

from __future__ import annotations

from torch.autograd import forward_ad


def refuse_forward_mode() -> None:
    # An op's body cannot see tangents, only that `torch.func.jvp` or `dual_level` is active.
    if forward_ad._current_level >= 0:
        raise NotImplementedError("compiled_attn has no forward-mode derivative; use reverse mode or plain PyTorch")
