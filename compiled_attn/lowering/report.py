"""What became of each attention, as data that prints as a table."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch.fx import Node

from compiled_attn.lowering.graph.dataflow import Value
from compiled_attn.lowering.graph.decline import Decline
from compiled_attn.lowering.graph.read import name_of
from compiled_attn.lowering.graph.sizes import Size
from compiled_attn.lowering.graph.views import CASTS, is_selection, is_view
from compiled_attn.lowering.sites.lift.operands import BlockLists, Operand
from compiled_attn.lowering.sites.site import Site
from compiled_attn.variant.expression import SCORE, Expr, substitute, walk
from compiled_attn.variant.masking import split_masks
from compiled_attn.variant.readable import readable
from compiled_attn.variant.variant import Variant

_TORCH_FOLDER = Path(torch.__file__).parent


@dataclasses.dataclass(frozen=True)
class SiteReport:
    """One softmax, or one call of a library's attention. A field that does not apply, or is not known, is None."""

    source: str | None  # file:line
    module: str | None
    fused: bool
    kernel: str | None = None
    score: str | None = None  # of query i and key j
    mask: str | None = None  # what must hold for the key to be kept
    reason: str | None = None  # why it is not fused
    advice: str | None = None
    obstacle: str | None = None  # the op that stood in the way, and its file:line
    stored: tuple[str, ...] = ()  # the tensors with an element for each query and key that the kernel reads
    copied: tuple[str, ...] = ()  # those that are cast, joined or copied for the kernel

    def __str__(self) -> str:
        source, module, outcome, details = self._cells()
        return f"{source}{module and f' ({module})'}: {outcome}: {details}"

    def _cells(self) -> tuple[str, str, str, str]:
        place = Path(self.source or "unknown").name, self.module or ""
        if self.fused:
            costs = {"stored": self.stored, "copied": self.copied}
            notes = (f"; {cost}: {', '.join(names)}" for cost, names in costs.items() if names)
            return *place, f"fused, {self.kernel}", f"{self.score}{_after(' where ', self.mask)}{''.join(notes)}"
        op, _, source = (self.obstacle or "").partition(" at ")
        culprit = self.obstacle and f"{op}{_after(' at ', Path(source).name)}"
        return *place, "not fused", f"{self.reason}{_after(': ', culprit)}{_after('; ', self.advice)}"


def _after(separator: str, text: str | None) -> str:
    return f"{separator}{text}" if text else ""


class Report(tuple[SiteReport, ...]):
    _is_pass_on: bool

    def __new__(cls, sites: Iterable[SiteReport], is_pass_on: bool = True) -> Report:
        report = super().__new__(cls, sites)
        report._is_pass_on = is_pass_on
        return report

    def __repr__(self) -> str:
        if not self:
            return "No attention to fuse was found. Calls of compiled_attn's own functions are not listed."
        rows = [("Source", "Module", "Outcome", "Details"), *(site._cells() for site in self)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        total = f"{sum(site.fused for site in self)} of {len(self)} fused"
        if not self._is_pass_on:
            total += " once the pass is on. It is off now, so torch.compile fuses none; call compiled_attn.enable()."
        return "\n".join([*lines, total])


def report_fused(anchor: Node, site: Site, kernel: str, copied: Iterable[Value]) -> SiteReport:
    # An addend is only guessed to be a mask, so it reads as the sum that it is.
    guesses = {node: node.args[0] for node in walk(site.variant.score) if node.op == "mask"}
    masking, score = split_masks(substitute(site.variant.score, guesses))
    operands, product = site.operands, Expr("input", SCORE.kind, value="dot(q, k)")
    names = {f"tensor{slot}": _name(operand) for slot, operand in enumerate(operands.tensors)}
    for kind, numbers in (("int", operands.ints), ("float", operands.floats)):
        names |= {f"{kind}{slot}": f"({number})" if number.args else str(number) for slot, number in enumerate(numbers)}
    scaled = product * (site.scale if isinstance(site.scale, int | float) else Expr("input", SCORE.kind, value="scale"))
    dense = (slot for slot in range(len(operands.tensors)) if operands.is_dense(slot, site.variant.loads))
    return SiteReport(
        *_place(anchor),
        fused=True,
        kernel=kernel,
        score=readable(substitute(score, {SCORE: scaled}), names) + (", with sinks" if site.sinks is not None else ""),
        mask=readable(masking.clear, names) if masking else None,
        stored=tuple({names[f"tensor{slot}"]: None for slot in dense}),
        copied=tuple({_name(Operand(value)): None for value in copied}),
    )


def report_packed(anchor: Node, variant: Variant, ints: Sequence[int], kernel: str) -> SiteReport:
    masking, names = split_masks(variant.score)[0], {f"int{slot}": str(value) for slot, value in enumerate(ints)}
    mask = readable(masking.clear, names | {"int0": "keys - queries"}) if masking else None
    return SiteReport(*_place(anchor), fused=True, kernel=kernel, score="dot(q, k) * scale, packed", mask=mask)


def report_declined(anchor: Node, decline: Decline) -> SiteReport:
    node = decline.obstacle
    obstacle = None if node is None else f"`{_op_name(node)}`{_after(' at ', _place(node)[0])}"
    return SiteReport(*_place(anchor), fused=False, reason=decline.reason, advice=decline.advice, obstacle=obstacle)


def _op_name(node: Node) -> str:
    return {"output": "return", "placeholder": "an input"}.get(node.op) or name_of(node).strip("_")


def _place(node: Node) -> tuple[str | None, str | None]:
    """The innermost line outside torch, and the innermost module."""
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if _TORCH_FOLDER not in Path(frame[0]).parents] or frames
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    # Dynamo writes "L['self'].layers.0" or "L['self']._modules['layers']._modules['0']".
    parts = (
        [part for part in re.findall(r"\w+", paths[-1]) if part not in ("L", "G", "self", "_modules")] if paths else []
    )
    return ":".join(own[-1]) if own else None, ".".join(parts) or None


def _name(operand: Operand | BlockLists | Size) -> str:
    if isinstance(operand, BlockLists):
        return "block"
    if not isinstance(operand, Operand):
        return f"({operand})"
    value = operand.value
    while value.op in CASTS or (is_view(value) and not is_selection(value)):
        value = value.inputs[0]
    # Dynamo names an input after its path, as in "l_self_modules_attn_parameters_bias_".
    return re.sub(r"^(.*_(parameters|buffers)|[lg](_kwargs)?)_|_$", "", value.maker.name.lower())
