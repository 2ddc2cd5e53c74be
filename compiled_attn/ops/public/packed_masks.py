"""Tells a mask that was made for the packed rows from one that each sequence reads from its own position 0."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compiled_attn.torch_internals import eager


class Side(NamedTuple):
    """The packed queries or keys, as the caller gave them."""

    packed: Any
    starts: Any
    hint: int | None

    def is_well_formed(self) -> bool:
        return all(isinstance(x, Tensor) for x in self[:2]) and self.packed.ndim == 3 and self.starts.ndim == 1

    def may_be_one_sequence(self) -> bool:
        """Reading the starts waits for a GPU, but only in a call that is about to fail or has just one sequence."""
        rows, starts = self.packed.shape[0], self.starts
        if self.hint == rows or starts.shape[0] <= 2:
            return True
        if torch.compiler.is_compiling() or not eager.are_ordinary([starts]) or starts.is_meta:
            return False
        return not (starts.is_cuda and torch.cuda.is_current_stream_capturing()) and bool(starts.diff().max() == rows)


def refuse_any_in(terms: Mapping[str, Any], *sides: Side) -> None:
    """`sides` are the queries, and then the keys if those are packed too."""
    if not all(side.is_well_formed() for side in sides):
        return  # the op says what is wrong
    for name, term in terms.items():
        if not isinstance(term, Tensor) or (term.ndim > 3 and not statically_known_true(term.shape[0] == 1)):
            continue
        pairs = zip((1, 1, *term.shape)[-2:], sides, strict=False)
        axes = [(size, side) for size, side in pairs if not statically_known_true(size == 1)]
        spans_all = len(axes) > 0 and all(statically_known_true(size == side.packed.shape[0]) for size, side in axes)
        if spans_all and not any(side.may_be_one_sequence() for _, side in axes):
            raise ValueError(
                f"{name} of shape {tuple(term.shape)} spans all packed rows, but each sequence reads it from its own "
                "position 0. Give it the shape (sequences, heads, longest queries, longest keys), or if all sequences "
                "are to read it so, pass its size as max_seqlen_q or max_seqlen_k"
            )
