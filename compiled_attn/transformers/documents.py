"""Packed sequences, as the arguments `cu_seq_lens_q` and `cu_seq_lens_k` describe them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MISFIT = (
    "cu_seq_lens_q and cu_seq_lens_k must be equal, and end at the number of tokens in every attention layer. Where "
    "the model also attends to cached keys, images or audio, leave them out and pack by position_ids, with "
    "use_cache=False"
)


class Packing(NamedTuple):
    """Where each document starts in the flattened batch, and where the last ends."""

    query_starts: Tensor
    key_starts: Tensor

    @classmethod
    def read(cls, options: Mapping[str, Any], query: Tensor, key: Tensor) -> Packing | None:
        if (query_starts := options.get("cu_seq_lens_q")) is None:
            return None
        key_starts = query_starts if options.get("cu_seq_lens_k") is None else options["cu_seq_lens_k"]
        if query.shape[-2] != key.shape[-2] or query_starts.shape != key_starts.shape:
            raise ValueError(_MISFIT)
        return cls(query_starts, key_starts)

    def documents(self, query: Tensor) -> Tensor:
        """Each token's document, as (batch, length)."""
        batch, _, length, _ = query.shape
        # A model hands its arguments to all its parts, so the text's starts also reach a vision tower.
        fits = (self.query_starts == self.key_starts).all() & (self.query_starts[-1] == batch * length)
        if torch.compiler.is_compiling():
            torch._assert_async(fits, _MISFIT)
        elif not fits:
            raise ValueError(_MISFIT)
        starts = self.query_starts.to(query.device)
        tokens = torch.arange(batch * length, device=query.device, dtype=starts.dtype)
        return torch.searchsorted(starts, tokens, right=True, out_int32=True).view(batch, length)

    def same_document(self, query: Tensor) -> Tensor:
        """As a dense mask."""
        documents = self.documents(query)[:, None]
        return documents[..., None] == documents[..., None, :]
