"""Scans along the contiguous axis for GPUs: a workgroup goes through a row, a chunk at a time."""

from __future__ import annotations

from loomgrad.codegen.builder import Accumulator, Builder, kernel_name, scratch, shuffle
from loomgrad.codegen.point import Point
from loomgrad.codegen.templates.reductions import draft_for
from loomgrad.codegen.templates.workgroups import (
    aligned_width,
    at_vector,
    combine_threads,
    exchange,
    power_of_two,
    usual_threads,
    vector_volume,
)
from loomgrad.plugin.target import Target
from loomgrad.records.kernels import Reduction, Scan
from loomgrad.records.programs import Draft, Proposal
from loomgrad.uop.node import UOp
from loomgrad.uop.op import Ops
from loomgrad.uop.ranges import load, max_volume, ravel, store
from loomgrad.uop.scalar import identity_of
from loomgrad.uop.shapes import ceil_div, upper

_PART, _WITHIN = 900, 901  # numbers for new ranges


def chunked_scan(kernel: Scan, target: Target) -> Proposal:
    """A few long rows are cut in parts, which start from totals that a first function makes."""
    prefix, (terms, along) = kernel.prefix, kernel.prefix.src
    rows = tuple(axis for axis in kernel.ranges if axis is not along)
    width = aligned_width(kernel.stores, along, target)
    vectors = vector_volume([along], width)
    threads = min(usual_threads(target), power_of_two(upper(vectors)))
    chunks = -(-upper(vectors) // threads)
    per_part = max(4, -(-chunks * max_volume(rows) // (8 * target.cores)))
    parts = -(-chunks // per_part)
    b = Builder(kernel_name(kernel), max_volume(rows) * parts, threads)
    row, part = b.group // parts, b.group % parts
    point, carry = Point().at(rows, row), b.accumulator(prefix)
    drafts: list[Draft] = []
    if parts > 1:
        totals = scratch(prefix.dtype, max_volume(rows) * parts)
        drafts.append(
            draft_for(_part_totals(kernel, totals, parts, per_part * threads * width), target)
        )
        with b.loop(-(-parts // threads)) as step:
            earlier = step * threads + b.thread
            carry.take(load(totals, row * parts + earlier, earlier < part), earlier < part)
        carry.set(combine_threads(b, carry.get(), prefix.arg, threads, 1, target))
    with b.loop(per_part if parts > 1 else ceil_div(vectors, threads)) as step:
        here = at_vector(point, [along], (part * per_part + step) * threads + b.thread, width)
        running = here.guard([along]).where(here(terms), carry.identity)
        for distance in (1 << power for power in range(width.bit_length() - 1)):
            picks = [lane - distance if lane >= distance else width for lane in range(width)]
            running = running.alu(prefix.arg, shuffle(running, carry.identity, picks, width))
        own = shuffle(running, running, [width - 1], width) if width > 1 else running
        before = _take_from_threads(b, carry, own, target)
        b.store_all(here.knowing(prefix, before.alu(prefix.arg, running)).all(kernel.stores))
    return Proposal("chunked scan", (*drafts, b.finish()))


def _part_totals(kernel: Scan, totals: UOp, parts: int, length: int) -> Reduction:
    prefix, (terms, along) = kernel.prefix, kernel.prefix.src
    part, within = UOp.range(parts, _PART), UOp.range(length, _WITHIN)
    rows = (*(axis for axis in kernel.ranges if axis is not along), part)
    here = Point().at([along], part * length + within)
    term = here.inside.where(here(terms), identity_of(prefix.arg, prefix.dtype)).simplify()
    total = UOp(Ops.REDUCE, prefix.dtype, (term, within), prefix.arg)
    offset = ravel(rows, tuple(max_volume([axis]) for axis in rows))
    return Reduction(rows, (store(totals, offset, total),), rows, (within,), (total,))


def _take_from_threads(b: Builder, carry: Accumulator, value: UOp, target: Target) -> UOp:
    """Takes every thread's value into `carry`, and returns what it held before this thread's."""
    op, before, stride = carry.op, carry.identity, 1
    while stride < b.threads:
        if stride < target.subgroup_size:
            other = exchange(b, value, stride)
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
        b.barrier()  # the next chunk writes this memory again
        before, value, stride = earlier.get().alu(op, before), whole.get(), stride * radix
    before = carry.get().alu(op, before)
    carry.take(value)
    return before
