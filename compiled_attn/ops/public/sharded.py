"""The sharding rules for DTensors: each rank attends to its share of the batch and the heads.

They are written as `local_map` would apply them, and autograd derives the backward's. `register_sharding` cannot tell
a rank which share it has, which its dropout, its tile map and a variant that computes with the head's index all need.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_attn.ops import core
from compiled_attn.ops.core.signature import DENSE_CALL, flatten, unflatten
from compiled_attn.ops.public.arguments import with_key_heads_for
from compiled_attn.ops.registration import CompositeOp
from compiled_attn.problem.call import Call
from compiled_attn.problem.layout import Layout, ceil_div
from compiled_attn.torch_internals.distributed import collective_ops
from compiled_attn.variant.expression import AXES, HEAD, Expr, is_direct, scalar, shift_axes
from compiled_attn.variant.primitives import Kind
from compiled_attn.variant.variant import Variant

if torch.distributed.is_available():
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard


def is_sharded(value: Any) -> bool:
    return torch.distributed.is_available() and isinstance(value, DTensor)


def has_any(values: Iterable[Any]) -> bool:
    return any(map(is_sharded, values))


def attend(inputs: Call[Tensor]) -> tuple[Tensor, ...]:
    """The forward op's results, as DTensors. Any plain tensor among `inputs` counts as replicated."""
    query, key, value, sinks, seed, _, tensors, *_ = inputs
    split = _Split(inputs)
    if split.head_shares > 1 and key.shape[-3] % split.head_shares:
        key, value = with_key_heads_for(split.head_shares, _with_all_heads(key), _with_all_heads(value))

    variant, sizes = Variant.parse(inputs.variant), dict(zip(split.axes, query.shape, strict=False))
    loads = {slot: _only_load(variant, slot, x, sizes) for slot, x in enumerate(tensors) if x is not None}
    firsts = {axis: scalar(len(inputs.ints) + index, Kind.INT) for index, axis in enumerate(split.starts)}

    local = inputs._replace(
        query=split.local(query, split.axes),
        key=split.local(key, split.axes),
        value=split.local(value, split.axes),
        sinks=None if sinks is None else split.local(sinks, [HEAD]),
        seed=None if seed is None else split.own_seed(seed),
        tensors=[
            None if x is None else split.local(x, () if (node := loads[slot]) is None else node.args)
            for slot, x in enumerate(tensors)
        ],
        ints=[*inputs.ints, *split.starts.values()],
        variant=Variant.of(shift_axes(variant.score, firsts, list(loads.values()))).text,
    )
    out, *statistics = core.attend(local)
    whole_out = Layout.packed(out.dtype, (*query.shape[:-1], out.shape[-1]), inputs.heads_inner)
    return split.joined(out, whole_out), *(
        split.joined(x, Layout.packed(x.dtype, query.shape[:-1])) for x in statistics
    )


def _with_all_heads(tensor: Tensor) -> Tensor:
    """DTensor cannot reshape a dimension that is cut unevenly."""
    if not isinstance(tensor, DTensor):
        return tensor
    placements = [Replicate() if each.is_shard(tensor.ndim - 3) else each for each in tensor.placements]
    return _movable(tensor).redistribute(placements=placements)


def _movable(tensor: Any) -> Any:
    """In inference mode, DTensor's functions fail on what requires a gradient."""
    return tensor if torch.is_grad_enabled() else tensor.detach()


def _only_load(variant: Variant, slot: int, tensor: Tensor, sizes: Mapping[Expr, int]) -> Expr | None:
    """The load that lines a tensor up with the scores. Without one, every rank needs all of it."""
    loads = [node for node in variant.loads if node.value == slot]
    if len(loads) != 1 or not is_direct(loads[0]):
        return None
    fits = all(sizes.get(index, size) == size for index, size in zip(loads[0].args, tensor.shape, strict=True))
    return loads[0] if fits else None


class _Split:
    """For each dimension of the mesh, the axis of the scores that it shares out, or None."""

    def __init__(self, inputs: Call[Tensor]) -> None:
        given: list[Any] = list(filter(is_sharded, flatten(inputs)))
        self.mesh, query = given[0].device_mesh, inputs.query
        if other := next((x.device_mesh for x in given if x.device_mesh != self.mesh), None):
            raise ValueError(f"all DTensors must be on one mesh, got {self.mesh} and {other}")
        self.axes = AXES[-query.ndim : -2]
        self.shared: list[Expr | None] = []
        self.head_shares = 1
        for dim, count in enumerate(self.mesh.shape):
            placements = (x.placements[dim] for x in inputs[:3] if isinstance(x, DTensor))
            axis = self._axis_for(next((each for each in placements if not each.is_replicate()), None))
            if axis is HEAD and query.shape[-3] % (self.head_shares * count):
                axis = None
            self.head_shares *= count if axis is HEAD else 1
            self.shared.append(axis)
        self.starts = {
            axis: self._start(axis, query.shape[dim]) for dim, axis in enumerate(self.axes) if axis in self.shared
        }

    def _start(self, axis: Expr, size: Any) -> int:
        """Of this rank's share. Each dimension of the mesh cuts what is left as `torch.chunk` does."""
        start = 0
        for dim in (dim for dim, shared in enumerate(self.shared) if shared is axis):
            each = ceil_div(size, self.mesh.size(dim))
            before = torch.sym_min(each * self.mesh.get_local_rank(dim), size)
            start, size = start + before, torch.sym_min(size - before, each)
        return start

    def _axis_for(self, placement: Any) -> Expr | None:
        """A share of the batch or the heads stays. Any other, such as of the sequence, becomes one of the heads."""
        if placement is None:
            return None
        return self.axes[placement.dim] if type(placement) is Shard and placement.dim < len(self.axes) else HEAD

    def _placements(self, indices: Sequence[Expr]) -> list[Any]:
        return [Shard(indices.index(axis)) if axis in indices else Replicate() for axis in self.shared]

    def local(self, tensor: Any, indices: Sequence[Expr]) -> Tensor:
        """This rank's share of a tensor whose leading dims have these indices."""
        tensor = _movable(tensor)
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, self.mesh, [Replicate()] * self.mesh.ndim)
        placements = self._placements(indices)
        of_gradient = [
            Partial() if axis is not None and each.is_replicate() else each
            for axis, each in zip(self.shared, placements, strict=True)
        ]
        return tensor.redistribute(placements=placements).to_local(grad_placements=of_gradient)

    def joined(self, local: Tensor, whole: Layout) -> Tensor:
        placements = self._placements(self.axes)
        return DTensor.from_local(local, self.mesh, placements, shape=torch.Size(whole.shape), stride=whole.strides)

    def own_seed(self, seed: Tensor) -> Tensor:
        """The same for ranks that hold the same share, and different for others, however the ranks were seeded."""
        share = 0
        for dim, axis in enumerate(self.shared):
            if axis is not None:
                share = share * self.mesh.size(dim) + self.mesh.get_local_rank(dim)
            elif self.mesh.size(dim) > 1:
                group = self.mesh.get_group(dim).group_name
                seed = collective_ops.wait_tensor(collective_ops.all_reduce(seed, "max", group))
        return seed ^ share


# What the pass calls in place of the forward op. It makes its own tile map.
sharded_forward = CompositeOp(
    "_sharded_forward", f"({DENSE_CALL}) -> (Tensor, Tensor, Tensor)", lambda *args: attend(unflatten(args))
).op
