"""Proposes gemm.cu for a contraction."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from loomgrad.backend import (
    Contraction,
    Point,
    Proposal,
    Ranges,
    Source,
    Target,
    UOp,
    kernel_name,
    max_volume,
)
from loomgrad_cuda.hopper.holes import OWN_BYTES, Holes, at_vector, wgmma
from loomgrad_cuda.hopper.operands import DEPTH, LINE_BYTES, RANK, Operand, TensorMap, suits_wgmma
from loomgrad_cuda.hopper.packing import Packer
from loomgrad_cuda.hopper.tiling import TILE_ROWS, Tiling, choose_tiling

_MOST_STAGES = 8


class Columns(NamedTuple):
    """What the columns of the tiles stand for."""

    view: TensorMap
    corner: str
    """C++ for the row, the K and the last coordinates in `view` of a tile's slab at `k`."""
    run: int
    """How many columns lie along their innermost range."""
    place: Callable[[Point, UOp, int], Point]
    """Puts a point at the nth vector of columns of some width."""


def propose_gemm(kernel: Contraction, target: Target) -> Proposal | None:
    if not suits_wgmma((kernel.a, kernel.b), kernel.product, kernel.ranges + kernel.k):
        return None
    packer = Packer(kernel)
    a = packer.operand(kernel.a, kernel.m, kernel.n)
    b = packer.operand(kernel.b, kernel.n, kernel.m)
    if a is None or b is None or max(len(a.batch), len(b.batch)) > RANK - 2:
        return None
    batch = tuple(axis for axis in kernel.ranges if axis not in a.rows + b.rows)
    m, n = max_volume(a.rows), max_volume(b.rows)
    tiling = choose_tiling(a, b, max_volume(batch), target.cores)
    if min(m, n, a.depth) < 16 or m * n < 32 * 32 or not fills(tiling, a.depth, target):
        return None
    columns = Columns(
        b.tensor_map(tiling.width, tiling.cluster),
        f"tile.column, k, {b.matrix(batch)}",
        max_volume(b.rows[-1:]),
        lambda point, nth, width: at_vector(point, b.rows, nth, width),
    )
    source = gemm_source(kernel, target, batch, a, b, columns, tiling)
    return Proposal("wgmma contraction", (*packer.drafts, source))


def fills(tiling: Tiling, depth: int, target: Target) -> bool:
    """Whether there are enough tiles. A few long sums are better split, as the core does."""
    return tiling.tiles < 1 << 30 and (8 * tiling.tiles > target.cores or depth <= 64 * DEPTH)


def gemm_source(
    kernel: Contraction,
    target: Target,
    batch: Ranges,
    a: Operand,
    b: Operand,
    columns: Columns,
    tiling: Tiling,
) -> Source:
    holes = Holes(target)
    point = Point().at(batch, holes.position("tile.matrix", tiling.matrices))
    holes.add_epilogue(
        kernel,
        kernel.product,
        (tiling.down * TILE_ROWS, tiling.across * tiling.width),
        columns.run,
        lambda row, nth, width: columns.place(point.at(a.rows, row), nth, width),
    )
    stage_bytes = (TILE_ROWS + tiling.width) * LINE_BYTES
    stages = min(_MOST_STAGES, (target.local_bytes - OWN_BYTES) // stage_bytes)
    return holes.source(
        "gemm.cu",
        kernel_name(kernel, "wgmma"),
        tiling.blocks(target.cores),
        stages * stage_bytes,
        [a.tensor_map(TILE_ROWS), columns.view],
        **tiling._asdict(),
        stages=stages,
        k=a.depth,
        a_transposed=int(a.transposed),
        b_transposed=int(b.transposed),
        a_corner=f"tile.row, k, {a.matrix(batch)}",
        b_corner=columns.corner,
        wgmma=wgmma("wgmma", tiling.width, a, b),
    )
