"""Deterministic scatter for GPUs, by the owner-computes rule, with no atomics.

Each offset is owned by one thread or workgroup, which makes all the writes to it in their order. So
every run gives the same result.
"""

from __future__ import annotations

from collections.abc import Iterator

from loomgrad.codegen.builder import Builder, kernel_name, lanes, scan_lanes, shuffle
from loomgrad.codegen.point import Point
from loomgrad.dtype import dtypes
from loomgrad.kernels.line_scatters import picked_offset
from loomgrad.kernels.spread_scatters import spread_proposals
from loomgrad.kernels.workgroups import (
    aligned_width,
    at_vector,
    clamped,
    default_threads,
    grid_position,
    new_accumulator,
    scan_threads,
    vector_volume,
)
from loomgrad.plugin.kernels import Ranges, Scatter
from loomgrad.plugin.programs import Draft, Proposal
from loomgrad.plugin.target import Target
from loomgrad.uop.graph import TRUE, UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import volume, volume_hint
from loomgrad.uop.shapes import ceil_div, next_power_of_two, size_hint

_MOST_OWNERS = 64  # among threads, each of which looks at every write
_FEWEST_ROWS = 64  # for which compaction is worthwhile
_KEYS = 8  # that a thread looks at together
_IN_FLIGHT = 4  # rows


def scatter_proposals(kernel: Scatter, target: Target) -> Iterator[Proposal]:
    parallel = tuple(axis for axis in kernel.ranges if axis not in kernel.ordered)
    yield from spread_proposals(kernel, parallel, target)
    row = picked_offset(kernel)
    whole_rows = parallel and row.terms and row.node().ranges.isdisjoint(parallel)
    if whole_rows and volume_hint(kernel.ordered) >= _FEWEST_ROWS:
        key = row.node().floordiv(row.common_factor()).simplify()
        yield Proposal("row scatter", (_by_workgroups(kernel, parallel, key, target),))
    yield Proposal("owner-computes scatter", (_by_threads(kernel, parallel, target),))


def _by_threads(kernel: Scatter, parallel: Ranges, target: Target) -> Draft:
    """Several threads go through the same writes, and each makes those that it owns."""
    points, usual = volume(parallel), volume_hint(parallel)
    writes, offset = volume_hint(kernel.ordered), kernel.stores[0].src[1]
    owners = max(1, min(_MOST_OWNERS, writes // 8, 256 * target.cores // usual))
    batch = _KEYS if writes >= _FEWEST_ROWS else 1
    threads = min(default_threads(target), next_power_of_two(usual * owners))
    b = Builder(kernel_name(kernel), ceil_div(points * owners, threads), threads)
    number = b.group * threads + b.thread
    with b.when(number < points * owners):
        point = Point().at(parallel, number.floormod(points), TRUE)
        with b.loop(ceil_div(volume(kernel.ordered), batch)) as step:
            places = [point.at(kernel.ordered, step * batch + nth) for nth in range(batch)]
            found = (each(offset).floordiv(points).floormod(owners) for each in places)
            owned = [each.eq(number.floordiv(points)) if owners > 1 else TRUE for each in found]
            _write_rows(b, kernel, offset, places, owned)
    return b.finish()


def _by_workgroups(kernel: Scatter, parallel: Ranges, key: UOp, target: Target) -> Draft:
    """A workgroup compacts the writes to the rows that it owns, by `key`, and then makes them."""
    width, ordered = aligned_width(kernel.stores, parallel[-1], target), kernel.ordered
    vectors = vector_volume(parallel, width)
    threads = min(default_threads(target), next_power_of_two(max(size_hint(vectors), 32)))
    slabs, chunk = ceil_div(vectors, threads), threads * _KEYS
    filling = 1024 * target.cores // (size_hint(slabs) * threads)
    # An odd number, so that evenly spaced rows seldom have one owner.
    owners = min(volume_hint(ordered) // _IN_FLIGHT, filling) | 1
    b = Builder(kernel_name(kernel), owners * slabs, threads)
    owner, slab = grid_position(b, owners, slabs)
    point = at_vector(Point(), parallel, slab * threads + b.thread, width)
    compacted = b.local(dtypes.int32, chunk)
    with b.loop(ceil_div(volume(ordered), chunk)) as step:
        places = b.thread * _KEYS + lanes(_KEYS)
        here = Point().at(ordered, step * chunk + places)
        owned = here.inside & here(key).floormod(owners).eq(owner)
        ranks = scan_lanes(owned.cast(dtypes.int32), Ops.ADD, _KEYS)
        total = new_accumulator(b, Ops.ADD, dtypes.int32)
        before = scan_threads(b, total, shuffle(ranks, ranks, [_KEYS - 1], _KEYS), target)
        b.write(compacted, clamped(before + ranks - 1, chunk), places.cast(dtypes.int32), owned)
        b.barrier()
        count = clamped(total.get(), chunk + 1)
        with b.loop(ceil_div(count, _IN_FLIGHT)) as batch:
            slots = [batch * _IN_FLIGHT + nth for nth in range(_IN_FLIGHT)]
            picks = [clamped(b.read(compacted, slot, slot < count), chunk) for slot in slots]
            rows = [
                point.at(ordered, clamped(step * chunk + pick, volume(ordered)), slot < count)
                for slot, pick in zip(slots, picks, strict=True)
            ]
            _write_rows(b, kernel, key, rows, [TRUE] * len(rows))
        b.barrier()
    return b.finish()


def _write_rows(b: Builder, kernel: Scatter, key: UOp, rows: list[Point], gates: list[UOp]) -> None:
    """Loads all the rows before it stores any. A duplicate takes the earlier one's new value."""
    stores = zip((row(kernel.stores[0]).src for row in rows), gates, strict=True)
    writes = [(*each[:2], b.emit(each[2] & gate), each[3]) for each, gate in stores]
    values = [b.emit(value) for *_, value in writes]
    if kernel.combine is not None:
        held = [b.read(memory, offset, gate) for memory, offset, gate, _ in writes]
        for later, latest in enumerate(held):
            for earlier in range(later):
                same = rows[earlier](key).eq(rows[later](key)) & writes[earlier][2]
                latest = same.where(values[earlier], latest)
            values[later] = latest.alu(kernel.combine, values[later])
    for (memory, offset, gate, _), value in zip(writes, values, strict=True):
        b.write(memory, offset, value, gate)
