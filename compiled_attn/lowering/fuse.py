"""The pass itself: every softmax in a graph is matched, weighed and rewritten, or left with a reason."""

from __future__ import annotations

import logging
import warnings

from torch.autograd import forward_ad
from torch.fx import Graph, Node

from compiled_attn import settings
from compiled_attn.kernels.device import describe_device
from compiled_attn.kernels.dispatch import allows_tf32
from compiled_attn.kernels.plan import why_eager_wins
from compiled_attn.kernels.problem import Layout, Problem, Scores
from compiled_attn.lowering.dataflow import Dataflow
from compiled_attn.lowering.decline import Decline
from compiled_attn.lowering.match import KNOWN_OPS, SOFTMAXES, Site, match
from compiled_attn.lowering.read import name_of
from compiled_attn.lowering.rewrite import Rewriter
from compiled_attn.lowering.sizes import Size, estimate

logger = logging.getLogger("compiled_attn")

# One graph serves every value of a symbolic length, and the long ones matter most.
_TYPICAL_LENGTH = 2048


def fuse_attention(graph: Graph) -> None:
    softmaxes = [node for node in graph.nodes if node.op.startswith("call") and name_of(node).strip("_") in SOFTMAXES]
    if not softmaxes:
        return
    rewriter = None
    try:
        rewriter = Rewriter(graph, Dataflow(graph, KNOWN_OPS))
        for node in softmaxes:
            _prepare(node, rewriter)
    except Exception as error:
        if rewriter is not None:
            rewriter.abandon()
        if settings.is_checking():
            raise
        warnings.warn(f"compiled_attn left a graph unfused because of an internal error: {error!r}", stacklevel=1)
    else:
        rewriter.commit()


def _prepare(softmax: Node, rewriter: Rewriter) -> None:
    try:
        if _has_forward_mode(rewriter.flow):
            raise Decline("forward-mode differentiation is in use")
        site = match(rewriter.flow.result(softmax))
        if settings.fuse_mode() != "always" and (reason := why_eager_wins(_typical_problem(site))):
            raise Decline(reason)
        rewriter.prepare(site)
    except Decline as reason:
        logger.info("%s is not fused: %s", softmax.name, reason)
    else:
        logger.info("%s is fused: %r", softmax.name, site.variant.score)


def _has_forward_mode(flow: Dataflow) -> bool:
    return forward_ad._current_level >= 0 or "_enter_dual_level" in flow.names


def _typical_problem(site: Site) -> Problem:
    factors = site.query, site.key, site.value
    examples = [factor.value.example for factor in factors]

    def length(size: Size) -> int:
        return max(estimate(size, examples), 0 if size.is_number else _TYPICAL_LENGTH)

    def layout(shape: tuple[Size, ...]) -> Layout:
        sizes = [estimate(size, examples) for size in shape]
        return Layout.packed(site.dtype, (*sizes[:-2], length(shape[-2]), sizes[-1]))

    query, key, value = (layout(factor.arrangement.merged) for factor in factors if factor.arrangement)
    ints = tuple(estimate(size, examples) for size in site.operands.ints)
    device = describe_device(site.output.example.device)
    scores = Scores(site.variant, (*query.shape[:-1], key.shape[-2]), (), ints, (), device)
    dropout_p = site.dropout.args["p"] if site.dropout else 0.0
    return Problem(scores, query, key, value, 1.0, dropout_p, False, False, allows_tf32(site.dtype))
