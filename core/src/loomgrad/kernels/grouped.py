"""Grouped products in the tile language, with no padding: a loop over each group's own rows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, cast

from loomgrad import tile
from loomgrad.codegen.claims import Array, NamedKernel
from loomgrad.dtype import DType, accumulator_of, dtypes
from loomgrad.plugin.programs import Proposal
from loomgrad.plugin.target import Target
from loomgrad.tile.fused import TilePoint
from loomgrad.tile.proposals import traced_proposals
from loomgrad.uop.args import Size
from loomgrad.uop.shapes import upper


def _rows_of(group: tile.Tile, sizes: tile.Input, count: Size) -> tuple[tile.Tile, tile.Tile]:
    """Where a group starts and stops. The one after the last has the rows that are left."""
    rows = count if isinstance(count, int) else TilePoint()(count).cast(dtypes.int32)
    counts = sizes[:].cast(accumulator_of(sizes.dtype)).maximum(0).minimum(rows).cast(dtypes.int32)
    numbers = tile.arange(sizes.shape[0])
    start, stop = ((numbers < group + more).where(counts, 0).sum() for more in (0, 1))
    return start.maximum(0), (group < sizes.shape[0]).where(stop, rows).minimum(rows)


def grouped_dot(
    x: tile.Input, matrices: tile.Input, sizes: tile.Input, count: Size, dtype: DType
) -> None:
    (m, k), (groups, _, n) = x.shape, matrices.shape
    out = tile.output((m, n), dtype)
    for group, columns in tile.grid(groups + 1, n, blocks=(1, None)):
        for rows in tile.range(*_rows_of(group, sizes, count)):
            total = tile.zeros(rows, columns, dtype=accumulator_of(dtype))
            for depth in tile.range((group < groups).where(k, 0)):
                total += x[rows, depth] @ matrices[group.minimum(groups - 1), depth, columns]
            out[rows, columns] = total


def grouped_outer(
    x: tile.Input, y: tile.Input, sizes: tile.Input, count: Size, dtype: DType
) -> None:
    out = tile.output((*sizes.shape, x.shape[1], y.shape[1]), dtype)
    for group, down, across in tile.grid(*out.shape, blocks=(1, None, None)):
        total = tile.zeros(down, across, dtype=accumulator_of(dtype))
        for rows in tile.range(*_rows_of(group, sizes, count)):
            total += x[rows, down].T @ y[rows, across]
        out[group, down, across] = total


def grouped_proposals(kernel: NamedKernel, target: Target) -> Iterator[Proposal]:
    """A GPU keeps the decomposition, whose batched GEMM runs on its backend's own kernel."""
    shapes: list[Any] = [[*each.shape] for each in kernel.operands]
    count = shapes[0][0]  # of the rows, which alone may be symbolic
    for shape in shapes[: 1 if kernel.name == "grouped_dot" else 2]:
        shape[0] = upper(count)
    if target.has_workgroups or any(type(size) is not int for each in shapes for size in each):
        return
    operands = [tile.Input(at, (*shapes[at],), x.dtype) for at, x in enumerate(kernel.operands)]
    (x, other, sizes), dtype = operands, cast(Array, kernel.results[0]).dtype
    is_single = all(each.is_float and each.itemsize <= 4 for each in (x.dtype, other.dtype, dtype))
    if is_single and x.shape[0] * sizes.shape[0] < 1 << 30:
        body = grouped_dot if kernel.name == "grouped_dot" else grouped_outer
        yield from traced_proposals(kernel, target, lambda: body(x, other, sizes, count, dtype))
