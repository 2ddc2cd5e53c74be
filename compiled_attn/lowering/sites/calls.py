"""What the sites have in common that are one call on queries, keys and values, as SDPA and FlexAttention are."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from compiled_attn.kernels.peers import Peer
from compiled_attn.lowering.graph.coordinates import FEATURE, Coordinates, Digit, Dim, broadcast, whole
from compiled_attn.lowering.graph.dataflow import Value
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.sizes import ONE, Size, quotient, same
from compiled_attn.lowering.sites.lift import lift_variant
from compiled_attn.lowering.sites.lift.lifter import Lifter
from compiled_attn.lowering.sites.site import Located, Site, axes_for, check_shape
from compiled_attn.lowering.sites.tensors import arranged_factors, origin, views_after
from compiled_attn.problem.validation import FLOAT_DTYPES
from compiled_attn.variant.expression import AXES, HEAD, Expr


def match_call(
    peer: Peer, inputs: Sequence[Value], output: Value, build: Callable[[Lifter, Coordinates], Expr]
) -> Site:
    """`build` gives the variant, for scores with these coordinates."""
    query, key, value = inputs
    shape = (*output.shape[:-1], key.shape[-2])
    check_shape(shape)
    if output.dtype not in FLOAT_DTYPES or any(size in (0, 1) for size in (query.shape[-1], value.shape[-1])):
        raise Decline("the heads are not vectors of floats")
    axes = axes_for(shape)
    *leading, rows, columns = scores = tuple(map(whole, AXES[-len(shape) :], shape))
    lifter, variant, scale, _ = lift_variant(
        lambda lifter: (build(lifter, scores), None), output, (), axes, query.shape[-1], output
    )

    def located(factor: Value, positions: Dim) -> Located:
        dims = [*leading, positions, whole(FEATURE, factor.shape[-1])]
        if len(factor.shape) > 2:
            dims[-3] = _heads(axes[HEAD], factor.shape[-3])
        return origin(Located(factor, broadcast(tuple(dims), factor.shape)), axes, output, lifter.followed)

    tail = views_after(Located(output, (*leading, rows, whole(FEATURE, value.shape[-1]))))
    return Site(
        peer,
        *arranged_factors([(located(query, rows), located(key, columns), 1)], located(value, columns), axes),
        dtype=output.dtype,
        variant=variant,
        operands=lifter.operands,
        scale=scale,
        output=output,
        result=tail[-1],
        replaced={step.value for step in tail},
        followed=lifter.followed,
    )


def _heads(query_heads: Size, heads: Size) -> Dim:
    group = ONE if same(query_heads, heads) else quotient(query_heads, heads)
    if group is None:
        raise Decline("the heads do not form groups", "mark the head dimensions as static")
    return (Digit(HEAD, query_heads, group, heads),) if heads != 1 else ()
