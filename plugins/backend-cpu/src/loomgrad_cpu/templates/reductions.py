"""Reductions, with lanes either along a row or across neighbouring rows."""

from __future__ import annotations

from collections.abc import Sequence

from loomgrad.backend import (
    TRANSCENDENTAL,
    TRUE,
    Accumulator,
    Builder,
    Draft,
    Ops,
    Point,
    Proposal,
    Reduction,
    Target,
    UOp,
    accesses_in,
    accumulate,
    as_index,
    can_split,
    dtypes,
    extent,
    kernel_name,
    lanes,
    load,
    max_volume,
    passes_of,
    reduce_lanes,
    split_reduction,
    stride_of,
    toposort,
    upper,
    volume,
)
from loomgrad_cpu.templates.simd import (
    CACHE_LINE,
    cycles_per_element,
    group_count,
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
    width, terms = width_for(kernel, target), [each.src[0] for each in kernel.reductions]
    across = _axis_across(kernel, terms, width)
    rows, length = max_volume(kernel.rows), max_volume(kernel.reduced)
    items = rows if across is None else -(-rows // _strip_width(kernel, across, width))
    parts = group_count(length // 256, work_in(kernel, kernel.rows + kernel.reduced), target)
    if can_split(kernel) and items < min(parts, 2 * target.cores):
        halves = split_reduction(kernel, parts)
        return Proposal("cpu split reduction", tuple(draft_for(half, target) for half in halves))
    return Proposal(
        f"cpu {'row' if across is None else 'column'} reduction", (draft_for(kernel, target),)
    )


def draft_for(kernel: Reduction, target: Target) -> Draft:
    terms = [each.src[0] for each in kernel.reductions]
    across = _axis_across(kernel, terms, width_for(kernel, target))
    return (
        _AlongRows(kernel, target).build()
        if across is None
        else _across_rows(kernel, across, target)
    )


def _axis_across(kernel: Reduction, terms: list[UOp], width: int) -> UOp | None:
    """The row range to put in the lanes, if that beats the innermost reduced range."""
    last = kernel.reduced[-1]
    along = cycles_per_element(terms, last, width) + 12 / max_volume(kernel.reduced)
    costs = {axis: cycles_per_element(terms, axis, width) for axis in reversed(kernel.rows)}
    best = min(costs, key=costs.__getitem__, default=None)
    return best if best is not None and costs[best] < along else None


def _is_heavy(roots: Sequence[UOp]) -> bool:
    nodes = toposort(
        roots, lambda node: node.op is not Ops.REDUCE and node.dtype is not dtypes.index
    )
    return len(nodes) > 16 or any(node.op in TRANSCENDENTAL for node in nodes)


def _strip_width(kernel: Reduction, axis: UOp, width: int) -> int:
    heavy = _is_heavy([each.src[0] for each in kernel.reductions]) or _is_heavy(kernel.stores)
    registers = 1 if heavy else max(1, 8 // len(kernel.reductions))
    while registers > 1 and (upper(extent(axis)) < registers * width or registers.bit_count() > 1):
        registers -= 1
    return registers * width


def _across_rows(kernel: Reduction, axis: UOp, target: Target) -> Draft:
    width = _strip_width(kernel, axis, width_for(kernel, target))
    outer, strips = [each for each in kernel.rows if each is not axis], vector_count([axis], width)
    work = work_in(kernel, kernel.rows + kernel.reduced)
    b = Builder(kernel_name(kernel), group_count(max_volume(outer) * upper(strips), work, target))
    with shared_loops(b, outer, strips) as (point, strip):
        point = point.at([axis], strip * width + lanes(width))
        for reductions in passes_of(kernel.reductions):

            def take(
                step: UOp,
                totals: Sequence[Accumulator],
                point: Point = point,
                reductions: list[UOp] = reductions,
            ) -> None:
                terms = point.at(kernel.reduced, step, TRUE).all(
                    [each.src[0] for each in reductions]
                )
                for total, term in zip(totals, terms, strict=True):
                    total.take(term)

            totals = [b.accumulator(each, width) for each in reductions]
            accumulate(b, totals, volume(kernel.reduced), take)
            for reduction, total in zip(reductions, totals, strict=True):
                point = point.knowing(reduction, total.get())
        with b.loop(volume(kernel.columns)) as step:
            b.store_all(point.at(kernel.columns, step, TRUE).all(kernel.stores))
    return b.finish()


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
        by_row = [each for each in kernel.stores if each.ranges.isdisjoint(kernel.columns)]
        by_column = [each for each in kernel.stores if each not in by_row]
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
        # Several registers for each sum hide the latency of its additions.
        registers = 1 if _is_heavy(terms) else max(1, 4 // len(reductions))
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
            for here, position in vectors_along(b, point.at(outer, line, TRUE), last, self.width):
                b.store_all(self._with_kept(here, line * extent(last) + position).all(stores))
