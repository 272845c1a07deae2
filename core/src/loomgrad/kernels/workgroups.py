"""Workgroup (thread block) primitives: vector widths, subgroup shuffles, reductions and scans."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from loomgrad.codegen.builder import Accumulator, Builder, lanes
from loomgrad.codegen.lowering import aligned_bytes
from loomgrad.codegen.point import Point
from loomgrad.codegen.strides import accesses_in, stride_of
from loomgrad.dtype import DType, dtypes
from loomgrad.plugin.programs import Draft
from loomgrad.plugin.target import Target
from loomgrad.uop.args import Size
from loomgrad.uop.graph import TRUE, UOp, as_index, toposort
from loomgrad.uop.linear import Linear
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import extent, max_volume, unravel, volume, volume_hint
from loomgrad.uop.shapes import ceil_div, upper

_MOST_LANES = 8
_SMALLER = 8  # an access to this many times fewer elements than another is served by the cache
_RADIX = 32  # the most values that a thread reads back from LOCAL memory in one round


def with_power_of_two_threads(target: Target) -> Target:
    """The templates divide workgroups by powers of two, and into subgroups."""
    threads = 1 << target.max_threads.bit_length() - 1
    if threads < target.subgroup_size:
        return replace(target, max_threads=threads, subgroup_size=threads, matrix_units=())
    return replace(target, max_threads=threads)


def clamped(number: UOp, limit: Size) -> UOp:
    """Clamps an index that is already under `limit`, so that its bounds can be proved."""
    return number.cast(dtypes.index).maximum(0).minimum(limit - 1)


def default_threads(target: Target) -> int:
    return min(256, target.max_threads)


def grid_position(b: Builder, *counts: Size) -> tuple[UOp, ...]:
    """Where a workgroup is in a row-major grid of all the workgroups.

    The clamp changes no value, but keeps the bounds of offsets within 32 bits.
    """
    outermost, *others = unravel(b.group, counts)
    return outermost.minimum(upper(counts[0]) - 1).simplify(), *others


def uncoalesced_cost(roots: Sequence[UOp], axis: UOp) -> int:
    """How badly neighbouring threads along `axis` would coalesce: bigger buffers weigh more."""
    return sum(
        each.src[0].arg.size * volume_hint(each.ranges) // max_volume(each.ranges)
        for each in accesses_in(roots)
        if stride_of(each, [axis]) not in (0, 1, -1)
    )


def aligned_width(roots: Sequence[UOp], axis: UOp, target: Target, ragged: bool = False) -> int:
    """The widest vector along `axis` for which the large accesses are contiguous and aligned."""
    width, starts = contiguous_starts(roots, axis, target)
    return common_alignment(width, starts if ragged else [*starts, axis.src[0]])


def contiguous_starts(roots: Sequence[UOp], axis: UOp, target: Target) -> tuple[int, list[UOp]]:
    """The widest vector for the large accesses along `axis`, and their offsets where it starts."""
    moving = [each for each in accesses_in(roots) if axis in each.src[1].ranges]
    sizes = {each: volume_hint(each.src[1].ranges) for each in moving}
    large = [each for each in moving if sizes[each] * _SMALLER >= max(sizes.values())]
    if not large or any(stride_of(each, [axis]) != 1 for each in large):
        return 1, []
    width = target.vector_bytes // max(each.src[0].dtype.itemsize for each in large)
    return max(min(width, _MOST_LANES), 1), [each.src[1] - axis for each in large]


def common_alignment(width: int, offsets: Sequence[UOp]) -> int:
    """The largest power of two up to `width` that divides all of `offsets`."""
    return math.gcd(width, *(Linear.of(offset).common_factor() for offset in offsets))


def vector_volume(ranges: Sequence[UOp], width: int) -> Size:
    """The number of vectors in `ranges`. Lanes lie along the last, whose size `width` divides."""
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


def hoist_loads(b: Builder, places: list[Point], roots: list[UOp]) -> None:
    """Emits the loads ahead of all arithmetic, so that they are in flight together."""
    for place in places:
        for access in place.all(accesses_in(roots)):
            b.emit(access)


def shuffle_xor(b: Builder, value: UOp, distance: int) -> UOp:
    """A butterfly shuffle: `value` from the subgroup's thread whose id is ours XOR `distance`."""
    return b.effect(Ops.SUBGROUP_XOR, value.dtype, value, arg=distance)


def local_bytes(draft: Draft) -> int:
    return sum(aligned_bytes(node) for node in toposort(draft.statements) if node.op is Ops.LOCAL)


class LocalPool:
    """Hands out LOCAL arrays for exchanges that follow each other, and reuses equal ones."""

    def __init__(self, b: Builder) -> None:
        self.b = b
        self.arrays: dict[tuple[DType, int], UOp] = {}

    def local(self, dtype: DType, size: int) -> UOp:
        if (dtype, size) in self.arrays:
            self.b.barrier()  # the last exchange may still be reading it
        else:
            self.arrays[dtype, size] = self.b.local(dtype, size)
        return self.arrays[dtype, size]


def reduce_threads(
    b: Builder,
    value: UOp,
    op: Ops,
    count: int,
    stride: int,
    target: Target,
    wanted: UOp = TRUE,
    pool: LocalPool | None = None,
) -> UOp:
    """Reduces `value` over teams of `count` threads, `stride` apart, for the members `wanted`."""
    end, width = count * stride, int(value.shape[0]) if value.shape else 1  # type: ignore[arg-type]
    teams, team = stride, b.thread % stride
    while stride < min(end, target.subgroup_size):
        value = value.alu(op, shuffle_xor(b, value, stride))
        stride *= 2
    while stride < end:
        radix, run = min(end // stride, _RADIX), b.thread // stride
        dtype = dtypes.uint32 if value.dtype is dtypes.bool else value.dtype
        memory = (pool or b).local(dtype, b.threads // stride * teams * width)
        offset = (run * teams + team) * width + lanes(width)
        b.write(memory, offset, value.cast(dtype), b.thread % stride < teams)
        b.barrier()
        total = new_accumulator(b, op, value.dtype, width)
        with b.when(wanted if stride * radix == end else TRUE), b.loop(radix, unroll=True) as other:
            place = ((run // radix * radix + other) * teams + team) * width + lanes(width)
            total.take(b.read(memory, place).cast(value.dtype))
        value, stride = total.get(), stride * radix
    return value


def new_accumulator(b: Builder, op: Ops, dtype: DType, width: int = 1) -> Accumulator:
    """An accumulator for a reduction that is not one of the kernel's own."""
    return b.accumulator(UOp(Ops.REDUCE, dtype, (UOp.const(dtype, 0),), op), width)


def scan_threads(b: Builder, carry: Accumulator, value: UOp, target: Target) -> UOp:
    """An exclusive scan of `value` over the workgroup, from `carry`, which then has the total."""
    op, before, stride = carry.op, carry.identity, 1
    while stride < b.threads:
        if stride < target.subgroup_size:
            other = shuffle_xor(b, value, stride)
            before = (b.thread // stride % 2).eq(1).where(other.alu(op, before), before)
            value, stride = value.alu(op, other), stride * 2
            continue
        radix, memory = min(b.threads // stride, 16), b.local(value.dtype, b.threads)
        b.write(memory, b.thread, value)
        b.barrier()
        place, earlier, whole = b.thread // stride % radix, carry.fresh(), carry.fresh()
        with b.loop(radix, unroll=True) as member:
            other = b.read(memory, b.thread + (member - place) * stride)
            earlier.take(other, member < place)
            whole.take(other)
        b.barrier()  # a loop around this writes the memory again
        before, value, stride = earlier.get().alu(op, before), whole.get(), stride * radix
    before = carry.get().alu(op, before)
    carry.take(value)
    return before
