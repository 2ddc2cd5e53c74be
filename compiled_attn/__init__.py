"""Write attention as plain PyTorch, import this, and `torch.compile` turns it into a fused kernel.

The names in `__all__` are the public interface. Every submodule is private.
"""

from compiled_attn.kernels.choice import use_kernel
from compiled_attn.lowering import hook as _hook
from compiled_attn.lowering.aoti.package import aoti_compile_and_package
from compiled_attn.lowering.explain import explain
from compiled_attn.lowering.hook import disable, enable
from compiled_attn.ops.functional import flash, flash_with_lse

__all__ = ["aoti_compile_and_package", "disable", "enable", "explain", "flash", "flash_with_lse", "use_kernel"]

_hook.install()
