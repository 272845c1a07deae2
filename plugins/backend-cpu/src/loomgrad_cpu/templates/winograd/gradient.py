"""A filter's gradient: products of transformed tiles are summed, and transformed back once."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from loomgrad.backend import (
    Builder,
    Contraction,
    Draft,
    Kernel,
    Map,
    Proposal,
    Target,
    UOp,
    ceil_div,
    classify,
    kernel_name,
    lanes,
    load,
    position_in,
    scratch,
)
from loomgrad_cpu.templates.blocking import Tile, register_tiles, step_cycles
from loomgrad_cpu.templates.maps import vector_map
from loomgrad_cpu.templates.simd import RegisterTile, even_share, shared_loops, up_to
from loomgrad_cpu.templates.staging import Stretch
from loomgrad_cpu.templates.windows import Windows
from loomgrad_cpu.templates.winograd.tiles import TERMS, Template, Terms, Tiling, unmix_filter

_MOST_TILES = 96
_SIDES = (128, 64, 32)  # that a task's channels and outputs may each be cut to
_MOST_PARTS = 16
_KEEPING_CYCLES = 4  # for a vector of sums, after each block of tiles
_JOINING_CYCLES = 16  # for a vector of one part's results


class _Tasks(NamedTuple):
    """Each has some `channels` and `outputs`, and one of the `parts` of the blocks of tiles."""

    tiling: Tiling
    tile: Tile
    channels: int
    outputs: int
    parts: int


class FilterGradient(Template):
    """Each part leaves its sums in scratch memory, and a second function joins them."""

    def __init__(self, kernel: Contraction, windows: Windows, target: Target) -> None:
        super().__init__(kernel, windows, target)
        *_, tiling = Tiling.options(windows, _MOST_TILES)
        options = [self._tasks(tiling, *sides) for sides in itertools.product(_SIDES, repeat=2)]
        self.tasks = min(options, key=self._estimate)
        self.cycles = self._estimate(self.tasks)
        self.pitch = self.outputs + -self.outputs % self.tasks.outputs
        self.part_size = self.batch * 9 * self.channels * self.pitch
        self.sums = scratch(self.dtype, self.tasks.parts * self.part_size)

    def _squares(self, channels: int, outputs: int) -> int:
        """How many tasks each part has, for each point of the batch."""
        return math.ceil(self.channels / channels) * math.ceil(self.outputs / outputs)

    def _tasks(self, tiling: Tiling, most_channels: int, most_outputs: int) -> _Tasks:
        channels = even_share(self.channels, most_channels)
        vectors = math.ceil(even_share(self.outputs, most_outputs) / self.width)
        tile = register_tiles(channels, vectors, self.target)[0]
        channels += -channels % tile.rows
        outputs = (vectors + -vectors % tile.vectors) * self.width
        wanted = 4 * self.target.cores if self.target.cores > 1 else 1
        parts = min(math.ceil(wanted / self.batch / self._squares(channels, outputs)), _MOST_PARTS)
        share = math.ceil(tiling.blocks / parts)
        return _Tasks(tiling, tile, channels, outputs, math.ceil(tiling.blocks / share))

    def _estimate(self, tasks: _Tasks) -> float:
        windows, width, (tiling, tile, channels, outputs, parts) = self.windows, self.width, tasks
        given, made = math.ceil(channels / width), outputs // width
        each = TERMS * channels * made * step_cycles(tile) / (tile.rows * tile.vectors)
        each += given * tiling.cycles([windows.image], windows.channels, width, 4)
        each += made * tiling.cycles([windows.other], windows.outputs, width, 2)
        block = tiling.tiles * each + TERMS * channels * made * _KEEPING_CYCLES
        task = math.ceil(tiling.blocks / parts) * block + 9 * channels * made * _JOINING_CYCLES
        count = self.batch * self._squares(channels, outputs) * parts
        return math.ceil(count / self.target.cores) * task

    def proposal(self) -> Proposal:
        return Proposal("cpu winograd gradient", (self._sum_parts(), *self._join().functions))

    def _place(self, batch: UOp, tap: UOp | int, channel: UOp, output: UOp) -> UOp:
        return ((batch * self.channels + channel) * 9 + tap) * self.pitch + output

    def _sum_parts(self) -> Draft:
        windows, width, (tiling, _, channels, outputs, parts) = self.windows, self.width, self.tasks
        across, count = self.pitch // outputs, parts * self._squares(channels, outputs)
        b = Builder(kernel_name(self.kernel), self.batch * count if self.target.cores > 1 else 1)
        images = Terms(b, self.dtype, width, tiling.tiles, math.ceil(channels / width))
        results = Terms(b, self.dtype, width, tiling.tiles, outputs // width)
        sums = Terms(b, self.dtype, width, channels, results.vectors)
        share = math.ceil(tiling.blocks / parts)
        with shared_loops(b, self.kernel.batch, count) as (point, task):
            part, square = task.floormod(parts), task.floordiv(parts)
            top, left = square.floordiv(across) * channels, square.floormod(across) * outputs
            down = Stretch(windows.channels, top, channels, self.channels)
            along = Stretch(windows.outputs, left, outputs, self.outputs)
            with b.loop(up_to(share, tiling.blocks, part * share)) as turn:
                block = part * share + turn
                images.take_tiles(tiling, point, block, windows.image, down)
                results.take_tiles(tiling, point, block, windows.other, along)
                tiles = tiling.rows_in(block) * tiling.columns
                self._multiply(b, images, results, sums, down.present, tiles, turn > 0)
            batch = point(position_in(self.kernel.batch))
            with b.loop(down.present) as channel, b.loop(sums.vectors) as vector:
                for tap, value in enumerate(sums.transformed(unmix_filter, channel, vector)):
                    place = self._place(batch, tap, top + channel, left + vector * width)
                    b.write(self.sums, part * self.part_size + place + lanes(width), value)
        return b.finish()

    def _multiply(
        self,
        b: Builder,
        images: Terms,
        results: Terms,
        sums: Terms,
        channels: UOp,
        tiles: UOp,
        continues: UOp,
    ) -> None:
        rows, vectors = self.tasks.tile
        with (
            b.loop(TERMS) as term,
            b.loop(ceil_div(channels, rows)) as group,
            b.loop(sums.vectors // vectors) as panel,
        ):
            totals = RegisterTile(b, self.dtype, self.width, rows, vectors)
            with b.loop(tiles) as tile:
                totals.add(
                    lambda row: images.element(term, tile, group * rows + row),
                    lambda vector: results.read(term, tile, panel * vectors + vector),
                )
            for (row, vector), total in totals.items():
                place = term, group * rows + row, panel * vectors + vector
                sums.write(*place, total + sums.read(*place, continues))

    def _join(self) -> Proposal:
        windows, kernel = self.windows, self.kernel
        taps = windows.down.tap, windows.across.tap
        axes = kernel.batch, taps, windows.channels, windows.outputs
        place = self._place(*map(position_in, axes))
        starts = range(0, self.sums.arg.size, self.part_size)
        first, *rest = (load(self.sums, start + place) for start in starts)
        stores = UOp.sink(*kernel.stores).substitute({kernel.product: sum(rest, first)})
        joining = classify(Kernel(kernel.ranges, stores.simplify().src))
        assert isinstance(joining, Map)
        return vector_map(joining, self.target)
