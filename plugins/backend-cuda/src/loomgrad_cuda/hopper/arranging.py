"""Brings a contraction's operands into a form that the copy engine can fetch."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from loomgrad.backend import (
    Contraction,
    Draft,
    Linear,
    Ops,
    Point,
    Ranges,
    UOp,
    kernel_name,
    max_volume,
)
from loomgrad_cuda.hopper.holes import VECTOR
from loomgrad_cuda.hopper.operands import BLOCK, DEPTH, Operand
from loomgrad_cuda.hopper.packing import pack, spacing
from loomgrad_cuda.hopper.windows import Window, join_windows, size_of

_FIRST_JOINED = 820  # numbers for the new ranges
_FEWEST_PRODUCTS = 1 << 27  # under this, a copy's launch costs more than it saves
_FEWEST_USES = 64  # of each element that is copied
_SHORTEST_LINE, _LONG_LINE, _FEWEST_CHANNELS = 32, 4 * BLOCK, 16


class Arrangement:
    """A contraction while its ranges are being joined and its operands copied.

    Operands and their `own` ranges are numbered: 0 for A and M, and 1 for B and N. If it is
    `choosy`, it also copies an image that could be read in place, but only slowly.
    """

    def __init__(self, kernel: Contraction, choosy: bool) -> None:
        self.kernel, self._choosy = kernel, choosy
        self.nodes, self.own, self.k = [kernel.a, kernel.b], [kernel.m, kernel.n], kernel.k
        self.packs: list[Draft] = []
        self._joins: dict[UOp, Ranges] = {}
        self._copied = 0
        self._padded: set[UOp] = set()  # buffers whose lines may be read past their ends

    def operands(self) -> tuple[Operand, Operand] | None:
        """None if copies would be needed that the product does not repay."""
        while pair := next(filter(self._runs_as_one, self._pairs()), None):
            self._join(pair)
        # The one that is harder to copy chooses the line, and the other follows.
        first, second = sorted((0, 1), key=self._claim, reverse=True)
        if self._in_place(first) is None:
            self._pack_first(first)
        if (leader := self._operand(first)) is None:
            return None
        follower = self._in_place(second)
        if follower is None or not (follower.transposed or _can_sum_along(leader, follower.line)):
            self._pack_second(second, leader)
        a, b, products = self._operand(0), self._operand(1), max_volume(self._all_ranges)
        repaid = not self.packs or products >= max(_FEWEST_PRODUCTS, self._copied * _FEWEST_USES)
        return (a, b) if a and b and repaid else None

    def placed(self, stores: Sequence[UOp]) -> list[UOp]:
        """Stores over the kernel's ranges, put in terms of the joined ones."""
        for axis, ranges in self._joins.items():
            if self.parts(axis)[0] not in self.kernel.k:
                product = self.kernel.product
                stores = Point().at(ranges, axis).knowing(product, product).all(stores)
        return list(stores)

    def parts(self, axis: UOp) -> Ranges:
        """The kernel's ranges that `axis` stands for."""
        if axis not in self._joins:
            return (axis,)
        return tuple(part for each in self._joins[axis] for part in self.parts(each))

    @property
    def _all_ranges(self) -> Ranges:
        return self.kernel.ranges + self.kernel.k

    def _operand(self, side: int) -> Operand | None:
        operand = Operand.of(self.nodes[side], self.own[side], self.k)
        return operand.with_whole_lines() if operand and operand.buffer in self._padded else operand

    def _in_place(self, side: int) -> Operand | None:
        """The operand as it is, unless its lines would be mostly empty."""
        operand = self._operand(side)
        if operand and operand.windows and self._choosy:
            slow = size_of(operand.line) % BLOCK and size_of(operand.line) < _LONG_LINE
            return None if slow else operand
        if operand and len(self.own[side] if operand.transposed else self.k) > 1:
            return operand if size_of(operand.line) >= _SHORTEST_LINE else None
        return operand

    def _windows(self, side: int) -> tuple[UOp, dict[UOp, Window]]:
        return join_windows(self.nodes[side], self.own[side], self.k)

    def _claim(self, side: int) -> tuple[bool, bool, int]:
        windowed, ready = bool(self._windows(side)[1]), self._in_place(side) is not None
        return windowed, ready, max_volume(self.own[side])

    def _pairs(self) -> list[tuple[UOp, UOp]]:
        """An outer range and an inner one. That along which the result runs stays innermost."""
        pairs = (p for ranges in (*self.own, self.k) for p in itertools.permutations(ranges, 2))
        return [pair for pair in pairs if self.parts(pair[0])[-1] is not self.kernel.n[-1]]

    def _runs_as_one(self, pair: tuple[UOp, UOp]) -> bool:
        outer, inner = pair
        for node in self.nodes:
            if not node.ranges.isdisjoint(pair):
                if node.op is not Ops.LOAD or not node.src[2].ranges.isdisjoint(pair):
                    return False
                strides = Linear.of(node.src[1]).terms
                if strides.get(outer) != strides.get(inner, 0) * size_of(inner):
                    return False
        return True

    def _join(self, ranges: Ranges, unit: int = 1) -> UOp:
        """Puts one range in the place of several, with zeros up to a multiple of `unit`."""
        size = -(-max_volume(ranges) // unit) * unit
        if len(ranges) == 1 and size == max_volume(ranges):
            return ranges[0]
        joined = UOp.range(size, _FIRST_JOINED + len(self._joins))
        self._joins[joined], point = ranges, Point().at(ranges, joined)
        self.nodes = [
            point.guard(node.ranges).where(point(node), 0).simplify() for node in self.nodes
        ]
        *self.own, self.k = (
            tuple(
                joined if axis is ranges[-1] else axis for axis in side if axis not in ranges[:-1]
            )
            for side in (*self.own, self.k)
        )
        return joined

    def _pack(self, side: int, line: UOp, unit: int = BLOCK) -> None:
        """Copies each element once, even if windows overlap, and writes their padding out."""
        others = (tuple(a for a in each if a is not line) for each in (self.own[side], self.k))
        node, windows = join_windows(self.nodes[side], *others)
        known = (*self.kernel.batch, *self.own[side], *self.k, *windows)
        across = [axis for axis in known if axis in node.ranges and axis is not line]
        across.sort(key=lambda axis: -spacing(node, axis))
        number = len(self.packs)
        name = kernel_name(self.kernel, f"pack{number}")
        own = [at for at, axis in enumerate(across) if axis in (*self.own[side], *windows)]
        spare = BLOCK * max_volume(across[own[-1] + 1 :]) if own else 0
        draft, copy = pack(name, number, node, tuple(across), line, unit, spare)
        self.packs.append(draft)
        self._copied += max_volume((*across, line))
        if unit == BLOCK:
            self._padded.add(copy.src[0])
        places = {axis: window.place for axis, window in windows.items()}
        self.nodes[side] = copy.substitute(places).simplify()

    def _pack_first(self, side: int) -> None:
        node, (_, found) = self.nodes[side], self._windows(side)
        windows = sorted(found.values(), key=lambda window: -spacing(node, window.tap))
        if windows:
            # An image is copied channels last. A few channels take in the outer taps too.
            ranges, last = self.k if windows[-1].tap in self.k else self.own[side], windows[-1]
            sliding = {axis for window in windows for axis in (window.position, window.tap)}
            channels = tuple(axis for axis in ranges if axis not in sliding)
            if max_volume(channels) < _FEWEST_CHANNELS:
                channels += tuple(window.tap for window in windows[:-1] if window.tap in ranges)
            if channels:
                if max_volume(channels) < BLOCK and last.dilation == 1:
                    self._pack_through(side, channels, last.tap)
                else:
                    self._pack(side, self._join(channels))
                return
        own, k = self._join(self.own[side]), self._join(self.k)
        self._pack(side, min(k, own, key=lambda axis: spacing(self.nodes[side], axis)))

    def _pack_through(self, side: int, channels: Ranges, tap: UOp) -> None:
        """Packs a few channels so closely that a line runs on through the next taps."""
        self._pack(side, inner := self._join(channels, VECTOR), VECTOR)
        line = self._join((tap, inner))
        if line not in self.k or size_of(line) % DEPTH == 0:  # what follows it is never summed
            self._padded.add(self.nodes[side].src[0])

    def _pack_second(self, side: int, leader: Operand) -> None:
        own = self._join(self.own[side])
        if not leader.transposed:
            lines = [leader.line, own]
        else:
            lines = [*self.k, own] if len(self.k) == 1 and not leader.windows else [own]
        self._pack(side, min(lines, key=lambda axis: spacing(self.nodes[side], axis)))


def _can_sum_along(leader: Operand, line: UOp) -> bool:
    """Whether the leader's blocks can have 64 elements along the other operand's line."""
    if not leader.transposed:
        return line is leader.line
    return leader.allows(line, BLOCK) and leader.ends_with(line)
