"""An expression as people write it."""

from __future__ import annotations

from collections.abc import Mapping

from compiled_attn.variant.expression import ZERO, Expr, walk

# Spelling and precedence.
_INFIX = {
    "or": ("or", 1),
    "and": ("and", 2),
    **{op: (sign, 4) for op, sign in (("lt", "<"), ("le", "<="), ("eq", "=="))},
    **{op: (sign, 5) for op, sign in (("add", "+"), ("add_half", "+"), ("sub", "-"))},
    **{op: (sign, 6) for op, sign in (("mul", "*"), ("div", "/"), ("floordiv", "//"), ("mod", "%"))},
}
_PREFIX = {"not": ("not ", 3), "neg": ("-", 7)}
_ATOM = 8
_LONGEST = 400  # a node that is used twice is written twice, which can grow without bound


def readable(root: Expr, names: Mapping[str, str]) -> str:
    """`names` replaces those of the operands, such as "tensor0" and "int1"."""
    written: dict[Expr, tuple[str, int]] = {}

    def operand(node: Expr, precedence: int = 0) -> str:
        text, own = written[node]
        return text if own >= precedence else f"({text})"

    for node in walk(root):
        precedence = _ATOM
        if node.op in _INFIX:
            sign, precedence = _INFIX[node.op]
            is_associative = node.op in ("and", "or", "add", "add_half")
            text = (
                f"{operand(node.args[0], precedence)} {sign} {operand(node.args[1], precedence + (not is_associative))}"
            )
        elif node.op in _PREFIX:
            sign, precedence = _PREFIX[node.op]
            text = sign + operand(node.args[0], precedence)
        elif node.op in ("mask", "to_float"):
            text, precedence = written[node.args[0]]
        elif node.op == "load":
            indices = ", ".join(operand(index) for index in node.args if index is not ZERO)
            text = names[f"tensor{node.value}"] + (indices and f"[{indices}]")
        elif node.args:
            text = f"{node.op}({', '.join(map(operand, node.args))})"
        else:
            text = f"{node.value:.4g}" if isinstance(node.value, float) else names.get(repr(node), repr(node))
        written[node] = (text, precedence) if len(text) <= _LONGEST else ("...", _ATOM)
    return operand(root)
