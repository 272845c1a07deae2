"""GEMM blocking: chooses the register tile, the cache blocks and the tasks, by a cost model.

In BLIS's terms, `MicroTile` is MR × NR, `KBlocking` gives KC, and `Tasks` gives MC and NC. A run is
one pass over the last range of k, and a panel is NR columns of B.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from loomgrad.backend import Contraction, Ranges, Target, max_volume, upper, volume
from loomgrad_cpu.kernels.gemm_plan import MAX_KC, GemmPlan, PackMode, plan_gemm
from loomgrad_cpu.kernels.simd import balanced_size

_MAX_TILE_ROWS = 8
_MEMORY_CYCLES = 5  # what a vector costs to pack beyond its instructions
_STREAMING_CYCLES = 2  # for each vector of A, which is read again for each block of B
_ACCUMULATE_CYCLES = 6  # for each accumulator, at the end of a block of k


class MicroTile(NamedTuple):
    rows: int
    vectors: int

    @property
    def height(self) -> int:
        """The rows allocated for a packed tile of A."""
        return max(self.rows, _MAX_TILE_ROWS)


class KBlocking(NamedTuple):
    """A block of k is `runs` whole runs of its last range, or one of `pieces` of a single run."""

    runs: int
    length: int
    pieces: int
    blocks: int

    @property
    def size(self) -> int:
        return self.runs * self.length


class Tasks(NamedTuple):
    """A task has `tiles` row tiles and `blocks` column blocks, each of `panels` panels.

    With several blocks, its rows of A are packed for the first and reused for the others.
    """

    tiles: int
    panels: int
    blocks: int


class Blocking(NamedTuple):
    plan: GemmPlan
    tile: MicroTile
    k_blocking: KBlocking
    tasks: Tasks

    @property
    def pitch(self) -> int:
        return _pitch(self.k_blocking, self.plan.columns.width)


def blockings(kernel: Contraction, target: Target) -> Iterator[Blocking]:
    """Yields the best blocking by estimate, and then variants that differ in one choice."""
    itemsize = kernel.product.dtype.itemsize
    plan = plan_gemm(kernel, target)
    m, vectors, width = max_volume(plan.kernel.m), upper(plan.columns.vectors), plan.words.width
    if plan.words.amx_size > 1:
        tile, *others = _amx_tiles(m, vectors, plan.words.amx_size)
    else:
        tile, *others = micro_tiles(m, vectors, target, int(plan.words.is_shifted))
    limits = [MAX_KC * 4 // itemsize >> halvings for halvings in range(3)]
    k_blockings = list(dict.fromkeys(_block_k(plan.kernel.k, width, each) for each in limits))
    # Prepacked weights are streamed, and prefetched one small block ahead.
    capacity = target.cache_bytes // 8 if plan.prepacked else target.cache_bytes // 2

    def options(tile: MicroTile, k_blockings: list[KBlocking], capacity: int) -> list[Blocking]:
        found = [(*_plan_tasks(plan, tile, each, capacity, target), each) for each in k_blockings]
        return [Blocking(plan, tile, k_blocking, tasks) for _, tasks, k_blocking in sorted(found)]

    best, *rest = options(tile, k_blockings, capacity)
    yield best
    variants = (others[0], capacity), (best.tile, capacity * 2), (best.tile, capacity // 2)
    for tile, bytes_for_b in variants:
        rest += options(tile, [best.k_blocking], bytes_for_b)
    yield from (each for each in dict.fromkeys(rest) if each != best)


def step_cycles(tile: MicroTile, extra: int = 0) -> float:
    """The microkernel's cycles for one step of k, with B read from the L2 cache."""
    issuing = max((tile.rows + extra) * tile.vectors, tile.rows + tile.vectors + 2, 8) / 2
    return issuing + 0.5 + tile.vectors / 4


def micro_tiles(m: int, vectors: int, target: Target, extra: int = 0) -> list[MicroTile]:
    """The tiles that fit in the registers beside a row of B and an element of A, fastest first.

    Each also has `extra` rows of accumulators.
    """

    def cycles(tile: MicroTile) -> float:
        step = step_cycles(tile, extra)
        return math.ceil(m / tile.rows) * math.ceil(vectors / tile.vectors) * step

    tiles = itertools.starmap(
        MicroTile, itertools.product(range(1, _MAX_TILE_ROWS + 1), range(4, 0, -1))
    )
    capacity = target.vector_registers - extra
    fitting = (tile for tile in tiles if (tile.rows + extra + 1) * tile.vectors < capacity)
    return sorted(fitting, key=cycles)


def _amx_tiles(m: int, vectors: int, amx_size: int) -> list[MicroTile]:
    """Tiles of up to 2 × 2 AMX registers, fastest first. Their time goes by their tile loads."""

    def loads(tile: MicroTile) -> int:
        each = tile.rows // amx_size + tile.vectors
        return math.ceil(m / tile.rows) * math.ceil(vectors / tile.vectors) * each

    tiles = (MicroTile(down * amx_size, across) for down in (2, 1) for across in (2, 1))
    return sorted(tiles, key=loads)


def _block_k(k: Ranges, width: int, max_kc: int) -> KBlocking:
    outer, last = max_volume(k[:-1]), max_volume(k[-1:])
    if last > max_kc:
        length = math.ceil(balanced_size(last, max_kc) / width) * width
        pieces = math.ceil(last / length)
        return KBlocking(1, length, pieces, outer * pieces)
    most = max_kc // last if isinstance(volume(k[-1:]), int) else 1
    taps = max_volume(k[1:-1])
    most -= most % taps if most > taps else 0
    runs = most if taps > 1 and outer > most else balanced_size(outer, most)
    return KBlocking(runs, last, 1, math.ceil(outer / runs))


def _pitch(k_blocking: KBlocking, width: int) -> int:
    """The padded length of a packed row. An odd number of vectors avoids cache set conflicts.

    There is one vector to spare, since a vector along k may pass the block's end.
    """
    return (math.ceil(k_blocking.size / width) + 1 | 1) * width


def _plan_tasks(
    plan: GemmPlan, tile: MicroTile, k_blocking: KBlocking, capacity: int, target: Target
) -> tuple[float, Tasks]:
    """The best tasks, as (cycles per step of k, tasks). B's block has `capacity` bytes."""
    kernel, width = plan.kernel, plan.columns.width
    all_tiles = math.ceil(max_volume(kernel.m) / tile.rows)
    all_panels = math.ceil(upper(plan.columns.vectors) / tile.vectors)
    panel_bytes = tile.vectors * target.vector_bytes
    most_panels = max(1, capacity // (max(k_blocking.size, 128) * panel_bytes))
    kept_tile_bytes = k_blocking.blocks * _pitch(k_blocking, width) * tile.height
    kept_tile_bytes *= kernel.product.dtype.itemsize
    pack_a = 0 if plan.a.mode is PackMode.IN_PLACE else plan.a.cycles + _MEMORY_CYCLES
    pack_b = 0 if plan.prepacked else plan.b.cycles
    multiplying = plan.words.cycles + _ACCUMULATE_CYCLES / k_blocking.size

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
        if k_blocking.blocks > 1:  # the partial sums are kept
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
