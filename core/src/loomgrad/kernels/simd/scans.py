"""Scans (prefix sums and the like), vectorised along the scanned axis or across rows."""

from __future__ import annotations

from loomgrad.codegen.builder import Builder, kernel_name, lanes, scan_lanes, shuffle
from loomgrad.kernels.simd.costs import (
    cycles_per_element,
    group_count,
    short_width,
    vector_width,
    work_in,
)
from loomgrad.kernels.simd.loops import parallel_for, vector_count, vector_loop
from loomgrad.plugin.kernels import Scan
from loomgrad.plugin.programs import Proposal
from loomgrad.plugin.target import Target
from loomgrad.uop.graph import TRUE
from loomgrad.uop.ranges import extent, volume


def vector_scan(kernel: Scan, target: Target) -> Proposal:
    width, prefix = vector_width(kernel, target), kernel.prefix
    terms, along = prefix.src
    is_short = short_width(along, width) < width and len(kernel.ranges) > 1
    axes = [each for each in kernel.ranges if not (each is along and is_short)]
    widths = {each: width if each is along else short_width(each, width) for each in axes}
    axis = min(axes, key=lambda each: cycles_per_element(kernel.stores, each, widths[each]))
    width = widths[axis]
    outer = [each for each in kernel.ranges if each not in (axis, along)]
    strips = 1 if axis is along else vector_count([axis], width)
    groups = group_count(volume(outer) * strips, work_in(kernel, kernel.ranges), target)
    b = Builder(kernel_name(kernel), groups)
    with parallel_for(b, outer, strips) as (point, strip):
        total = b.accumulator(prefix, width)
        if axis is along:
            for here, _ in vector_loop(b, point, along, width, idempotent=False):
                running = scan_lanes(here(terms), prefix.arg, width)
                before = total.get()
                total.take(shuffle(running, running, [width - 1] * width, width))
                b.store_all(
                    here.knowing(prefix, before.alu(prefix.arg, running)).all(kernel.stores)
                )
        else:
            with b.loop(extent(along)) as step:
                here = point.at([axis], strip * width + lanes(width)).at([along], step, TRUE)
                total.take(here(terms))
                b.store_all(here.knowing(prefix, total.get()).all(kernel.stores))
    return Proposal("simd scan", (b.finish(),))
