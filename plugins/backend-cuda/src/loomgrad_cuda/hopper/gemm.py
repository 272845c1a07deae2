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
    Source,
    Target,
    UOp,
    as_index,
    kernel_name,
    load,
    max_volume,
    scratch,
    shared_proposals,
    store,
)
from loomgrad_cuda.hopper.boxes import Boxes, possible_boxes, unit_boxes
from loomgrad_cuda.hopper.epilogue import Epilogue, epilogue_cost, staged_node
from loomgrad_cuda.hopper.operand_plan import OperandPlan
from loomgrad_cuda.hopper.template_slots import (
    FIXED_SHARED_BYTES,
    VECTOR,
    TemplateSlots,
    type_name,
    wgmma,
)
from loomgrad_cuda.hopper.tiling import (
    TILE_ROWS,
    Problem,
    Tiling,
    estimated_time,
    line_time,
    tilings,
)
from loomgrad_cuda.hopper.tma import BOX, LINE_BYTES, TMAOperand, suits_wgmma
from loomgrad_cuda.hopper.windows import size_of

_MOST_STAGES = 8
_MOST_PROPOSALS = 6
_MOST_UNROLLED = 8  # of the split-K partial sums that the second kernel adds
_SHORTEST_SIDE, _SMALLEST_RESULT, _MOST_TILES = 16, 32 * 32, 1 << 24
_PARTIAL_SUMS, _SPLIT = 2, 850  # numbers for a scratch buffer and a range
_SCATTERED_STORES = 36  # what a tile's stores cost if none are adjacent, in steps along K


def propose_gemm(kernel: Contraction, target: Target) -> Iterator[Proposal]:
    m, n, k = map(max_volume, (kernel.m, kernel.n, kernel.k))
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
        (estimated_time(tiling, way.problem, target.cores), way, tiling)
        for way in orientations
        for tiling in tilings(way.problem, target.cores)
        if tiling.tiles < _MOST_TILES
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
    rows, steps = (min(sides[i], key=lambda boxes: boxes.count) for i in (0, 2))
    columns = min(
        sides[1],
        key=lambda each: each.count * (steps.count + _SCATTERED_STORES / each.innermost[1]),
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
    def problem(self) -> Problem:
        stores, product = self.kernel.stores, self.kernel.product
        axis, side = (self.rows if self.swapped else self.columns).innermost
        innermost = self.plan.merged_from(axis)[-1]
        in_vectors = side % VECTOR == size_of(innermost) % VECTOR == 0
        return Problem(
            max_volume(self.kernel.batch),
            self.rows.length,
            self.columns.length,
            self.steps.count,
            (line_time(self.a), line_time(self.b)),
            *epilogue_cost(stores, product),
            staged_node(stores, product).dtype.itemsize,
            scattered=innermost is not self.kernel.n[-1] or (self.swapped and not in_vectors),
            swapped=self.swapped,
        )

    def proposal(self, tiling: Tiling) -> Proposal:
        template = "wgmma implicit GEMM" if self.a.windows or self.b.windows else "wgmma GEMM"
        packs, slots = self.plan.packs, TemplateSlots(self.target)
        if not tiling.separate_epilogue:
            return Proposal(template, (*packs, self._source(slots, tiling, self.kernel.stores)))
        part = slots.position("tile.part", tiling.split_k)
        saving, combining = self._through_scratch(part, tiling.split_k)
        source = self._source(slots, tiling, [saving])
        combine = next(shared_proposals(combining, self.target))
        name = f"split-K {template}" if tiling.split_k > 1 else f"{template}, separate epilogue"
        return Proposal(name, (*packs, source, *combine.functions))

    def _through_scratch(self, part: UOp, split_k: int) -> tuple[UOp, Kernel]:
        """A store of split-K partial sums, in tile order, and a kernel that combines them."""
        kernel, product, offset = self.kernel, self.kernel.product, as_index(0)
        tiled = (*kernel.batch, *self.rows.sides, *self.columns.sides)
        for axis in (each for merged in tiled for each in self.plan.merged_from(merged)):
            offset = offset * size_of(axis) + axis
        size = max_volume(kernel.ranges)
        if split_k == 1:
            product = staged_node(kernel.stores, product)
        memory = scratch(product.dtype, split_k * size, _PARTIAL_SUMS)
        saving = store(memory, (part * size + offset).simplify(), product)

        def stores_of(total: UOp) -> tuple[UOp, ...]:
            return tuple(Point().knowing(product, total).all(kernel.stores))

        if split_k <= _MOST_UNROLLED:
            saved = (load(memory, (nth * size + offset).simplify()) for nth in range(split_k))
            return saving, Map(kernel.ranges, stores_of(functools.reduce(operator.add, saved)))
        each = UOp.range(split_k, _SPLIT)
        total = product.with_src(load(memory, (each * size + offset).simplify()), each)
        return saving, Reduction(kernel.ranges, stores_of(total), kernel.ranges, (each,), (total,))

    def _source(self, slots: TemplateSlots, tiling: Tiling, stores: Sequence[UOp]) -> Source:
        kernel, rows, columns, steps = self.kernel, self.rows, self.columns, self.steps
        point = Point().at(kernel.batch, slots.position("tile.matrix", tiling.batches))
        epilogue = Epilogue(
            slots,
            self.plan.rewrite_stores(stores),
            kernel.product,
            (tiling.tiles_m * TILE_ROWS, tiling.tiles_n * tiling.width),
            columns.innermost[1],
            lambda row, nth, width: columns.place(rows.place(point, row), nth, width),
        )
        epilogue.add_full()
        loaded_words = epilogue.add_piece(tiling.pieces)
        a, b = self.a.with_overhang(rows.sides), self.b.with_overhang(columns.sides)
        a_sides, b_sides = rows.sides | steps.sides, columns.sides | steps.sides
        starts = unit_boxes(kernel.batch).starts("tile.matrix") | steps.starts("step")
        starts |= rows.starts("box") | columns.starts("box")
        stage_bytes = (TILE_ROWS + tiling.width) * LINE_BYTES
        stages = min(_MOST_STAGES, (self.target.local_bytes - FIXED_SHARED_BYTES) // stage_bytes)
        return slots.source(
            "gemm.cu",
            kernel_name(kernel, "wgmma"),
            tiling.grid_size(self.target.cores),
            stages * stage_bytes,
            [a.tensor_map(a_sides), b.tensor_map(b_sides)],
            **tiling._replace(pieces=max(1, tiling.pieces))._asdict(),
            overlaps_epilogue=int(tiling.pieces > 0),
            loaded_words=loaded_words,
            staged_type=type_name(epilogue.dtype),
            stages=stages,
            row_boxes=rows.count,
            column_boxes=columns.count,
            steps=steps.count,
            period=-(-size_of(steps.innermost[0]) // BOX),
            last_depth=steps.last,
            a_transposed=int(self.a.transposed),
            b_transposed=int(self.b.transposed),
            a_coordinates=self.a.coordinates(a_sides, starts),
            b_coordinates=self.b.coordinates(b_sides, starts),
            wgmma=wgmma("wgmma", min(tiling.width, columns.length), self.a, self.b),
        )
