"""Pointwise kernels, transposes and scatters for GPUs."""

from __future__ import annotations

from loomgrad.codegen.builder import Builder, kernel_name, lanes
from loomgrad.codegen.point import Point
from loomgrad.codegen.strides import transposed_loads
from loomgrad.codegen.templates.loops import store_at
from loomgrad.codegen.templates.workgroups import (
    aligned_width,
    at_vector,
    power_of_two,
    usual_threads,
    vector_volume,
)
from loomgrad.plugin.target import Target
from loomgrad.records.kernels import Map, Scatter
from loomgrad.records.programs import Draft, Proposal
from loomgrad.uop.node import TRUE, UOp, as_index
from loomgrad.uop.ranges import extent, max_volume, volume
from loomgrad.uop.shapes import upper

_TILE = 32
_MOST_OWNERS = 64


def parallel_map(kernel: Map, target: Target) -> Proposal:
    if found := transposed_loads(kernel.stores, kernel.ranges):
        across, loads = found
        room = sum(_TILE * (_TILE + 1) * load.dtype.itemsize + 64 for load in loads)
        wide_enough = min(max_volume([across]), max_volume(kernel.ranges[-1:])) >= _TILE // 2
        if wide_enough and room <= target.local_bytes and target.max_threads >= _TILE:
            return Proposal("tiled transpose", (_transposing(kernel, across, loads, target),))
    return Proposal("vector map", (_vector_map(kernel, target),))


def _vector_map(kernel: Map, target: Target) -> Draft:
    ranges, flat = kernel.ranges, len(kernel.ranges) == 1
    width = aligned_width(kernel.stores, ranges[-1], target, ragged=flat)
    count = upper(vector_volume(ranges, width))
    threads = min(usual_threads(target), power_of_two(count))
    b = Builder(kernel_name(kernel), -(-count // threads), threads)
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


def owned_scatter(kernel: Scatter, target: Target) -> Proposal:
    """Several threads go through the same writes in order, and each makes those that it owns.

    That spreads the work with no atomics, and gives the same result on every run.
    """
    parallel = [axis for axis in kernel.ranges if axis not in kernel.ordered]
    points = max_volume(parallel)
    owners = max(
        1, min(_MOST_OWNERS, max_volume(kernel.ordered) // 8, 512 * target.cores // points)
    )
    threads = min(usual_threads(target), power_of_two(points * owners))
    b = Builder(kernel_name(kernel), -(-points * owners // threads), threads)
    number = b.group * threads + b.thread
    with b.when((number < points * owners) & (number % points < as_index(volume(parallel)))):
        point = Point().at(parallel, number % points, TRUE)
        with b.loop(volume(kernel.ordered)) as turn:
            here = point.at(kernel.ordered, turn, TRUE)
            owner = here(kernel.stores[0].src[1]).floordiv(points).floormod(owners)
            with b.when(owner.eq(number // points) if owners > 1 else TRUE):
                store_at(b, kernel, here)
    return Proposal("owned scatter", (b.finish(),))
