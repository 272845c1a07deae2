"""Chooses a contraction's register tile, cache blocks and tasks, from estimates in cycles."""

from __future__ import annotations

import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from loomgrad.backend import (
    Contraction,
    Point,
    Ranges,
    Size,
    Target,
    UOp,
    as_index,
    max_volume,
    upper,
    volume,
)
from loomgrad_cpu.templates.simd import GATHER_CYCLES, access_cycles, vector_count

MOST_TILE_ROWS = 8
_DEEPEST_BLOCK = 800  # so that a tile's rows of A stay in the first-level cache
_TRANSPOSE_CYCLES = 5
_MOST_TAPS = 49


@dataclass(frozen=True)
class Runs:
    """Ranges as runs: `inner` is taken as one axis, and each run is padded to whole vectors."""

    outer: Ranges
    inner: Ranges
    width: int

    @property
    def vectors(self) -> Size:
        return volume(self.outer) * vector_count(self.inner, self.width)

    def at(self, point: Point, vector: UOp, lane: Size, exists: UOp) -> Point:
        """`exists` says whether there is such a vector."""
        per_run = vector_count(self.inner, self.width)
        within = vector.floormod(per_run) * self.width + lane
        point = point.at(self.outer, vector.floordiv(per_run), exists)
        return point.at(self.inner, within, exists & (within < as_index(volume(self.inner))))


def join_taps(kernel: Contraction) -> Contraction:
    """Takes the short ranges at the end of k, such as a window's, as one."""
    k = kernel.k
    cuts = range(1, len(k) - 1)
    cut = next((at for at in cuts if max_volume(k[at:]) <= _MOST_TAPS), None)
    if cut is None or not isinstance(volume(k[cut:]), int):
        return kernel
    taps = UOp.range(volume(k[cut:]), k[-1].arg.number)
    a, b = UOp.sink(*Point().at(k[cut:], taps).all([kernel.a, kernel.b])).simplify().src
    return dataclasses.replace(kernel, k=(*k[:cut], taps), a=a, b=b)


class AlongDepth(NamedTuple):
    """Reading an operand in vectors along k: all of k as one axis, or run by run."""

    cycles: float
    flat: bool


def along_depth(operand: UOp, k: Ranges, width: int) -> AlongDepth:
    last = max_volume(k[-1:])
    by_run = (access_cycles([operand], k[-1:]) + 1) * math.ceil(last / width) * width / last
    options = [AlongDepth(by_run, False)]
    if len(k) > 1 and isinstance(volume(k[1:]), int):
        options.append(AlongDepth(access_cycles([operand], k) + 1, True))
    return min(options)


class Orientation(NamedTuple):
    """Which operand lies in the lanes, and how it is read. `kernel.b` is that one."""

    cycles: float
    kernel: Contraction
    columns: Runs
    transposes: bool
    pack_cycles: float


def orient(kernel: Contraction, width: int) -> Orientation:
    swapped = dataclasses.replace(kernel, m=kernel.n, n=kernel.m, a=kernel.b, b=kernel.a)
    options = []
    for each in (kernel, swapped):
        m, k = max_volume(each.m), max_volume(each.k)
        turned = along_depth(each.b, each.k, width).cycles * (1 + _TRANSPOSE_CYCLES / 2)
        pack_a = min(along_depth(each.a, each.k, width).cycles, 3 * access_cycles([each.a], each.m))
        for cut in range(len(each.n)):
            columns = Runs(each.n[:cut], each.n[cut:], width)
            if not isinstance(volume(columns.inner[1:]), int):
                continue
            direct = access_cycles([each.b], columns.inner) + 1
            pack, finish = min(direct, turned), access_cycles(each.stores, columns.inner)
            cycles = (
                upper(columns.vectors) * (k * (m / 2 + pack) + m * finish) + m * k * pack_a / width
            )
            options.append(Orientation(cycles, each, columns, turned < direct, pack))
    return min(options, key=lambda option: option.cycles)


class Tile(NamedTuple):
    rows: int
    vectors: int


def register_tile(m: int, vectors: int, target: Target) -> Tile:
    """The fastest tile that fits in the registers, beside a row of B and an element of A."""

    def cycles(tile: Tile) -> float:
        step = max(tile.rows * tile.vectors, tile.rows + tile.vectors + 2, 8) / 2 + 0.5
        return math.ceil(m / tile.rows) * math.ceil(vectors / tile.vectors) * step

    tiles = itertools.starmap(
        Tile, itertools.product(range(1, MOST_TILE_ROWS + 1), range(4, 0, -1))
    )
    return min((t for t in tiles if (t.rows + 1) * t.vectors < target.vector_registers), key=cycles)


class Depth(NamedTuple):
    """A block of k is `runs` whole runs of its last range, or one of `pieces` of a single run."""

    runs: int
    length: int
    pieces: int

    @property
    def size(self) -> int:
        return self.runs * self.length


def depth_block(k: Ranges, width: int, itemsize: int) -> Depth:
    outer, last, deepest = max_volume(k[:-1]), max_volume(k[-1:]), _DEEPEST_BLOCK * 4 // itemsize
    if last > deepest:
        length = math.ceil(last / math.ceil(last / deepest) / width) * width
        return Depth(1, length, math.ceil(last / length))
    if not isinstance(volume(k[-1:]), int):
        return Depth(1, last, 1)
    return Depth(math.ceil(outer / math.ceil(outer / (deepest // last))), last, 1)


class Tasks(NamedTuple):
    """A task has `tiles` row tiles and `blocks` column blocks, each of `panels` tiles."""

    tiles: int
    panels: int
    blocks: int


def plan_tasks(plan: Orientation, tile: Tile, depth: Depth, target: Target) -> Tasks:
    kernel, width = plan.kernel, plan.columns.width
    all_tiles = math.ceil(max_volume(kernel.m) / tile.rows)
    all_panels = math.ceil(upper(plan.columns.vectors) / tile.vectors)
    panel_bytes = max(depth.size, 128) * tile.vectors * target.vector_bytes
    most_panels = max(1, target.cache_bytes * 5 // 8 // panel_bytes)
    keeps_partial_sums = depth.size < max_volume(kernel.k)
    pack_a = min(along_depth(kernel.a, kernel.k, width).cycles, GATHER_CYCLES) + 4

    def cycles(tasks: Tasks) -> float:
        count = max_volume(kernel.batch) * math.ceil(all_tiles / tasks.tiles)
        count *= math.ceil(all_panels / (tasks.panels * tasks.blocks))
        rows, vectors = tasks.tiles * tile.rows, tasks.panels * tasks.blocks * tile.vectors
        each = vectors * (rows / 2 + plan.pack_cycles + 6) + rows * pack_a / width
        return math.ceil(count / target.cores) * each

    options = []
    fewest = math.ceil(all_panels / most_panels)
    for row_parts, column_parts in itertools.product(
        range(1, 2 * target.cores + 1), range(target.cores + 1)
    ):
        panels = math.ceil(all_panels / (fewest + column_parts))
        tiles = math.ceil(all_tiles / row_parts)
        if keeps_partial_sums:
            most = (
                target.local_bytes // 2 // (tile.rows * panels * tile.vectors * target.vector_bytes)
            )
            tiles = math.ceil(all_tiles / math.ceil(all_tiles / min(tiles, most)))
        options.append(Tasks(tiles, panels, 1))
        if not keeps_partial_sums and fits_in_cache(tiles, tile, depth, target):
            spread = math.ceil(4 * target.cores / max_volume(kernel.batch))
            options.append(Tasks(tiles, panels, math.ceil(math.ceil(all_panels / panels) / spread)))
    return min(options, key=cycles)


def fits_in_cache(tiles: int, tile: Tile, depth: Depth, target: Target) -> bool:
    """Whether this much of A can stay packed beside a block of B."""
    return tiles * MOST_TILE_ROWS * depth.size * 4 <= target.cache_bytes // 4
