"""Pointwise kernels and transposes for GPUs."""

from __future__ import annotations

from collections.abc import Iterator

from loomgrad.codegen.builder import Builder, kernel_name, lanes
from loomgrad.codegen.point import Point
from loomgrad.codegen.strides import stride_of, transposed_loads
from loomgrad.codegen.templates.split import PART, WITHIN
from loomgrad.codegen.templates.workgroups import (
    aligned_width,
    at_vector,
    power_of_two,
    usual_threads,
    vector_volume,
)
from loomgrad.dtype import dtypes
from loomgrad.plugin.target import Target
from loomgrad.records.kernels import Map
from loomgrad.records.programs import Draft, Proposal
from loomgrad.uop.node import ZERO, UOp, as_index
from loomgrad.uop.op import Ops
from loomgrad.uop.ranges import extent, max_volume, volume
from loomgrad.uop.shapes import ceil_div, upper

_TILE = 32
_TURNS = (4, 3, 5, 7, 2)  # how many points a thread may take, in order of preference
_MOST_NODES = 600  # in all of a thread's points


def parallel_maps(kernel: Map, target: Target) -> Iterator[Proposal]:
    if found := transposed_loads(kernel.stores, kernel.ranges):
        across, loads = found
        room = sum(_TILE * (_TILE + 1) * load.dtype.itemsize + 64 for load in loads)
        wide_enough = min(max_volume([across]), max_volume(kernel.ranges[-1:])) >= _TILE // 2
        if wide_enough and room <= target.local_bytes and target.max_threads >= _TILE:
            yield Proposal("tiled transpose", (_transposing(kernel, across, loads, target),))
    flat = len(kernel.ranges) == 1
    width = aligned_width(kernel.stores, kernel.ranges[-1], target, ragged=flat)
    name, vectors = kernel_name(kernel), max_volume(kernel.ranges) // width
    counts = [1]
    if (width == 1 or not flat) and vectors >= 16 * usual_threads(target) * target.cores:
        axis, turns, shared = _best_to_repeat(kernel, width)
        repays = width < 4 or shared >= 1 / 4  # narrow accesses leave too few bytes in flight
        counts = [turns, 1] if repays and turns * len(kernel.nodes) <= _MOST_NODES else [1, turns]
        counts += [each for each in (2, 8) if each != turns and each <= max_volume([axis])]
    for count in counts:
        if count == 1:
            yield Proposal("vector map", (_vector_map(kernel, name, width, target),))
        else:
            draft = _vector_map(_repeated(kernel, axis, count), name, width, target)
            yield Proposal("unrolled map", (draft,))


def _best_to_repeat(kernel: Map, width: int) -> tuple[UOp, int, float]:
    """The range whose neighbouring points have most work in common, how many, and what share."""
    last = kernel.ranges[-1]
    costs = {
        node: (4 if node.op in (Ops.LOAD, Ops.STORE) else 1) * (width if last in node.ranges else 1)
        for node in kernel.nodes
        if node.src and node.dtype is not dtypes.index
    }
    loads = {node.src[:2] for node in costs if node.op is Ops.LOAD}

    def is_shared(node: UOp, axis: UOp) -> bool:
        """A window's next position loads much of what this one does."""
        if node.op is Ops.LOAD and (step := stride_of(node, [axis])):
            return (node.src[0], (node.src[1] + step).simplify()) in loads
        return axis not in node.ranges

    def option(axis: UOp) -> tuple[UOp, int, float]:
        size = max_volume([axis])
        turns = next((each for each in _TURNS if size % each == 0), _TURNS[0])
        shared = sum(cost for node, cost in costs.items() if is_shared(node, axis))
        return axis, turns, shared / sum(costs.values())

    options = map(option, reversed(kernel.ranges[:-1] or kernel.ranges))
    return max(options, key=lambda each: (1 - 1 / each[1]) * (each[2] + 1 / 4))


def _repeated(kernel: Map, axis: UOp, turns: int) -> Map:
    """The same work, with `turns` points of `axis` in one. Along the last range they interleave."""
    run = 1 if axis is not kernel.ranges[-1] else 8 * _TILE
    part, within = UOp.range(ceil_div(extent(axis), turns * run), PART), UOp.range(run, WITHIN)
    parts, start = ((part,), ZERO) if run == 1 else ((part, within), within)
    points = (Point().at([axis], (part * turns + turn) * run + start) for turn in range(turns))
    stores = UOp.sink(*(each for point in points for each in point.all(kernel.stores))).simplify()
    at = kernel.ranges.index(axis)
    return Map((*kernel.ranges[:at], *parts, *kernel.ranges[at + 1 :]), stores.src)


def _vector_map(kernel: Map, name: str, width: int, target: Target) -> Draft:
    ranges = kernel.ranges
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
