"""Chooses the memory layout of each temporary. Inputs and outputs are row-major.

Around a convolution, activations are channels-last. That layout propagates from each convolution's
kernel, through the values that it accesses, to the other kernels that access them.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from loomgrad.schedule.fusion import whole_buffer_sources
from loomgrad.schedule.groups import Group
from loomgrad.schedule.problem import Problem
from loomgrad.uop.args import Shape, Size
from loomgrad.uop.graph import UOp
from loomgrad.uop.indexing import Index
from loomgrad.uop.linear import Linear
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import ravel
from loomgrad.uop.shapes import capacity, ceil_div, count_hint, lower, product, tidy, with_size

_LINE_BYTES = 128
_LONG_ROW = 64 * _LINE_BYTES  # padding a row this long wastes under 2%


class Layout(NamedTuple):
    """Axes in `order`, outermost first, padded to `sizes`."""

    order: tuple[int, ...]
    sizes: Shape

    @staticmethod
    def of(shape: Shape, last: Sequence[int] = ()) -> Layout:
        """Row-major, but for the axes that come `last`."""
        order = *[axis for axis in range(len(shape)) if axis not in last], *last
        return Layout(order, tuple(shape[axis] for axis in order))

    @property
    def size(self) -> int:
        """The most elements that it can have."""
        return capacity(self.sizes)

    @property
    def fewest(self) -> int | None:
        """The fewest, if that is less."""
        return least if (least := math.prod(map(lower, self.sizes))) < self.size else None

    def offset(self, index: Index) -> UOp:
        return ravel([index[axis] for axis in self.order], self.sizes)


class Layouts(dict[UOp, Layout]):
    def __missing__(self, value: UOp) -> Layout:
        return Layout.of(value.shape)

    def nbytes(self, value: UOp) -> Size:
        return product([*self[value].sizes, value.dtype.itemsize])


def choose_layouts(problem: Problem) -> None:
    groups = problem.groups
    fixed = {*problem.outputs, *[x for group in groups for x in whole_buffer_sources(group.root)]}
    touching: dict[UOp, list[tuple[Group, Index]]] = defaultdict(list)
    for group in groups:
        for value, index in group.accesses():
            if value not in fixed and value.op not in _ROW_MAJOR:
                touching[value].append((group, index))
    layouts = Layouts()
    _put_channels_last(groups, touching, layouts)
    for group in groups:
        if group.contiguous is not None:
            for value, index in group.stored.items():
                if value in touching and (last := _axes_along(index, group.contiguous.ranges)):
                    layouts.setdefault(value, Layout.of(value.shape, last))
    for value, places in touching.items():
        if value not in layouts and any(group.has_contraction for group, _ in places):
            _align_rows(value, [index for _, index in places], layouts)
    problem.layouts = layouts


_ROW_MAJOR = (Ops.PARAM, Ops.UPDATE, Ops.SCATTER, Ops.CUSTOM, Ops.CALL, Ops.COPY)


def _put_channels_last(
    groups: Sequence[Group], touching: dict[UOp, list[tuple[Group, Index]]], layouts: Layouts
) -> None:
    pending = [
        found for group in groups if group.target.channels_last for found in _activations(group)
    ]
    reached: set[Group] = set()
    for value, index, channels in pending:  # which grows
        last = _axes_along(index, channels)
        is_so_already = len(value.shape) == 4 and last == [3]
        if value in layouts or value not in touching:
            continue
        if not (is_so_already or _moves_any(value.shape, last)):
            continue
        run = count_hint(value.shape[axis] for axis in last) * value.dtype.itemsize
        if run < touching[value][0][0].target.vector_bytes:  # rows fill the lanes better
            continue
        layouts[value] = Layout.of(value.shape, last)
        for group, at in touching[value]:
            if group in reached or group.is_sequential:
                continue
            if not group.has_contraction or _is_in_epilogue(group, at):
                reached.add(group)
                channels = UOp.sink(*[at[axis] for axis in last]).ranges
                pending += [
                    (other, place, channels)
                    for other, place in group.accesses()
                    if not group.has_contraction or _is_in_epilogue(group, place)
                ]


def _is_in_epilogue(group: Group, index: Index) -> bool:
    return UOp.sink(*index).ranges == frozenset(group.ranges)


def _activations(group: Group) -> Iterator[tuple[UOp, Index, frozenset[UOp]]]:
    """The activations that a convolution reads and writes, with the ranges of their channels."""
    if (windows := group.windows) is None:
        return
    channels = windows.channel.ranges | (frozenset(group.ranges) - windows.ranges)
    for value, index in group.accesses():
        if not windows.positions.isdisjoint(UOp.sink(*index).ranges):
            yield value, index, channels


def _axes_along(index: Index, ranges: frozenset[UOp]) -> list[int]:
    """The axes indexed by `ranges`; none if any of them also depends on other ranges."""
    axes = [axis for axis, entry in enumerate(index) if not ranges.isdisjoint(entry.ranges)]
    return axes if all(index[axis].ranges <= ranges for axis in axes) else []


def _moves_any(shape: Shape, last: list[int]) -> bool:
    after = range(last[0], len(shape)) if last else ()
    return any(shape[axis] != 1 for axis in after if axis not in last)


def _align_rows(value: UOp, indices: list[Index], layouts: Layouts) -> None:
    """Pads long rows of an odd length, such as a vocabulary's, so that each starts a cache line.

    Symbolic rows that are the last axis are padded to a vector, whatever their length.
    """
    axes = [axis for axis, size in enumerate(value.shape) if size != 1]
    if len(axes) < 2:
        return
    length, itemsize = value.shape[axes[-1]], value.dtype.itemsize
    if isinstance(length, int):
        unit = _LINE_BYTES if length * itemsize % 16 and length * itemsize >= _LONG_ROW else 0
    else:
        unit = 16 * (axes[-1] == len(value.shape) - 1 and len(axes) > 2)
    atoms = {atom for index in indices for atom in Linear.of(index[axes[-1]]).terms}
    if unit and all(atom.op is not Ops.FLOORMOD for atom in atoms):
        padded = tidy(ceil_div(length, unit // itemsize) * (unit // itemsize))
        layouts[value] = layouts[value]._replace(sizes=with_size(value.shape, axes[-1], padded))
