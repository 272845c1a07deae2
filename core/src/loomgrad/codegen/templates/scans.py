"""Scans along the contiguous axis for GPUs: a workgroup goes through a row, a chunk at a time."""

from __future__ import annotations

from loomgrad.codegen.builder import Builder, kernel_name, scan_lanes, scratch, shuffle
from loomgrad.codegen.point import Point
from loomgrad.codegen.templates.reductions import draft_for
from loomgrad.codegen.templates.split import PART, WITHIN
from loomgrad.codegen.templates.workgroups import (
    aligned_width,
    at_vector,
    combine_threads,
    power_of_two,
    scan_threads,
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
        running = scan_lanes(
            here.guard([along]).where(here(terms), carry.identity), prefix.arg, width
        )
        own = shuffle(running, running, [width - 1], width) if width > 1 else running
        before = scan_threads(b, carry, own, target)
        b.store_all(here.knowing(prefix, before.alu(prefix.arg, running)).all(kernel.stores))
    return Proposal("chunked scan", (*drafts, b.finish()))


def _part_totals(kernel: Scan, totals: UOp, parts: int, length: int) -> Reduction:
    prefix, (terms, along) = kernel.prefix, kernel.prefix.src
    part, within = UOp.range(parts, PART), UOp.range(length, WITHIN)
    rows = (*(axis for axis in kernel.ranges if axis is not along), part)
    here = Point().at([along], part * length + within)
    term = here.inside.where(here(terms), identity_of(prefix.arg, prefix.dtype)).simplify()
    total = UOp(Ops.REDUCE, prefix.dtype, (term, within), prefix.arg)
    offset = ravel(rows, tuple(max_volume([axis]) for axis in rows))
    return Reduction(rows, (store(totals, offset, total),), rows, (within,), (total,))
