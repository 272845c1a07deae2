"""Graphs as text, for people."""

from __future__ import annotations

from typing import TYPE_CHECKING

from loomgrad.dtype import dtypes
from loomgrad.uop.op import MEMORY, Ops

if TYPE_CHECKING:
    from loomgrad.uop.node import UOp

_INFIX = {
    Ops.ADD: "+", Ops.SUB: "-", Ops.MUL: "*", Ops.FDIV: "/", Ops.IDIV: "//", Ops.MOD: "%",
    Ops.FLOORDIV: "//", Ops.FLOORMOD: "%", Ops.AND: "&", Ops.OR: "|", Ops.XOR: "^", Ops.SHL: "<<",
    Ops.SHR: ">>", Ops.CMPLT: "<", Ops.CMPLE: "<=", Ops.CMPEQ: "==", Ops.CMPNE: "!=",
}  # fmt: skip
_LONGEST = 2000  # shared nodes are repeated, so the full text can be exponentially long


def render(root: UOp) -> str:
    texts: dict[UOp, str] = {}
    for node in root.toposort():
        text = _render_one(node, [texts[source] for source in node.src])
        texts[node] = text if len(text) <= _LONGEST else text[:_LONGEST] + "..."
    return texts[root]


def _render_one(node: UOp, operands: list[str]) -> str:
    if node.op is Ops.CONST:
        return str(node.arg)
    if node.op is Ops.DEFINE_VAR:
        return str(node.arg.name)
    if node.op is Ops.BIND:
        return operands[0]
    if node.op is Ops.RANGE:
        return f"r{node.arg.number}"
    if node.op in MEMORY:
        return f"{node.op.name.lower()}{node.arg.slot}"
    if node.op in _INFIX:
        return f"({_INFIX[node.op].join(operands)})"
    name = node.dtype.name if node.op is Ops.CAST else node.op.name.lower()
    return f"{name}({', '.join(operands + ([] if node.arg is None else [repr(node.arg)]))})"


def describe(node: UOp) -> str:
    """An index expression in full, since it may stand in a shape; any other node alone."""
    if node.dtype is dtypes.index:
        return render(node)
    sources = "".join(f"{source.op.name}, " for source in node.src).removesuffix(" ")
    return f"UOp({node.op}, {node.dtype}, src=({sources}), arg={node.arg!r})"
