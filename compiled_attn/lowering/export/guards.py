"""Conditions on dynamic sizes that tracing has relied on. A runtime without Python checks none of them."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import sympy
import torch
from torch.fx import GraphModule

from compiled_attn.lowering.hook import our_calls
from compiled_attn.torch_internals.compiler import guard_texts
from compiled_attn.torch_internals.eager import tree_leaves

if TYPE_CHECKING:
    from torch.export import ExportedProgram

# A copy shares its symbols with the original, so a second attempt would take the first one's guards for exported ones.
_refusals: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


class DynamicSizes:
    """As a program has them before it is lowered."""

    def __init__(self, program: ExportedProgram) -> None:
        self._sizes = _dynamic_sizes(program)
        self._shape_env: Any = next((size.shape_env for size in self._sizes.values()), None)
        self._guards = [guard.expr for guard in self._shape_env.guards] if self._shape_env else []
        self._neighbours = self._near_the_example()
        for x in _inputs(program).values():
            if (mode := getattr(x, "fake_mode", None)) and mode.shape_env and mode.shape_env in _refusals:
                raise RuntimeError(_refusals[mode.shape_env])

    def check(self, lowered: ExportedProgram) -> None:
        if self._sizes and (refusal := self._what_is_lost(lowered)):
            _refusals[self._shape_env] = refusal
            raise RuntimeError(refusal)

    def _what_is_lost(self, lowered: ExportedProgram) -> str | None:
        if fixed := self._sizes.keys() - _dynamic_sizes(lowered).keys():
            return f"lowering fixed these dynamic sizes, as (input, dim): {sorted(fixed)}"
        # Inequalities mostly say that a size is not 1, or choose a copy, and the graph is right without them too.
        for guard in self._shape_env.guards[len(self._guards) :]:
            if isinstance(guard.expr, sympy.Eq) and any(self._fails([guard.expr], x) for x in self._neighbours):
                return f"lowering relied on {guard.expr}, which only some sizes meet; export an example that does not"
        return None

    def _near_the_example(self) -> list[dict[Any, Any]]:
        """Other values of the symbols that the program was exported for."""
        symbols = (x for x in self._sizes.values() if x.expr.is_Symbol and x.hint is not None)
        example = {x.expr: sympy.Integer(x.hint) for x in symbols}
        steps = ((symbol, value + step) for symbol, value in example.items() for step in (1, -1))
        near = (example | {symbol: value} for symbol, value in steps if value in self._shape_env.var_to_range[symbol])
        return [values for values in near if not self._fails(self._guards, values)]

    def _fails(self, guards: Sequence[Any], values: dict[Any, Any]) -> bool:
        return any(self._shape_env.replace(guard).xreplace(values) is sympy.false for guard in guards)


def check_floats(program: ExportedProgram, fused: GraphModule) -> None:
    """An op's float keeps the value that it was traced with. Only a guard's text says that it came from a size."""
    arguments = tree_leaves([(call.args, call.kwargs) for call in our_calls(fused)])
    endings = tuple(f" == {each}" for each in arguments if isinstance(each, float) and each)
    if guard := next((text for text in guard_texts(program) if text.endswith(endings)), None):
        raise ValueError(
            f"attention's scale and softcap cannot depend on a dynamic size, since export fixes them: {guard}. "
            "Multiply the query by such a scale instead"
        )


def _inputs(program: ExportedProgram) -> dict[str, Any]:
    return {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}


def _dynamic_sizes(program: ExportedProgram) -> dict[tuple[str, int], Any]:
    shapes = {name: x.shape for name, x in _inputs(program).items() if isinstance(x, torch.Tensor)}
    sizes: dict[Any, Any] = {(name, dim): size for name, shape in shapes.items() for dim, size in enumerate(shape)}
    return {place: x.node for place, x in sizes.items() if isinstance(x, torch.SymInt) and not x.node.expr.is_number}
