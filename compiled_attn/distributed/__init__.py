"""Context parallelism: attention over a sequence that the ranks of a mesh share out. See docs/distributed.md."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from compiled_attn.distributed import ops  # noqa: F401  (it registers them)
from compiled_attn.distributed.chunks import in_order, own_rows
from compiled_attn.ops.public.arguments import with_floats
from compiled_attn.torch_internals.distributed import all_gather

__all__ = ["all_to_all_attention", "gather_sequence", "ring_attention", "shard_sequence"]


def ring_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mesh: DeviceMesh,
    *,
    balanced: bool = True,
    cu_seqlens: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """`flash` on the whole sequence, while keys and values go round the ranks. Returns this rank's rows.

    Args:
        query: `(..., H, L / ranks, D)`: this rank's rows, as `shard_sequence` picks them. Every rank has as many.
        key: `(..., Hkv, S / ranks, D)`, likewise.
        value: `(..., Hkv, S / ranks, Dv)`, likewise.
        mesh: Of one dimension.
        balanced: As it was for `shard_sequence`.
        cu_seqlens: `(documents + 1,)`: where each packed document starts in the whole sequence, and where the last
            ends. A query sees only its own document. Rows outside them all are padding, and give zeros. Give every rank
            the same, on the same kind of device. On the CPU, it lets the ring leave out keys of other documents.
        options: Those of `flash`. Positions, masks and biases are those of the whole sequence, and the same on every
            rank. A rank's gradient of a bias, of slopes or of sinks is its term of a sum over the ranks.
    """
    return torch.ops.compiled_attn._ring_attention.default(
        *_place(mesh), balanced, query, key, value, cu_seqlens=cu_seqlens, **with_floats(options)
    )


def all_to_all_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mesh: DeviceMesh,
    *,
    balanced: bool = True,
    cu_seqlens: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """As `ring_attention`, but the ranks trade their rows for whole sequences of some heads. They must divide `H`."""
    return torch.ops.compiled_attn._all_to_all_attention.default(
        *_place(mesh), balanced, query, key, value, cu_seqlens=cu_seqlens, **with_floats(options)
    )


def shard_sequence(tensor: Tensor, mesh: DeviceMesh, dim: int, *, balanced: bool = True) -> Tensor:
    """This rank's part of `tensor` along `dim`. Use it for tokens, labels and positions alike.

    If `balanced`, the sequence is cut into two chunks for each rank, and rank `r` takes the `r`-th from either end. A
    causal mask then leaves all ranks the same work. Otherwise rank `r` takes the `r`-th of equal parts.
    """
    _, rank, ranks = _place(mesh)
    if tensor.shape[dim] % (chunks := ranks * (2 if balanced else 1)):
        raise ValueError(f"tensor's size in dim {dim} must be a multiple of {chunks}, got {tensor.shape[dim]}")
    return own_rows(tensor, dim, rank, ranks, balanced)


def gather_sequence(tensor: Tensor, mesh: DeviceMesh, dim: int, *, balanced: bool = True) -> Tensor:
    """The inverse of `shard_sequence`, on every rank. The result has no gradient."""
    _place(mesh)
    return in_order(all_gather(tensor.detach()[None].contiguous(), 0, mesh), dim, balanced)


def _place(mesh: DeviceMesh) -> tuple[str, int, int]:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, such as init_device_mesh gives, got {type(mesh).__name__}")
    if mesh.ndim != 1:
        raise ValueError(f"mesh must have one dimension, such as mesh['context'], got {mesh.ndim}")
    return mesh.get_group().group_name, mesh.get_local_rank(), mesh.size()
