"""Scatters along lines, such as a matrix's rows, whose collisions are settled in local memory.

The writes of a short line are compared in pairs. Those of a longer one are sorted by offset, and a
segmented scan combines each run. So an element is written once, with no atomics.
"""

from __future__ import annotations

from typing import NamedTuple

from loomgrad.codegen.builder import Builder, kernel_name
from loomgrad.codegen.point import Point
from loomgrad.dtype import accumulator_of, dtypes
from loomgrad.kernels.block_sort import BITS, BlockSort, shape_for
from loomgrad.kernels.workgroups import clamped, default_threads
from loomgrad.plugin.kernels import Ranges, Scatter
from loomgrad.plugin.programs import Draft
from loomgrad.plugin.target import Target
from loomgrad.uop.graph import TRUE, UOp
from loomgrad.uop.linear import Linear
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import max_volume, volume
from loomgrad.uop.shapes import ceil_div

SHORT_LINE = 64  # writes
_KEY = dtypes.uint32
_SKIPPED = 2**32 - 1  # the key of a write whose gate is closed


class _Write(NamedTuple):
    """Its key is its offset over the pitch. The low bits tell it from the others in its line."""

    key: UOp
    value: UOp


def picked_offset(kernel: Scatter) -> Linear:
    """The terms of a write's offset that change along the ordered ranges."""
    terms = Linear.of(kernel.stores[0].src[1]).terms.items()
    return Linear({atom: f for atom, f in terms if not atom.ranges.isdisjoint(kernel.ordered)})


def line_scatter(kernel: Scatter, lines: Ranges, target: Target) -> Draft | None:
    if kernel.stores[0].src[0].arg.size >> 30:
        return None
    if max_volume(kernel.ordered) <= min(SHORT_LINE, default_threads(target)):
        return _by_pairs(kernel, lines, target)
    return _by_sorting(kernel, lines, target)


def _by_pairs(kernel: Scatter, lines: Ranges, target: Target) -> Draft:
    """A thread has one write. The last to an offset combines them all, in their order."""
    writes, threads = max_volume(kernel.ordered), default_threads(target)
    together = threads // writes
    b = Builder(kernel_name(kernel), ceil_div(volume(lines), together), threads)
    line, own = b.thread.floordiv(writes), b.thread.floormod(writes)
    point = Point().at(lines, b.group * together + line).at(kernel.ordered, own)
    memory, offset, gate, value = point(kernel.stores[0]).src
    gate, dtype = gate & (line < together), accumulator_of(memory.dtype)
    keys, values = b.local(_KEY, threads), b.local(dtype, threads)
    b.write(keys, b.thread, key := gate.where(offset.cast(_KEY), _SKIPPED))
    b.write(values, b.thread, value.cast(dtype))
    total, last = b.register(dtype, 0), b.register(dtypes.int32, 0)
    total.set((value if kernel.combine is None else b.read(memory, offset, gate)).cast(dtype))
    b.barrier()
    with b.loop(writes) as other:
        slot = line.minimum(together - 1) * writes + other
        collides = b.read(keys, slot).eq(key)
        last.set(collides.where(other.cast(dtypes.int32), last.get()))
        if kernel.combine is not None:
            held = total.get()
            total.set(collides.where(held.alu(kernel.combine, b.read(values, slot)), held))
    is_last = last.get().eq(own.cast(dtypes.int32))
    b.write(memory, offset, total.get().cast(memory.dtype), gate & is_last)
    return b.finish()


def _by_sorting(kernel: Scatter, lines: Ranges, target: Target) -> Draft | None:
    memory, offset, _, _ = kernel.stores[0].src
    dtype, writes = accumulator_of(memory.dtype), max_volume(kernel.ordered)
    shape, moving = shape_for(writes, _KEY, target, dtype), picked_offset(kernel)
    if shape is None or not moving.terms:
        return None
    if writes > shape.size and not target.barriers_order_globals:
        return None
    pitch, reach = abs(moving.common_factor()), kernel.reach or memory.arg.size
    passes = ceil_div((min(reach, memory.arg.size) // pitch).bit_length(), BITS)
    low_bits = min((1 << passes * BITS) - 1, _SKIPPED)

    b = Builder(kernel_name(kernel), volume(lines), shape.threads)
    line, block = Point().at(lines, b.group, TRUE), BlockSort(b, shape, _KEY, target, dtype)
    within_pitch = line((offset - moving.node()).simplify()).floormod(pitch)

    def source(_: Builder, __: UOp, position: UOp, inside: UOp) -> _Write:
        place, happens, value = line.at(kernel.ordered, position, inside)(kernel.stores[0]).src[1:]
        return _Write(happens.where(place.floordiv(pitch).cast(_KEY), _SKIPPED), value.cast(dtype))

    with b.loop(ceil_div(volume(kernel.ordered), shape.size)) as tile:
        block.fill(source, b.group, tile * shape.size, volume(kernel.ordered))
        with b.loop(passes) as number:
            block.sort_by(number)
        _scan_runs(block, low_bits, kernel.combine)
        ends = []
        for slot in (item * b.threads + b.thread for item in range(shape.items)):
            (key, value), has_next = _read(block, slot), slot + 1 < shape.size
            goes_on = has_next & _collide(key, b.read(block.keys, slot + 1, has_next), low_bits)
            place = clamped(key.cast(dtypes.index) * pitch + within_pitch, memory.arg.size)
            is_end = goes_on.logical_not() & key.ne(_SKIPPED)
            if kernel.combine is not None:
                value = b.read(memory, place, is_end).cast(dtype).alu(kernel.combine, value)
            ends.append((place, value.cast(memory.dtype), is_end))
        for end in ends:
            b.write(memory, *end)
        b.barrier()
    return b.finish()


def _collide(a: UOp, b: UOp, low_bits: int) -> UOp:
    return ((a ^ b) & low_bits).eq(0)


def _read(block: BlockSort, slot: UOp, gate: UOp = TRUE) -> _Write:
    return _Write(block.b.read(block.keys, slot, gate), block.b.read(block.values, slot, gate))


def _scan_runs(block: BlockSort, low_bits: int, op: Ops | None) -> None:
    """Leaves in each slot the one write that does what its run has done so far."""
    b, items = block.b, block.shape.items
    own = [b.thread * items + item for item in range(items)]

    def joined(earlier: _Write, later: _Write, gate: UOp = TRUE) -> _Write:
        counts = gate & _collide(earlier.key, later.key, low_bits) & earlier.key.ne(_SKIPPED)
        both = later.value if op is None else earlier.value.alu(op, later.value)
        value = counts.where(later.key.eq(_SKIPPED).where(earlier.value, both), later.value)
        return _Write(counts.where(earlier.key, later.key), value)

    def keep(slot: UOp, write: _Write) -> None:
        b.write(block.keys, slot, write.key)
        b.write(block.values, slot, write.value)

    runs = [_read(block, own[0])]
    for slot in own[1:]:
        runs.append(joined(runs[-1], _read(block, slot)))
    keep(own[-1], runs[-1])
    b.barrier()
    for distance in (1 << power for power in range(b.threads.bit_length() - 1)):
        exists = b.thread >= distance
        runs[-1] = joined(_read(block, own[-1] - distance * items, exists), runs[-1], exists)
        b.barrier()
        keep(own[-1], runs[-1])
        b.barrier()
    carry = _read(block, own[0] - 1, b.thread > 0)
    for slot, run in zip(own[:-1], runs, strict=False):
        keep(slot, joined(carry, run, b.thread > 0))
    b.barrier()
