"""Pointwise kernels and transposes for GPUs."""

from __future__ import annotations

from collections.abc import Iterator

from loomgrad.codegen.builder import Builder, kernel_name, lanes
from loomgrad.codegen.point import Point
from loomgrad.codegen.strides import transposed_loads
from loomgrad.kernels.coarsening import MOST_NODES, best_repeat, repeated, without_phases
from loomgrad.kernels.workgroups import (
    aligned_width,
    at_vector,
    power_of_two,
    usual_threads,
    vector_volume,
)
from loomgrad.plugin.kernels import Map
from loomgrad.plugin.programs import Draft, Proposal
from loomgrad.plugin.target import Target
from loomgrad.uop.graph import UOp, as_index
from loomgrad.uop.ranges import extent, max_volume, volume
from loomgrad.uop.shapes import upper

_TILE = 32
_MANY_POINTS = 1 << 12  # for each core; from here a thread gains by taking several


def parallel_maps(kernel: Map, target: Target) -> Iterator[Proposal]:
    if found := transposed_loads(kernel.stores, kernel.ranges):
        across, loads = found
        room = sum(_TILE * (_TILE + 1) * load.dtype.itemsize + 64 for load in loads)
        wide_enough = min(max_volume([across]), max_volume(kernel.ranges[-1:])) >= _TILE // 2
        if wide_enough and room <= target.local_bytes and target.max_threads >= _TILE:
            yield Proposal("tiled transpose", (_transposing(kernel, across, loads, target),))
    points = max_volume(kernel.ranges) // target.cores
    if points >= _MANY_POINTS and (phases := without_phases(kernel)) is not kernel:
        yield Proposal("unrolled map", (_vector_map(phases, kernel_name(kernel), target),))
    width, flat, counts = _width(kernel, target), len(kernel.ranges) == 1, [1]
    if points >= _MANY_POINTS * width and (width == 1 or not flat):
        axis, turns, shared = best_repeat(kernel, kernel.ranges[-1], width)
        repays = width < 4 or shared >= 1 / 4  # narrow accesses leave too few bytes in flight
        counts = [turns, 1] if repays and turns * len(kernel.nodes) <= MOST_NODES else [1, turns]
        counts += [each for each in (8, 2) if each != turns and each <= max_volume([axis])]
    for count in counts:
        several = kernel if count == 1 else repeated(kernel, axis, count, flat)
        draft = _vector_map(several, kernel_name(kernel), target)
        yield Proposal("vector map" if count == 1 else "unrolled map", (draft,))


def _width(kernel: Map, target: Target) -> int:
    return aligned_width(kernel.stores, kernel.ranges[-1], target, ragged=len(kernel.ranges) == 1)


def _vector_map(kernel: Map, name: str, target: Target) -> Draft:
    ranges, width = kernel.ranges, _width(kernel, target)
    count = upper(vector_volume(ranges, width))
    threads = min(usual_threads(target), power_of_two(count))
    b = Builder(name, -(-count // threads), threads)
    number, size = b.group * threads + b.thread, as_index(volume(ranges))
    if size.vmax >= width:
        with b.when(number < size.floordiv(width)):
            placed = at_vector(Point(), ranges, number, width)
            b.store_all(Point(placed.known).all(kernel.stores))
    if size.floormod(width).simplify().vmax > 0:
        with b.when(number.eq(size.floordiv(width))):
            b.store_all(Point().at(ranges, number * width + lanes(width)).all(kernel.stores))
    return b.finish()


def _transposing(kernel: Map, across: UOp, loads: list[UOp], target: Target) -> Draft:
    """Reads tiles of `loads` along `across` into LOCAL memory, so that all accesses coalesce."""
    along, outer = kernel.ranges[-1], [axis for axis in kernel.ranges[:-1] if axis is not across]
    downs, rights = (-(-upper(extent(axis)) // _TILE) for axis in (across, along))
    b = Builder(kernel_name(kernel), max_volume(outer) * downs * rights, usual_threads(target))
    point = Point().at(outer, b.group // (downs * rights))
    top, left = b.group // rights % downs * _TILE, b.group % rights * _TILE
    fast, lines = b.thread % _TILE, b.threads // _TILE
    pitch = _TILE + 1  # so that a column lies in every bank
    tiles = {load: b.local(load.dtype, _TILE * pitch) for load in loads}
    with b.loop(_TILE // lines, unroll=True) as step:
        slow = step * lines + b.thread // _TILE
        here = point.at([across], top + fast).at([along], left + slow)
        for load, tile in tiles.items():
            b.write(tile, slow * pitch + fast, here(load))
    b.barrier()
    with b.loop(_TILE // lines, unroll=True) as step:
        slow = step * lines + b.thread // _TILE
        here = point.at([across], top + slow).at([along], left + fast)
        for load, tile in tiles.items():
            here = here.knowing(load, b.read(tile, fast * pitch + slow))
        b.store_all(here.all(kernel.stores))
    return b.finish()
