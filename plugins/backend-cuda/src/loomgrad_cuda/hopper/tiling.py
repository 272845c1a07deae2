"""Chooses the shape of a contraction's work: tiles, pairs of blocks, parts of K, and the stores."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from loomgrad_cuda.hopper.operands import BLOCK, Operand

TILE_ROWS = 128

# Times on an H100, in units of what one column of a wide tile takes for one step along K.
_WIDTHS = {256: 256, 192: 204, 128: 156, 64: 120, 0: 90}  # narrow tiles wait for shared memory
_ALIGNED_LINE, _STRADDLING_LINE, _CUT_LINE = 0.6, 1.1, 2.0  # to fetch 128 bytes from L2
_START_A_PAIR, _START_A_JOIN = 500, 1000
_INSTRUCTION, _BYTE = 0.2, 1.3  # of each element's stores, for a column of a tile
_SAVED_BYTE, _JOINED_BYTE = 3, 0.017  # likewise for parts, which all the cores then join
_TURNED_STORES, _TURNED_JOIN = 1.5, 3  # how much longer they take
_HAND_OVER = 1  # for a column of a tile whose stores are put off

_MOST_WAVES_OF_PARTS, _FEWEST_STEPS, _STEPS_AHEAD = 4, 4, 1
_MOST_PUT_OFF = 150  # instructions; longer pieces let the ring run dry
_REGISTERS = 176  # of a thread's, for its sums and for what waits to be stored


class Work(NamedTuple):
    """A contraction's sizes, and what the stores of each element take."""

    matrices: int
    rows: int
    columns: int
    steps: int
    line_times: tuple[float, float]
    instructions: int
    nbytes: int
    staged_bytes: int
    scattered: bool
    """Whether a tile's columns are far apart in the result."""
    turned: bool
    """Whether the result runs along the tiles' rows."""


class Tiling(NamedTuple):
    width: int
    cluster: int
    down: int
    across: int
    matrices: int
    parts: int = 1
    joined: bool = False
    """Whether the tiles only save their sums, and a second kernel makes the stores."""
    pieces: int = 0
    """If not 0, a block's stores are made in so many pieces between the next tile's steps."""

    @property
    def tiles(self) -> int:
        return self.matrices * self.parts * self.down * self.across

    def blocks(self, cores: int) -> int:
        return min(self.tiles, cores // self.cluster * self.cluster)


def line_time(operand: Operand) -> float:
    line, *outer = operand.dimensions.values()
    straddles = math.gcd(operand.offset, *(each.stride for each in outer)) % BLOCK
    usual, cut = _STRADDLING_LINE if straddles else _ALIGNED_LINE, line.size % BLOCK > 0
    return usual + cut * (_CUT_LINE - usual) / -(-line.size // BLOCK)


def tilings(work: Work, cores: int) -> Iterator[Tiling]:
    for width in (each for each in _WIDTHS if 0 < each < work.columns + BLOCK):
        for cluster in (1, 2)[:cores]:
            down = -(-work.rows // (cluster * TILE_ROWS)) * cluster
            whole = Tiling(width, cluster, down, -(-work.columns // width), work.matrices)
            if not work.scattered:
                yield whole
                held = (width - BLOCK) * work.staged_bytes // 8
                pieces = [each for each in (4, 2, 1) if each * width // BLOCK <= work.steps]
                fits = width // 2 + held <= _REGISTERS and work.instructions <= _MOST_PUT_OFF
                if pieces and fits and whole.tiles > cores:
                    yield whole._replace(pieces=pieces[0])
            filling = (waves * cores // whole.tiles for waves in range(_MOST_WAVES_OF_PARTS + 1))
            for parts in sorted({max(1, min(n, work.steps // _FEWEST_STEPS)) for n in filling}):
                yield whole._replace(parts=parts, joined=True)


def duration(tiling: Tiling, work: Work, cores: int) -> float:
    width, (a_line, b_line) = min(tiling.width, work.columns), work.line_times
    low, high = _WIDTHS[(width - 1) // BLOCK * BLOCK], _WIDTHS[-(-width // BLOCK) * BLOCK]
    step = high - (high - low) * (-width % BLOCK) / BLOCK
    fetch = TILE_ROWS * a_line + width / tiling.cluster * b_line
    sums = -(-work.steps // tiling.parts) * max(step, fetch)
    stores = width * (work.instructions * _INSTRUCTION + work.nbytes * _BYTE)
    stores *= _TURNED_STORES if work.turned else 1
    once = _START_A_PAIR * (tiling.cluster - 1.0)
    if tiling.joined:
        saved = work.staged_bytes if tiling.parts == 1 else 4
        stores = width * saved * _SAVED_BYTE
        nbytes = tiling.tiles * (saved + work.nbytes / tiling.parts)
        once += _START_A_JOIN + width * nbytes * _JOINED_BYTE * (_TURNED_JOIN if work.turned else 1)
    waves = -(-tiling.tiles // tiling.blocks(cores))
    # Stores that are put off run beside the other warpgroup's steps, as far as the ring lets it go.
    hidden = min(stores, sums / 2, tiling.pieces * tiling.width / BLOCK * _STEPS_AHEAD * step)
    each = sums + stores - hidden + (width * _HAND_OVER if tiling.pieces else 0)
    return once + (waves - 1) * each + sums + stores
