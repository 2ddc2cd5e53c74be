"""Importing this lets transformers take `attn_implementation="compiled_attn"`. See docs/transformers.md.

Three things hook into transformers:

- `model_setup` checks a model that takes the name, by `introspection`, and gives it `packing_hooks` and `towers`.
- `lazy_mask` makes the model's masks, which `mask_tracing` turns into expressions.
- `attention` is what each layer calls. It reads the call's `packing`, and goes on to `varlen`, `lazy_mask` or `dense`.
"""

from transformers import AttentionInterface, AttentionMaskInterface

from compiled_attn.transformers.attention import attend
from compiled_attn.transformers.introspection import NAME
from compiled_attn.transformers.lazy_mask import make_mask
from compiled_attn.transformers.model_setup import watch_models

__all__: list[str] = []

AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)
watch_models()
