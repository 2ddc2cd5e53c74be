"""The pass itself: every attention in a graph is matched, weighed and rewritten, or left with a reason."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterator

from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.nn import Module

from compiled_attn import settings
from compiled_attn.kernels import peers
from compiled_attn.kernels.peers import Peer, why_peer_wins
from compiled_attn.kernels.plan import plan
from compiled_attn.lowering.graph.dataflow import Dataflow
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.duals import has_bare_duals, unwrapped_examples
from compiled_attn.lowering.graph.modules import OpenedModules, is_module
from compiled_attn.lowering.graph.read import PRODUCTS, SDPA, example_of, name_of
from compiled_attn.lowering.graph.sizes import Size
from compiled_attn.lowering.graph.views import VIEWS
from compiled_attn.lowering.report import SiteReport, report_declined, report_fused, report_packed
from compiled_attn.lowering.rewrite import Rewriter
from compiled_attn.lowering.rewrite.lookups import LOOKUPS
from compiled_attn.lowering.sites.flex import match_flex
from compiled_attn.lowering.sites.lift.operands import Operand
from compiled_attn.lowering.sites.lift.pointwise import POINTWISE
from compiled_attn.lowering.sites.sdpa import match_sdpa
from compiled_attn.lowering.sites.site import Site
from compiled_attn.lowering.sites.varlen import VARLEN, match_varlen
from compiled_attn.lowering.sites.written_out.match import match_written_out
from compiled_attn.lowering.sites.written_out.softmax import SOFTMAX_OPS, may_be_softmax
from compiled_attn.problem.call import Call
from compiled_attn.problem.device import describe_device
from compiled_attn.problem.layout import Layout
from compiled_attn.problem.pose import allows_tf32, pose_problem, scores_shape
from compiled_attn.problem.records import Problem, Scores
from compiled_attn.torch_internals.attention import flex_attention
from compiled_attn.variant.bounds import MAX_SIZE

logger = logging.getLogger("compiled_attn")

_KNOWN_OPS = {*SOFTMAX_OPS, *PRODUCTS, *POINTWISE, *VIEWS, *LOOKUPS, SDPA, "dropout"}
# A graph without any of these is no part of a model, and gives the GPU little else to do.
_LAYERS = {*PRODUCTS, "linear", "addmm", "conv1d", "conv2d", "conv3d"}
# One graph serves every value of a symbolic length. Beside stored scores or masks, the long ones matter most.
_TYPICAL_LENGTH = 2048

# Gives the reason to leave a site alone although it matched, if there is one.
Objection = Callable[[Peer, Problem], Decline | None]


def why_no_gain(peer: Peer, problem: Problem) -> Decline | None:
    reason = None if settings.fuses_always() else why_peer_wins(peer, problem)
    return Decline(reason, "COMPILED_ATTN_FUSE=always fuses it anyway") if reason else None


def graph_modules(module: Module) -> Iterator[GraphModule]:
    """`module` and the bodies of its higher-order ops."""
    return (each for each in module.modules() if isinstance(each, GraphModule))


def fuse_attention(graph: Graph, objection: Objection = why_no_gain) -> list[SiteReport]:
    if not any(_is_anchor(node) or is_module(node) for node in graph.nodes):
        return []
    with unwrapped_examples(graph):
        return _fuse_anchors(graph, objection)


def _fuse_anchors(graph: Graph, objection: Objection) -> list[SiteReport]:
    modules, rewriter = OpenedModules(graph), None
    try:
        modules.open_all()
        rewriter = Rewriter(graph, Dataflow(graph, _KNOWN_OPS))
        reports = list(filter(None, map(_Pass(rewriter, objection).prepare, filter(_is_anchor, rewriter.flow.nodes))))
    except Exception as error:
        if rewriter is not None:
            rewriter.abandon()
        modules.abandon()
        if settings.is_checking():
            raise
        warnings.warn(f"compiled_attn left a graph unfused because of an internal error: {error!r}", stacklevel=1)
        return []
    if rewriter.replacements:
        modules.commit()
        rewriter.commit()
    else:
        modules.abandon()
    for report in reports:
        logger.info("%s", report)
    return reports


def _is_anchor(node: Node) -> bool:
    is_call = node.op == "call_function" and (node.target is flex_attention or name_of(node) in (SDPA, VARLEN))
    return is_call or may_be_softmax(node)


class _Pass:
    """Takes the anchors of one graph in turn."""

    def __init__(self, rewriter: Rewriter, objection: Objection) -> None:
        self.rewriter, self.flow, self.objection = rewriter, rewriter.flow, objection
        self._fused: dict[Node, SiteReport] = {}  # a sum of softmaxes is fused at its first anchor
        self._has_bare_duals = has_bare_duals(self.flow.nodes)

    def prepare(self, anchor: Node) -> SiteReport | None:
        if anchor in self._fused or anchor in self.flow.unused:
            return self._fused.get(anchor)
        try:
            return self._prepare_packed(anchor) if name_of(anchor) == VARLEN else self._prepare_dense(anchor)
        except Decline as reason:
            return report_declined(anchor, reason)

    def _prepare_dense(self, anchor: Node) -> SiteReport | None:
        if not (terms := _find_sites(anchor, self.flow)):
            return None
        kernels = [self._weigh(site.peer, _typical_problem(site), site.output.example) for site in terms]
        copied = self.rewriter.prepare(terms)
        for site, kernel in zip(terms, kernels, strict=True):
            own = anchor if len(terms) == 1 else max(filter(may_be_softmax, (x.maker for x in site.replaced)))
            self._fused[own] = report_fused(own, site, kernel, copied)
        return self._fused.get(anchor)

    def _prepare_packed(self, anchor: Node) -> SiteReport:
        site = match_varlen(anchor, self.flow)
        problem = pose_problem(site.call, describe_device(site.call.query.device))
        kernel = self._weigh(peers.VARLEN, problem, example_of(anchor)[0])
        self.rewriter.prepare_packed(site)
        return report_packed(anchor, problem.scores.variant, site.call.ints, kernel)

    def _weigh(self, peer: Peer, problem: Problem, output: Tensor) -> str:
        """The kernel that will run, unless there is an objection."""
        if self._has_bare_duals:
            raise Decline("forward-mode differentiation is in use", "use `torch.func.jvp`")
        is_alone = self.flow.names.isdisjoint(_LAYERS)
        if decline := self.objection(peer.alone(output.requires_grad) if is_alone else peer, problem):
            raise decline
        return plan(problem).name


def _find_sites(anchor: Node, flow: Dataflow) -> list[Site]:
    """Several if their outputs are added up."""
    if anchor.target is flex_attention:
        return [match_flex(anchor, flow)]
    if name_of(anchor) == SDPA:
        return [match_sdpa(flow.result(anchor))]
    return match_written_out(anchor, flow)


def _typical_problem(site: Site) -> Problem:
    """A symbolic size is judged by the value that it was traced with, since the pass adds no guard."""
    examples = [value.example for value in site.inputs]
    typical = _TYPICAL_LENGTH if site.peer in (peers.WRITTEN_OUT, peers.MASKED_SDPA) else 0

    def traced(size: Size) -> int:
        return site.output.flow.estimate(size, *examples)

    def layout(*factors: Operand) -> Layout:
        shapes = [factor.arrangement.merged for factor in factors if factor.arrangement]
        *leading, length, _ = shapes[0]
        rows = max(traced(length), 0 if length.is_number else typical)
        return Layout.packed(site.dtype, (*map(traced, leading), rows, sum(traced(shape[-1]) for shape in shapes)))

    if any(abs(traced(size)) >= MAX_SIZE for size in site.axes.values()):
        raise Decline(f"a size of the scores is not below {MAX_SIZE:,}")
    queries, keys, _ = zip(*site.summands, strict=True)
    ints, device = tuple(map(traced, site.operands.ints)), describe_device(site.output.example.device)
    inputs = layout(*queries), layout(*keys), layout(site.value)
    call = Call(*inputs, ints=ints, dropout_p=0.1 if site.dropout_p else 0.0, variant=site.variant.text)
    return Problem(call, Scores(site.variant, scores_shape(call), (), ints, (), device), allows_tf32(site.dtype))
