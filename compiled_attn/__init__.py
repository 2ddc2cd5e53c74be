"""Write attention as plain PyTorch, import this, and `torch.compile` turns it into a fused kernel.

The names in `__all__` are the public interface. So are the submodules `distributed`, `flash_attn`, `tensorrt` and
`transformers`; all others are private.
"""

from compiled_attn.adoption import install
from compiled_attn.kernels.choice import use_kernel
from compiled_attn.lowering import aliasing as _aliasing
from compiled_attn.lowering import hook as _hook
from compiled_attn.lowering.explain import explain
from compiled_attn.lowering.export.aoti.package import aoti_compile_and_package
from compiled_attn.lowering.hook import disable, enable
from compiled_attn.ops.core import format1 as _format1  # noqa: F401  (stored programs may hold its ops)
from compiled_attn.ops.merge import merge
from compiled_attn.ops.public import probabilities as _probabilities  # noqa: F401  (likewise)
from compiled_attn.ops.public.functional import flash, flash_with_lse
from compiled_attn.ops.public.ragged_functional import flash_kvcache, flash_varlen
from compiled_attn.settings import batch_invariant

__all__ = [
    "aoti_compile_and_package",
    "batch_invariant",
    "disable",
    "enable",
    "explain",
    "flash",
    "flash_kvcache",
    "flash_varlen",
    "flash_with_lse",
    "install",
    "merge",
    "use_kernel",
]

_hook.install()
_aliasing.install()
