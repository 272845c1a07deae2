"""Chooses a contraction's register tile, cache blocks and tasks, from estimates in cycles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from loomgrad.backend import Contraction, Ranges, Target, max_volume, upper, volume
from loomgrad_cpu.kernels.gemm_plan import DEEPEST_BLOCK, Orientation, Way, orient
from loomgrad_cpu.kernels.simd import even_share

_MOST_TILE_ROWS = 8
_MEMORY_CYCLES = 5  # what a vector costs to pack beyond its instructions
_STREAMING_CYCLES = 2  # for each vector of A, which comes from afar for each block of B
_KEEPING_CYCLES = 6  # for each vector of sums, at the end of a block of k


class Tile(NamedTuple):
    rows: int
    vectors: int

    @property
    def height(self) -> int:
        """The rows for which a packed tile of A has room."""
        return max(self.rows, _MOST_TILE_ROWS)


class Depth(NamedTuple):
    """A block of k is `runs` whole runs of its last range, or one of `pieces` of a single run."""

    runs: int
    length: int
    pieces: int
    blocks: int

    @property
    def size(self) -> int:
        return self.runs * self.length


class Tasks(NamedTuple):
    """A task has `tiles` row tiles and `blocks` column blocks, each of `panels` tiles.

    With several blocks, its rows of A are packed for the first and kept for the others.
    """

    tiles: int
    panels: int
    blocks: int


class Blocking(NamedTuple):
    plan: Orientation
    tile: Tile
    depth: Depth
    tasks: Tasks

    @property
    def pitch(self) -> int:
        return _pitch(self.depth, self.plan.columns.width)


def blockings(kernel: Contraction, target: Target) -> Iterator[Blocking]:
    """The best by estimate, and then some with one choice made differently."""
    itemsize = kernel.product.dtype.itemsize
    plan = orient(kernel, target)
    m, vectors, width = max_volume(plan.kernel.m), upper(plan.columns.vectors), plan.words.width
    if plan.words.side > 1:
        tile, *others = _matrix_tiles(m, vectors, plan.words.side)
    else:
        tile, *others = register_tiles(m, vectors, target, int(plan.words.is_offset))
    limits = [DEEPEST_BLOCK * 4 // itemsize >> halvings for halvings in range(3)]
    depths = list(dict.fromkeys(_depth_block(plan.kernel.k, width, each) for each in limits))
    # Weights that are packed once stream through, a small block ahead of their use.
    room = target.cache_bytes // 8 if plan.packs_once else target.cache_bytes // 2

    def options(tile: Tile, depths: list[Depth], room: int) -> list[Blocking]:
        found = [(*_plan_tasks(plan, tile, depth, room, target), depth) for depth in depths]
        return [Blocking(plan, tile, depth, tasks) for _, tasks, depth in sorted(found)]

    best, *rest = options(tile, depths, room)
    yield best
    for tile, bytes_for_b in ((others[0], room), (best.tile, room * 2), (best.tile, room // 2)):
        rest += options(tile, [best.depth], bytes_for_b)
    yield from (each for each in dict.fromkeys(rest) if each != best)


def step_cycles(tile: Tile, extra: int = 0) -> float:
    """For one step of k. B comes from the second-level cache."""
    issuing = max((tile.rows + extra) * tile.vectors, tile.rows + tile.vectors + 2, 8) / 2
    return issuing + 0.5 + tile.vectors / 4


def register_tiles(m: int, vectors: int, target: Target, extra: int = 0) -> list[Tile]:
    """Those that fit in the registers beside a row of B and an element of A, fastest first.

    Each also has `extra` rows of sums.
    """

    def cycles(tile: Tile) -> float:
        step = step_cycles(tile, extra)
        return math.ceil(m / tile.rows) * math.ceil(vectors / tile.vectors) * step

    tiles = itertools.starmap(
        Tile, itertools.product(range(1, _MOST_TILE_ROWS + 1), range(4, 0, -1))
    )
    room = target.vector_registers - extra
    fitting = (tile for tile in tiles if (tile.rows + extra + 1) * tile.vectors < room)
    return sorted(fitting, key=cycles)


def _matrix_tiles(m: int, vectors: int, side: int) -> list[Tile]:
    """Up to two squares each way, fastest first. Their time goes by the squares that they load."""

    def loads(tile: Tile) -> int:
        each = tile.rows // side + tile.vectors
        return math.ceil(m / tile.rows) * math.ceil(vectors / tile.vectors) * each

    return sorted((Tile(down * side, across) for down in (2, 1) for across in (2, 1)), key=loads)


def _depth_block(k: Ranges, width: int, deepest: int) -> Depth:
    outer, last = max_volume(k[:-1]), max_volume(k[-1:])
    if last > deepest:
        length = math.ceil(even_share(last, deepest) / width) * width
        pieces = math.ceil(last / length)
        return Depth(1, length, pieces, outer * pieces)
    most = deepest // last if isinstance(volume(k[-1:]), int) else 1
    taps = max_volume(k[1:-1])
    most -= most % taps if most > taps else 0
    runs = most if taps > 1 and outer > most else even_share(outer, most)
    return Depth(runs, last, 1, math.ceil(outer / runs))


def _pitch(depth: Depth, width: int) -> int:
    """A vector along k may pass the block's end; an odd pitch spreads rows over cache sets."""
    return (math.ceil(depth.size / width) + 1 | 1) * width


def _plan_tasks(
    plan: Orientation, tile: Tile, depth: Depth, room: int, target: Target
) -> tuple[float, Tasks]:
    """The best tasks, after their cycles for each step of k. B's block has `room` bytes."""
    kernel, width = plan.kernel, plan.columns.width
    all_tiles = math.ceil(max_volume(kernel.m) / tile.rows)
    all_panels = math.ceil(upper(plan.columns.vectors) / tile.vectors)
    panel_bytes = tile.vectors * target.vector_bytes
    most_panels = max(1, room // (max(depth.size, 128) * panel_bytes))
    kept_tile_bytes = depth.blocks * _pitch(depth, width) * tile.height
    kept_tile_bytes *= kernel.product.dtype.itemsize
    pack_a = 0 if plan.a.way is Way.IN_PLACE else plan.a.cycles + _MEMORY_CYCLES
    pack_b = 0 if plan.packs_once else plan.b.cycles
    multiplying = plan.words.cycles + _KEEPING_CYCLES / depth.size

    def cycles(tasks: Tasks) -> float:
        count = max_volume(kernel.batch) * math.ceil(all_tiles / tasks.tiles)
        count *= math.ceil(all_panels / (tasks.panels * tasks.blocks))
        rows, vectors = tasks.tiles * tile.rows, tasks.panels * tasks.blocks * tile.vectors
        each = vectors * (rows * multiplying + pack_b + _MEMORY_CYCLES)
        each += rows * (pack_a + tasks.blocks * _STREAMING_CYCLES) / width
        # Cores do not run equally fast, so part of a task is lost waiting for the slowest.
        return (math.ceil(count / target.cores) + (target.cores > 1) / 8) * each

    def options(panels: int, blocks: int) -> Iterator[Tasks]:
        most = all_tiles
        if depth.blocks > 1:  # the partial sums are kept
            most = min(most, target.local_bytes // 4 // (tile.rows * panels * panel_bytes))
        if blocks > 1:
            most = min(most, target.local_bytes // 2 // kept_tile_bytes)
        if most:
            fewest = math.ceil(all_tiles / most)
            for parts in range(fewest, fewest + 4 * target.cores):
                yield Tasks(math.ceil(all_tiles / parts), panels, blocks)

    columns: dict[tuple[int, int], None] = {}
    fewest = math.ceil(all_panels / most_panels)
    for parts in range(1, 2 * target.cores + 1):
        columns[math.ceil(all_panels / (fewest + parts - 1)), 1] = None
        if pack_a:
            blocks = math.ceil(fewest / parts)
            columns[math.ceil(all_panels / (parts * blocks)), blocks] = None
    return min((cycles(tasks), tasks) for each in columns for tasks in options(*each))
