"""Proposes gemm.cu for a contraction: a product, a convolution, or a gradient of either."""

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
from loomgrad_cuda.hopper.arranging import Arrangement
from loomgrad_cuda.hopper.blocks import Blocks, one_by_one, possible_blocks
from loomgrad_cuda.hopper.epilogue import Epilogue, staged_node, work_of
from loomgrad_cuda.hopper.holes import OWN_BYTES, VECTOR, Holes, type_name, wgmma
from loomgrad_cuda.hopper.operands import BLOCK, LINE_BYTES, Operand, suits_wgmma
from loomgrad_cuda.hopper.tiling import TILE_ROWS, Tiling, Work, duration, line_time, tilings
from loomgrad_cuda.hopper.windows import size_of

_MOST_STAGES = 8
_MOST_PROPOSALS = 6
_MOST_WRITTEN_OUT = 8  # of the parts that a join adds
_SHORTEST_SIDE, _SMALLEST_RESULT, _MOST_TILES = 16, 32 * 32, 1 << 24
_PARTIAL_SUMS, _PART = 2, 850  # numbers for a scratch buffer and a range
_LONE_STORES = 36  # the steps along K that a tile's stores take as long as, if none are neighbours


def propose_gemm(kernel: Contraction, target: Target) -> Iterator[Proposal]:
    m, n, k = map(max_volume, (kernel.m, kernel.n, kernel.k))
    if (
        not suits_wgmma((kernel.a, kernel.b), kernel.product, kernel.ranges + kernel.k)
        or min(m, n, k) < _SHORTEST_SIDE
        or m * n < _SMALLEST_RESULT
    ):
        return
    plans = (_plan(Arrangement(kernel, choosy), target) for choosy in (True, False))
    if (gemm := next(filter(None, plans), None)) is None:
        return
    ways = [gemm]
    if gemm.rows.innermost[1] == BLOCK:  # a tile's width can fit M more closely than its height
        ways.append(
            replace(gemm, a=gemm.b, b=gemm.a, rows=gemm.columns, columns=gemm.rows, turned=True)
        )
    choices = [
        (duration(tiling, way.work, target.cores), way, tiling)
        for way in ways
        for tiling in tilings(way.work, target.cores)
        if tiling.tiles < _MOST_TILES
    ]
    for _, way, tiling in sorted(choices, key=operator.itemgetter(0))[:_MOST_PROPOSALS]:
        yield way.proposal(tiling)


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
    turned: bool = False
    """Whether the tiles' rows are the kernel's N."""

    @property
    def kernel(self) -> Contraction:
        return self.arrangement.kernel

    @functools.cached_property
    def work(self) -> Work:
        stores, product = self.kernel.stores, self.kernel.product
        axis, side = (self.rows if self.turned else self.columns).innermost
        innermost = self.arrangement.parts(axis)[-1]
        in_vectors = side % VECTOR == size_of(innermost) % VECTOR == 0
        return Work(
            max_volume(self.kernel.batch),
            self.rows.length,
            self.columns.length,
            self.steps.count,
            (line_time(self.a), line_time(self.b)),
            *work_of(stores, product),
            staged_node(stores, product).dtype.itemsize,
            scattered=innermost is not self.kernel.n[-1] or (self.turned and not in_vectors),
            turned=self.turned,
        )

    def proposal(self, tiling: Tiling) -> Proposal:
        template = f"wgmma {'convolution' if self.a.windows or self.b.windows else 'contraction'}"
        packs, holes = self.arrangement.packs, Holes(self.target)
        if not tiling.joined:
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
        if parts == 1:
            product = staged_node(kernel.stores, product)
        memory = scratch(product.dtype, parts * size, _PARTIAL_SUMS)
        saving = store(memory, (part * size + offset).simplify(), product)

        def stores_of(total: UOp) -> tuple[UOp, ...]:
            return tuple(Point().knowing(product, total).all(kernel.stores))

        if parts <= _MOST_WRITTEN_OUT:
            saved = (load(memory, (nth * size + offset).simplify()) for nth in range(parts))
            return saving, Map(kernel.ranges, stores_of(functools.reduce(operator.add, saved)))
        each = UOp.range(parts, _PART)
        total = product.with_src(load(memory, (each * size + offset).simplify()), each)
        return saving, Reduction(kernel.ranges, stores_of(total), kernel.ranges, (each,), (total,))

    def _source(self, holes: Holes, tiling: Tiling, stores: Sequence[UOp]) -> Source:
        kernel, rows, columns, steps = self.kernel, self.rows, self.columns, self.steps
        point = Point().at(kernel.batch, holes.position("tile.matrix", tiling.matrices))
        epilogue = Epilogue(
            holes,
            self.arrangement.placed(stores),
            kernel.product,
            (tiling.down * TILE_ROWS, tiling.across * tiling.width),
            columns.innermost[1],
            lambda row, nth, width: columns.place(rows.place(point, row), nth, width),
        )
        epilogue.add_whole()
        loaded_words = epilogue.add_piece(tiling.pieces)
        a, b = self.a.overhung(rows.sides), self.b.overhung(columns.sides)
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
            [a.tensor_map(a_sides), b.tensor_map(b_sides)],
            **tiling._replace(pieces=max(1, tiling.pieces))._asdict(),
            puts_off=int(tiling.pieces > 0),
            loaded_words=loaded_words,
            staged_type=type_name(epilogue.dtype),
            stages=stages,
            row_blocks=rows.count,
            column_blocks=columns.count,
            steps=steps.count,
            period=-(-size_of(steps.innermost[0]) // BLOCK),
            last_depth=steps.last,
            a_transposed=int(self.a.transposed),
            b_transposed=int(self.b.transposed),
            a_corner=self.a.corner(a_sides, starts),
            b_corner=self.b.corner(b_sides, starts),
            wgmma=wgmma("wgmma", min(tiling.width, columns.length), self.a, self.b),
        )
