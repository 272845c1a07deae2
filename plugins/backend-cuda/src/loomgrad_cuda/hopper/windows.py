"""Proposes gemm.cu for a contraction that slides windows over its second operand: a convolution.

That operand is copied once, padded and with its channels innermost. A step along K is then some
channels at one tap of the window, and a tile's columns are a box of positions, which the copy
engine fetches from wherever the tap shifts it to.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from loomgrad.backend import (
    Contraction,
    Ops,
    Point,
    Proposal,
    Target,
    UOp,
    as_index,
    max_volume,
    stride_along,
)
from loomgrad_cuda.hopper.gemm import Columns, fills, gemm_source
from loomgrad_cuda.hopper.holes import VECTOR, at_vector
from loomgrad_cuda.hopper.operands import DEPTH, RANK, Operand, TensorMap, digit, suits_wgmma
from loomgrad_cuda.hopper.packing import FEWEST_PRODUCTS, Packer
from loomgrad_cuda.hopper.tiling import TILE_ROWS, WIDTHS, Tiling, duration

_FIRST_RANGE = 800  # numbers for the new ranges
_LINES_FOR_A_WARP = 16


def _size(axis: UOp) -> int:
    return max_volume([axis])


class Window(NamedTuple):
    """Two ranges that an operand uses only as `position * step + tap * dilation`."""

    position: UOp
    tap: UOp
    step: int
    dilation: int

    @property
    def lowest(self) -> int:
        return min(0, self.dilation * (_size(self.tap) - 1))

    @property
    def span(self) -> int:
        reach = abs(self.dilation) * (_size(self.tap) - 1)
        return self.step * (_size(self.position) - 1) + reach + 1

    @property
    def overlap(self) -> float:
        return _size(self.position) * _size(self.tap) / self.span

    def along(self, node: UOp, axis: UOp) -> UOp | None:
        """`node` in terms of one axis over the span, if it can be put so."""
        total, zero = axis + self.lowest, as_index(0)
        values = (total, zero) if self.step == 1 else (zero, total * self.dilation)
        joined = node.substitute(dict(zip((self.position, self.tap), values, strict=True)))
        both = self.position * self.step + self.tap * self.dilation - self.lowest
        return joined if joined.substitute({axis: both}).simplify() is node.simplify() else None


def _join_windows(kernel: Contraction) -> tuple[UOp, dict[UOp, Window]]:
    """The second operand over new ranges, and the window that each of them stands for."""
    node, candidates = kernel.b, []
    if node.op is Ops.LOAD:
        for position, tap in itertools.product(kernel.n, kernel.k):
            step, dilation = (stride_along(node.src[1], axis) for axis in (position, tap))
            if step and dilation and step > 0:
                unit = math.gcd(step, dilation)
                candidates.append(Window(position, tap, step // unit, dilation // unit))
    windows: dict[UOp, Window] = {}
    for window in sorted(candidates, key=lambda window: -window.overlap):
        if window.overlap > 1.2 and {window.position, window.tap} <= node.ranges:
            axis = UOp.range(window.span, _FIRST_RANGE + len(windows))
            if (joined := window.along(node, axis)) is not None:
                node, windows[axis] = joined, window
    return node.simplify(), windows


def _choose_box(kernel: Contraction, steps: int, cores: int) -> tuple[Tiling, tuple[int, ...]]:
    """A tile's extent along each of N's ranges. Longer runs along the last make better stores."""
    down, matrices = -(-max_volume(kernel.m) // TILE_ROWS), max_volume(kernel.batch)
    shortest = min(32, max(VECTOR, _size(kernel.n[-1])))
    choices = []
    for box in itertools.product([1 << bits for bits in range(9)], repeat=len(kernel.n)):
        if math.prod(box) in WIDTHS and box[-1] >= shortest:
            counts = (-(-_size(axis) // side) for axis, side in zip(kernel.n, box, strict=True))
            choices.append((Tiling(math.prod(box), 1, down, math.prod(counts), matrices), box))
    return min(choices, key=lambda choice: duration(choice[0], steps, cores))


def propose_windows(kernel: Contraction, target: Target) -> Proposal | None:
    if (
        not suits_wgmma((kernel.a, kernel.b), kernel.product, kernel.ranges + kernel.k)
        or max_volume(kernel.ranges + kernel.k) < FEWEST_PRODUCTS
        or max_volume(kernel.m) < 32
        or len(kernel.batch + kernel.n) >= RANK
    ):
        return None
    image, windows = _join_windows(kernel)
    taps = tuple(window.tap for window in windows.values())
    channels = tuple(axis for axis in kernel.k if axis not in taps)
    if not windows or max_volume(channels) < DEPTH // 2:
        return None
    joined = {window.position: axis for axis, window in windows.items()}
    pixels = tuple(joined.get(axis, axis) for axis in kernel.batch + kernel.n)
    packer = Packer(kernel)
    weights, pitch = packer.pack(kernel.a, kernel.batch + kernel.m + taps, channels)
    memory, _ = packer.pack(image, pixels, channels, _LINES_FOR_A_WARP)
    depth = max_volume(taps) * pitch
    batch_strides = packer.batch_strides(max_volume(kernel.m) * depth)
    a = Operand(weights, 0, kernel.m, batch_strides, depth, depth, transposed=False)
    tiling, box = _choose_box(kernel, depth // DEPTH, target.cores)
    if not fills(tiling, depth, target) or max(memory.arg.size, weights.arg.size) >= 1 << 31:
        return None

    # The taps' shifts go into the innermost coordinate, so the tensor map's lines overlap.
    strides = {axis: max_volume(pixels[i + 1 :]) * pitch for i, axis in enumerate(pixels)}
    shift, reach = f"k % {pitch}", pitch
    for axis, window in windows.items():
        tap = digit(f"k / {pitch}", taps, window.tap)
        shift += f" + ({tap} * {window.dilation} + {-window.lowest}) * {strides[axis]}"
        reach += abs(window.dilation) * (_size(window.tap) - 1) * strides[axis]
        strides[window.position] = strides[axis] * window.step
    axes = (kernel.batch + kernel.n)[::-1]
    sizes, pitches = [reach, *map(_size, axes)], [strides[axis] for axis in axes]
    view = TensorMap.of(memory, 0, sizes, pitches, [DEPTH, *box[::-1]])
    columns = _box_columns(kernel, box, view, shift)
    source = gemm_source(
        kernel, target, kernel.batch, a, a._replace(buffer=memory), columns, tiling
    )
    return Proposal("wgmma convolution", (*packer.drafts, source))


def _box_columns(kernel: Contraction, box: tuple[int, ...], view: TensorMap, shift: str) -> Columns:
    width, digits, tile_unit, column_unit = math.prod(box), [], 1, 1
    for axis, side in reversed(list(zip(kernel.n, box, strict=True))):
        count = -(-_size(axis) // side)
        digits.append((axis, side, count, tile_unit * width, column_unit))
        tile_unit, column_unit = tile_unit * count, column_unit * side

    def place(point: Point, nth: UOp, lanes: int) -> Point:
        for axis, side, count, tile_unit, column_unit in digits:
            tile = nth.floordiv(tile_unit // lanes).floormod(count)
            if axis is kernel.n[-1]:
                vectors = side // lanes
                point = at_vector(point, (axis,), tile * vectors + nth.floormod(vectors), lanes)
            else:
                within = nth.floordiv(column_unit // lanes).floormod(side)
                point = point.at([axis], tile * side + within)
        return point

    first, *others = (f"tile.column / {unit} % {n} * {side}" for _, side, n, unit, _ in digits)
    others += [digit("tile.matrix", kernel.batch, axis) for axis in reversed(kernel.batch)]
    return Columns(view, f"{first}, {shift}, {{{', '.join(others)}}}", _size(kernel.n[-1]), place)
