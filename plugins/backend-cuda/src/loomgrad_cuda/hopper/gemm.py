"""GEMM on Hopper, and implicit GEMM for convolutions and their gradients: fills in gemm.cu."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from loomgrad.backend import (
    Contraction,
    Kernel,
    Map,
    Point,
    Proposal,
    Reduction,
    Size,
    Source,
    Target,
    UOp,
    as_index,
    ceil_div,
    extent,
    kernel_name,
    load,
    scratch,
    shared_proposals,
    size_hint,
    store,
    upper,
    volume,
    volume_hint,
)
from loomgrad_cuda.hopper.boxes import Boxes, possible_boxes, unit_boxes
from loomgrad_cuda.hopper.epilogue import Epilogue, epilogue_cost, staged_node
from loomgrad_cuda.hopper.grids import Grid, Sizes, timed_tilings
from loomgrad_cuda.hopper.operand_plan import OperandPlan
from loomgrad_cuda.hopper.sizes import is_multiple, quotient, smaller
from loomgrad_cuda.hopper.template_slots import (
    FIXED_SHARED_BYTES,
    MOST_TILES,
    VECTOR,
    TemplateSlots,
    type_name,
    wgmma,
)
from loomgrad_cuda.hopper.tiling import (
    TILE_ROWS,
    Problem,
    Tiling,
    line_time,
)
from loomgrad_cuda.hopper.tma import BOX, LINE_BYTES, TMAOperand, suits_wgmma

_MOST_STAGES = 8
_MOST_PROPOSALS = 6
_MOST_PIECES = 16  # of a tile's epilogue
_MOST_UNROLLED = 8  # of the split-K partial sums that the second kernel adds
_SHORTEST_SIDE, _SMALLEST_RESULT, _MOST_USUAL_TILES = 16, 32 * 32, 1 << 24
_PARTIAL_SUMS, _SPLIT = 2, 850  # numbers for a scratch buffer and a range
_SCATTERED_STORES = 36  # what a tile's stores cost if none are adjacent, in steps along K


def propose_gemm(kernel: Contraction, target: Target) -> Iterator[Proposal]:
    m, n, k = map(volume_hint, (kernel.m, kernel.n, kernel.k))
    if (
        not suits_wgmma((kernel.a, kernel.b), kernel.product, kernel.ranges + kernel.k)
        or min(m, n, k) < _SHORTEST_SIDE
        or m * n < _SMALLEST_RESULT
    ):
        return
    gemms = (_gemm_for(OperandPlan(kernel, packs), target) for packs in (True, False))
    if (gemm := next(filter(None, gemms), None)) is None:
        return
    orientations = [gemm]
    if gemm.rows.innermost[1] == BOX:  # a tile's width can fit M more closely than its height
        orientations.append(
            replace(gemm, a=gemm.b, b=gemm.a, rows=gemm.columns, columns=gemm.rows, swapped=True)
        )
    choices = [
        (time, way, tiling)
        for way in orientations
        for time, tiling in timed_tilings(way.sizes, way.problem, target.cores)
        if tiling.tiles < _MOST_USUAL_TILES and way.fits_32_bits(tiling)
    ]
    for _, way, tiling in sorted(choices, key=operator.itemgetter(0))[:_MOST_PROPOSALS]:
        yield way.proposal(tiling)


def _gemm_for(plan: OperandPlan, target: Target) -> _Gemm | None:
    if (operands := plan.operands()) is None:
        return None
    (a, b), (m, n) = operands, plan.own
    sides = possible_boxes(m, [a]), possible_boxes(n, [b]), possible_boxes(plan.k, [a, b])
    if not all(sides):
        return None
    rows, steps = (min(sides[i], key=lambda boxes: boxes.usual_count) for i in (0, 2))
    columns = min(
        sides[1],
        key=lambda each: (
            each.usual_count * (steps.usual_count + _SCATTERED_STORES / each.innermost[1])
        ),
    )
    return _Gemm(plan, target, a, b, rows, columns, steps)


@dataclass(frozen=True)
class _Gemm:
    plan: OperandPlan
    target: Target
    a: TMAOperand
    b: TMAOperand
    rows: Boxes
    columns: Boxes
    steps: Boxes
    swapped: bool = False
    """Whether A and B are swapped, so that the tiles' rows are the kernel's N."""

    @property
    def kernel(self) -> Contraction:
        return self.plan.kernel

    @functools.cached_property
    def sizes(self) -> Sizes:
        lengths = self.rows.length, self.columns.length
        return Sizes(volume(self.kernel.batch), *lengths, self.steps.count)

    def fits_32_bits(self, tiling: Tiling) -> bool:
        """Whether the kernel can count its tiles and steps, at the largest sizes too."""
        batches, rows, columns, steps = map(upper, self.sizes)
        tiles = batches * (rows // TILE_ROWS + 2) * -(-columns // self.sizes.widths(tiling)[-1])
        return tiles < MOST_TILES and steps * max(tiling.split_k, _MOST_PIECES) < 1 << 31

    @functools.cached_property
    def problem(self) -> Problem:
        """At the hints."""
        stores, product = self.kernel.stores, self.kernel.product
        axis, side = (self.rows if self.swapped else self.columns).innermost
        innermost = self.plan.merged_from(axis)[-1]
        in_vectors = side % VECTOR == 0 and is_multiple(extent(innermost), VECTOR)
        batches, rows, columns, steps = map(size_hint, self.sizes)
        return Problem(
            batches,
            rows,
            columns,
            steps,
            (line_time(self.a), line_time(self.b)),
            *epilogue_cost(stores, product),
            staged_node(stores, product).dtype.itemsize,
            scattered=innermost is not self.kernel.n[-1] or (self.swapped and not in_vectors),
            swapped=self.swapped,
        )

    def proposal(self, tiling: Tiling) -> Proposal:
        template = "wgmma implicit GEMM" if self.a.windows or self.b.windows else "wgmma GEMM"
        packs, slots = self.plan.packs, TemplateSlots(self.target)
        grid = Grid.of(tiling, self.sizes, self.problem, self.target.cores)
        if not tiling.separate_epilogue:
            source = self._source(slots, tiling, grid, self.kernel.stores)
            return Proposal(template, (*packs, source))
        part = slots.position("tile.part", grid.split_k)
        saving, combining = self._through_scratch(part, grid.split_k)
        source = self._source(slots, tiling, grid, [saving])
        combine = next(shared_proposals(combining, self.target))
        name = f"split-K {template}" if tiling.split_k > 1 else f"{template}, separate epilogue"
        return Proposal(name, (*packs, source, *combine.functions))

    def _through_scratch(self, part: UOp, split_k: Size) -> tuple[UOp, Kernel]:
        """A store of split-K partial sums, in tile order, and a kernel that combines them."""
        kernel, product, offset = self.kernel, self.kernel.product, as_index(0)
        tiled = (*kernel.batch, *self.rows.sides, *self.columns.sides)
        for axis in (each for merged in tiled for each in self.plan.merged_from(merged)):
            offset = offset * extent(axis) + axis
        size = volume(kernel.ranges)
        if split_k == 1:
            product = staged_node(kernel.stores, product)
        memory = scratch(product.dtype, split_k * size, _PARTIAL_SUMS)
        saving = store(memory, (part * size + offset).simplify(), product)

        def stores_of(total: UOp) -> tuple[UOp, ...]:
            return tuple(Point().knowing(product, total).all(kernel.stores))

        if upper(split_k) <= _MOST_UNROLLED:
            saved = (
                load(memory, (nth * size + offset).simplify(), (as_index(nth) < split_k).simplify())
                for nth in range(upper(split_k))
            )
            return saving, Map(kernel.ranges, stores_of(functools.reduce(operator.add, saved)))
        each = UOp.range(split_k, _SPLIT)
        total = product.with_src(load(memory, (each * size + offset).simplify()), each)
        return saving, Reduction(kernel.ranges, stores_of(total), kernel.ranges, (each,), (total,))

    def _source(
        self, slots: TemplateSlots, tiling: Tiling, grid: Grid, stores: Sequence[UOp]
    ) -> Source:
        kernel, rows, columns, steps = self.kernel, self.rows, self.columns, self.steps
        point = Point().at(kernel.batch, slots.position("tile.matrix", self.sizes.batches))
        widths = self.sizes.widths(tiling)
        covered = max(ceil_div(upper(columns.length), width) * width for width in widths)
        epilogue = Epilogue(
            slots,
            self.plan.rewrite_stores(stores),
            kernel.product,
            (upper(grid.tiles_m) * TILE_ROWS, upper(covered)),
            columns.innermost[1],
            lambda row, nth, width: columns.place(rows.place(point, row), nth, width),
        )
        epilogue.add_full()
        loaded_words = epilogue.add_piece(tiling.pieces)
        a, b = self.a.with_overhang(rows.sides), self.b.with_overhang(columns.sides)
        a_sides, b_sides = rows.sides | steps.sides, columns.sides | steps.sides
        starts = unit_boxes(kernel.batch).starts("tile.matrix", slots.size)
        starts |= steps.starts("step", slots.size)
        starts |= rows.starts("box", slots.size) | columns.starts("box", slots.size)
        pipeline_bytes = max(upper(self._stages(each) * _stage_bytes(each)) for each in widths)
        numbers = grid._asdict() | {
            "stages": self._stages(grid.boxes * BOX),
            "stage_bytes": _stage_bytes(grid.boxes * BOX),
            "row_boxes": rows.count,
            "column_boxes": columns.count,
            "steps": steps.count,
        }
        instructions = (
            wgmma(f"wgmma<{width // BOX}>", min(width, upper(columns.length)), self.a, self.b)
            for width in widths
        )
        is_fixed = UOp not in map(type, numbers.values())
        return slots.source(
            "gemm.cu",
            kernel_name(kernel, "wgmma"),
            smaller(grid.tiles, self.target.cores // tiling.cluster * tiling.cluster),
            pipeline_bytes,
            [a.tensor_map(a_sides), b.tensor_map(b_sides)],
            **{name: slots.size(size) for name, size in numbers.items()},
            width=tiling.width,
            narrowest=widths[-1],
            cluster=tiling.cluster,
            pieces=max(1, tiling.pieces),
            most_stages=self._stages(widths[-1]),
            pipeline_bytes=pipeline_bytes,
            product_type="unsigned long long" if is_fixed else "unsigned",
            overlaps_epilogue=int(tiling.pieces > 0),
            loaded_words=loaded_words,
            staged_type=type_name(epilogue.dtype),
            period=upper(ceil_div(extent(steps.innermost[0]), BOX)),
            last_depth=steps.last,
            a_transposed=int(self.a.transposed),
            b_transposed=int(self.b.transposed),
            a_coordinates=self.a.coordinates(a_sides, starts),
            b_coordinates=self.b.coordinates(b_sides, starts),
            wgmma="".join(f"template <>\n{each}" for each in instructions),
        )

    def _stages(self, width: Size) -> Size:
        room = self.target.local_bytes - FIXED_SHARED_BYTES
        return smaller(quotient(room, _stage_bytes(width)), _MOST_STAGES)


def _stage_bytes(width: Size) -> Size:
    return (TILE_ROWS + width) * LINE_BYTES
