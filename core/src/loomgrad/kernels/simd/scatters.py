"""Scatters of single elements: offsets and values are found in vectors, and written in order."""

from __future__ import annotations

from collections.abc import Iterator

from loomgrad.codegen.builder import Builder, kernel_name, scratch, shuffle
from loomgrad.codegen.point import Point
from loomgrad.dtype import dtypes
from loomgrad.kernels.simd.costs import access_cycles, group_count, work_in
from loomgrad.kernels.simd.loops import CACHE_LINE, parallel_for, vector_loop
from loomgrad.kernels.simd.pointwise import vector_map
from loomgrad.plugin.kernels import Scatter
from loomgrad.plugin.programs import Draft, Proposal
from loomgrad.plugin.target import Target
from loomgrad.uop.args import Size
from loomgrad.uop.graph import TRUE, UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import extent, volume, volume_hint
from loomgrad.uop.shapes import size_hint

_BATCH = 8
_WRITES_PER_COPY = 16  # for each of its elements, from which a copy for each core pays


def vector_scatters(kernel: Scatter, target: Target) -> Iterator[Proposal]:
    """Lanes go across the rows that it writes, if their accesses suit that as well."""
    parallel = [axis for axis in kernel.ranges if axis not in kernel.ordered]
    costs = {axis: access_cycles(kernel.stores, [axis]) for axis in kernel.ranges}
    if any(not kernel.ordered or costs[axis] <= costs[kernel.ordered[-1]] for axis in parallel):
        yield vector_map(kernel, target)
    if not kernel.ordered or size_hint(extent(kernel.ordered[-1])) < _BATCH:
        return
    memory = kernel.stores[0].src[0]
    is_exact = kernel.combine is Ops.ADD and memory.dtype.is_int and memory.arg.fewest is None
    is_long = (
        volume_hint(kernel.ordered) >= _WRITES_PER_COPY * max(memory.arg.size, 1024) * target.cores
    )
    if is_exact and is_long and len(kernel.ranges) == 1 and target.cores > 1:
        yield Proposal("simd histogram", _privatized(kernel, target.cores))
    *outer, axis = kernel.ordered
    groups = group_count(volume(parallel), work_in(kernel, kernel.ranges), target)
    b = Builder(kernel_name(kernel), groups)
    with parallel_for(b, parallel) as (point, _), b.loop(volume(outer)) as step:
        for here, _ in vector_loop(b, point.at(outer, step, TRUE), axis, _BATCH, idempotent=False):
            _write_batch(b, kernel, here, memory, 0)
    yield Proposal("simd scatter", (b.finish(),))


def _write_batch(b: Builder, kernel: Scatter, point: Point, into: UOp, first: Size) -> None:
    """A processor may not let a load pass a store whose address is still being worked out."""
    memory, offset, gate, value = point(kernel.stores[0]).src
    vectors = b.emit(gate.where(offset, -1).cast(dtypes.int64)), b.emit(value)
    for lane in range(_BATCH):
        at, new = (shuffle(each, each, [lane], _BATCH) for each in vectors)
        with b.when((at >= 0) & (at < memory.arg.size)):
            place = at.cast(dtypes.index) + first
            if kernel.combine is not None:
                new = b.read(into, place).alu(kernel.combine, new)
            b.write(into, place, new)


def _privatized(kernel: Scatter, cores: int) -> tuple[Draft, Draft]:
    """Integer sums have no order, so each core counts into a copy of its own."""
    memory, b = kernel.stores[0].src[0], Builder(kernel_name(kernel), cores)
    pitch = memory.arg.size + CACHE_LINE
    copies = scratch(memory.dtype, cores * pitch)
    with b.loop(memory.arg.size) as at:
        b.write(copies, b.group * pitch + at, memory.const_like(0))
    for here, _ in vector_loop(b, Point(), kernel.ranges[0], _BATCH, False, b.group, cores):
        _write_batch(b, kernel, here, copies, b.group * pitch)
    counting, b = b.finish(), Builder(kernel_name(kernel, "reduce"))
    with b.loop(cores) as core, b.loop(memory.arg.size) as at:
        b.write(memory, at, b.read(memory, at) + b.read(copies, core * pitch + at))
    return counting, b.finish()
