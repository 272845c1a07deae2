"""Pointwise kernels, scatters and transposes."""

from __future__ import annotations

from loomgrad.backend import (
    TRUE,
    Builder,
    Draft,
    Kernel,
    Map,
    Point,
    Proposal,
    Scatter,
    Target,
    UOp,
    as_index,
    extent,
    kernel_name,
    lanes,
    max_volume,
    store_at,
    transposed_loads,
    upper,
    volume,
)
from loomgrad_cpu.templates.simd import (
    cycles_per_element,
    group_count,
    shared_loops,
    transpose,
    vector_count,
    vectors_along,
    width_for,
    work_in,
)

_MOST_TRANSPOSED = 2


def vector_map(kernel: Map | Scatter, target: Target) -> Proposal:
    width = width_for(kernel, target)
    ordered = kernel.ordered if isinstance(kernel, Scatter) else ()
    parallel = [axis for axis in kernel.ranges if axis not in ordered]
    if isinstance(kernel, Map) and (found := transposed_loads(kernel.stores, parallel)):
        across, loads = found
        wide_enough = min(upper(extent(axis)) for axis in (across, parallel[-1])) >= width // 2
        if wide_enough and len(loads) <= _MOST_TRANSPOSED:
            return Proposal("cpu transpose", (_transposing(kernel, across, loads, target),))
    axis = min(reversed(parallel), key=lambda each: cycles_per_element(kernel.stores, each, width))
    outer, inner = parallel[: parallel.index(axis)], parallel[parallel.index(axis) + 1 :]
    vectors = upper(vector_count([axis], width))
    groups = group_count(max_volume(outer) * vectors, work_in(kernel, kernel.ranges), target)
    pieces = 1 if max_volume(outer) >= groups else min(groups, vectors)
    b = Builder(kernel_name(kernel), groups)
    with shared_loops(b, outer, pieces) as (point, piece), b.loop(volume(ordered)) as turn:
        for vector, _ in vectors_along(
            b, point.at(ordered, turn, TRUE), axis, width, piece, pieces
        ):
            with b.loop(volume(inner)) as step:
                store_at(b, kernel, vector.at(inner, step, TRUE))
    return Proposal("cpu map", (b.finish(),))


def _transposing(kernel: Kernel, across: UOp, loads: list[UOp], target: Target) -> Draft:
    """Reads square tiles of `loads` along `across`, and turns them in registers."""
    width, along = width_for(kernel, target), kernel.ranges[-1]
    outer = [axis for axis in kernel.ranges[:-1] if axis is not across]
    strips = vector_count([across], width)
    groups = group_count(max_volume(outer) * upper(strips), work_in(kernel, kernel.ranges), target)
    b = Builder(kernel_name(kernel), groups)
    tiles = {load: b.private(load.dtype, width * width) for load in loads}
    with (
        shared_loops(b, outer, strips) as (point, strip),
        b.loop(vector_count([along], width)) as step,
    ):
        top, left = strip * width, step * width
        column: Point = point.at([across], top + lanes(width))
        for load, tile in tiles.items():
            columns = [column.at([along], left + lane)(load) for lane in range(width)]
            for number, row in enumerate(transpose(columns, width)):
                b.write(tile, number * width + lanes(width), row)
        with b.loop((as_index(extent(across)) - top).minimum(width)) as line:
            here = point.at([across], top + line, TRUE).at([along], left + lanes(width))
            for load, tile in tiles.items():
                here = here.knowing(load, b.read(tile, line * width + lanes(width)))
            store_at(b, kernel, here)
    return b.finish()
