"""Chooses the tile's width, and whether blocks work in pairs."""

from __future__ import annotations

import math
from typing import NamedTuple

from loomgrad.backend import max_volume
from loomgrad_cuda.hopper.operands import DEPTH, Operand

TILE_ROWS = 128

# Times on an H100, in units of what one column of a wide tile takes for one step along K.
WIDTHS = {256: 256, 192: 194, 128: 148, 64: 100}  # narrow tiles wait for shared memory
_ALIGNED_LINE, _STRADDLING_LINE = 0.65, 1.1  # to fetch 128 bytes from L2
_START_A_PAIR = 500


class Tiling(NamedTuple):
    width: int
    cluster: int
    down: int
    across: int
    matrices: int

    @property
    def tiles(self) -> int:
        return self.matrices * self.down * self.across

    def blocks(self, cores: int) -> int:
        return min(self.tiles, cores // self.cluster * self.cluster)


def duration(
    tiling: Tiling,
    steps: int,
    cores: int,
    a_line: float = _ALIGNED_LINE,
    b_line: float = _ALIGNED_LINE,
) -> float:
    fetch = TILE_ROWS * a_line + tiling.width / tiling.cluster * b_line
    waves = -(-tiling.tiles // tiling.blocks(cores))
    return _START_A_PAIR * (tiling.cluster - 1) + waves * steps * max(WIDTHS[tiling.width], fetch)


def choose_tiling(a: Operand, b: Operand, matrices: int, cores: int) -> Tiling:
    m, n, steps = max_volume(a.rows), max_volume(b.rows), -(-a.depth // DEPTH)
    candidates = (
        Tiling(width, cluster, -(-m // (cluster * TILE_ROWS)) * cluster, -(-n // width), matrices)
        for width in WIDTHS
        for cluster in (1, 2)[:cores]
    )
    return min(candidates, key=lambda each: duration(each, steps, cores, *map(_line_time, (a, b))))


def _line_time(operand: Operand) -> float:
    straddles = math.gcd(operand.offset, operand.pitch) % DEPTH
    return _STRADDLING_LINE if straddles else _ALIGNED_LINE
