"""Tiled GEMM with double buffering and split-K, on tensor cores or on plain arithmetic.

While one pair of tiles is multiplied, the next is loaded. Operands pass through registers into
LOCAL (shared) memory, so any expression can be one: a cast, a transposed view, or a convolution's
padded windows, which makes this an implicit GEMM. The kernel's stores are the fused epilogue.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from loomgrad.codegen.builder import Builder, kernel_name, lanes
from loomgrad.codegen.fragments import matrix_unit_for
from loomgrad.codegen.point import Point
from loomgrad.dtype import DType
from loomgrad.kernels.reductions import reduction_draft
from loomgrad.kernels.split_k import split_contraction
from loomgrad.kernels.tensor_cores import (
    PADDING_BYTES,
    SimtMMA,
    TensorCoreMMA,
    Tile,
    TileReader,
    simt_threads,
)
from loomgrad.kernels.workgroups import aligned_width, at_vector, grid_position, uncoalesced_cost
from loomgrad.plugin.kernels import Contraction, Ranges
from loomgrad.plugin.programs import Draft, Proposal
from loomgrad.plugin.target import MatrixUnit, Target
from loomgrad.uop.args import Size
from loomgrad.uop.graph import TRUE, UOp, as_index
from loomgrad.uop.ranges import volume, volume_hint
from loomgrad.uop.shapes import ceil_div, product

_LONGEST_K = 1 << 14  # longer ones are split, which also keeps them accurate
_SHORTEST_K = 256
_THREADS_FOR_A_CORE = 512  # with fewer, a core waits for memory
_TILE_SIZES = (128, 64, 32, 16)
_ALTERNATIVES = 6


class _Plan(NamedTuple):
    tile: Tile
    threads: int
    unit: MatrixUnit | None
    subgroups_n: int = 1

    def grid(self, kernel: Contraction) -> tuple[Size, Size, Size]:
        """The matrices, and the tiles of each along N and along M."""
        m, n = volume(kernel.m), volume(kernel.n)
        return volume(kernel.batch), ceil_div(n, self.tile.n), ceil_div(m, self.tile.m)

    def groups(self, kernel: Contraction) -> int:
        """At typical sizes."""
        tiles_m = math.ceil(volume_hint(kernel.m) / self.tile.m)
        return volume_hint(kernel.batch) * tiles_m * math.ceil(volume_hint(kernel.n) / self.tile.n)


def gemm_proposals(kernel: Contraction, target: Target) -> Iterator[Proposal]:
    """For each tile shape, best first: the heuristic's split-K factor, and one alternative."""
    k = volume_hint(kernel.k)
    fewest = k // _LONGEST_K
    offered = matrix_unit_for((kernel.a.dtype, kernel.b.dtype), kernel.product.dtype, target)
    for plan in _plans(kernel, offered, target) or _plans(kernel, None, target):
        unit = plan.unit
        name = "tiled GEMM" if unit is None else f"tensor core GEMM ({unit.name})"
        capacity = _THREADS_FOR_A_CORE * target.cores // (plan.groups(kernel) * plan.threads)
        filling, most = min(capacity, k // _SHORTEST_K), 2 * k // _SHORTEST_K
        is_worth_splitting = filling >= 4 or k >= 8 * _SHORTEST_K
        choices = (filling, min(2 * filling, most)) if is_worth_splitting else (1, filling)
        for parts in dict.fromkeys(max(each, fewest, 1) for each in choices):
            if parts == 1:
                yield Proposal(name, (_build(kernel, plan, target),))
            else:
                partial, combining = split_contraction(kernel, parts)
                drafts = _build(partial, plan, target), reduction_draft(combining, target)
                yield Proposal(f"split-K {name}", drafts)


def _plans(kernel: Contraction, unit: MatrixUnit | None, target: Target) -> list[_Plan]:
    itemsize = (unit.operand if unit else kernel.product.dtype).itemsize
    plans = []
    for m, n in ((m, n) for m in _TILE_SIZES for n in _TILE_SIZES if max(m, n) <= 4 * min(m, n)):
        tile = Tile(m, n, max(64 // itemsize, unit.k if unit else 1))
        padded = (m + n + 2 * PADDING_BYTES // itemsize) * (tile.k + PADDING_BYTES // itemsize)
        if (
            2 * padded * itemsize > target.local_bytes
            or m * n * kernel.product.dtype.itemsize > 1 << 16
        ):
            continue
        if unit is None:
            plans.append(_Plan(tile, simt_threads(min(m, n), target), None))
        elif m >= unit.m and n >= unit.n:
            subgroups_m = min(2, m // unit.m)
            subgroups_n = min(4 if m * n > 64 * 64 else 2, n // unit.n)
            if (threads := subgroups_m * subgroups_n * target.subgroup_size) <= target.max_threads:
                plans.append(_Plan(tile, threads, unit, subgroups_n))

    def estimated_time(plan: _Plan) -> float:
        """A step costs its products and its loads. Split-K makes up for too few workgroups."""
        m, n, _ = plan.tile
        parts = max(1, volume_hint(kernel.k) // 1024)
        waves = max(plan.groups(kernel) / target.cores, 1 / parts)
        return (math.ceil(waves) if waves > 1 else waves) * (m * n + (64 if unit else 16) * (m + n))

    return sorted(plans, key=estimated_time)[:_ALTERNATIVES]


class _DoubleBuffer:
    """Brings one operand's tiles into two alternating halves of LOCAL memory."""

    def __init__(
        self,
        b: Builder,
        operand: UOp,
        rows: Ranges,
        k: Ranges,
        shape: tuple[int, int],
        dtype: DType,
        keeps_k_last: bool,
        target: Target,
    ) -> None:
        self.b, self.operand, self.rows, self.k, self.dtype = b, operand, rows, k, dtype
        self.height, self.depth = height, depth = shape
        self.along_k = uncoalesced_cost([operand], k[-1]) <= uncoalesced_cost(
            [operand], rows[-1]
        ) and (volume_hint(k[-1:]) >= 8 or uncoalesced_cost([operand], rows[-1]) > 0)
        width = aligned_width([operand], (k if self.along_k else rows)[-1], target)
        self.width = min(
            width, max(1, height * depth // b.threads), PADDING_BYTES // dtype.itemsize
        )
        self.count = -(-height * depth // (b.threads * self.width))
        padding = PADDING_BYTES // dtype.itemsize
        k_last = keeps_k_last and self.along_k
        self.strides = (depth + padding, 1) if k_last else (1, height + padding)
        self.half = height * (depth + padding) if k_last else depth * (height + padding)
        self.memory = b.local(dtype, 2 * self.half)
        self.registers = b.private(dtype, self.count * self.width)

    def _place(self, nth: UOp) -> tuple[UOp, UOp, UOp]:
        """The row and k of a thread's nth vector, counted in vectors, and whether it exists."""
        number, vectors = (
            nth * self.b.threads + self.b.thread,
            self.height * self.depth // self.width,
        )
        per_line = (self.depth if self.along_k else self.height) // self.width
        slow, fast = number // per_line, number % per_line
        return (slow, fast, number < vectors) if self.along_k else (fast, slow, number < vectors)

    def _widths(self) -> tuple[int, int]:
        return (1, self.width) if self.along_k else (self.width, 1)

    def load_registers(self, point: Point, tile: UOp, step: UOp) -> None:
        row_width, k_width = self._widths()
        with self.b.loop(self.count, unroll=True) as nth:
            row, k, exists = self._place(nth)
            here = at_vector(
                point, self.rows, tile * (self.height // row_width) + row, row_width, exists
            )
            here = at_vector(here, self.k, step * (self.depth // k_width) + k, k_width)
            value = here.guard(self.k).where(here(self.operand), 0).cast(self.dtype)
            self.b.write(self.registers, nth * self.width + lanes(self.width), value)

    def _offset(self, step: UOp, row: UOp, k: UOp) -> UOp:
        return step % 2 * self.half + row * self.strides[0] + k * self.strides[1]

    def store_local(self, step: UOp) -> None:
        row_width, k_width = self._widths()
        with self.b.loop(self.count, unroll=True) as nth:
            row, k, exists = self._place(nth)
            offset = self._offset(
                step, row * row_width + lanes(row_width), k * k_width + lanes(k_width)
            )
            self.b.write(
                self.memory,
                offset,
                self.b.read(self.registers, nth * self.width + lanes(self.width)),
                exists,
            )

    def reader(self, step: UOp) -> TileReader:
        return lambda row, k: self.b.read(self.memory, self._offset(step, row, k))


def _build(kernel: Contraction, plan: _Plan, target: Target) -> Draft:
    tile, unit = plan.tile, plan.unit
    b = Builder(kernel_name(kernel), product(grid := plan.grid(kernel)), plan.threads)
    matrix, tile_n, tile_m = grid_position(b, *grid)
    point = Point().at(kernel.batch, matrix, TRUE)
    dtype = unit.operand if unit else kernel.product.dtype
    buffers = {
        _DoubleBuffer(
            b, kernel.a, kernel.m, kernel.k, (tile.m, tile.k), dtype, bool(unit), target
        ): tile_m,
        _DoubleBuffer(
            b, kernel.b, kernel.n, kernel.k, (tile.n, tile.k), dtype, bool(unit), target
        ): tile_n,
    }
    mma = TensorCoreMMA(b, tile, unit, plan.subgroups_n) if unit else SimtMMA(b, tile, dtype)
    for buffer, number in buffers.items():
        buffer.load_registers(point, number, as_index(0))
    with b.loop(ceil_div(volume(kernel.k), tile.k)) as step:
        for buffer in buffers:
            buffer.store_local(step)
        b.barrier()
        for buffer, number in buffers.items():
            buffer.load_registers(point, number, step + 1)
        mma.multiply(*[buffer.reader(step) for buffer in buffers])
    for row, column, width, value, _ in mma.slices():
        here = point.at(kernel.m, tile_m * tile.m + row).at(
            kernel.n, tile_n * tile.n + column + lanes(width)
        )
        b.store_all(here.knowing(kernel.product, value).all(kernel.stores))
    return b.finish()
