"""TMA (Tensor Memory Accelerator) operands: which loads it can make, and their tensor maps.

TMA loads 64 lines at a time. A line is 64 contiguous elements, and the lines form a box over other
ranges. What lies outside the tensor is filled with zeros, which is how a padded image is read in
place. But a line with such zeros takes four times as long, so needless ones are avoided.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from loomgrad.backend import (
    Linear,
    Ops,
    Ranges,
    Size,
    UOp,
    as_index,
    conjuncts,
    dtypes,
    extent,
    size_hint,
    stride_along,
    symbolic_stride,
    tidy,
    upper,
)
from loomgrad_cuda.hopper.extras import TensorMap
from loomgrad_cuda.hopper.sizes import common_factor, least, quotient, round_up, smaller
from loomgrad_cuda.hopper.windows import Window, merge_windows

SIXTEEN_BIT = dtypes.float16, dtypes.bfloat16
BOX = 64
WGMMA_K = 16  # the K of one wgmma instruction
LINE_BYTES = 128
_RANK = 5  # the most axes that a tensor map has
_ITEMSIZE = 2
_ALIGNMENT = 16 // _ITEMSIZE  # what starts and strides must be multiples of
_LONGEST_STEP, _LONGEST_SIDE, _LONGEST_AXIS = 8, 256, 1 << 30


class _Dimension(NamedTuple):
    size: Size
    stride: Size
    place: Linear
    gated: bool
    """Whether the load needs zeros after it."""


class TMAOperand(NamedTuple):
    """A load that TMA can make."""

    buffer: UOp
    offset: Size
    line: UOp
    """The range along which it is contiguous."""
    transposed: bool
    """Whether that range is not summed."""
    dimensions: Mapping[UOp, _Dimension]
    """By the range that a box may extend along. The line's is first."""
    windows: tuple[Window, ...]

    @staticmethod
    def of(node: UOp, own: Ranges, k: Ranges) -> TMAOperand | None:
        """`own` is M or N. None if no tensor map can describe the operand."""
        if node.op is not Ops.LOAD:
            return None
        line = next((axis for axis in k + own if stride_along(node.src[1], axis) == 1), None)
        if line is None or not node.ranges.issuperset(own + k):
            return None
        others = (tuple(axis for axis in side if axis is not line) for side in (own, k))
        node, windows = merge_windows(node, *others)
        if node.op is not Ops.LOAD:
            return None
        if (layout := _layout(node.src[1])) is None or (bounds := _bounds(node)) is None:
            return None
        (strides, offset), dimensions = layout, {}
        if strides.keys() != node.ranges:
            return None
        for axis in sorted(strides, key=lambda axis: (axis is not line, size_hint(strides[axis]))):
            (low, high), window = bounds[axis], windows.get(axis)
            place = Linear.of((window.place if window else axis) - low)
            dimensions[window.position if window else axis] = _Dimension(
                tidy(high - low), strides[axis], place, high != extent(axis)
            )
            offset = tidy(offset + low * strides[axis])
        _, *outer = dimensions.values()
        if (
            not 0 < len(outer) < _RANK
            or common_factor(offset, bounds[line][0], *(each.stride for each in outer)) % _ALIGNMENT
            or any(
                least(each.stride) < 0 or least(each.size) < 1 or upper(each.size) >= _LONGEST_AXIS
                for each in dimensions.values()
            )
        ):
            return None
        return TMAOperand(node.src[0], offset, line, line in own, dimensions, (*windows.values(),))

    def allows(self, axis: UOp, side: int) -> bool:
        """Whether a box can have so many elements along `axis`."""
        if side == 1 or axis not in self.dimensions:
            return side == 1
        step = self.dimensions[axis].place.terms[axis]
        return step <= _LONGEST_STEP and side * step <= _LONGEST_SIDE

    def ends_with(self, axis: UOp) -> bool:
        """Whether all that lies past the end of `axis` comes as zeros."""
        return all(axis is not window.position for window in self.windows)

    def with_whole_lines(self) -> TMAOperand:
        """Extends each line to a multiple of 64 elements, which spares TMA the zero fill."""
        line = self.dimensions[self.line]
        whole = line._replace(size=round_up(line.size, BOX))
        return self._replace(dimensions={**self.dimensions, self.line: whole})

    def with_overhang(self, sides: Mapping[UOp, int]) -> TMAOperand:
        """Extends ranges that are not summed to whole boxes, as far as the buffer allows."""
        dimensions, memory = dict(self.dimensions), self.buffer.arg
        room = next(each for each in (memory.used, memory.fewest, memory.size) if each is not None)
        last = self.offset + sum((each.size - 1) * each.stride for each in dimensions.values())
        for axis, side in reversed([*sides.items()]):
            dimension = dimensions.get(axis)
            if dimension and not dimension.gated and axis is not self.line:
                more = tidy((-axis.src[0]).floormod(side) * dimension.place.terms[axis])
                if least(room - (further := last + upper(more) * dimension.stride)) > 0:
                    dimensions[axis] = dimension._replace(size=tidy(dimension.size + more))
                    last = further
        return self._replace(dimensions=dimensions)

    def boxed(self, sides: Mapping[UOp, int]) -> TMAOperand:
        """With its dimensions in the order of a box's lines. `sides` has the outermost first."""
        order = [self.line, *(axis for axis in reversed([*sides]) if sides[axis] > 1)]
        return self._replace(dimensions={a: self.dimensions[a] for a in [*order, *self.dimensions]})

    def tensor_map(self, sides: Mapping[UOp, int]) -> TensorMap:
        axes = []
        for axis, (size, stride, place, _) in self.boxed(sides).dimensions.items():
            side = sides.get(axis, 1)
            step = place.terms[axis] if side > 1 else 1
            axes.append((size, tidy(stride * _ITEMSIZE), side * step, step))
        axes += [(1, axes[-1][1], 1, 1)] * (_RANK - len(axes))
        sizes, strides, box, steps = zip(*axes, strict=True)
        return TensorMap(self.buffer, tidy(self.offset * _ITEMSIZE), sizes, strides[1:], box, steps)

    def coordinates(self, sides: Mapping[UOp, int], starts: Mapping[UOp, str]) -> str:
        """C++ for a box's coordinates in that map, from C++ for where it starts on each range."""
        coordinates = []
        for _, _, (terms, constant), _ in self.boxed(sides).dimensions.values():
            parts = [f"int({starts[axis]}) * {factor}" for axis, factor in terms.items()]
            coordinates.append(" + ".join([*parts, str(constant)]))
        return f"Coordinates{{{', '.join(coordinates)}}}"


def _layout(offset: UOp) -> tuple[dict[UOp, Size], Size] | None:
    """The stride along each range and the start, if the host can tell them from the variables."""
    if any(node.op is Ops.LOAD for node in offset.toposort()):
        return None
    strides = {}
    for axis in (each for atom in Linear.of(offset).terms for each in _ranges_in(atom)):
        if (stride := symbolic_stride(offset, axis)) is None:
            return None
        strides[axis] = stride
    return strides, tidy(offset.substitute(dict.fromkeys(strides, as_index(0))))


def _ranges_in(node: UOp) -> list[UOp]:
    return [each for each in node.toposort() if each.op is Ops.RANGE]


def _bounds(load: UOp) -> dict[UOp, tuple[int, Size]] | None:
    """For each range, the interval in which the gate is open. None for any other kind of gate."""
    bounds = {axis: (0, extent(axis)) for axis in load.ranges}
    for condition in conjuncts(load.src[2]):
        if condition.op is not Ops.CMPLT or condition.src[0].dtype is not dtypes.index:
            return None
        layout = _layout((condition.src[0] - condition.src[1]).simplify())
        if layout is None or len(layout[0]) != 1:
            return None
        ((axis, factor),), rest = layout[0].items(), layout[1]
        low, high = bounds[axis]
        if isinstance(factor, int) and factor > 0:
            bounds[axis] = low, _earlier(high, tidy(-quotient(rest, factor)))
        elif isinstance(factor, int) and isinstance(rest, int):
            bounds[axis] = max(low, rest // -factor + 1), high
        else:
            return None
    return bounds


def _earlier(end: Size, other: Size) -> Size:
    if least(other - end) >= 0:
        return end
    return other if least(end - other) >= 0 else smaller(end, other)


def suits_wgmma(operands: Sequence[UOp], result: UOp, ranges: Ranges) -> bool:
    return (
        operands[0].dtype in SIXTEEN_BIT
        and all(operand.dtype is operands[0].dtype for operand in operands)
        and result.dtype is dtypes.float32
        and all(least(extent(axis)) > 0 for axis in ranges)  # a tensor map cannot be empty
    )
