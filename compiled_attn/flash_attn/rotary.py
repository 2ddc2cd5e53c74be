"""`flash_attn.layers.rotary`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from compiled_attn.flash_attn.conventions import places_in_qkv
from compiled_attn.flash_attn.rotation import Part, angles_of, apply_rotary, rotate

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair of columns by a right angle."""
    axis = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-second, first], axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """The tables have a row for each token, and may have a batch. They get gradients too."""
    width = 2 * cos.shape[-1]
    if width > x.shape[-1]:
        raise ValueError(f"cos and sin must have at most {x.shape[-1] // 2} columns, got {cos.shape[-1]}")
    cos, sin = (torch.stack([y, y], -1 if interleaved else -2).flatten(-2).unsqueeze(-2) for y in (cos, sin))
    turned, kept = x[..., :width], x[..., width:]
    return torch.cat([turned * cos + rotate_half(turned, interleaved) * sin, kept], -1)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates the queries and the keys in place."""
    queries, keys, _ = places_in_qkv(qkv, num_heads_q)
    of_queries = of_keys = angles_of(qkv, cos, sin, seqlen_offsets)
    if cos_k is not None or sin_k is not None:
        of_keys = angles_of(qkv, cos if cos_k is None else cos_k, sin if sin_k is None else sin_k, seqlen_offsets)
    return rotate(qkv, [Part(queries, *of_queries), Part(keys, *of_keys)], interleaved, inplace=True)


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotates the keys in place."""
    if kv.ndim != 5 or kv.shape[2] != 2:
        raise ValueError(f"kv must have shape (batch, length, 2, heads, dim), got {tuple(kv.shape)}")
    keys = Part((slice(None), slice(None), 0), *angles_of(kv, cos, sin, seqlen_offsets))
    return rotate(kv, [keys], interleaved, inplace=True)


class RotaryEmbedding(nn.Module):
    """Keeps the tables. With `scale_base` it is XPos. Subclasses count on flash-attn's names for its private parts."""

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        scale = None if scale_base is None else (self._fractions(device) + 0.4) / 1.4
        self.register_buffer("scale", scale, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotates in place. Beside `kv`, `qkv` is the queries alone."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError("with seqlen_offset in a tensor, the first call needs max_seqlen")
        cos, sin, cos_k, sin_k = self._cos_cached, self._sin_cached, self._cos_k_cached, self._sin_k_cached
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q)
        of_keys = (cos, sin) if self.scale is None else (cos_k, sin_k)
        return (
            apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset),
            apply_rotary_emb_kv_(kv, *of_keys, self.interleaved, seqlen_offset),
        )

    def _fractions(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return 1 / self.base ** self._fractions(device)

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        table = self._cos_cached
        fits = table is not None and seqlen <= self._seq_len_cached and (table.device, table.dtype) == (device, dtype)
        if fits and not (self.training and not torch.compiler.is_compiling() and table.is_inference()):
            return
        self._seq_len_cached = seqlen
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        # Casting the model rounds the buffer, and a late position would multiply that error.
        angles = positions * (self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device))
        tables = torch.stack([angles.cos(), angles.sin()])
        if self.scale is not None and self.scale_base is not None:
            decay = self.scale.to(device) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (tables / decay).to(dtype).unbind()
            tables = tables * decay
        self._cos_cached, self._sin_cached = tables.to(dtype).unbind()
