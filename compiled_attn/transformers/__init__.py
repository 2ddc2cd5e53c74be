"""Importing this lets transformers take `attn_implementation="compiled_attn"`. See docs/transformers.md."""

from transformers import AttentionInterface, AttentionMaskInterface

from compiled_attn.transformers.attention import attend
from compiled_attn.transformers.layers import NAME
from compiled_attn.transformers.mask import make_mask
from compiled_attn.transformers.models import watch_models

__all__: list[str] = []

AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)
watch_models()
