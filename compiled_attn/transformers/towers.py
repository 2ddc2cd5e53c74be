"""Makes vision and audio towers hand over all their windows in one call.

Their layers call attention once for each window or image, unless transformers tells them that it is flash attention.
A name with "flash" in it would change language models too: their masks, their caches and what they refuse.
"""

from __future__ import annotations

import inspect
from typing import Any

from torch import nn
from transformers.utils.generic import is_flash_attention_requested

from compiled_attn.transformers import introspection
from compiled_attn.transformers.introspection import NAME

_FLASH_CHECK = is_flash_attention_requested.__name__
_CONFIGS_OF_TOWERS: set[type] = set()


def let_pack(model: nn.Module) -> None:
    """Only for configs whose every reader packs when told so: others would give up a mask, or ask for a kernel."""
    readers = [x for x in model.modules() if hasattr(x, "config") and _FLASH_CHECK in introspection.names_used_by(x)]
    unfit = {type(x.config) for x in readers if not introspection.passes_cu_seq_lens(x)}
    for reader in readers:
        if type(reader.config) not in unfit:
            _CONFIGS_OF_TOWERS.add(type(reader.config))
            # In its file alone: were transformers' helpers told too, they would wait to learn the longest window.
            names = inspect.unwrap(type(reader).forward).__globals__
            if names.get(_FLASH_CHECK) is is_flash_attention_requested:
                names[_FLASH_CHECK] = _is_flash_attention_or_ours


def packs_by_itself(module: nn.Module) -> bool:
    """Then its `cu_seq_lens_q` are its own, and not the text's."""
    return type(getattr(module, "config", None)) in _CONFIGS_OF_TOWERS


def _is_flash_attention_or_ours(config: Any = None, *args: Any, **options: Any) -> bool:
    if type(config) in _CONFIGS_OF_TOWERS and config._attn_implementation == NAME and not (args or options):
        return True
    return is_flash_attention_requested(config, *args, **options)
