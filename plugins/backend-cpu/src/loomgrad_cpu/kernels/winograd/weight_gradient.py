"""A filter's gradient: products of transformed tiles are summed, and transformed back once."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from loomgrad.backend import (
    TRUE,
    Builder,
    Contraction,
    Draft,
    Kernel,
    Map,
    Point,
    Proposal,
    Size,
    Target,
    UOp,
    as_index,
    ceil_div,
    classify,
    kernel_name,
    lanes,
    load,
    max_volume,
    position_in,
    scratch,
)
from loomgrad_cpu.kernels.blocking import Tile, register_tiles, step_cycles
from loomgrad_cpu.kernels.pointwise import vector_map
from loomgrad_cpu.kernels.simd import RegisterTile, even_share, shared_loops, up_to
from loomgrad_cpu.kernels.staging import Stretch
from loomgrad_cpu.kernels.windows import Windows
from loomgrad_cpu.kernels.winograd.overflow import Peak, may_overflow
from loomgrad_cpu.kernels.winograd.transforms import TERMS, Template, Terms, Tiling, unmix_filter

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

    def _place(self, batch: Size, tap: Size, channel: UOp, output: UOp) -> UOp:
        return ((as_index(batch) * self.channels + channel) * 9 + tap) * self.pitch + output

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
            blocks, peaks = (
                up_to(share, tiling.blocks, part * share),
                (Peak(b, width), Peak(b, width)),
            )
            with b.loop(blocks) as turn:
                block = part * share + turn
                images.take_tiles(tiling, point, block, windows.image, down, peaks[0])
                results.take_tiles(tiling, point, block, windows.other, along, peaks[1])
                tiles = tiling.rows_in(block) * tiling.columns
                self._multiply(b, images, results, sums, down.present, tiles, turn > 0)
            first = self._place(point(position_in(self.kernel.batch)), 0, top, left)
            corner = part * self.part_size + first + lanes(width)
            with b.loop(down.present) as channel, b.loop(sums.vectors) as vector:
                for tap, value in enumerate(sums.transformed(unmix_filter, channel, vector)):
                    b.write(self.sums, corner + self._place(0, tap, channel, vector * width), value)
            is_extreme = may_overflow(*peaks, max_volume(self.kernel.k))
            with b.when(is_extreme), b.loop(blocks) as turn:
                self._sum_directly(b, point, part * share + turn, down, along, sums)
                with b.loop(down.present) as channel, b.loop(9) as term, b.loop(sums.vectors) as at:
                    place = corner + self._place(0, term, channel, at * width)
                    earlier = b.read(self.sums, place, turn > 0)
                    b.write(self.sums, place, earlier + sums.read(term, channel, at))
        return b.finish()

    def _sum_directly(
        self, b: Builder, point: Point, block: UOp, down: Stretch, along: Stretch, sums: Terms
    ) -> None:
        """Leaves one block's sums in the first nine terms, by tap."""
        sums.clear()
        for here, *_ in self.tasks.tiling.pixels(b, point, block):
            with b.loop(sums.vectors) as vector:
                result = self.gather_other(b, here, along.start + vector * self.width)
                with b.loop(down.present) as channel, b.loop(9) as tap:
                    pixel = down.at(here, channel, TRUE).at(self.taps, tap, TRUE)(
                        self.windows.image
                    )
                    sums.add(tap, channel, vector, pixel.cast(self.dtype), result)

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
        axes = kernel.batch, self.taps, windows.channels, windows.outputs
        place = self._place(*map(position_in, axes))
        starts = range(0, self.sums.arg.size, self.part_size)
        first, *rest = (load(self.sums, start + place) for start in starts)
        stores = UOp.sink(*kernel.stores).substitute({kernel.product: sum(rest, first)})
        joining = classify(Kernel(kernel.ranges, stores.simplify().src))
        assert isinstance(joining, Map)
        return vector_map(joining, self.target)
