"""What the templates for GPUs share: vector widths, and values that threads combine."""

from __future__ import annotations

from collections.abc import Sequence

from loomgrad.codegen.builder import Builder, lanes
from loomgrad.codegen.point import Point
from loomgrad.codegen.strides import accesses_in, stride_of
from loomgrad.dtype import dtypes
from loomgrad.plugin.target import Target
from loomgrad.uop.args import Size
from loomgrad.uop.linear import Linear
from loomgrad.uop.node import UOp, as_index
from loomgrad.uop.op import Ops
from loomgrad.uop.ranges import extent, volume
from loomgrad.uop.shapes import ceil_div

_MOST_LANES = 8
_RADIX = 32  # the most values that a thread reads back from LOCAL memory in one round


def power_of_two(at_least: float) -> int:
    return 1 << max(int(-(-at_least // 1)) - 1, 0).bit_length()


def usual_threads(target: Target) -> int:
    return min(256, target.max_threads)


def scattered(roots: Sequence[UOp], axis: UOp) -> int:
    """How badly neighbouring threads along `axis` would coalesce: bigger buffers weigh more."""
    accesses = accesses_in(roots)
    return sum(
        each.src[0].arg.size for each in accesses if stride_of(each, [axis]) not in (0, 1, -1)
    )


def aligned_width(roots: Sequence[UOp], axis: UOp, target: Target, ragged: bool = False) -> int:
    """The widest vector along `axis` for which the large accesses are contiguous and aligned."""
    moving = [each for each in accesses_in(roots) if axis in each.src[1].ranges]
    if not moving or any(stride_of(each, [axis]) != 1 for each in moving):
        return 1
    width = min(
        _MOST_LANES, target.vector_bytes // max(each.src[0].dtype.itemsize for each in moving)
    )
    starts = [each.src[1] - axis for each in moving] + [axis.src[0]] * (not ragged)
    while width > 1 and any(Linear.of(start).common_factor() % width for start in starts):
        width //= 2
    return max(width, 1)


def vector_volume(ranges: Sequence[UOp], width: int) -> Size:
    """The number of vectors in `ranges`, whose last has the lanes and a size that they divide."""
    return ceil_div(volume(ranges), width)


def at_vector(
    point: Point, ranges: Sequence[UOp], number: UOp, width: int, gate: UOp | None = None
) -> Point:
    """`point` at one of the vectors that `vector_volume` counts, or past their end."""
    inside = number < as_index(vector_volume(ranges, width))
    inside = inside if gate is None else inside & gate
    if width == 1 or len(ranges) == 1:
        return point.at(ranges, number * width + lanes(width), inside)
    per_line = ceil_div(extent(ranges[-1]), width)
    point = point.at(ranges[:-1], number.floordiv(per_line), inside)
    return point.at(ranges[-1:], number.floormod(per_line) * width + lanes(width), inside)


def exchange(b: Builder, value: UOp, distance: int) -> UOp:
    """`value` from the thread of this subgroup whose id differs by the bit `distance`."""
    return b.effect(Ops.SUBGROUP_XOR, value.dtype, value, arg=distance)


def combine_threads(
    b: Builder, value: UOp, op: Ops, count: int, stride: int, target: Target
) -> UOp:
    """Reduces `value` over teams of `count` threads, `stride` apart, for every member."""
    end, width = count * stride, int(value.shape[0]) if value.shape else 1  # type: ignore[arg-type]
    while stride < min(end, target.subgroup_size):
        value = value.alu(op, exchange(b, value, stride))
        stride *= 2
    while stride < end:
        radix = min(end // stride, _RADIX)
        dtype = dtypes.uint32 if value.dtype is dtypes.bool else value.dtype
        memory = b.local(dtype, b.threads * width)
        b.write(memory, b.thread * width + lanes(width), value.cast(dtype))
        b.barrier()
        first = b.thread - b.thread.floordiv(stride).floormod(radix) * stride
        total = b.accumulator(UOp(Ops.REDUCE, value.dtype, (value,), op), width)
        with b.loop(radix, unroll=True) as member:
            total.take(
                b.read(memory, (first + member * stride) * width + lanes(width)).cast(value.dtype)
            )
        value, stride = total.get(), stride * radix
    return value
