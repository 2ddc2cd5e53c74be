"""The string in which a variant crosses an op's boundary, and so reaches exported programs and cache keys.

It is `v1`, then the nodes, arguments first, separated by spaces. A node refers to earlier ones by position:

    v1 j i le:0,1 score constant:float:-inf where:2,3,4

It holds no quote, backslash or newline, because AOTInductor pastes strings into C++ as they are.
"""

from __future__ import annotations

import re

from compiled_attn.variant import bounds
from compiled_attn.variant.expression import AXES, SCORE, Expr, apply, constant, load, scalar, walk
from compiled_attn.variant.primitives import PRIMITIVES, Kind

VERSION = 1
MAX_NODES = 512
_MAX_NODE_LENGTH = 64
_INPUTS = {node.value: node for node in (SCORE, *AXES)}


def to_text(root: Expr) -> str:
    positions = {node: position for position, node in enumerate(walk(root))}
    words = [f"v{VERSION}"]
    for node in positions:
        args = ",".join(str(positions[arg]) for arg in node.args)
        if node.op == "input":
            words.append(node.value)
        elif node.op in PRIMITIVES:
            words.append(f"{node.op}:{args}")
        else:
            value = int(node.value) if node.kind is Kind.BOOL else node.value
            words.append(f"{node.op}:{node.kind.value}:{value!r}" + (f":{args}" if node.op == "load" else ""))
    return " ".join(words)


def from_text(text: str) -> Expr:
    version, *words = text.split(" ", MAX_NODES + 1)
    if version != f"v{VERSION}":
        if re.fullmatch(r"v[0-9]{1,6}", version):
            raise ValueError(f"variant has format {version}, and this compiled_attn reads v{VERSION}; upgrade it")
        raise ValueError(f"variant must start with its format version, got {text[:20]!r}")
    if not 0 < len(words) <= MAX_NODES:
        raise ValueError(f"variant must have between 1 and {MAX_NODES} nodes")
    nodes: list[Expr] = []
    for word in words:
        try:
            nodes.append(_parse_node(word, nodes))
        except (ValueError, KeyError, IndexError, TypeError) as error:
            raise ValueError(f"variant has a malformed node {word[:_MAX_NODE_LENGTH]!r}") from error
    return nodes[-1]


def _parse_node(word: str, earlier: list[Expr]) -> Expr:
    def references(field: str) -> list[Expr]:
        return [earlier[_natural(position)] for position in field.split(",") if field]

    if len(word) > _MAX_NODE_LENGTH:
        raise ValueError("too long")
    match word.split(":"):
        case [name]:
            return _INPUTS[name]
        case [op, args]:
            return apply(op, *references(args))
        case ["constant", "float", value]:
            return constant(float(value), Kind.FLOAT)
        case ["constant", "int" | "bool" as kind, value] if bounds.INT64.low <= int(value) <= bounds.INT64.high:
            return constant(int(value), Kind(kind))
        case ["scalar", "int" | "float" as kind, slot]:
            return scalar(_natural(slot), Kind(kind))
        case ["load", kind, slot, args] if all(index.kind is Kind.INT for index in references(args)):
            return load(_natural(slot), Kind(kind), references(args))
    raise ValueError("unknown form")


def _natural(text: str) -> int:
    if not text.isdecimal():
        raise ValueError("not a natural number")
    return int(text)
