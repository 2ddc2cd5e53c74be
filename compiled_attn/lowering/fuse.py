"""The pass itself: every attention in a graph is matched, weighed and rewritten, or left with a reason."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterator

from torch.fx import Graph, GraphModule, Node
from torch.nn import Module

from compiled_attn import settings
from compiled_attn.kernels.plan import plan, why_eager_wins, why_sdpa_wins
from compiled_attn.lowering.graph.dataflow import Dataflow
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.modules import OpenedModules, is_module
from compiled_attn.lowering.graph.read import PRODUCTS, SDPA, example_of, name_of
from compiled_attn.lowering.graph.sizes import Size, estimate
from compiled_attn.lowering.graph.views import VIEWS
from compiled_attn.lowering.lookups import LOOKUPS
from compiled_attn.lowering.report import SiteReport, report_declined, report_fused
from compiled_attn.lowering.rewrite import Rewriter
from compiled_attn.lowering.sites.match import match
from compiled_attn.lowering.sites.pointwise import POINTWISE
from compiled_attn.lowering.sites.sdpa import match_sdpa
from compiled_attn.lowering.sites.site import Site
from compiled_attn.lowering.sites.softmax import ANCHORS, NORMALISERS, SOFTMAX_OPS, find_softmax
from compiled_attn.problem.call import Call
from compiled_attn.problem.device import describe_device
from compiled_attn.problem.layout import Layout
from compiled_attn.problem.pose import allows_tf32, scores_shape
from compiled_attn.problem.records import Problem, Scores
from compiled_attn.torch_internals import eager
from compiled_attn.variant.bounds import MAX_SIZE

logger = logging.getLogger("compiled_attn")

_KNOWN_OPS = {*SOFTMAX_OPS, *PRODUCTS, *POINTWISE, *VIEWS, *LOOKUPS, SDPA, "dropout"}
# One graph serves every value of a symbolic length, and the long ones matter most.
_TYPICAL_LENGTH = 2048

# Gives the reason to leave a site alone although it matched, if there is one.
Objection = Callable[[Site, Problem], Decline | None]


def why_no_gain(site: Site, problem: Problem) -> Decline | None:
    if settings.fuse_mode() == "always":
        return None
    is_sdpa = site.output.op == SDPA
    reason = why_sdpa_wins(problem, site.output.args["attn_mask"] is not None) if is_sdpa else why_eager_wins(problem)
    return Decline(reason, "COMPILED_ATTN_FUSE=always fuses it anyway") if reason else None


def graph_modules(module: Module) -> Iterator[GraphModule]:
    """`module` and the bodies of its higher-order ops."""
    return (each for each in module.modules() if isinstance(each, GraphModule))


def fuse_attention(graph: Graph, objection: Objection = why_no_gain) -> list[SiteReport]:
    if not any(_is_anchor(node) or is_module(node) for node in graph.nodes):
        return []
    modules, rewriter = OpenedModules(graph), None
    try:
        modules.open_all()
        rewriter = Rewriter(graph, Dataflow(graph, _KNOWN_OPS))
        anchors = filter(_is_anchor, rewriter.flow.nodes)
        reports = [report for node in anchors if (report := _prepare(node, rewriter, objection))]
    except Exception as error:
        if rewriter is not None:
            rewriter.abandon()
        modules.abandon()
        if settings.is_checking():
            raise
        warnings.warn(f"compiled_attn left a graph unfused because of an internal error: {error!r}", stacklevel=1)
        return []
    if rewriter.prepared:
        modules.commit()
        rewriter.commit()
    else:
        modules.abandon()
    for report in reports:
        logger.info("%s", report)
    return reports


def _is_anchor(node: Node) -> bool:
    return node.op.startswith("call") and ((name := name_of(node).strip("_")) in ANCHORS or name == SDPA)


def _prepare(anchor: Node, rewriter: Rewriter, objection: Objection) -> SiteReport | None:
    try:
        if (site := _find_site(anchor, rewriter.flow)) is None:
            return None
        if eager.is_in_dual_level() or "_enter_dual_level" in rewriter.flow.names:
            raise Decline("forward-mode differentiation is in use")
        _check_sizes(site)
        problem = _typical_problem(site)
        if decline := objection(site, problem):
            raise decline
        rewriter.prepare(site)
    except Decline as reason:
        return report_declined(anchor, reason)
    return report_fused(anchor, site, plan(problem).name)


def _find_site(anchor: Node, flow: Dataflow) -> Site | None:
    if name_of(anchor) == SDPA:
        return match_sdpa(flow.result(anchor))
    if name_of(anchor).strip("_") == "exp" and flow.names.isdisjoint(NORMALISERS):
        return None
    softmax = find_softmax(flow.result(anchor))
    return softmax and match(softmax)


def _check_sizes(site: Site) -> None:
    """A symbolic size is judged by the value that it was traced with, since the pass adds no guard."""
    inputs = [example_of(node) for node in site.output.flow.nodes if node.op == "placeholder"]
    if any(abs(estimate(number, inputs)) >= MAX_SIZE for number in site.axes.values()):
        raise Decline(f"a size of the scores is not below {MAX_SIZE:,}")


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
    call = Call(query, key, value, ints=ints, dropout_p=0.1 if site.dropout_p else 0.0, variant=site.variant.text)
    return Problem(call, Scores(site.variant, scores_shape(call), (), ints, (), device), allows_tf32(site.dtype))
