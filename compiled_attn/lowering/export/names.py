"""Checks the texts of an exported program that torch pastes into Python and C++ without escaping them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from compiled_attn.lowering.hook import our_calls
from compiled_attn.torch_internals.eager import TreeSpec, tree_leaves

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def check_names(program: ExportedProgram) -> None:
    inputs = program.call_spec.in_spec
    texts = {
        "a parameter's or buffer's name": [spec.target for spec in program.graph_signature.input_specs],
        "an input's name or key": tree_leaves(list(_keys(inputs))),
        "a string passed to compiled_attn": tree_leaves([(x.args, x.kwargs) for x in our_calls(program.graph_module)]),
    }
    for what, each in texts.items():
        for text in each:
            if isinstance(text, str) and not (text.isprintable() and set(text).isdisjoint("\"'\\")):
                raise ValueError(f"{what} must be printable, with no quote or backslash, got {text!r}")
    for name in inputs.child(1).context:
        if not name.isidentifier():
            raise ValueError(f"a keyword argument's name must be an identifier, got {name!r}")


def _keys(inputs: TreeSpec) -> Iterator[object]:
    yield inputs.context
    for child in inputs.children():
        yield from _keys(child)
