"""Pointwise (elementwise) kernels for GPUs: vectorized, coarsened, or as a tiled transpose."""

from __future__ import annotations

from collections.abc import Iterator

from loomgrad.codegen.builder import Builder, kernel_name, lanes
from loomgrad.codegen.point import Point
from loomgrad.codegen.strides import transposed_loads
from loomgrad.kernels.coarsening import MOST_NODES, best_coarsening, coarsened, unroll_phases
from loomgrad.kernels.workgroups import (
    aligned_width,
    at_vector,
    default_threads,
    grid_position,
    vector_volume,
)
from loomgrad.plugin.kernels import Map, Ranges
from loomgrad.plugin.programs import Draft, Proposal
from loomgrad.plugin.target import Target
from loomgrad.uop.graph import TRUE, UOp, as_index
from loomgrad.uop.ranges import extent, volume, volume_hint
from loomgrad.uop.shapes import ceil_div, next_power_of_two, product, size_hint

_TILE = 32
_MANY_POINTS = 1 << 12  # for each core; from here a thread gains by taking several


def pointwise_proposals(kernel: Map, target: Target) -> Iterator[Proposal]:
    if found := _transposed(kernel):
        across, along, loads = found
        local_bytes = sum(_TILE * (_TILE + 1) * load.dtype.itemsize + 64 for load in loads)
        wide_enough = min(volume_hint([across]), volume_hint(along)) >= _TILE // 2
        if wide_enough and local_bytes <= target.local_bytes and target.max_threads >= _TILE:
            yield Proposal("tiled transpose", (_tiled_transpose(kernel, *found, target),))
    points = volume_hint(kernel.ranges) // target.cores
    if points >= _MANY_POINTS and (phases := unroll_phases(kernel)) is not kernel:
        yield Proposal("coarsened pointwise", (_vectorized(phases, kernel_name(kernel), target),))
    width, flat, counts = _width(kernel, target), len(kernel.ranges) == 1, [1]
    if points >= _MANY_POINTS * width and (width == 1 or not flat):
        axis, factor, reuse = best_coarsening(kernel, kernel.ranges[-1], width)
        is_worthwhile = width < 4 or reuse >= 1 / 4  # narrow accesses keep few bytes in flight
        fits = factor * len(kernel.nodes) <= MOST_NODES
        counts = [factor, 1] if is_worthwhile and fits else [1, factor]
        counts += [each for each in (8, 2) if each != factor and each <= volume_hint([axis])]
    for count in counts:
        coarse = kernel if count == 1 else coarsened(kernel, axis, count, flat)
        draft = _vectorized(coarse, kernel_name(kernel), target)
        yield Proposal("vectorized pointwise" if count == 1 else "coarsened pointwise", (draft,))


def _transposed(kernel: Map) -> tuple[UOp, Ranges, list[UOp]] | None:
    """A range along which some loads are contiguous, the later ones, and those loads."""
    ranges = kernel.ranges
    if volume_hint(ranges[-1:]) >= _TILE // 2 or len(ranges) < 3:
        found = transposed_loads(kernel.stores, ranges)
        return found and (found[0], ranges[-1:], found[1])
    # The last range is short, as where pixels are shuffled, so a tile's rows take two.
    found = transposed_loads(kernel.stores, ranges[:-1])
    return found and (found[0], ranges[-2:], found[1])


def _width(kernel: Map, target: Target) -> int:
    return aligned_width(kernel.stores, kernel.ranges[-1], target, ragged=len(kernel.ranges) == 1)


def _vectorized(kernel: Map, name: str, target: Target) -> Draft:
    ranges, width = kernel.ranges, _width(kernel, target)
    count = vector_volume(ranges, width)
    threads = min(default_threads(target), next_power_of_two(size_hint(count)))
    b = Builder(name, ceil_div(count, threads), threads)
    number, size = b.group * threads + b.thread, as_index(volume(ranges))
    if size.vmax >= width:
        with b.when(number < size.floordiv(width)):
            placed = at_vector(Point(), ranges, number, width)
            b.store_all(Point(placed.known).all(kernel.stores))
    if size.floormod(width).simplify().vmax > 0:
        with b.when(number.eq(size.floordiv(width))):
            b.store_all(Point().at(ranges, number * width + lanes(width)).all(kernel.stores))
    return b.finish()


def _tiled_transpose(
    kernel: Map, across: UOp, along: Ranges, loads: list[UOp], target: Target
) -> Draft:
    """Reads tiles of `loads` along `across` into LOCAL memory, so that all accesses coalesce."""
    outer = [axis for axis in kernel.ranges if axis is not across and axis not in along]
    grid = volume(outer), ceil_div(extent(across), _TILE), ceil_div(volume(along), _TILE)
    b = Builder(kernel_name(kernel), product(grid), default_threads(target))
    matrix, tile_m, tile_n = grid_position(b, *grid)
    point, top, left = Point().at(outer, matrix, TRUE), tile_m * _TILE, tile_n * _TILE
    fast, lines = b.thread % _TILE, b.threads // _TILE
    pitch = _TILE + 1  # padded, to avoid bank conflicts
    tiles = {load: b.local(load.dtype, _TILE * pitch) for load in loads}
    with b.loop(_TILE // lines, unroll=True) as step:
        slow = step * lines + b.thread // _TILE
        here = point.at([across], top + fast).at(along, left + slow)
        for load, tile in tiles.items():
            b.write(tile, slow * pitch + fast, here(load))
    b.barrier()
    with b.loop(_TILE // lines, unroll=True) as step:
        slow = step * lines + b.thread // _TILE
        here = point.at([across], top + slow).at(along, left + fast)
        for load, tile in tiles.items():
            here = here.knowing(load, b.read(tile, fast * pitch + slow))
        b.store_all(here.all(kernel.stores))
    return b.finish()
