"""Scatters of many writes, spread over a whole GPU. They use no atomics, so they are repeatable."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import cast

from loomgrad.codegen.builder import Builder, Register, kernel_name, lanes, scratch
from loomgrad.codegen.point import Point
from loomgrad.codegen.strides import stride_of
from loomgrad.dtype import accumulator_of, dtypes
from loomgrad.kernels.block_sort import Source, shape_for
from loomgrad.kernels.line_scatters import SHORT_LINE, line_scatter, picked_offset
from loomgrad.kernels.radix_sort import Pairs, RadixSort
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
from loomgrad.uop.args import Size
from loomgrad.uop.graph import TRUE, ZERO, UOp, as_index
from loomgrad.uop.linear import Linear
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import max_volume, volume, volume_hint
from loomgrad.uop.scalar import identity_of
from loomgrad.uop.shapes import ceil_div, next_power_of_two, tidy

_WRITES_PER_CORE = 512  # in order, from which sorting them costs less than each owner's search
_LONGEST_CHAIN = 2048  # of updates that may all go to one row, as a padding token's do
_SHORTEST_ROW = 4
_LONGEST_LINE = 1 << 14  # in writes, for one workgroup to sort
_THREADS_PER_CORE = 512
_MOST_PARTIALS = 1 << 23  # elements, so that they mostly stay in the cache
_SORT_BUFFERS = 5
_IN_FLIGHT = 8  # updates that a thread loads together


def spread_proposals(kernel: Scatter, parallel: Ranges, target: Target) -> Iterator[Proposal]:
    writes, lines = volume_hint(kernel.ordered), volume_hint(parallel)
    has_rows = _rows(kernel) is not None and lines >= _SHORTEST_ROW
    if are_many := writes >= _WRITES_PER_CORE * target.cores:
        yield from _privatized_proposals(kernel, target)
    by_lines = not has_rows and _suits_lines(kernel, parallel, target)
    if by_lines and (draft := line_scatter(kernel, parallel, target)):
        yield Proposal("line scatter", (draft,))
    may_pile_up = (kernel.combine is not None or not has_rows) and writes >= _LONGEST_CHAIN
    if (are_many or may_pile_up) and (drafts := _sorted(kernel, parallel, target)):
        yield Proposal("sorted scatter", tuple(drafts))


def _suits_lines(kernel: Scatter, parallel: Ranges, target: Target) -> bool:
    """Unless a thread for each line would do well, or the lines are too few for their length."""
    writes, lines = volume_hint(kernel.ordered), volume_hint(parallel)
    coalesces = bool(parallel) and stride_of(kernel.stores[0], parallel[-1:]) == 1
    are_enough = writes <= SHORT_LINE or lines >= _THREADS_PER_CORE * target.cores
    if writes == 1 or (coalesces and are_enough):
        return False
    return writes <= _LONGEST_LINE or 2 * lines >= target.cores


def _privatized_proposals(kernel: Scatter, target: Target) -> Iterator[Proposal]:
    memory, threads = kernel.stores[0].src[0], default_threads(target)
    copies = min(volume_hint(kernel.ranges) // 2, _MOST_PARTIALS) // memory.arg.size
    groups = min(copies, _THREADS_PER_CORE * target.cores) // threads
    is_exact = not memory.dtype.is_narrow_float and memory.arg.fewest is None
    if kernel.combine is not None and is_exact and 8 * groups >= max(target.cores, 8):
        yield Proposal("privatized scatter", _privatized(kernel, kernel.combine, groups, target))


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


def _rows(kernel: Scatter) -> Linear | None:
    """Where each write's row starts, if the writes are of whole rows."""
    row, gate = picked_offset(kernel), kernel.stores[0].src[2]
    return row if row.terms and UOp.sink(row.node(), gate).ranges <= {*kernel.ordered} else None


def _sorted(kernel: Scatter, parallel: Ranges, target: Target) -> list[Draft]:
    """A segmented reduction: the writes are sorted by where they go, and so keep their order."""
    memory, row = kernel.stores[0].src[0], _rows(kernel)
    if not row and volume_hint(parallel) >= _THREADS_PER_CORE // 8 * target.cores:
        return []  # those alone fill the device
    ordered, parallel = (kernel.ordered, parallel) if row else (kernel.ordered + parallel, ())
    pitch, count = abs(row.common_factor()) if row and parallel else 1, volume(ordered)
    nowhere = memory.arg.size // pitch + 1
    shape = shape_for(max_volume(ordered), dtypes.uint32, target)
    if shape is None or max(nowhere, max_volume(ordered)) >> 30:
        return []

    def keys(_: Builder, __: UOp, position: UOp, inside: UOp) -> tuple[UOp, UOp]:
        point = Point().at(parallel, 0, TRUE).at(ordered, position, inside)
        place, happens, value = point(kernel.stores[0]).src[1:]
        key = happens.where(place.floordiv(pitch), nowhere).cast(dtypes.uint32)
        if _is_carried(kernel, parallel):
            return key, value.bitcast(dtypes.int32)
        return key, position.cast(dtypes.int32)

    sort = RadixSort(1, dtypes.uint32, nowhere.bit_length(), shape, target)
    pairs, half = Pairs(dtypes.uint32, 1, count), sort.passes % 2  # which the last pass leaves
    drafts = sort.whole_rows(count, keys, pairs.sink(half))
    segments = _Segments(kernel, ordered, parallel, pairs.source(half), nowhere, target)
    return [*drafts, *([segments.chunk_sums()] if kernel.combine else []), segments.writes()]


def _is_carried(kernel: Scatter, parallel: Ranges) -> bool:
    """Whether a write's value is sorted along with its offset, and so need not be gathered."""
    return not parallel and kernel.stores[0].src[0].dtype.itemsize == 4


class _Segments:
    """Runs of equal keys. A long one takes in whole chunks, which are combined beforehand."""

    def __init__(
        self,
        kernel: Scatter,
        ordered: Ranges,
        parallel: Ranges,
        pairs: Source,
        nowhere: int,
        target: Target,
    ) -> None:
        self.kernel, self.ordered, self.parallel = kernel, ordered, parallel
        self.pairs, self.nowhere, self.threads = pairs, nowhere, default_threads(target)
        self.width = aligned_width(kernel.stores, parallel[-1], target) if parallel else 1
        self.count, self.vectors = as_index(volume(ordered)), vector_volume(parallel, self.width)
        self.chunk = max(next_power_of_two(math.isqrt(volume_hint(ordered)) // 2), _IN_FLIGHT)
        self.chunks = ceil_div(self.count, self.chunk)
        size = tidy(as_index(self.chunks) * self.vectors * self.width)
        self.sums = scratch(kernel.stores[0].src[0].dtype, size, _SORT_BUFFERS)

    def _threads(self, suffix: str, count: Size) -> tuple[Builder, UOp, UOp]:
        """A thread for each vector of each of `count` rows."""
        groups = ceil_div(as_index(count) * self.vectors, self.threads)
        b = Builder(kernel_name(self.kernel, suffix), groups, self.threads)
        number = b.group * self.threads + b.thread
        return b, number.floordiv(self.vectors), number.floormod(self.vectors)

    def _key(self, b: Builder, position: UOp) -> UOp:
        inside = (position >= 0) & (position < self.count)
        return inside.where(self.pairs(b, ZERO, position, inside)[0], self.nowhere)

    def _write(self, b: Builder, position: UOp, vector: UOp) -> tuple[UOp, ...]:
        key, source = self.pairs(b, ZERO, clamped(position, self.count), TRUE)
        if _is_carried(self.kernel, self.parallel):
            memory = self.kernel.stores[0].src[0]
            return memory, clamped(key, memory.arg.size), TRUE, source.bitcast(memory.dtype)
        point = at_vector(Point(), self.parallel, vector, self.width)
        return point.at(self.ordered, clamped(source, self.count), TRUE)(self.kernel.stores[0]).src

    def _sum_at(self, chunk: UOp, vector: UOp) -> UOp:
        return (clamped(chunk, self.chunks) * self.vectors + vector) * self.width + lanes(
            self.width
        )

    def _combine(self, total: Register, count: UOp, term: Callable[[UOp], UOp]) -> None:
        b, op = total.builder, cast(Ops, self.kernel.combine)
        with b.loop(ceil_div(count, _IN_FLIGHT)) as batch:
            terms = b.private(total.memory.dtype, _IN_FLIGHT * self.width)
            with b.loop(_IN_FLIGHT, unroll=True) as nth:
                found = term((batch * _IN_FLIGHT + nth).minimum(count - 1))
                b.write(terms, nth * self.width + lanes(self.width), found)
            with b.loop(_IN_FLIGHT, unroll=True) as nth:
                held, found = total.get(), b.read(terms, nth * self.width + lanes(self.width))
                total.set((batch * _IN_FLIGHT + nth < count).where(held.alu(op, found), held))

    def chunk_sums(self) -> Draft:
        b, chunk, vector = self._threads("chunks", self.chunks)
        key = self._key(b, first := chunk * self.chunk)
        with b.when((key < self.nowhere) & key.eq(self._key(b, first + (self.chunk - 1)))):
            total = b.register(self.sums.dtype, 0, self.width)
            total.set(self._write(b, first, vector)[3])
            rest = as_index(self.chunk - 1)
            self._combine(total, rest, lambda nth: self._write(b, first + 1 + nth, vector)[3])
            b.write(self.sums, self._sum_at(chunk, vector), total.get())
        return b.finish()

    def writes(self) -> Draft:
        """The threads at the start of a run find its end, and make all its writes."""
        b, first, vector = self._threads("", self.count)
        key = self._key(b, first)
        with b.when((key < self.nowhere) & key.ne(self._key(b, first - 1))):
            last, bits = b.register(dtypes.int32, 0), max_volume(self.ordered).bit_length()
            with b.when(key.eq(self._key(b, first + 1))), b.loop(bits) as step:  # a binary search
                further = last.get() + (
                    UOp.const(dtypes.int32, 1 << bits - 1) >> step.cast(dtypes.int32)
                )
                is_alike = key.eq(self._key(b, first + further.cast(dtypes.index)))
                last.set(is_alike.where(further, last.get()))
            length = clamped(last.get(), self.count) + 1
            memory, offset, gate, value = self._write(b, first + length - 1, vector)
            if self.kernel.combine is not None:
                total = b.register(memory.dtype, 0, self.width)
                total.set(b.read(memory, offset, gate))
                self._combine_run(total, first, length, vector)
                value = total.get()
            b.write(memory, offset, value, gate)
        return b.finish()

    def _combine_run(self, total: Register, first: UOp, length: UOp, vector: UOp) -> None:
        b, start = total.builder, as_index(ceil_div(first, self.chunk))
        chunks = ((first + length).floordiv(self.chunk) - start).maximum(0)

        def outside_chunks(nth: UOp) -> UOp:
            skipped = (first + nth < start * self.chunk).where(ZERO, chunks * self.chunk)
            return self._write(b, first + nth + skipped, vector)[3]

        self._combine(total, (length - chunks * self.chunk).maximum(0), outside_chunks)
        self._combine(
            total, chunks, lambda nth: b.read(self.sums, self._sum_at(start + nth, vector))
        )
