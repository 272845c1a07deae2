"""Proposes gemm.cu for a contraction: a product, a convolution, or a gradient of either."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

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
from loomgrad_cuda.hopper.arranging import Arrangement
from loomgrad_cuda.hopper.blocks import Blocks, one_by_one, possible_blocks
from loomgrad_cuda.hopper.holes import OWN_BYTES, VECTOR, Holes, wgmma
from loomgrad_cuda.hopper.operands import LINE_BYTES, Operand, suits_wgmma
from loomgrad_cuda.hopper.tiling import TILE_ROWS, Tiling, Work, tilings
from loomgrad_cuda.hopper.windows import size_of

_MOST_STAGES = 8
_MOST_PROPOSALS = 6
_SHORTEST_SIDE, _SMALLEST_RESULT, _MOST_TILES = 16, 32 * 32, 1 << 24
_PARTIAL_SUMS, _PART = 2, 850  # numbers for a scratch buffer and a range
_LONE_STORES = 36  # the steps along K that a tile's stores take as long as, if none are neighbours


def propose_gemm(kernel: Contraction, target: Target) -> Iterator[Proposal]:
    m, n, k = map(max_volume, (kernel.m, kernel.n, kernel.k))
    if (
        not suits_wgmma((kernel.a, kernel.b), kernel.product, kernel.ranges + kernel.k)
        or min(m, n, k) < _SHORTEST_SIDE
        or m * n < _SMALLEST_RESULT
        or (gemm := _plan(Arrangement(kernel), target)) is None
    ):
        return
    work = Work(max_volume(kernel.batch), gemm.rows.count, gemm.columns.count, gemm.steps.count)
    for tiling in tilings(gemm.a, gemm.b, work, target.cores)[:_MOST_PROPOSALS]:
        if tiling.tiles < _MOST_TILES:
            yield gemm.proposal(tiling)


def _plan(arrangement: Arrangement, target: Target) -> _Gemm | None:
    if (operands := arrangement.operands()) is None:
        return None
    (a, b), (m, n) = operands, arrangement.own
    sides = possible_blocks(m, [a]), possible_blocks(n, [b]), possible_blocks(arrangement.k, [a, b])
    if not all(sides):
        return None
    rows, steps = (min(sides[i], key=lambda blocks: blocks.count) for i in (0, 2))
    columns = min(
        sides[1], key=lambda each: each.count * (steps.count + _LONE_STORES / each.innermost[1])
    )
    return _Gemm(arrangement, target, a, b, rows, columns, steps)


@dataclass(frozen=True)
class _Gemm:
    arrangement: Arrangement
    target: Target
    a: Operand
    b: Operand
    rows: Blocks
    columns: Blocks
    steps: Blocks

    @property
    def kernel(self) -> Contraction:
        return self.arrangement.kernel

    @property
    def innermost(self) -> UOp:
        """The kernel's range that a tile's columns run along."""
        return self.arrangement.parts(self.columns.innermost[0])[-1]

    def proposal(self, tiling: Tiling) -> Proposal:
        template = f"wgmma {'convolution' if self.a.windows or self.b.windows else 'contraction'}"
        packs, holes = self.arrangement.packs, Holes(self.target)
        if tiling.parts == 1 and self.innermost is self.kernel.n[-1]:
            return Proposal(template, (*packs, self._source(holes, tiling, self.kernel.stores)))
        part = holes.position("tile.part", tiling.parts)
        saving, joining = self._through_scratch(part, tiling.parts)
        source = self._source(holes, tiling, [saving])
        join = next(shared_proposals(joining, self.target))
        return Proposal(f"split {template}", (*packs, source, *join.functions))

    def _through_scratch(self, part: UOp, parts: int) -> tuple[UOp, Kernel]:
        """A store of a part's sums in the order of the tiles, and a kernel that does the rest."""
        kernel, product, offset = self.kernel, self.kernel.product, as_index(0)
        tiled = (*kernel.batch, *self.rows.sides, *self.columns.sides)
        for axis in (each for joined in tiled for each in self.arrangement.parts(joined)):
            offset = offset * size_of(axis) + axis
        size = max_volume(kernel.ranges)
        memory = scratch(product.dtype, parts * size, _PARTIAL_SUMS)
        saving = store(memory, (part * size + offset).simplify(), product)

        def stores_of(total: UOp) -> tuple[UOp, ...]:
            return tuple(Point().knowing(product, total).all(kernel.stores))

        if parts == 1:
            return saving, Map(kernel.ranges, stores_of(load(memory, offset.simplify())))
        each = UOp.range(parts, _PART)
        total = product.with_src(load(memory, (each * size + offset).simplify()), each)
        return saving, Reduction(kernel.ranges, stores_of(total), kernel.ranges, (each,), (total,))

    def _source(self, holes: Holes, tiling: Tiling, stores: Sequence[UOp]) -> Source:
        kernel, rows, columns, steps = self.kernel, self.rows, self.columns, self.steps
        point = Point().at(kernel.batch, holes.position("tile.matrix", tiling.matrices))
        holes.add_epilogue(
            self.arrangement.placed(stores),
            kernel.product,
            (tiling.down * TILE_ROWS, tiling.across * tiling.width),
            size_of(self.innermost) % VECTOR == columns.innermost[1] % VECTOR == 0,
            lambda row, nth, width: columns.place(rows.place(point, row), nth, width),
        )
        a_sides, b_sides = rows.sides | steps.sides, columns.sides | steps.sides
        starts = one_by_one(kernel.batch).starts("tile.matrix") | steps.starts("step")
        starts |= rows.starts("block") | columns.starts("block")
        stage_bytes = (TILE_ROWS + tiling.width) * LINE_BYTES
        stages = min(_MOST_STAGES, (self.target.local_bytes - OWN_BYTES) // stage_bytes)
        return holes.source(
            "gemm.cu",
            kernel_name(kernel, "wgmma"),
            tiling.blocks(self.target.cores),
            stages * stage_bytes,
            [self.a.tensor_map(a_sides), self.b.tensor_map(b_sides)],
            **tiling._asdict(),
            stages=stages,
            steps=steps.count,
            a_transposed=int(self.a.transposed),
            b_transposed=int(self.b.transposed),
            a_corner=self.a.corner(a_sides, starts),
            b_corner=self.b.corner(b_sides, starts),
            wgmma=wgmma("wgmma", tiling.width, self.a, self.b),
        )
