"""Scatters of many writes, spread over a whole GPU. They use no atomics, so they are repeatable."""

from __future__ import annotations

from collections.abc import Iterator

from loomgrad.codegen.builder import Builder, kernel_name, scratch
from loomgrad.codegen.point import Point
from loomgrad.dtype import accumulator_of, dtypes
from loomgrad.kernels.block_sort import Source, shape_for
from loomgrad.kernels.radix_sort import RadixSort
from loomgrad.kernels.workgroups import (
    aligned_width,
    at_vector,
    clamped,
    default_threads,
    reduce_threads,
    vector_volume,
)
from loomgrad.plugin.kernels import Ranges, Scatter
from loomgrad.plugin.programs import Draft, Proposal
from loomgrad.plugin.target import Target
from loomgrad.uop.graph import TRUE, ZERO, UOp, as_index
from loomgrad.uop.linear import Linear
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import max_volume, volume, volume_hint
from loomgrad.uop.scalar import identity_of
from loomgrad.uop.shapes import ceil_div

_WRITES_PER_CORE = 512  # in order, from which sorting them costs less than each owner's search
_THREADS_PER_CORE = 512
_MOST_PARTIALS = 1 << 23  # elements, so that they mostly stay in the cache
_IN_FLIGHT = 8  # updates that a thread loads together


def spread_proposals(kernel: Scatter, parallel: Ranges, target: Target) -> Iterator[Proposal]:
    if volume_hint(kernel.ordered) < _WRITES_PER_CORE * target.cores:
        return
    memory, threads = kernel.stores[0].src[0], default_threads(target)
    copies = min(volume_hint(kernel.ranges) // 2, _MOST_PARTIALS) // memory.arg.size
    groups = min(copies, _THREADS_PER_CORE * target.cores) // threads
    is_exact = not memory.dtype.is_narrow_float and memory.arg.fewest is None
    if kernel.combine is not None and is_exact and 8 * groups >= max(target.cores, 8):
        yield Proposal("privatized scatter", _privatized(kernel, kernel.combine, groups, target))
    if drafts := _sorted(kernel, parallel, target):
        yield Proposal("sorted scatter", tuple(drafts))


def _privatized(kernel: Scatter, op: Ops, groups: int, target: Target) -> tuple[Draft, Draft]:
    """As in a histogram, each thread updates a copy of its own. Then the copies are reduced."""
    memory, threads = kernel.stores[0].src[0], default_threads(target)
    size, copies, dtype = memory.arg.size, groups * threads, accumulator_of(memory.dtype)
    partials, b = scratch(dtype, size * copies), Builder(kernel_name(kernel), groups, threads)
    own = b.group * threads + b.thread
    nothing = identity_of(op, memory.dtype)
    with b.loop(size) as offset:
        b.write(partials, offset * copies + own, UOp.const(dtype, nothing))
    with b.loop(ceil_div(volume(kernel.ranges), copies * _IN_FLIGHT)) as step:
        positions = [(step * _IN_FLIGHT + nth) * copies + own for nth in range(_IN_FLIGHT)]
        writes = [Point().at(kernel.ranges, each)(kernel.stores[0]).src[1:] for each in positions]
        for offset, gate, value in [[*map(b.emit, each)] for each in writes]:
            held = b.read(partials, place := offset * copies + own, gate)
            b.write(partials, place, held.alu(op, value.cast(dtype)), gate)
    updating, b = b.finish(), Builder(kernel_name(kernel, "reduce"), size, threads)
    total = b.register(dtype, nothing)
    with b.loop(groups) as step:
        partial = b.read(partials, b.group * copies + step * threads + b.thread)
        total.set(total.get().alu(op, partial))
    value, is_first = reduce_threads(b, total.get(), op, threads, 1, target), b.thread.eq(0)
    changes = is_first & value.ne(nothing)  # so that an untouched -0.0 stays
    result = b.read(memory, b.group, changes).alu(op, value.cast(memory.dtype))
    b.write(memory, b.group, result, changes)
    return updating, b.finish()


def _sorted(kernel: Scatter, parallel: Ranges, target: Target) -> list[Draft]:
    """A segmented reduction: the writes are sorted by where they go, and so keep their order."""
    memory, offset, gate, _ = kernel.stores[0].src
    terms = Linear.of(offset).terms.items()
    row = Linear({atom: f for atom, f in terms if not atom.ranges.isdisjoint(kernel.ordered)})
    has_rows = row.terms and UOp.sink(row.node(), gate).ranges.isdisjoint(parallel)
    if not has_rows and volume_hint(parallel) >= _THREADS_PER_CORE // 8 * target.cores:
        return []  # those alone fill the device
    ordered, parallel = (kernel.ordered, parallel) if has_rows else (kernel.ordered + parallel, ())
    pitch, count = abs(row.common_factor()) if has_rows else 1, volume(ordered)
    nowhere = memory.arg.size // pitch + 1
    shape = shape_for(max_volume(ordered), dtypes.uint32, target)
    if shape is None or max(nowhere, max_volume(ordered)) >> 30:
        return []

    def keys(_: Builder, __: UOp, position: UOp, inside: UOp) -> tuple[UOp, UOp]:
        point = Point().at(parallel, 0, TRUE).at(ordered, position, inside)
        place, happens = point(kernel.stores[0]).src[1:3]
        key = happens.where(place.floordiv(pitch), nowhere)
        return key.cast(dtypes.uint32), position.cast(dtypes.int32)

    sort = RadixSort(1, dtypes.uint32, nowhere.bit_length(), shape, target)
    drafts, pairs = sort.whole_rows(count, keys)
    return [*drafts, _segments(kernel, ordered, parallel, pairs, nowhere, target)]


def _segments(
    kernel: Scatter, ordered: Ranges, parallel: Ranges, pairs: Source, nowhere: int, target: Target
) -> Draft:
    """The threads at the start of a run of equal keys find its end, and make all its writes."""
    width = aligned_width(kernel.stores, parallel[-1], target) if parallel else 1
    count, threads = as_index(volume(ordered)), default_threads(target)
    vectors = vector_volume(parallel, width)
    b = Builder(kernel_name(kernel), ceil_div(count * vectors, threads), threads)
    number = b.group * threads + b.thread
    first, point = (
        number.floordiv(vectors),
        at_vector(Point(), parallel, number.floormod(vectors), width),
    )

    def has_key(position: UOp) -> UOp:
        inside = (position >= 0) & (position < count)
        return inside & pairs(b, ZERO, position, inside)[0].eq(key)

    def write_at(nth: UOp) -> tuple[UOp, ...]:
        position = pairs(b, ZERO, clamped(first + nth, count), TRUE)[1]
        return point.at(ordered, clamped(position, count), TRUE)(kernel.stores[0]).src

    key, _ = pairs(b, ZERO, first, first < count)
    with b.when((first < count) & (key < nowhere) & has_key(first - 1).logical_not()):
        last, bits = b.register(dtypes.int32, 0), max_volume(ordered).bit_length()
        with b.when(has_key(first + 1)), b.loop(bits) as step:  # a binary search
            further = last.get() + (last.get().const_like(1 << bits - 1) >> step.cast(dtypes.int32))
            last.set(has_key(first + further.cast(dtypes.index)).where(further, last.get()))
        memory, offset, gate, value = write_at(steps := clamped(last.get(), count))
        if kernel.combine is not None:
            total = b.register(memory.dtype, 0, width)
            total.set(b.read(memory, offset, gate))
            with b.loop(steps.floordiv(_IN_FLIGHT) + 1) as batch:
                numbers = [batch * _IN_FLIGHT + nth for nth in range(_IN_FLIGHT)]
                values = [b.emit(write_at(nth.minimum(steps))[3]) for nth in numbers]
                for nth, each in zip(numbers, values, strict=True):
                    held = total.get()
                    total.set((nth <= steps).where(held.alu(kernel.combine, each), held))
            value = total.get()
        b.write(memory, offset, value, gate)
    return b.finish()
