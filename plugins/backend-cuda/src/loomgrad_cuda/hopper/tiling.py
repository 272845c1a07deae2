"""The GEMM's cost model: tile width, cluster size, split-K factor and epilogue overlap."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from loomgrad.backend import size_hint
from loomgrad_cuda.hopper.sizes import common_factor, is_multiple
from loomgrad_cuda.hopper.tma import BOX, TMAOperand

TILE_ROWS = 128

# Times on an H100, in units of what one column of a wide tile takes for one step along K.
_WIDTHS = {256: 256, 192: 204, 128: 156, 64: 120, 0: 90}  # narrow tiles wait for shared memory
_ALIGNED_LINE, _STRADDLING_LINE, _CUT_LINE = 0.6, 1.1, 2.0  # to fetch 128 bytes from L2
_CLUSTER_LAUNCH, _COMBINE_LAUNCH = 500, 1000
_INSTRUCTION, _BYTE = 0.2, 1.3  # of each element's stores, for a column of a tile
_SAVED_BYTE, _COMBINED_BYTE = 3, 0.017  # likewise for split-K partial sums: saved, then added
_SWAPPED_STORES, _SWAPPED_COMBINE = 1.5, 3  # how much longer they take
_OVERLAP_SETUP = 1  # for a column of a tile whose epilogue is overlapped

FEWEST_STEPS = 4  # in a part of a split K
_MOST_SPLIT_K_WAVES, _STEPS_AHEAD = 4, 1
_MOST_OVERLAPPED = 150  # instructions; a longer epilogue stalls the pipeline
_REGISTERS = 176  # of a thread's, for its accumulators and the last tile's results


class Problem(NamedTuple):
    """A GEMM's sizes, and what its epilogue costs for each element."""

    batches: int
    rows: int
    columns: int
    steps: int
    line_times: tuple[float, float]
    instructions: int
    nbytes: int
    staged_bytes: int
    scattered: bool
    """Whether a tile's columns are far apart in the result."""
    swapped: bool
    """Whether the result runs along the tiles' rows."""


class Tiling(NamedTuple):
    width: int
    cluster: int
    tiles_m: int
    tiles_n: int
    batches: int
    split_k: int = 1
    separate_epilogue: bool = False
    """Whether the tiles only save their accumulators, and a second kernel runs the epilogue."""
    pieces: int = 0
    """If not 0, each subtile's epilogue runs in so many pieces, in the next tile's main loop."""

    @property
    def tiles(self) -> int:
        return self.batches * self.split_k * self.tiles_m * self.tiles_n

    def grid_size(self, cores: int) -> int:
        return min(self.tiles, cores // self.cluster * self.cluster)


def line_time(operand: TMAOperand) -> float:
    line, *outer = operand.dimensions.values()
    straddles = common_factor(operand.offset, *(each.stride for each in outer)) % BOX
    usual, cut = _STRADDLING_LINE if straddles else _ALIGNED_LINE, not is_multiple(line.size, BOX)
    return usual + cut * (_CUT_LINE - usual) / -(-size_hint(line.size) // BOX)


def tilings(problem: Problem, cores: int) -> Iterator[Tiling]:
    for width in (each for each in _WIDTHS if 0 < each < problem.columns + BOX):
        for cluster in (1, 2)[:cores]:
            tiles_m = -(-problem.rows // (cluster * TILE_ROWS)) * cluster
            whole = Tiling(width, cluster, tiles_m, -(-problem.columns // width), problem.batches)
            if not problem.scattered:
                yield whole
                held = (width - BOX) * problem.staged_bytes // 8
                pieces = [each for each in (4, 2, 1) if each * width // BOX <= problem.steps]
                fits = width // 2 + held <= _REGISTERS and problem.instructions <= _MOST_OVERLAPPED
                if pieces and fits and whole.tiles > cores:
                    yield whole._replace(pieces=pieces[0])
            filling = (waves * cores // whole.tiles for waves in range(_MOST_SPLIT_K_WAVES + 1))
            most = problem.steps // FEWEST_STEPS
            for split_k in sorted({max(1, min(each, most)) for each in filling}):
                yield whole._replace(split_k=split_k, separate_epilogue=True)


class Costs(NamedTuple):
    """The parts of a tiling's time."""

    once: float
    combine: float
    """For each tile, in a separate epilogue."""
    step: float
    epilogue: float
    overlap: float
    """What each wave but the last gains by it."""


def estimated_time(tiling: Tiling, problem: Problem, cores: int) -> float:
    once, combine, step, epilogue, overlap = costs_of(tiling, problem)
    waves = -(-tiling.tiles // tiling.grid_size(cores))
    each = -(-problem.steps // tiling.split_k) * step + epilogue
    return once + tiling.tiles * combine + waves * each - (waves - 1) * overlap


def costs_of(tiling: Tiling, problem: Problem) -> Costs:
    width, (a_line, b_line) = min(tiling.width, problem.columns), problem.line_times
    low, high = _WIDTHS[(width - 1) // BOX * BOX], _WIDTHS[-(-width // BOX) * BOX]
    step = high - (high - low) * (-width % BOX) / BOX
    fetch = TILE_ROWS * a_line + width / tiling.cluster * b_line
    mainloop = -(-problem.steps // tiling.split_k) * max(step, fetch)
    epilogue = width * (problem.instructions * _INSTRUCTION + problem.nbytes * _BYTE)
    epilogue *= _SWAPPED_STORES if problem.swapped else 1
    once, combine = _CLUSTER_LAUNCH * (tiling.cluster - 1.0), 0.0
    if tiling.separate_epilogue:
        saved = problem.staged_bytes if tiling.split_k == 1 else 4
        epilogue = width * saved * _SAVED_BYTE
        nbytes = saved + problem.nbytes / tiling.split_k
        slowdown = _SWAPPED_COMBINE if problem.swapped else 1
        once, combine = once + _COMBINE_LAUNCH, width * nbytes * _COMBINED_BYTE * slowdown
    # An overlapped epilogue hides behind the other warpgroup's steps, as far as the stages allow.
    hidden = min(epilogue, mainloop / 2, tiling.pieces * tiling.width / BOX * _STEPS_AHEAD * step)
    overlap = hidden - (width * _OVERLAP_SETUP if tiling.pieces else 0)
    return Costs(once, combine, max(step, fetch), epilogue, overlap)
