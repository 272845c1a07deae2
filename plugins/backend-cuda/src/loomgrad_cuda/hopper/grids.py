"""The tiles of one launch. At symbolic sizes, the host chooses their width for each launch.

No one width suits a short batch and a long one. So the kernel has the wgmma instructions of each
width up to its widest, and the cost model is written as an expression of the variables.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from loomgrad.backend import Formulas, Ops, Size, UOp, as_index, ceil_div, size_hint, tidy, toposort
from loomgrad_cuda.hopper.sizes import quotient, round_up, smaller
from loomgrad_cuda.hopper.tiling import (
    FEWEST_STEPS,
    TILE_ROWS,
    Problem,
    Tiling,
    costs_of,
    estimated_time,
    tilings,
)
from loomgrad_cuda.hopper.tma import BOX

_SCALES = (1 / 8, 1 / 4, 1 / 2, 3 / 4, 1, 2, 4)  # of the hints, at which a tiling should do well


class Sizes(NamedTuple):
    """The first fields of a `Problem`, which here may be symbolic."""

    batches: Size
    rows: Size
    columns: Size
    steps: Size

    def samples(self, problem: Problem) -> list[Problem]:
        """`problem` at several values of the variables. One with no hint is at most its bound."""
        variables = [x for x in toposort(map(as_index, self)) if x.op is Ops.DEFINE_VAR]
        formulas = Formulas(self, {variable: slot for slot, variable in enumerate(variables)})
        values = (
            tuple(min(max(int(size_hint(x) * scale), x.vmin), x.vmax) for x in variables)
            for scale in _SCALES
        )
        return [Problem(*formulas(each), *problem[len(self) :]) for each in dict.fromkeys(values)]

    def widths(self, tiling: Tiling) -> range:
        """Those among which a launch chooses, the widest first."""
        is_fixed = UOp not in map(type, (self.batches, self.rows, self.columns))
        return range(tiling.width, tiling.width - 1 if is_fixed else 0, -BOX)


def timed_tilings(sizes: Sizes, problem: Problem, cores: int) -> Iterator[tuple[float, Tiling]]:
    """Each with the geometric mean of its times at several sizes. `problem` is at the hints."""
    if UOp not in map(type, sizes):
        yield from (
            (estimated_time(each, problem, cores), each) for each in tilings(problem, cores)
        )
        return
    samples = sizes.samples(problem)
    found = {
        _resized(each, each.width, problem): None
        for sample in (problem, samples[0], samples[-1])
        for each in tilings(sample, cores)
    }
    for tiling in found:
        times = [best_time(tiling, sizes.widths(tiling), problem, each, cores) for each in samples]
        yield math.prod(times) ** (1 / len(times)), tiling


def best_time(
    tiling: Tiling, widths: Sequence[int], usual: Problem, actual: Problem, cores: int
) -> float:
    """The estimated time of a launch at the `actual` sizes."""
    tiles = _resized(tiling, tiling.width, actual).tiles // tiling.split_k
    parts = max(min(tiling.split_k, actual.steps // FEWEST_STEPS, tiling.tiles // tiles), 1)
    split = tiling._replace(split_k=parts)
    return min(estimated_time(_resized(split, each, actual), actual, cores) for each in widths)


def _resized(tiling: Tiling, width: int, problem: Problem) -> Tiling:
    tiles_m = -(-problem.rows // (tiling.cluster * TILE_ROWS)) * tiling.cluster
    tiles_n = -(-problem.columns // width)
    return tiling._replace(width=width, tiles_m=tiles_m, tiles_n=tiles_n, batches=problem.batches)


class Grid(NamedTuple):
    """The numbers that a kernel reads. Its tiles are `boxes` wide."""

    boxes: Size
    tiles_m: Size
    tiles_n: Size
    split_k: Size
    tiles: Size

    @staticmethod
    def of(tiling: Tiling, sizes: Sizes, problem: Problem, cores: int) -> Grid:
        tiles_m = round_up(ceil_div(sizes.rows, TILE_ROWS), tiling.cluster)
        rows_of_tiles = tidy(sizes.batches * tiles_m)
        split_k: Size = tiling.split_k
        if UOp in map(type, sizes) and tiling.split_k > 1:  # no part may be empty
            filling = quotient(tiling.tiles, rows_of_tiles * ceil_div(sizes.columns, tiling.width))
            most = smaller(quotient(sizes.steps, FEWEST_STEPS), filling)
            split_k = tidy(as_index(smaller(most, split_k)).maximum(1))
        steps = quotient(sizes.steps + split_k - 1, split_k)

        def time(width: int) -> UOp:
            _, combine, step, epilogue, overlap = costs_of(tiling._replace(width=width), problem)
            tiles = rows_of_tiles * split_k * ceil_div(sizes.columns, width)
            waves = ceil_div(tiles, cores // tiling.cluster * tiling.cluster)
            each = steps * round(step) + round(epilogue - overlap)
            return as_index(tiles * round(combine) + waves * each + round(overlap))

        boxes: Size = tiling.width // BOX
        if len(widths := sizes.widths(tiling)) > 1:  # the count rides in a time's lowest digit
            base = tiling.width // BOX + 1
            ranked = (time(width) * base + width // BOX for width in widths)
            best = functools.reduce(UOp.minimum, ranked)
            boxes = tidy(best.floormod(base).maximum(1))
        tiles_n = quotient(ceil_div(sizes.columns, BOX) + boxes - 1, boxes)
        return Grid(boxes, tiles_m, tiles_n, split_k, tidy(rows_of_tiles * split_k * tiles_n))
