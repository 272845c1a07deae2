"""Makes a GEMM's operands loadable by TMA: merges contiguous ranges, and packs where it must."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from loomgrad.backend import (
    Contraction,
    Draft,
    Ops,
    Point,
    Ranges,
    UOp,
    extent,
    kernel_name,
    symbolic_stride,
    tidy,
    volume,
    volume_hint,
)
from loomgrad_cuda.hopper.packing import memory_stride, pack
from loomgrad_cuda.hopper.sizes import round_up, usual_size
from loomgrad_cuda.hopper.template_slots import VECTOR
from loomgrad_cuda.hopper.tma import BOX, WGMMA_K, TMAOperand
from loomgrad_cuda.hopper.windows import Window, merge_windows

_FIRST_MERGED = 820  # numbers for the new ranges
_FEWEST_PRODUCTS = 1 << 27  # under this, a copy's launch costs more than it saves
_FEWEST_USES = 64  # of each element that is copied
_SHORTEST_LINE, _LONG_LINE, _FEWEST_CHANNELS = 32, 4 * BOX, 16


class OperandPlan:
    """A GEMM's operands and ranges, as ranges are merged and operands packed.

    Operands and their `own` ranges are numbered: 0 for A and M, and 1 for B and N. With
    `packs_slow_images`, it also packs an image that TMA could read in place, but only slowly.
    """

    def __init__(self, kernel: Contraction, packs_slow_images: bool) -> None:
        self.kernel, self._packs_slow_images = kernel, packs_slow_images
        self.nodes, self.own, self.k = [kernel.a, kernel.b], [kernel.m, kernel.n], kernel.k
        self.packs: list[Draft] = []
        self._merges: dict[UOp, Ranges] = {}
        self._copied = 0
        self._padded: set[UOp] = set()  # buffers whose lines may be read past their ends

    def operands(self) -> tuple[TMAOperand, TMAOperand] | None:
        """A and B, or None if packing them would cost more than it saves."""
        while pair := next(filter(self._can_merge, self._pairs()), None):
            self._merge(pair)
        # The leader, which is harder to pack, chooses the contiguous range, and the other follows.
        first, second = sorted((0, 1), key=self._priority, reverse=True)
        if self._in_place(first) is None:
            self._pack_leader(first)
        if (leader := self._operand(first)) is None:
            return None
        follower = self._in_place(second)
        if follower is None or not (follower.transposed or _can_sum_along(leader, follower.line)):
            self._pack_follower(second, leader)
        a, b, products = self._operand(0), self._operand(1), volume_hint(self._all_ranges)
        is_worthwhile = not self.packs or products >= max(
            _FEWEST_PRODUCTS, self._copied * _FEWEST_USES
        )
        return (a, b) if a and b and is_worthwhile else None

    def rewrite_stores(self, stores: Sequence[UOp]) -> list[UOp]:
        """Rewrites stores over the kernel's ranges in terms of the merged ones."""
        for axis, ranges in self._merges.items():
            if self.merged_from(axis)[0] not in self.kernel.k:
                product = self.kernel.product
                stores = Point().at(ranges, axis).knowing(product, product).all(stores)
        return list(stores)

    def merged_from(self, axis: UOp) -> Ranges:
        """The kernel's ranges that `axis` stands for."""
        if axis not in self._merges:
            return (axis,)
        return tuple(part for each in self._merges[axis] for part in self.merged_from(each))

    @property
    def _all_ranges(self) -> Ranges:
        return self.kernel.ranges + self.kernel.k

    def _operand(self, side: int) -> TMAOperand | None:
        operand = TMAOperand.of(self.nodes[side], self.own[side], self.k)
        return operand.with_whole_lines() if operand and operand.buffer in self._padded else operand

    def _in_place(self, side: int) -> TMAOperand | None:
        """The operand as it is, unless its lines would be mostly empty."""
        operand = self._operand(side)
        if operand and operand.windows and self._packs_slow_images:
            slow = usual_size(operand.line) % BOX and usual_size(operand.line) < _LONG_LINE
            return None if slow else operand
        if operand and len(self.own[side] if operand.transposed else self.k) > 1:
            return operand if usual_size(operand.line) >= _SHORTEST_LINE else None
        return operand

    def _windows(self, side: int) -> tuple[UOp, dict[UOp, Window]]:
        return merge_windows(self.nodes[side], self.own[side], self.k)

    def _priority(self, side: int) -> tuple[bool, bool, int]:
        windowed, ready = bool(self._windows(side)[1]), self._in_place(side) is not None
        return windowed, ready, volume_hint(self.own[side])

    def _pairs(self) -> list[tuple[UOp, UOp]]:
        """Outer and inner ranges that might merge. The result's contiguous one stays innermost."""
        pairs = (p for ranges in (*self.own, self.k) for p in itertools.permutations(ranges, 2))
        return [pair for pair in pairs if self.merged_from(pair[0])[-1] is not self.kernel.n[-1]]

    def _can_merge(self, pair: tuple[UOp, UOp]) -> bool:
        for node in self.nodes:
            if not node.ranges.isdisjoint(pair):
                if node.op is not Ops.LOAD or not node.src[2].ranges.isdisjoint(pair):
                    return False
                far, near = (symbolic_stride(node.src[1], axis) for axis in pair)
                if near is None or near == 0 or far != tidy(near * extent(pair[1])):
                    return False
        return True

    def _merge(self, ranges: Ranges, unit: int = 1) -> UOp:
        """Puts one range in the place of several, with zeros up to a multiple of `unit`."""
        size = round_up(volume(ranges), unit)
        if len(ranges) == 1 and size == volume(ranges):
            return ranges[0]
        merged = UOp.range(size, _FIRST_MERGED + len(self._merges))
        self._merges[merged], point = ranges, Point().at(ranges, merged)
        self.nodes = [
            point.guard(node.ranges).where(point(node), 0).simplify() for node in self.nodes
        ]
        *self.own, self.k = (
            tuple(
                merged if axis is ranges[-1] else axis for axis in side if axis not in ranges[:-1]
            )
            for side in (*self.own, self.k)
        )
        return merged

    def _pack(self, side: int, line: UOp, unit: int = BOX) -> None:
        """Copies each element once, even if windows overlap, and writes their padding out."""
        others = (tuple(a for a in each if a is not line) for each in (self.own[side], self.k))
        node, windows = merge_windows(self.nodes[side], *others)
        known = (*self.kernel.batch, *self.own[side], *self.k, *windows)
        across = [axis for axis in known if axis in node.ranges and axis is not line]
        across.sort(key=lambda axis: -memory_stride(node, axis))
        number = len(self.packs)
        name = kernel_name(self.kernel, f"pack{number}")
        own = [at for at, axis in enumerate(across) if axis in (*self.own[side], *windows)]
        spare = BOX * volume(across[own[-1] + 1 :]) if own else 0
        draft, copy = pack(name, number, node, tuple(across), line, unit, spare)
        self.packs.append(draft)
        self._copied += volume_hint((*across, line))
        if unit == BOX:
            self._padded.add(copy.src[0])
        places = {axis: window.place for axis, window in windows.items()}
        self.nodes[side] = copy.substitute(places).simplify()

    def _pack_leader(self, side: int) -> None:
        node, (_, found) = self.nodes[side], self._windows(side)
        windows = sorted(found.values(), key=lambda window: -memory_stride(node, window.tap))
        if windows:
            # An image is packed channels last. With few channels, the outer taps are merged into
            # them.
            ranges, last = self.k if windows[-1].tap in self.k else self.own[side], windows[-1]
            sliding = {axis for window in windows for axis in (window.position, window.tap)}
            channels = tuple(axis for axis in ranges if axis not in sliding)
            if volume_hint(channels) < _FEWEST_CHANNELS:
                channels += tuple(window.tap for window in windows[:-1] if window.tap in ranges)
            if channels:
                if (
                    isinstance(count := volume(channels), int)
                    and count < BOX
                    and last.dilation == 1
                ):
                    self._pack_few_channels(side, channels, last.tap)
                else:
                    self._pack(side, self._merge(channels))
                return
        own, k = self._merge(self.own[side]), self._merge(self.k)
        self._pack(side, min(k, own, key=lambda axis: memory_stride(self.nodes[side], axis)))

    def _pack_few_channels(self, side: int, channels: Ranges, tap: UOp) -> None:
        """Packs a few channels so densely that one line covers several neighbouring taps."""
        self._pack(side, inner := self._merge(channels, VECTOR), VECTOR)
        line = self._merge((tap, inner))
        if line not in self.k or usual_size(line) % WGMMA_K == 0:  # what follows it is never summed
            self._padded.add(self.nodes[side].src[0])

    def _pack_follower(self, side: int, leader: TMAOperand) -> None:
        own = self._merge(self.own[side])
        if not leader.transposed:
            lines = [leader.line, own]
        else:
            lines = [*self.k, own] if len(self.k) == 1 and not leader.windows else [own]
        self._pack(side, min(lines, key=lambda axis: memory_stride(self.nodes[side], axis)))


def _can_sum_along(leader: TMAOperand, line: UOp) -> bool:
    """Whether the leader's boxes can have 64 elements along the other operand's line."""
    if not leader.transposed:
        return line is leader.line
    return leader.allows(line, BOX) and leader.ends_with(line)
