"""Chooses the tile's width, and whether blocks work in pairs."""

from __future__ import annotations

import math
from typing import NamedTuple

from loomgrad.backend import max_volume
from loomgrad_cuda.hopper.operands import DEPTH, Operand

TILE_ROWS = 128

# Times on an H100, in units of what one column of a wide tile takes for one step along K.
_MULTIPLY = {256: 256, 192: 194, 128: 148, 64: 100}  # narrow tiles wait for shared memory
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


def choose_tiling(a: Operand, b: Operand, matrices: int, cores: int) -> Tiling:
    m, n, steps = max_volume(a.rows), max_volume(b.rows), -(-a.depth // DEPTH)

    def duration(tiling: Tiling) -> float:
        fetch = TILE_ROWS * _line_time(a) + tiling.width / tiling.cluster * _line_time(b)
        waves = -(-tiling.tiles // tiling.blocks(cores))
        start = _START_A_PAIR * (tiling.cluster - 1)
        return start + waves * steps * max(_MULTIPLY[tiling.width], fetch)

    candidates = (
        Tiling(width, cluster, -(-m // (cluster * TILE_ROWS)) * cluster, -(-n // width), matrices)
        for width in _MULTIPLY
        for cluster in (1, 2)[:cores]
    )
    return min(candidates, key=duration)


def _line_time(operand: Operand) -> float:
    straddles = math.gcd(operand.access.offset, operand.pitch) % DEPTH
    return _STRADDLING_LINE if straddles else _ALIGNED_LINE
