"""Prefix scans along the contiguous axis for GPUs: chunked, reduce-then-scan, or single-pass.

A workgroup scans a row one chunk at a time, with a carry. A few long rows are split among
workgroups, which get their carries from a first kernel (reduce-then-scan), or from each other by a
deterministic form of decoupled look-back.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from loomgrad.codegen.builder import (
    Accumulator,
    Builder,
    kernel_name,
    lanes,
    scan_lanes,
    scratch,
    shuffle,
)
from loomgrad.codegen.lowering import LOCAL_ALIGNMENT
from loomgrad.codegen.point import Point
from loomgrad.codegen.strides import accesses_in
from loomgrad.dtype import dtypes
from loomgrad.kernels.reductions import reduction_draft
from loomgrad.kernels.split_k import totals_of_parts
from loomgrad.kernels.workgroups import (
    aligned_width,
    default_threads,
    grid_position,
    hoist_loads,
    reduce_threads,
    scan_threads,
)
from loomgrad.plugin.kernels import Scan
from loomgrad.plugin.programs import Draft, Proposal
from loomgrad.plugin.target import Target
from loomgrad.uop.args import Size
from loomgrad.uop.graph import TRUE, UOp, as_index
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import extent, load, volume, volume_hint
from loomgrad.uop.shapes import ceil_div, next_power_of_two, upper

_IN_FLIGHT = (4, 8, 2)  # vectors that a thread loads together, and the alternatives
_FEWEST_CHUNKS = 8  # in a row that is worth a second launch
_WORD = dtypes.uint64  # a total's 32 bits, and above them a flag that it is ready


class _Plan(NamedTuple):
    """In a chunk, each of `threads` takes `vectors` of `width` lanes."""

    width: int
    threads: int
    vectors: int

    @property
    def chunk(self) -> int:
        return self.width * self.threads * self.vectors

    def chunks(self, kernel: Scan) -> Size:
        return ceil_div(extent(kernel.ranges[-1]), self.chunk)

    def starts(self, b: Builder, chunk: UOp) -> list[UOp]:
        """Where this thread's vectors are in the row."""
        numbers = (chunk * self.vectors + nth for nth in range(self.vectors))
        return [(nth * self.threads + b.thread) * self.width for nth in numbers]


def scan_proposals(kernel: Scan, target: Target) -> Iterator[Proposal]:
    """For each size of chunk: one workgroup for each row, or else the ways to split long rows."""
    length, rows = volume_hint(kernel.ranges[-1:]), volume_hint(kernel.ranges[:-1])
    width = aligned_width(kernel.stores, kernel.ranges[-1], target, ragged=rows == 1)
    if (most_threads := _most_threads(kernel, target)) == 1:
        return
    threads = min(most_threads, next_power_of_two(length / width))
    steps = ceil_div(length, width * threads)
    most = max(1, min(steps, steps * rows // (4 * target.cores)))  # fill the cores first
    for vectors in dict.fromkeys(min(each, most) for each in _IN_FLIGHT):
        plan = _Plan(width, threads, vectors)
        chunks = ceil_div(length, plan.chunk)
        per_part = ceil_div(chunks * rows, 8 * target.cores)
        if chunks < _FEWEST_CHUNKS or 2 * per_part > chunks:
            yield Proposal("chunked scan", (_chunked(kernel, plan, target),))
            continue
        can_look_back = target.groups_can_wait and upper(plan.chunks(kernel)) <= threads**2
        if can_look_back and kernel.prefix.dtype.itemsize == 4:
            yield Proposal("single-pass scan", _look_back(kernel, plan, target))
        totals, summing = totals_of_parts(kernel, per_part * plan.chunk)
        drafts = reduction_draft(summing, target), _chunked(kernel, plan, target, per_part, totals)
        yield Proposal("reduce-then-scan", drafts)


def _most_threads(kernel: Scan, target: Target) -> int:
    """The most whose exchanges fit in LOCAL memory: two arrays a vector, and two for the carry."""
    threads, arrays = default_threads(target), 2 * (_IN_FLIGHT[0] + 1)
    while threads > target.subgroup_size and (
        arrays * max(threads * kernel.prefix.dtype.itemsize, LOCAL_ALIGNMENT) > target.local_bytes
    ):
        threads //= 2
    return threads


def _chunked(
    kernel: Scan, plan: _Plan, target: Target, per_part: int = 0, totals: UOp | None = None
) -> Draft:
    """With the `totals` of a row's parts, a workgroup takes `per_part` chunks, and else a row."""
    *rows, along = kernel.ranges
    parts = 1 if totals is None else ceil_div(extent(along), per_part * plan.chunk)
    b = Builder(kernel_name(kernel), volume(rows) * parts, plan.threads)
    row, part = grid_position(b, volume(rows), parts)
    point, carry = Point().at(rows, row, TRUE), b.accumulator(kernel.prefix)
    if totals is not None:
        with b.loop(ceil_div(parts, b.threads)) as step:
            earlier = step * b.threads + b.thread
            carry.take(load(totals, row * parts + earlier, earlier < part), earlier < part)
        carry.set(reduce_threads(b, carry.get(), carry.op, b.threads, 1, target))
    with b.loop(plan.chunks(kernel) if totals is None else per_part) as step:
        prefixes = _scan_chunk(b, kernel, plan, target, point, part * per_part + step, carry)
        _store(b, kernel, plan, point, prefixes)
    return b.finish()


def _look_back(kernel: Scan, plan: _Plan, target: Target) -> tuple[Draft, Draft]:
    """Decoupled look-back: a workgroup scans one chunk, publishes its total and awaits others.

    Chunks are grouped in windows, whose last chunk publishes the window's total. A chunk adds the
    totals of the earlier chunks in its window and of the earlier windows. That order does not
    depend on timing, so float results are bitwise repeatable.
    """
    rows, chunks = kernel.ranges[:-1], plan.chunks(kernel)
    window = next_power_of_two(upper(chunks) ** 0.5)
    pitch = chunks + ceil_div(chunks, window)
    words = scratch(_WORD, volume(rows) * pitch)
    b = Builder(kernel_name(kernel), volume(rows) * chunks, plan.threads)
    row, chunk = grid_position(b, volume(rows), chunks)
    point, own = Point().at(rows, row, TRUE), b.accumulator(kernel.prefix)
    ahead = b.group + target.cores
    with b.when(ahead < b.active):
        _prefetch(b, kernel, plan, Point().at(rows, ahead // chunks), ahead % chunks)
    prefixes = _scan_chunk(b, kernel, plan, target, point, chunk, own)

    def publish(offset: UOp, total: UOp, wanted: UOp = TRUE) -> None:
        word = total.bitcast(dtypes.uint32).cast(_WORD) | 1 << 32
        with b.when(wanted & b.thread.eq(0)):
            b.effect(Ops.PUBLISH, dtypes.void, words, row * pitch + offset, word)

    def look_back(first: UOp, count: UOp) -> UOp:
        total = own.fresh()
        with b.when(b.thread < count):
            word = b.effect(Ops.AWAIT, _WORD, words, row * pitch + first + b.thread)
            total.take(word.cast(dtypes.uint32).bitcast(kernel.prefix.dtype))
        return reduce_threads(b, total.get(), own.op, b.threads, 1, target)

    publish(chunk, own.get())
    in_window = look_back(chunk // window * window, chunk % window)
    publish(
        chunks + chunk // window, in_window.alu(own.op, own.get()), (chunk % window).eq(window - 1)
    )
    before = look_back(as_index(chunks), chunk // window).alu(own.op, in_window)
    _store(b, kernel, plan, point, {at: before.alu(own.op, each) for at, each in prefixes.items()})
    return _clearing(kernel, words, volume(rows) * pitch, target), b.finish()


def _prefetch(b: Builder, kernel: Scan, plan: _Plan, point: Point, chunk: UOp) -> None:
    """Prefetches a later workgroup's chunk, which keeps memory busy during the look-back."""
    terms, along = kernel.prefix.src
    for start in plan.starts(b, chunk):
        for access in point.at([along], start).all(accesses_in([terms])):
            with b.when(access.src[2]):
                b.effect(Ops.PREFETCH, dtypes.void, *access.src[:2])


def _clearing(kernel: Scan, words: UOp, count: Size, target: Target) -> Draft:
    threads = default_threads(target)
    b = Builder(kernel_name(kernel, "clear"), ceil_div(count, threads), threads)
    number = b.group * threads + b.thread
    b.write(words, number, words.const_like(0), number < count)
    return b.finish()


def _scan_chunk(
    b: Builder,
    kernel: Scan,
    plan: _Plan,
    target: Target,
    point: Point,
    chunk: UOp,
    carry: Accumulator,
) -> dict[UOp, UOp]:
    """This thread's vectors of prefixes, by where they start. Adds the whole chunk to `carry`."""
    terms, along = kernel.prefix.src
    width, starts = plan.width, plan.starts(b, chunk)
    places = [point.at([along], start + lanes(width)) for start in starts]
    hoist_loads(b, places, [terms])
    prefixes = {}
    for start, here in zip(starts, places, strict=True):
        within = scan_lanes(here.guard([along]).where(here(terms), carry.identity), carry.op, width)
        last = shuffle(within, within, [width - 1], width) if width > 1 else within
        prefixes[start] = scan_threads(b, carry, last, target).alu(carry.op, within)
    return prefixes


def _store(b: Builder, kernel: Scan, plan: _Plan, point: Point, prefixes: dict[UOp, UOp]) -> None:
    """Only a ragged row's last vector is stored lane by lane."""
    along = kernel.ranges[-1]
    whole_vectors = along.src[0].floordiv(plan.width)
    for start, prefix in prefixes.items():
        position, number = start + lanes(plan.width), start.floordiv(plan.width)
        known = point.knowing(kernel.prefix, prefix)
        b.store_all(known.at([along], position, number < whole_vectors).all(kernel.stores))
        if along.src[0].floormod(plan.width).simplify().vmax > 0:
            with b.when(number.eq(whole_vectors)):
                b.store_all(known.at([along], position).all(kernel.stores))
