"""Packed sequences, in the ways in which a model's arguments describe them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from compiled_attn.torch_internals import eager

PACK_BY_POSITIONS = "Pack by position_ids alone, with use_cache=False"
_MISFIT = (
    "cu_seq_lens_q and cu_seq_lens_k must be equal, and end at the number of tokens in every attention layer. Where "
    "the model also attends to cached keys, images or audio, leave them out and pack by position_ids, with "
    "use_cache=False"
)


class Spans(NamedTuple):
    """Documents as `flash_varlen` takes them."""

    starts: Tensor
    longest: int  # a hint

    def in_every_row(self, query: Tensor) -> Spans:
        """For those of one row."""
        batch, _, length, _ = query.shape
        starts = self.starts.to(query.device)
        if batch != 1:
            ends = starts[1:] + length * torch.arange(batch, dtype=starts.dtype, device=query.device)[:, None]
            starts = F.pad(ends.flatten(), (1, 0))
        return Spans(starts, self.longest)


class Starts(NamedTuple):
    """Where each document starts in the flattened batch, and where the last ends."""

    query_starts: Tensor
    key_starts: Tensor
    longest: int | None
    are_from_a_tower: bool  # which has made them for these very tokens, and for one row

    @classmethod
    def read(cls, options: Mapping[str, Any], query: Tensor, key: Tensor, are_from_a_tower: bool) -> Starts | None:
        if (query_starts := options.get("cu_seq_lens_q")) is None:
            return None
        key_starts = query_starts if options.get("cu_seq_lens_k") is None else options["cu_seq_lens_k"]
        if query.shape[-2] != key.shape[-2] or query_starts.shape != key_starts.shape:
            raise ValueError(_MISFIT)
        longest = options.get("max_length_q")
        return cls(query_starts, key_starts, longest if isinstance(longest, int) else None, are_from_a_tower)

    def spans(self, query: Tensor) -> Spans:
        batch, _, length, _ = query.shape
        longest = self.longest or max(length - (self.query_starts.shape[0] - 2) // batch, 1)  # if none is empty
        if self.are_from_a_tower:
            return Spans(self.query_starts, longest).in_every_row(query)
        starts = self._checked(query)
        rows = length * torch.arange(batch, dtype=starts.dtype, device=query.device)  # no document goes on past one
        return Spans(torch.cat([rows, starts]).sort().values, longest)

    def documents(self, query: Tensor) -> Tensor:
        """Each token's document, as (batch, length)."""
        batch, _, length, _ = query.shape
        starts = self.spans(query).starts if self.are_from_a_tower else self._checked(query)
        tokens = torch.arange(batch * length, device=query.device, dtype=starts.dtype)
        return torch.searchsorted(starts, tokens, right=True, out_int32=True).view(batch, length)

    def _checked(self, query: Tensor) -> Tensor:
        batch, _, length, _ = query.shape
        # A model hands its arguments to all its parts, so the text's starts also reach a vision tower.
        fits = (self.query_starts == self.key_starts).all() & (self.query_starts[-1] == batch * length)
        if torch.compiler.is_compiling():
            eager.assert_async(fits, _MISFIT)
        elif not fits:
            raise ValueError(_MISFIT)
        return self.query_starts.to(query.device)

    def is_packed(self) -> bool:
        return True


class Labels(NamedTuple):
    """Each token's document, as (batch or 1, length)."""

    labels: Tensor
    runs: Spans | None = None  # if the labels are known, and never fall within a row

    @classmethod
    def read(cls, arguments: Mapping[str, Any]) -> Labels | None:
        """From `seq_idx`, or from positions that start again. Under tracing, they may turn out to be all the same."""
        labels, positions, mask = map(arguments.get, ("seq_idx", "position_ids", "attention_mask"))
        if mask is not None and not is_by_token(mask):  # the caller has said who sees whom
            return None
        if not is_by_token(labels):
            if not (is_by_token(positions) and _may_start_again(positions)):
                return None
            labels = _label_by_positions(positions, mask)
        if _is_unread(labels):
            return cls(labels)
        return cls(labels.clone(), _runs(labels)) if _differ_in_a_row(labels) else None

    def spans(self, query: Tensor) -> Spans | None:
        if self.runs is None or self.labels.shape[0] == 1:
            return self.runs and self.runs.in_every_row(query)
        return self.runs._replace(starts=self.runs.starts.to(query.device))

    def are_of(self, batch: int, length: int) -> bool:
        return self.labels.shape[0] in (1, batch) and self.labels.shape[1] == length

    def documents(self, query: Tensor) -> Tensor:
        return self.labels.to(query.device, torch.int32).expand(query.shape[0], -1)

    def is_packed(self) -> bool | Tensor:
        return _differ_in_a_row(self.labels) if _is_unread(self.labels) else True


Packing = Starts | Labels


def refuse_if(condition: bool | Tensor, message: str) -> None:
    """Under tracing the condition may be a tensor, whose value only an assertion in the graph can see."""
    if isinstance(condition, Tensor):
        eager.assert_async(~condition, message)
    elif condition:
        raise NotImplementedError(message)


def has_documents_beyond(positions: Tensor, arguments: Mapping[str, Any]) -> bool | Tensor:
    """Whether `seq_idx` or `cu_seq_lens_q` starts a document at a token whose position counts on."""
    labels, starts = arguments.get("seq_idx"), arguments.get("cu_seq_lens_q")
    if starts is None and not is_by_token(labels):
        return False
    counts_on = F.pad(positions.diff() == 1, (1, 0))
    found = counts_on.new_zeros(())
    if starts is not None:  # one row of positions may serve the whole batch
        found = found | counts_on.flatten()[starts.to(positions.device) % counts_on.numel()].any()
    if is_by_token(labels) and labels.shape[1] == positions.shape[1]:
        found = found | (counts_on[:, 1:] & (labels.to(positions.device).diff() != 0)).any()
    return found if _is_unread(found) else bool(found)


def same_document(packing: Packing, query: Tensor) -> Tensor:
    """As a dense mask."""
    documents = packing.documents(query)[:, None]
    return documents[..., None] == documents[..., None, :]


def is_by_token(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.ndim == 2 and value.shape[1] > 1


def _is_unread(tensor: Tensor) -> bool:
    """Whether the host cannot branch on its values, as under tracing."""
    return is_tracing(tensor) or tensor.is_meta or eager.are_transforms_active()


def _may_start_again(positions: Tensor) -> bool:
    """It spares an ordinary prompt the dozen launches that find the labels."""
    return _is_unread(positions) or int(positions.diff().min()) <= 0


def _label_by_positions(positions: Tensor, padding: Tensor | None) -> Tensor:
    """A row is packed if it counts up and starts again. Padding, ties and gaps break the count otherwise."""
    starts, counts_on = positions[:, 1:] == positions.amin(-1, keepdim=True), positions.diff() == 1
    is_packed = (starts | counts_on).all(-1, keepdim=True) & counts_on.any(-1, keepdim=True)
    if padding is not None:
        is_packed = is_packed & padding.to(positions.device).bool().all()
    return F.pad((starts & is_packed).cumsum(-1), (1, 0))


def _runs(labels: Tensor) -> Spans | None:
    if (labels[:, 1:] < labels[:, :-1]).any():  # a document may come in pieces
        return None
    is_first = F.pad(labels[:, 1:] != labels[:, :-1], (1, 0), value=True)
    starts = F.pad(is_first.flatten(), (0, 1), value=True).nonzero().flatten().int()
    return Spans(starts, int(starts.diff().max()))


def _differ_in_a_row(labels: Tensor) -> Tensor:
    return (labels != labels[:, :1]).any()
