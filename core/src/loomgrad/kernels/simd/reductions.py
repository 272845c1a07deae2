"""Row (inner) reductions, and the choice between row, column and split reductions."""

from __future__ import annotations

from collections.abc import Sequence

from loomgrad.codegen.accumulate import accumulate, passes_of
from loomgrad.codegen.builder import Accumulator, Builder, kernel_name, lanes, reduce_lanes
from loomgrad.codegen.point import Point
from loomgrad.codegen.strides import accesses_in, stride_of
from loomgrad.kernels.simd.column_reductions import column_reduction, column_reduction_tasks
from loomgrad.kernels.simd.costs import (
    cycles_per_element,
    group_count,
    is_heavy,
    vector_width,
    work_in,
)
from loomgrad.kernels.simd.loops import (
    CACHE_LINE,
    hoist_loads,
    is_idempotent,
    parallel_for,
    prefetch,
    vector_count,
    vector_loop,
)
from loomgrad.kernels.simd.pointwise import vector_map
from loomgrad.kernels.simd.sizes import length_hint
from loomgrad.kernels.split_k import can_split, split_passes, stores_by_role
from loomgrad.plugin.kernels import Map, Reduction
from loomgrad.plugin.programs import Draft, Proposal, Source
from loomgrad.plugin.target import Target
from loomgrad.uop.graph import TRUE, UOp, as_index, toposort
from loomgrad.uop.opcodes import TRANSCENDENTAL, Ops
from loomgrad.uop.polynomials import symbolic_stride
from loomgrad.uop.ranges import extent, load, max_volume, volume, volume_hint
from loomgrad.uop.shapes import size_hint, upper

_MAX_CACHED_ROW, _MAX_CACHED_BOUND = 1 << 15, 1 << 17
_CACHED_BYTES = 16  # that an element of a row may need in local memory
_MAX_PREFETCHED_ROW = 1 << 13


def vector_reduction(kernel: Reduction, target: Target) -> Proposal:
    across = _vectorised_row_range(kernel, target)
    items, length = volume_hint(kernel.rows), volume_hint(kernel.reduced)
    if across is not None:
        items = column_reduction_tasks(kernel, across, target)
    work = size_hint(work_in(kernel, kernel.rows + kernel.reduced))
    # Each pass of a split costs two launches, and leaves nothing in the cache for the next.
    parts = upper(group_count(length // 256, work if can_split(kernel) else work // 16, target))
    enough = 2 * target.cores if across is None else target.cores
    if items < min(parts, enough) and (kernels := split_passes(kernel, parts)):
        return Proposal("simd split reduction", tuple(draft_for(each, target) for each in kernels))
    kind = "row" if across is None else "column"
    return Proposal(f"simd {kind} reduction", (draft_for(kernel, target),))


def draft_for(kernel: Reduction | Map, target: Target) -> Draft | Source:
    if isinstance(kernel, Map):
        return vector_map(kernel, target).functions[0]
    if (across := _vectorised_row_range(kernel, target)) is None:
        return _RowReduction(kernel, target).build()
    return column_reduction(kernel, across, target)


def _vectorised_row_range(kernel: Reduction, target: Target) -> UOp | None:
    """The row range to vectorise for a column reduction, or None if a row reduction is faster."""
    terms, width = [each.src[0] for each in kernel.reductions], vector_width(kernel, target)
    last = kernel.reduced[-1]
    along = cycles_per_element(terms, last, width) + 12 / length_hint(volume(kernel.reduced))
    costs = {axis: cycles_per_element(terms, axis, width) for axis in reversed(kernel.rows)}
    best = min(costs, key=costs.__getitem__, default=None)
    return best if best is not None and costs[best] < along else None


class _RowReduction:
    """Makes one pass over a row for each level of dependent reductions, and one for its outputs."""

    def __init__(self, kernel: Reduction, target: Target) -> None:
        self.kernel, self.width = kernel, vector_width(kernel, target)
        self.room = min(_MAX_CACHED_BOUND, target.local_bytes // _CACHED_BYTES - 4 * self.width)
        work = work_in(kernel, kernel.ranges + kernel.reduced)
        self.b = Builder(kernel_name(kernel), group_count(volume(kernel.rows), work, target))
        self.cached: dict[UOp, UOp] = {}  # costly values of the row, and the memory that has them

    def build(self) -> Draft:
        kernel, b = self.kernel, self.b
        passes = passes_of(kernel.reductions)
        by_row, by_column = stores_by_role(kernel)
        with parallel_for(b, kernel.rows) as (point, _):
            for number, reductions in enumerate(passes):
                later = [each.src[0] for rest in passes[number + 1 :] for each in rest] + by_column
                point = self._reduce(point, reductions, later, prefetches=number == 1)
            if by_column:
                self._store_columns(point, by_column)
            b.store_all(point.all(by_row))
        return b.finish()

    def _worth_caching(self, terms: list[UOp], later: list[UOp]) -> list[UOp]:
        length = volume(self.kernel.reduced)
        fits = size_hint(length) <= _MAX_CACHED_ROW and upper(length) <= self.room
        if self.kernel.columns != self.kernel.reduced or not fits:
            return []
        now, again = (
            toposort(roots, lambda node: node.op is not Ops.REDUCE) for roots in (terms, later)
        )
        costly = (node for node in now if node.op in TRANSCENDENTAL and node not in self.cached)
        return [
            node for node in costly if node in again and self.kernel.reduced[-1] in node.ranges
        ][-2:]

    def _with_cached(self, point: Point, offset: UOp) -> Point:
        for node, memory in self.cached.items():
            point = point.knowing(node, self.b.read(memory, offset))
        return point

    def _reduce(
        self, point: Point, reductions: list[UOp], later: list[UOp], prefetches: bool
    ) -> Point:
        b, (*outer, last) = self.b, self.kernel.reduced
        terms, size = [each.src[0] for each in reductions], as_index(extent(last))
        # Several accumulators for each sum hide the latency of its terms and its additions.
        registers = max(1, (2 if is_heavy(terms) else 4) // len(reductions))
        while registers > 1 and size_hint(size) < 4 * registers * self.width:
            registers //= 2
        width = self.width * registers
        capacity = max_volume(self.kernel.reduced) + 4 * self.width
        to_cache = {
            node: b.local(node.dtype, capacity) for node in self._worth_caching(terms, later)
        }

        def take(
            row: Point, line: UOp, start: UOp, gate: UOp, totals: Sequence[Accumulator]
        ) -> None:
            offset = line * size + start + lanes(width)
            here = self._with_cached(row.at([last], start + lanes(width), gate), offset)
            for node, memory in to_cache.items():
                b.write(memory, offset, here(node))
            for total, term in zip(totals, here.all(terms), strict=True):
                total.take(term, gate)
            if prefetches and gate is TRUE:
                self._prefetch_next_row(row, start, width)

        def take_line(line: UOp, totals: Sequence[Accumulator]) -> None:
            row, whole = point.at(outer, line, TRUE), size.floordiv(width).simplify()
            hoist_loads(b, row, terms, last)
            if whole.vmax > 0:
                count = whole if whole.op is not Ops.CONST else whole.arg
                accumulate(
                    b, totals, count, lambda step, into: take(row, line, step * width, TRUE, into)
                )
            if (rest := size.floormod(width).simplify()).vmax > 0:
                take(row, line, whole * width, lanes(width) < rest, totals)

        totals = [b.accumulator(each, width) for each in reductions]
        accumulate(b, totals, volume(outer), take_line, weight=upper(vector_count([last], width)))
        self.cached |= to_cache
        for reduction, total in zip(reductions, totals, strict=True):
            point = point.knowing(reduction, reduce_lanes(total.get(), reduction.arg, width))
        return point

    def _prefetch_next_row(self, row: Point, start: UOp, width: int) -> None:
        """Prefetches the next row during the second pass, whose own row is in the cache."""
        kernel, last = self.kernel, self.kernel.reduced[-1]
        if not kernel.rows or len(kernel.reduced) > 1 or volume_hint([last]) > _MAX_PREFETCHED_ROW:
            return
        for access in accesses_in([*kernel.stores, *(each.src[0] for each in kernel.reductions)]):
            pitch = symbolic_stride(access.src[1], kernel.rows[-1])
            is_row = stride_of(access, [last]) == 1 and access.ranges <= {*kernel.rows, last}
            if is_row and pitch is not None and pitch != 0:
                offset = row.at([last], start, TRUE)(access.src[1]) + pitch
                for skip in range(0, width, CACHE_LINE // access.src[0].dtype.itemsize):
                    prefetch(self.b, load(access.src[0], offset + skip))

    def _store_columns(self, point: Point, stores: list[UOp]) -> None:
        b, (*outer, last) = self.b, self.kernel.columns
        with b.loop(volume(outer)) as line:
            row, idempotent = point.at(outer, line, TRUE), is_idempotent(self.kernel)
            hoist_loads(b, row, stores, last)
            for here, position in vector_loop(b, row, last, self.width, idempotent):
                b.store_all(self._with_cached(here, line * extent(last) + position).all(stores))
