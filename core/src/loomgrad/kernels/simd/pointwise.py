"""Pointwise (elementwise) kernels, scatters and tiled transposes."""

from __future__ import annotations

from loomgrad.codegen.builder import Builder, kernel_name, lanes, transpose
from loomgrad.codegen.point import Point
from loomgrad.codegen.strides import accesses_in, stride_of, transposed_loads
from loomgrad.kernels.loops import store_at
from loomgrad.kernels.simd.costs import (
    cycles_per_element,
    group_count,
    is_heavy,
    short_width,
    vector_width,
    work_in,
)
from loomgrad.kernels.simd.loops import (
    clamped,
    hoist_loads,
    is_idempotent,
    parallel_for,
    prefetch,
    vector_count,
    vector_loop,
)
from loomgrad.kernels.simd.sizes import high_hint, length_hint
from loomgrad.plugin.kernels import Kernel, Map, Scatter
from loomgrad.plugin.programs import Draft, Proposal
from loomgrad.plugin.target import Target
from loomgrad.uop.graph import TRUE, UOp, as_index
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.polynomials import exact_quotient
from loomgrad.uop.ranges import extent, volume
from loomgrad.uop.shapes import size_hint, upper

_MAX_TRANSPOSED = 2
_MAX_TABLE, _ROOM_FOR_TABLES = 2048, 128 << 10
_PREFETCH_DISTANCE = 2
_LONG_RUN = 16  # vectors; from this length on, unrolling is worth its longer tail


def vector_map(kernel: Map | Scatter, target: Target) -> Proposal:
    width = vector_width(kernel, target)
    ordered = kernel.ordered if isinstance(kernel, Scatter) else ()
    parallel = [axis for axis in kernel.ranges if axis not in ordered]
    if isinstance(kernel, Map) and (found := transposed_loads(kernel.stores, parallel)):
        across, loads = found
        wide_enough = (
            min(length_hint(extent(axis)) for axis in (across, parallel[-1])) >= width // 2
        )
        if wide_enough and len(loads) <= _MAX_TRANSPOSED:
            return Proposal("simd transpose", (_tiled_transpose(kernel, across, loads, target),))
    widths = dict.fromkeys(reversed(parallel), width)
    if not is_heavy(kernel.stores):  # or idle lanes would cost more than masks
        widths[parallel[-1]] = short_width(parallel[-1], width)
    axis = min(widths, key=lambda each: cycles_per_element(kernel.stores, each, widths[each]))
    width, length, idempotent = widths[axis], extent(axis), is_idempotent(kernel)
    if exact_quotient(length, 2 * width) is not None or size_hint(length) >= _LONG_RUN * width:
        width *= 2  # unrolling hides the latency of loads and of polynomials
    outer, inner = parallel[: parallel.index(axis)], parallel[parallel.index(axis) + 1 :]
    rows, vectors = volume(outer), vector_count([axis], width)
    groups = group_count(rows * vectors, work_in(kernel, kernel.ranges), target)
    b = Builder(kernel_name(kernel), groups)
    wanted = b.groups if isinstance(rows, int) else size_hint(groups)  # symbolic rows grow too
    pieces = 1 if size_hint(rows) >= wanted else min(wanted, upper(vectors))
    is_reused = high_hint(rows) >= 4 * wanted and target.local_bytes >= _ROOM_FOR_TABLES
    staged = _stage_tables(b, kernel, axis, width) if is_reused else {}
    with parallel_for(b, outer, pieces) as (point, piece), b.loop(volume(ordered)) as iteration:
        point = point.at(ordered, iteration, TRUE)
        hoist_loads(b, point, kernel.stores, axis)
        for vector, position in vector_loop(b, point, axis, width, idempotent, piece, pieces):
            for load, table in staged.items():
                vector = vector.knowing(load, b.read(table, position))
            if outer and not inner and not ordered:
                _prefetch_gathered_rows(b, kernel, vector, outer[-1], axis, width)
            with b.loop(volume(inner)) as step:
                store_at(b, kernel, vector.at(inner, step, TRUE))
    return Proposal("simd map", (b.finish(),))


def _prefetch_gathered_rows(
    b: Builder, kernel: Kernel, vector: Point, down: UOp, axis: UOp, width: int
) -> None:
    """Prefetches a gather's next rows from its indices, which the hardware cannot predict."""
    for access in accesses_in(kernel.stores):
        indices = [node for node in access.src[1].toposort() if node.op is Ops.LOAD]
        if any(down in index.ranges for index in indices) and stride_of(access, [axis]) == 1:
            start = vector.at(
                [axis], vector.known[axis].substitute({lanes(width): as_index(0)}), TRUE
            )
            prefetch(b, clamped(start, [down], vector.known[down] + _PREFETCH_DISTANCE)(access))


def _stage_tables(b: Builder, kernel: Kernel, axis: UOp, width: int) -> dict[UOp, UOp]:
    """Copies short strided loads that are the same in every row, such as a depthwise filter."""
    count, tables = vector_count([axis], width), {}
    written = {each.src[0] for each in kernel.stores}
    for access in accesses_in(kernel.stores) if upper(count) * width <= _MAX_TABLE else ():
        is_table = access.ranges == {axis} and access.src[0] not in written
        if is_table and stride_of(access, [axis]) not in (0, 1):
            tables[access] = table = b.local(access.dtype, upper(count) * width)
            with b.loop(count) as step:
                position = step * width + lanes(width)
                b.write(table, position, Point().at([axis], position)(access))
    return tables


def _tiled_transpose(kernel: Kernel, across: UOp, loads: list[UOp], target: Target) -> Draft:
    """Reads square tiles of `loads` along `across`, and transposes them in registers."""
    width, along = vector_width(kernel, target), kernel.ranges[-1]
    outer = [axis for axis in kernel.ranges[:-1] if axis is not across]
    strips = vector_count([across], width)
    groups = group_count(volume(outer) * strips, work_in(kernel, kernel.ranges), target)
    b = Builder(kernel_name(kernel), groups)
    tiles = {load: b.private(load.dtype, width * width) for load in loads}
    with (
        parallel_for(b, outer, strips) as (point, strip),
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
