"""Runs programs that were written for other attention on our kernels, as they stand."""

from compiled_attn.adoption import flash_attn_modules, torch_ops


def install() -> None:
    """Brings our kernels to a program that is not compiled, for the rest of this process. See docs/programs.md.

    SDPA and `varlen_attn` run on them where they are faster, and `flash_attn` and `flash_attn_interface` import as
    ours. A second call does nothing. `python -m compiled_attn program.py` makes the call for a program.
    """
    torch_ops.install()
    flash_attn_modules.install()
