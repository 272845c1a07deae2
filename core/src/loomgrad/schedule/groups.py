"""A fusion group, which becomes one kernel: the values that it stores, and its reductions."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from loomgrad.ops.registry import loop_of
from loomgrad.plugin.target import Target
from loomgrad.schedule.costs import MOST_NODES, OWN_KERNEL, reduced_shape
from loomgrad.uop.graph import UOp
from loomgrad.uop.indexing import (
    Index,
    distinct_points,
    fresh_index,
    ranges_in,
)
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import extent, volume, volume_hint
from loomgrad.uop.shapes import count_hint, product, size_hint

REDUCED_NUMBERS, UNROLLED_NUMBERS = 100, 200  # the numbers of new ranges
_LONG_ROW = 1 << 15  # past this, rows too few to fill the device get a split reduction


@dataclass(slots=True)
class Use:
    """One use of a value in a kernel. It is never changed, but a frozen one is slow to make."""

    group: Group
    index: Index
    count: int
    """How many times it would be computed there."""
    innermost: UOp | None
    """The innermost loop around that place."""
    copies: int = 1
    """How many times its code would be written out."""
    masked: bool = False
    """Whether it is under padding, a gather or an unrolled reduction."""
    operand: bool = False
    """Whether it is part of a contraction's operand."""
    passes: frozenset[UOp | None] = frozenset([None])
    """The reductions that would each compute it as they go over a row; None for the stores."""
    reuse: float = math.inf
    """How many of a contraction's products each element of that operand enters."""

    def at(self, index: Index, masked: bool = False) -> Use:
        """The use that this one makes of a source."""
        if index == self.index and not masked:
            return self
        place = self.group, index, self.count, self.innermost, self.copies
        return Use(*place, self.masked or masked, self.operand, self.passes, self.reuse)


class Windows(NamedTuple):
    """How a convolution reads its input: all `ranges`, and those of the windows' `positions`."""

    channel: UOp
    positions: frozenset[UOp]
    ranges: frozenset[UOp]


@dataclass(eq=False)
class Group:
    """`root` is computed at `index`; `stored` has it and the kernel's other outputs."""

    root: UOp
    position: int
    device: str
    target: Target
    index: Index
    stored: dict[UOp, Index] = field(default_factory=dict)
    recomputation: int = 0
    """If it reads the inputs of checkpoints again, the latest turn among those."""
    reductions: set[UOp] = field(default_factory=set)
    has_contraction: bool = False
    rows: frozenset[UOp] = frozenset()
    reduced: Index = ()
    nodes: int = 0
    frontier: set[UOp] = field(default_factory=set)
    """The values that it reads, or has yet to decide on: a bound on its buffer arguments."""
    loaded: list[tuple[UOp, Index]] = field(default_factory=list)
    windows: Windows | None = None
    contiguous: UOp | None = None
    """The index along which its results must be contiguous, if any."""
    factors: set[UOp] = field(default_factory=set)
    """The inputs that its contraction's operands are made of."""
    prepacked: set[UOp] = field(default_factory=set)

    def accesses(self) -> list[tuple[UOp, Index]]:
        return [*self.stored.items(), *self.loaded]

    def note_windows(self, unfold: UOp, index: Index) -> None:
        """Records a convolution's UNFOLD. The channel axis precedes the first windowed axis."""
        axis, known = unfold.arg.axis, self.windows.positions if self.windows else frozenset()
        if axis >= 2:
            ranges = UOp.sink(*index).ranges
            self.windows = Windows(index[axis - 1], known | index[axis].ranges, ranges)

    @cached_property
    def ranges(self) -> Index:
        return ranges_in(self.index)

    @property
    def is_sequential(self) -> bool:
        return self.root.op in (Ops.SCAN, Ops.SCATTER)

    def is_like(self, node: UOp) -> bool:
        """Whether it has a point for each element of `node`."""
        return self.root.op not in OWN_KERNEL and product(self.root.shape) == product(node.shape)

    def has_room(self, node: UOp) -> bool:
        own = int(node not in self.frontier)  # if it would be stored here without being read
        spare = min(max(self.target.max_buffers - 5, own), 3)  # the rest is for scratch memory
        sources, further = len(node.src), 0
        if node.op is Ops.NAMED:
            sources, further = sum(x.device is not None for x in node.src), node.arg.results - 1
        arguments = len(self.frontier) + len(self.stored) + sources + further
        return self.nodes < MOST_NODES and arguments + spare <= self.target.max_buffers

    def refusal(self, reduce: UOp, use: Use) -> str | None:
        """Why `reduce` cannot be computed in this kernel, if it cannot."""
        if use.masked or self.is_sequential:
            return "its consumer reads it under a mask or in sequence"
        if (points := distinct_points(use.index)) is None:
            return "its consumer would compute elements more than once"
        is_rigid = reduce.op is Ops.NAMED and not loop_of(reduce).takes_any_epilogue
        if is_rigid and set(ranges_in(use.index)) != set(self.ranges):
            return "its consumer reshapes it, and a claimed kernel can only permute"
        if is_rigid and points != product(reduce.shape):
            return "its consumer takes only a part of it, and a claimed kernel stores it whole"
        if self.reductions:
            alike = self._is_row(use) and reduced_shape(reduce) == tuple(map(extent, self.reduced))
            is_new = reduce not in self.reductions
            if not alike or (is_new and (self.has_contraction or reduce.op is Ops.NAMED)):
                return "its consumer has another reduction"
        elif points != volume(self.ranges):
            if reduce.op is Ops.NAMED:
                return "it is a contraction that its consumer broadcasts"
            rows = size_hint(points)
            row = max(count_hint(reduced_shape(reduce)), volume_hint(self.ranges) // rows)
            if row > _LONG_ROW and rows < 2 * self.target.cores:
                return "its rows are too few and too long for one kernel"
        return None

    def admit(self, reduce: UOp, use: Use) -> None:
        if not self.reductions:
            self.rows = _rows(use.index)
            used = UOp.sink(*use.index).ranges
            columns = tuple(axis for axis in self.ranges if axis not in used)
            # Sharing ranges lets a template see that two passes over a row read the same values.
            mirrored = tuple(map(extent, columns)) == reduced_shape(reduce)
            self.reduced = (
                columns if mirrored else fresh_index(reduced_shape(reduce), REDUCED_NUMBERS)
            )
        self.reductions.add(reduce)
        self.has_contraction |= reduce.op is Ops.NAMED

    def can_store(self, node: UOp, use: Use, ends_reduction: bool) -> bool:
        """Whether this kernel computes each element of `node` once, and so can also store it."""
        size = product(node.shape)
        if use.masked or use.operand or self.is_sequential or distinct_points(use.index) != size:
            return False
        once = size == volume(self.ranges) or ends_reduction or self._is_row(use)
        return once and UOp.sink(*use.index).ranges <= set(self.ranges)

    def _is_row(self, use: Use) -> bool:
        return bool(self.reductions) and _rows(use.index) == self.rows


def _rows(index: Index) -> frozenset[UOp]:
    return frozenset(entry for entry in index if entry.ranges)
