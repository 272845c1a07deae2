"""The instructions of a tile kernel: a list in SSA form, in which loops open and end."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from loomgrad.dtype import DType, dtypes
from loomgrad.pickling import pickled_as
from loomgrad.uop.graph import UOp
from loomgrad.uop.lines import Line

# The comments give the inputs, and then the `arg`.
Kind: TypeAlias = Literal[
    "arange",  # 0, 1, 2...
    "apply",  # (*tiles), an elementwise expression of their `argument`s; they broadcast
    "view",  # (tile), for each of its axes the result's axis, or None if it has size 1
    "load",  # (*indices, mask?), Access
    "evaluate",  # (*positions, *values), Fused: an expression of the kernel that a template builds
    "reduce",  # (tile), the op and the axis
    "scan",  # (tile), the op and the axis
    "dot",  # (a, b, initial?)
    "stage",  # (tile), 0 or 1: an operand of a dot, in the memory that the dot reads
    "carry",  # (initial): a variable of the loop that follows
    "loop",  # (start, stop), Loop: its value is the positions of the current block
    "start",  # (loop): the current block's first position
    "stop",  # (loop): the position after its last
    "store",  # (*indices, mask?, value), Access
    "emit",  # (*positions, *values), Fused: that kernel's stores
    "update",  # (carry, value): the value for the next step, and for after the last
    "end",  # (loop)
]
Axis: TypeAlias = "int | Node"
"""A size, or the loop whose block it is."""


@pickled_as("tile loop")
class Loop(NamedTuple):
    size: int | None
    """Of a block. None leaves it to the compiler."""
    is_grid: bool
    longest: int = 0
    """The most positions that it can have."""
    stages: int | None = None
    """Of its software pipeline. None leaves it to the compiler."""


class Fused(NamedTuple):
    """`roots` with each group of `ranges` at a position, and with a value for each of `known`."""

    roots: tuple[UOp, ...]
    ranges: tuple[tuple[UOp, ...], ...]
    known: tuple[UOp, ...]
    is_padded: bool


@pickled_as("tile access")
class Access(NamedTuple):
    array: int
    shape: tuple[int, ...]
    is_strict: bool = True
    """Whether an index out of range is an error."""
    unproved: tuple[int, ...] = ()
    """The axes on which an index may be out of range."""
    code: int = 0
    """What the flag gets if one is. A store that races gives the next number."""


@dataclass(eq=False, repr=False, slots=True)
class Node:
    kind: Kind
    dtype: DType = dtypes.void
    shape: tuple[Axis, ...] = ()
    inputs: tuple[Node, ...] = ()
    arg: Any = None
    line: Line | None = None

    @property
    def axes(self) -> tuple[Axis, ...]:
        """Its shape without the ones."""
        return tuple(each for each in self.shape if each != 1)

    @property
    def indices(self) -> tuple[Node, ...]:
        return self.inputs[: len(self.arg.shape)]

    @property
    def mask(self) -> Node | None:
        rest = self.inputs[len(self.arg.shape) : len(self.inputs) - (self.kind == "store")]
        return rest[0] if rest else None

    def __repr__(self) -> str:
        return (
            f"block of line {self.line.number}" if self.kind == "loop" and self.line else self.kind
        )


def flatten(nodes: Sequence[Node]) -> tuple[tuple[Any, ...], ...]:
    """As plain data, in which a node is its position, and an axis that is a block has a tuple."""
    at = {node: number for number, node in enumerate(nodes)}
    shapes = [tuple(x if isinstance(x, int) else (at[x],) for x in each.shape) for each in nodes]
    return tuple(
        (node.kind, node.dtype, shape, tuple(map(at.get, node.inputs)), node.arg)
        for node, shape in zip(nodes, shapes, strict=True)
    )


def inflate(instructions: Iterable[tuple[Any, ...]]) -> list[Node]:
    nodes: list[Node] = []
    for kind, dtype, shape, inputs, arg in instructions:
        nodes.append(node := Node(kind, dtype, (), tuple(nodes[at] for at in inputs), arg))
        node.shape = tuple(x if isinstance(x, int) else nodes[x[0]] for x in shape)
    return nodes
