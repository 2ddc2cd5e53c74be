"""Runs programs that were written for other attention on our kernels, as they stand."""

from compiled_attn.adoption import flash_attn_modules


def install() -> None:
    """For the rest of this process, `flash_attn` and `flash_attn_interface` import as ours. See docs/flash_attn.md.

    A second call does nothing. `python -m compiled_attn program.py` makes the call for a program.
    """
    flash_attn_modules.install()
