"""Chooses the tile's width, whether blocks work in pairs, and how many parts K is cut into."""

from __future__ import annotations

import math
from typing import NamedTuple

from loomgrad_cuda.hopper.operands import BLOCK, Operand

TILE_ROWS = 128

# Times on an H100, in units of what one column of a wide tile takes for one step along K.
_WIDTHS = {256: 256, 192: 194, 128: 148, 64: 100}  # narrow tiles wait for shared memory
_ALIGNED_LINE, _STRADDLING_LINE = 0.65, 1.1  # to fetch 128 bytes from L2
_START_A_PAIR, _START_A_JOIN = 500, 1000
_SAVE_A_COLUMN, _JOIN_A_COLUMN = 4, 0.08  # of one part of a tile; all cores share the joining

_MOST_WAVES_OF_PARTS, _FEWEST_STEPS = 4, 4


class Work(NamedTuple):
    """A contraction's sizes, in blocks."""

    matrices: int
    rows: int
    columns: int
    steps: int


class Tiling(NamedTuple):
    width: int
    cluster: int
    down: int
    across: int
    matrices: int
    parts: int = 1

    @property
    def tiles(self) -> int:
        return self.matrices * self.parts * self.down * self.across

    def blocks(self, cores: int) -> int:
        return min(self.tiles, cores // self.cluster * self.cluster)


def tilings(a: Operand, b: Operand, work: Work, cores: int) -> list[Tiling]:
    """The quickest first."""
    candidates = []
    for width in _WIDTHS:
        for cluster in (1, 2)[:cores]:
            down = -(-work.rows * BLOCK // (cluster * TILE_ROWS)) * cluster
            whole = Tiling(width, cluster, down, -(-work.columns * BLOCK // width), work.matrices)
            filling = (waves * cores // whole.tiles for waves in range(_MOST_WAVES_OF_PARTS + 1))
            parts = {max(1, min(each, work.steps // _FEWEST_STEPS)) for each in filling}
            candidates += [whole._replace(parts=each) for each in sorted(parts)]

    def duration(tiling: Tiling) -> float:
        fetch = TILE_ROWS * _line_time(a) + tiling.width / tiling.cluster * _line_time(b)
        tile = -(-work.steps // tiling.parts) * max(_WIDTHS[tiling.width], fetch)
        once = _START_A_PAIR * (tiling.cluster - 1.0)
        if tiling.parts > 1:
            tile += _SAVE_A_COLUMN * tiling.width
            once += _START_A_JOIN + _JOIN_A_COLUMN * tiling.width * tiling.tiles
        return once + -(-tiling.tiles // tiling.blocks(cores)) * tile

    return sorted(candidates, key=duration)


def _line_time(operand: Operand) -> float:
    _, *outer = operand.dimensions.values()
    straddles = math.gcd(operand.offset, *(each.stride for each in outer)) % BLOCK
    return _STRADDLING_LINE if straddles else _ALIGNED_LINE
