"""Records the instructions of a kernel's function.

A loop's body runs twice. Where the second run uses a value of the first, the loop carries it.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

from loomgrad.dtype import DType, dtypes
from loomgrad.ops.registry import ValueType
from loomgrad.settings import scoped
from loomgrad.tile.ir import Axis, Kind, Node
from loomgrad.uop.lines import users_line

_active: ContextVar[Trace | None] = ContextVar("tile trace", default=None)


class Step(NamedTuple):
    """One run of a loop's body."""

    loops: Sequence[Node]
    nodes: list[Node]
    handles: list[weakref.ref[Any]]


class Trace:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.outputs: list[ValueType] = []
        self.open_loops: list[Node] = []
        self.has_grid = False
        self.handles: list[weakref.ref[Any]] = []
        """The Python objects that stand for the nodes."""
        self._after: dict[Node, Node | None] = {}  # what the nodes of ended loops have become

    def add(
        self,
        kind: Kind,
        dtype: DType = dtypes.void,
        shape: Sequence[Axis] = (),
        inputs: Sequence[Node] = (),
        arg: Any = None,
    ) -> Node:
        if len(shape) > 2:
            raise ValueError(f"a tile has at most two axes, not {len(shape)}: loop over the others")
        for axis in shape:
            if isinstance(axis, Node):
                self._usable(axis)
        node = Node(kind, dtype, tuple(shape), tuple(map(self._usable, inputs)), arg, users_line())
        self.nodes.append(node)
        return node

    def _usable(self, node: Node) -> Node:
        while node in self._after:
            if (later := self._after[node]) is None:
                raise ValueError(
                    f"the tile of line {_number(node)} is used after its loop has ended. Only one"
                    " that the loop also reads can be, and it needs a value from before the loop."
                )
            node = later
        return node

    @contextmanager
    def step(self, loops: Sequence[Node]) -> Iterator[Step]:
        """Collects one run of the body of these loops, which are the latest nodes."""
        first, handles, outer = len(self.nodes) - len(loops), len(self.handles), [*self.open_loops]
        self.open_loops += loops
        yield (step := Step(loops, [], []))
        if self.open_loops != [*outer, *loops]:
            refuse_early_exit(self)
        step.nodes[:], step.handles[:] = self.nodes[first:], self.handles[handles:]
        del self.nodes[first:], self.handles[handles:], self.open_loops[len(outer) :]

    def close_loops(self, first: Step, second: Step) -> None:
        """Keeps the second run as the body."""
        loop = second.loops[0]
        carries = _carries(first, second)
        if carries and loop.arg.is_grid:
            _refuse(loop, "is a grid, whose blocks run at once and so cannot pass values on")
        if _outlives(first):
            _refuse(loop, "keeps a tile for over one step: a step may use only the last one's")
        updates = []
        for (_, value), carry in carries.items():
            if value.kind == "loop":  # a next value becomes a variable, which a loop cannot be
                updates.append(value := Node("view", value.dtype, (), (value,), ()))
            updates.append(Node("update", inputs=(carry, value)))
        ends = [Node("end", inputs=(each,)) for each in reversed(second.loops)]
        self.nodes += [*carries.values(), *second.nodes, *updates, *ends]
        self.handles += second.handles
        self._after = dict.fromkeys(first.nodes + second.nodes) | self._after
        for (_, value), carry in carries.items():  # with no step, it would have two values
            is_ambiguous = sum(value is other for _, other in carries) > 1
            self._after[value] = None if is_ambiguous else carry


def _carries(first: Step, second: Step) -> dict[tuple[Node, Node], Node]:
    """By its initial and its next value, each variable. The second run now reads those."""
    loop, carries = second.loops[0], dict[tuple[Node, Node], Node]()
    if len(first.nodes) != len(second.nodes):
        _refuse_change(loop)
    later: dict[Any, Node] = dict(zip(first.nodes, second.nodes, strict=True))

    def source(before: Node, after: Node) -> Node:
        if later.get(before, before) is after:
            return after
        is_alike = (before.dtype, before.shape) == (after.dtype, after.shape)
        if before in later or after not in later or not is_alike:
            _refuse_change(loop)
        carry = Node("carry", before.dtype, before.shape, (before,), line=after.line)
        return carries.setdefault((before, later[after]), carry)

    for old, new in later.items():
        form = old.kind, old.dtype, tuple(later.get(x, x) for x in old.shape), len(old.inputs)
        if (*form, old.arg) != (new.kind, new.dtype, new.shape, len(new.inputs), new.arg):
            _refuse_change(loop)
        new.inputs = tuple(map(source, old.inputs, new.inputs))
    return carries


def _outlives(step: Step) -> bool:
    """Whether the program still holds a tile of the step before the last."""
    if all(each() is None for each in step.handles):
        return False
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        _ = frame.f_locals  # under a trace function, this copy may have been stale
    gc.collect()
    return any(each() is not None for each in step.handles)


def _number(node: Node) -> int:
    return node.line.number if node.line else 0


def _refuse(loop: Node, reason: str) -> NoReturn:
    raise ValueError(f"the loop of line {_number(loop)} {reason}")


def _refuse_change(loop: Node) -> NoReturn:
    _refuse(
        loop,
        "does something else in its second step. What it changes must be a tile that keeps its"
        " shape and dtype, as one from `tile.full` does, and not a Python value.",
    )


def refuse_early_exit(trace: Trace) -> NoReturn:
    _refuse(trace.open_loops[-1], "is left by `break` or `return`, which a kernel cannot do")


@contextmanager
def tracing() -> Iterator[Trace]:
    with scoped(_active, trace := Trace()):
        yield trace


def is_tracing() -> bool:
    return _active.get() is not None


def active_trace() -> Trace:
    if (trace := _active.get()) is None:
        raise RuntimeError("tiles exist only while a function under `@tile.kernel` runs")
    return trace
