"""Reductions, with lanes either along a row or across neighbouring rows."""

from __future__ import annotations

from collections.abc import Sequence

from loomgrad.backend import (
    TRANSCENDENTAL,
    TRUE,
    Accumulator,
    Builder,
    Draft,
    Map,
    Ops,
    Point,
    Proposal,
    Reduction,
    Source,
    Target,
    UOp,
    accesses_in,
    accumulate,
    as_index,
    can_split,
    extent,
    kernel_name,
    lanes,
    load,
    max_volume,
    passes_of,
    reduce_lanes,
    split_passes,
    stores_by_role,
    stride_of,
    toposort,
    upper,
    volume,
)
from loomgrad_cpu.kernels.column_reductions import across_rows, tasks_across
from loomgrad_cpu.kernels.pointwise import vector_map
from loomgrad_cpu.kernels.simd import (
    CACHE_LINE,
    cycles_per_element,
    group_count,
    is_heavy,
    is_repeatable,
    prefetch,
    shared_loops,
    vector_count,
    vectors_along,
    width_for,
    work_in,
)

_LONGEST_KEPT_ROW = 1 << 15
_LONGEST_PREFETCHED_ROW = 1 << 13


def vector_reduction(kernel: Reduction, target: Target) -> Proposal:
    across = _axis_across(kernel, target)
    items, length = max_volume(kernel.rows), max_volume(kernel.reduced)
    if across is not None:
        items = tasks_across(kernel, across, target)
    work = work_in(kernel, kernel.rows + kernel.reduced)
    # Each pass of a split costs two launches, and leaves nothing in the cache for the next.
    parts = group_count(length // 256, work if can_split(kernel) else work // 16, target)
    enough = 2 * target.cores if across is None else target.cores
    if items < min(parts, enough) and (kernels := split_passes(kernel, parts)):
        return Proposal("cpu split reduction", tuple(draft_for(each, target) for each in kernels))
    way = "row" if across is None else "column"
    return Proposal(f"cpu {way} reduction", (draft_for(kernel, target),))


def draft_for(kernel: Reduction | Map, target: Target) -> Draft | Source:
    if isinstance(kernel, Map):
        return vector_map(kernel, target).functions[0]
    if (across := _axis_across(kernel, target)) is None:
        return _AlongRows(kernel, target).build()
    return across_rows(kernel, across, target)


def _axis_across(kernel: Reduction, target: Target) -> UOp | None:
    """The row range to put in the lanes, if that beats the innermost reduced range."""
    terms, width = [each.src[0] for each in kernel.reductions], width_for(kernel, target)
    last = kernel.reduced[-1]
    along = cycles_per_element(terms, last, width) + 12 / max_volume(kernel.reduced)
    costs = {axis: cycles_per_element(terms, axis, width) for axis in reversed(kernel.rows)}
    best = min(costs, key=costs.__getitem__, default=None)
    return best if best is not None and costs[best] < along else None


class _AlongRows:
    """One pass over a row for each level of reductions, and a last one for its outputs."""

    def __init__(self, kernel: Reduction, target: Target) -> None:
        self.kernel, self.width = kernel, width_for(kernel, target)
        work = work_in(kernel, kernel.ranges + kernel.reduced)
        self.b = Builder(kernel_name(kernel), group_count(max_volume(kernel.rows), work, target))
        self.kept: dict[UOp, UOp] = {}  # costly values of the row, and the memory that has them

    def build(self) -> Draft:
        kernel, b = self.kernel, self.b
        passes = passes_of(kernel.reductions)
        by_row, by_column = stores_by_role(kernel)
        with shared_loops(b, kernel.rows) as (point, _):
            for number, reductions in enumerate(passes):
                later = [each.src[0] for rest in passes[number + 1 :] for each in rest] + by_column
                point = self._reduce(point, reductions, later, looks_ahead=number == 1)
            if by_column:
                self._store_columns(point, by_column)
            b.store_all(point.all(by_row))
        return b.finish()

    def _worth_keeping(self, terms: list[UOp], later: list[UOp]) -> list[UOp]:
        if (
            self.kernel.columns != self.kernel.reduced
            or max_volume(self.kernel.reduced) > _LONGEST_KEPT_ROW
        ):
            return []
        now, again = (
            toposort(roots, lambda node: node.op is not Ops.REDUCE) for roots in (terms, later)
        )
        costly = (node for node in now if node.op in TRANSCENDENTAL and node not in self.kept)
        return [
            node for node in costly if node in again and self.kernel.reduced[-1] in node.ranges
        ][-2:]

    def _with_kept(self, point: Point, place: UOp) -> Point:
        for node, memory in self.kept.items():
            point = point.knowing(node, self.b.read(memory, place))
        return point

    def _reduce(
        self, point: Point, reductions: list[UOp], later: list[UOp], looks_ahead: bool
    ) -> Point:
        b, (*outer, last) = self.b, self.kernel.reduced
        terms, size = [each.src[0] for each in reductions], as_index(extent(last))
        # Several registers for each sum hide the latency of its terms and its additions.
        registers = max(1, (2 if is_heavy(terms) else 4) // len(reductions))
        while registers > 1 and size.vmax < 4 * registers * self.width:
            registers //= 2
        width = self.width * registers
        room = max_volume(self.kernel.reduced) + 4 * self.width
        keep = {node: b.local(node.dtype, room) for node in self._worth_keeping(terms, later)}

        def take(
            row: Point, line: UOp, start: UOp, gate: UOp, totals: Sequence[Accumulator]
        ) -> None:
            place = line * size + start + lanes(width)
            here = self._with_kept(row.at([last], start + lanes(width), gate), place)
            for node, memory in keep.items():
                b.write(memory, place, here(node))
            for total, term in zip(totals, here.all(terms), strict=True):
                total.take(term, gate)
            if looks_ahead and gate is TRUE:
                self._prefetch_next_row(row, start, width)

        def take_line(line: UOp, totals: Sequence[Accumulator]) -> None:
            row, whole = point.at(outer, line, TRUE), size.floordiv(width).simplify()
            if whole.vmax > 0:
                count = whole if whole.op is not Ops.CONST else whole.arg
                accumulate(
                    b, totals, count, lambda step, into: take(row, line, step * width, TRUE, into)
                )
            if (rest := size.floormod(width).simplify()).vmax > 0:
                take(row, line, whole * width, lanes(width) < rest, totals)

        totals = [b.accumulator(each, width) for each in reductions]
        accumulate(b, totals, volume(outer), take_line, weight=upper(vector_count([last], width)))
        self.kept |= keep
        for reduction, total in zip(reductions, totals, strict=True):
            point = point.knowing(reduction, reduce_lanes(total.get(), reduction.arg, width))
        return point

    def _prefetch_next_row(self, row: Point, start: UOp, width: int) -> None:
        """This pass finds its row in the cache, so memory is idle and can bring the next."""
        kernel, last = self.kernel, self.kernel.reduced[-1]
        if (
            not kernel.rows
            or len(kernel.reduced) > 1
            or max_volume([last]) > _LONGEST_PREFETCHED_ROW
        ):
            return
        for access in accesses_in([*kernel.stores, *(each.src[0] for each in kernel.reductions)]):
            pitch = stride_of(access, kernel.rows[-1:])
            if pitch and stride_of(access, [last]) == 1 and access.ranges <= {*kernel.rows, last}:
                offset = row.at([last], start, TRUE)(access.src[1]) + pitch
                for skip in range(0, width, CACHE_LINE // access.src[0].dtype.itemsize):
                    prefetch(self.b, load(access.src[0], offset + skip))

    def _store_columns(self, point: Point, stores: list[UOp]) -> None:
        b, (*outer, last) = self.b, self.kernel.columns
        with b.loop(volume(outer)) as line:
            row, repeatable = point.at(outer, line, TRUE), is_repeatable(self.kernel)
            for here, position in vectors_along(b, row, last, self.width, repeatable):
                b.store_all(self._with_kept(here, line * extent(last) + position).all(stores))
