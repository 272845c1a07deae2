"""GEMM blocking: chooses the register tile, the cache blocks and the tasks, by a cost model.

In BLIS's terms, `MicroTile` is MR × NR, `KBlocking` gives KC, and `Tasks` gives MC and NC. A run is
one pass over the last range of k, and a panel is NR columns of B.

At symbolic sizes, the tile and the capacity of each block are chosen for the hints. How the work is
cut into blocks and tasks is then a formula of the actual sizes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from loomgrad.backend import (
    Contraction,
    Ranges,
    Size,
    Target,
    UOp,
    as_index,
    ceil_div,
    max_volume,
    size_hint,
    tidy,
    upper,
    volume,
    volume_hint,
)
from loomgrad.kernels.simd import (
    balanced_size,
    choose,
    divide,
    divide_up,
    even_share,
    largest,
    low_hint,
    mean_tiles,
    smallest,
)
from loomgrad_cpu.kernels.gemm_plan import MAX_KC, GemmPlan, PackMode, plan_gemm

_MAX_TILE_ROWS = 8
_MEMORY_CYCLES = 5  # what a vector costs to pack beyond its instructions
_STREAMING_CYCLES = 2  # for each vector of A, which is read again for each block of B
_ACCUMULATE_CYCLES = 6  # for each accumulator, at the end of a block of k
_MIN_SYMBOLIC_KC = 384  # so that a k far above its hint does not have many short blocks
_MIN_KEPT_TILES = 16  # with fewer in a task, packing B again costs more than packing A again


class MicroTile(NamedTuple):
    rows: int
    vectors: int

    @property
    def height(self) -> int:
        """The rows allocated for a packed tile of A."""
        return max(self.rows, _MAX_TILE_ROWS)


class KBlocking(NamedTuple):
    """A block of k is `runs` whole runs of its last range, or one of `pieces` of a single run.

    It has up to `length` steps of each run, and up to `size` in all.
    """

    runs: Size
    length: int
    pieces: Size
    blocks: Size
    size: int


class Tasks(NamedTuple):
    """A task has `tiles` row tiles and `blocks` column blocks, each of `panels` panels.

    With several blocks, its rows of A are packed for the first and reused for the others.
    """

    tiles: Size
    panels: Size
    blocks: Size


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
    m, vectors, width = volume(plan.kernel.m), tidy(plan.columns.vectors), plan.words.width
    if plan.words.amx_size > 1:
        tile, *others = _amx_tiles(m, vectors, plan.words.amx_size)
    else:
        tile, *others = micro_tiles(
            m, vectors, target, int(plan.words.is_shifted), plan.words.spare
        )
    limits = [MAX_KC * 4 // itemsize >> halvings for halvings in range(3)]
    k_blockings = list(dict.fromkeys(_block_k(plan.kernel.k, width, each) for each in limits))
    # Prepacked weights are streamed, and prefetched one small block ahead.
    capacity = target.cache_bytes // 8 if plan.prepacked else target.cache_bytes // 2

    def options(tile: MicroTile, k_blockings: list[KBlocking], capacity: int) -> list[Blocking]:
        planners = [_TaskPlanner(plan, tile, each, capacity, target) for each in k_blockings]
        return [each.blocking() for each in sorted(planners, key=lambda each: each.best)]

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


def micro_tiles(
    m: Size, vectors: Size, target: Target, extra: int = 0, spare: int = 0
) -> list[MicroTile]:
    """The tiles that fit in the registers beside a row of B and an element of A, fastest first.

    Each also has `extra` rows of accumulators, and leaves `spare` registers free.
    """

    def cycles(tile: MicroTile) -> float:
        step = step_cycles(tile, extra)
        return mean_tiles(m, tile.rows) * mean_tiles(vectors, tile.vectors) * step

    tiles = itertools.starmap(
        MicroTile, itertools.product(range(1, _MAX_TILE_ROWS + 1), range(4, 0, -1))
    )
    capacity = target.vector_registers - extra - spare
    fitting = (tile for tile in tiles if (tile.rows + extra + 1) * tile.vectors < capacity)
    return sorted(fitting, key=cycles)


def _amx_tiles(m: Size, vectors: Size, amx_size: int) -> list[MicroTile]:
    """Tiles of up to 2 × 2 AMX registers, fastest first. Their time goes by their tile loads."""

    def loads(tile: MicroTile) -> float:
        each = tile.rows // amx_size + tile.vectors
        return mean_tiles(m, tile.rows) * mean_tiles(vectors, tile.vectors) * each

    tiles = (MicroTile(down * amx_size, across) for down in (2, 1) for across in (2, 1))
    return sorted(tiles, key=loads)


def _block_k(k: Ranges, width: int, max_kc: int) -> KBlocking:
    outer, last = volume(k[:-1]), volume(k[-1:])
    typical = min(max(volume_hint(k), _MIN_SYMBOLIC_KC), max_volume(k))
    runs: Size = 1
    if isinstance(last, UOp):
        size = length = math.ceil(balanced_size(typical, max_kc) / width) * width
        runs = largest(smallest(divide(size, largest(last, 1)), outer), 1)
    elif last > max_kc:
        size = length = math.ceil(balanced_size(last, max_kc) / width) * width
    else:
        most, taps, count = max_kc // last, volume_hint(k[1:-1]), math.ceil(typical / last)
        most -= most % taps if most > taps else 0
        runs = most if taps > 1 and count > most else balanced_size(count, most)
        size, length = runs * last, last
    pieces = largest(ceil_div(last, length), 1)  # an empty k has an epilogue too
    return KBlocking(runs, length, pieces, largest(divide_up(outer, runs) * pieces, 1), size)


def _pitch(k_blocking: KBlocking, width: int) -> int:
    """The padded length of a packed row. An odd number of vectors avoids cache set conflicts.

    There is one vector to spare, since a vector along k may pass the block's end.
    """
    return (math.ceil(k_blocking.size / width) + 1 | 1) * width


def kept_tiles(tile: MicroTile, pitch: int, itemsize: int, target: Target) -> int:
    """How many packed tiles of A a task may keep."""
    return target.local_bytes // 2 // (pitch * tile.height * itemsize)


class _TaskPlanner:
    """Finds the best tasks at the sizes' hints. B's block has `capacity` bytes."""

    def __init__(
        self, plan: GemmPlan, tile: MicroTile, k_blocking: KBlocking, capacity: int, target: Target
    ) -> None:
        self.plan, self.tile, self.k_blocking, self.target = plan, tile, k_blocking, target
        self.all_tiles = ceil_div(volume(plan.kernel.m), tile.rows)
        self.all_panels = ceil_div(tidy(plan.columns.vectors), tile.vectors)
        self.tiles, self.panels = size_hint(self.all_tiles), size_hint(self.all_panels)
        self.batch = low_hint(plan.kernel.batch)
        self.panel_bytes = tile.vectors * target.vector_bytes
        self.most_panels = max(1, capacity // (max(k_blocking.size, 128) * self.panel_bytes))
        self.pack_a = 0 if plan.a.mode is PackMode.IN_PLACE else plan.a.cycles + _MEMORY_CYCLES
        pitch = _pitch(k_blocking, plan.columns.width)
        self.slots = kept_tiles(tile, pitch, plan.kernel.product.dtype.itemsize, target)
        self.best = min((self._cycles(*each), *each) for each in self._options())

    def _cycles(self, tiles: int, panels: int, blocks: int) -> float:
        """For each step of k."""
        plan, tile, cores = self.plan, self.tile, self.target.cores
        count = self.batch * math.ceil(self.tiles / tiles)
        count *= math.ceil(self.panels / (panels * blocks))
        rows, vectors = tiles * tile.rows, panels * blocks * tile.vectors
        multiplying = plan.words.cycles + _ACCUMULATE_CYCLES / self.k_blocking.size
        pack_b = 0 if plan.prepacked else plan.b.cycles
        each = vectors * (rows * multiplying + pack_b + _MEMORY_CYCLES)
        each += rows * (self.pack_a + blocks * _STREAMING_CYCLES) / plan.columns.width
        # Cores do not run equally fast, so part of a task is lost waiting for the slowest.
        return (math.ceil(count / cores) + (cores > 1) / 8) * each

    def _most_tiles(self, panels: int) -> int:
        """The partial sums of all a task's tiles are kept from one block of k to the next."""
        if upper(self.k_blocking.blocks) == 1:
            return upper(self.all_tiles)
        sums = self.tile.rows * panels * self.panel_bytes
        return min(upper(self.all_tiles), self.target.local_bytes // 4 // sums)

    def _options(self) -> Iterator[tuple[int, int, int]]:
        columns: dict[tuple[int, int], None] = {}
        fewest, cores = math.ceil(self.panels / self.most_panels), self.target.cores
        for parts in range(1, 2 * cores + 1):
            columns[math.ceil(self.panels / (fewest + parts - 1)), 1] = None
            if self.pack_a:
                blocks = math.ceil(fewest / parts)
                columns[math.ceil(self.panels / (parts * blocks)), blocks] = None
        for panels, blocks in columns:
            most = min(self.tiles, self._most_tiles(panels))
            if blocks > 1:
                most = min(most, self.slots // size_hint(self.k_blocking.blocks))
            if most:
                fewest = math.ceil(self.tiles / most)
                for parts in range(fewest, fewest + 4 * cores):
                    yield math.ceil(self.tiles / parts), panels, blocks

    def blocking(self) -> Blocking:
        return Blocking(self.plan, self.tile, self.k_blocking, self._tasks())

    def _tasks(self) -> Tasks:
        """Cuts a symbolic size in as many parts as its hint, or in a multiple if those overflow."""
        _, tiles, panels, blocks = self.best
        down, across = math.ceil(self.tiles / tiles), math.ceil(self.panels / (panels * blocks))
        tasks = Tasks(tiles, panels, blocks)
        if isinstance(self.all_panels, UOp):
            share = even_share(self.all_panels, self.most_panels, across)
            share = smallest(share, math.ceil(upper(self.all_panels) / across))
            grows = self.pack_a and upper(self.all_panels) > across * self.most_panels
            count = largest(divide_up(self.all_panels, share * across), 1) if grows else 1
            tasks = Tasks(tiles, share, count)
        most: Size = max(self._most_tiles(upper(tasks.panels)), 1)
        if upper(tasks.blocks) > 1:
            fitting = divide(self.slots, self.k_blocking.blocks)
            keeps = as_index(fitting) >= min(tiles, _MIN_KEPT_TILES)
            most = choose(keeps, smallest(most, fitting), most)
            tasks = tasks._replace(blocks=choose(keeps, tasks.blocks, 1))
        if isinstance(self.all_tiles, int):
            most = smallest(most, tiles)
        if most != tiles or isinstance(self.all_tiles, UOp):
            tasks = tasks._replace(tiles=even_share(self.all_tiles, largest(most, 1), down))
        return tasks
