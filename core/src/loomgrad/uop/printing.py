"""Graphs as text, for people."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from loomgrad.dtype import dtypes
from loomgrad.uop.opcodes import MEMORY, Ops

if TYPE_CHECKING:
    from loomgrad.uop.graph import UOp

_INFIX = {
    Ops.ADD: "+", Ops.SUB: "-", Ops.MUL: "*", Ops.FDIV: "/", Ops.IDIV: "//", Ops.MOD: "%",
    Ops.FLOORDIV: "//", Ops.FLOORMOD: "%", Ops.AND: "&", Ops.OR: "|", Ops.XOR: "^", Ops.SHL: "<<",
    Ops.SHR: ">>", Ops.CMPLT: "<", Ops.CMPLE: "<=", Ops.CMPEQ: "==", Ops.CMPNE: "!=",
}  # fmt: skip
_LONGEST = 2000  # shared nodes are repeated, so the full text can be exponentially long


def render(root: UOp) -> str:
    texts: dict[UOp, str] = {}
    for node in root.toposort():
        text = render_node(node, [texts[source] for source in node.src])
        texts[node] = text if len(text) <= _LONGEST else text[:_LONGEST] + "..."
    return texts[root]


def render_node(node: UOp, operands: list[str]) -> str:
    """One node in infix form, given the text of each source."""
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


def listing(instructions: Iterable[UOp]) -> Iterator[str]:
    """A line for each instruction of a program, indented by its block. Constants are inline."""
    names: dict[UOp, str] = {}
    depth, numbers = 1, itertools.count()
    for node in instructions:
        operands = [names[source] for source in node.src]
        text = render_node(node, operands)
        if node.op in (Ops.CONST, Ops.DEFINE_VAR):
            names[node] = text
            continue
        lanes = "".join(f"x{size}" for size in node.shape)
        if node.op in MEMORY:
            names[node], text = text, f"{text}: {node.dtype.name}[{node.arg.size}]"
        elif node.op is Ops.RANGE:
            names[node], text = text, f"for {text} below {operands[0]}"
        elif node.dtype is dtypes.void:
            names[node], text = node.op.name.lower(), "end" if node.op is Ops.END else text
        else:
            names[node] = f"v{next(numbers)}"
            text = f"{names[node]}: {node.dtype.name}{lanes} = {text}"
        depth -= node.op is Ops.END
        yield "  " * depth + text
        depth += node.op in (Ops.RANGE, Ops.IF)


def describe(node: UOp) -> str:
    """An index expression in full, since it may stand in a shape; any other node alone."""
    if node.dtype is dtypes.index:
        return render(node)
    sources = "".join(f"{source.op.name}, " for source in node.src).removesuffix(" ")
    return f"UOp({node.op}, {node.dtype}, src=({sources}), arg={node.arg!r})"
