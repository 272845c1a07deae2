"""Contractions for GPUs. While one pair of tiles is multiplied, the next is on its way from memory.

Operands pass through registers into LOCAL memory, so any expression can be one: a cast, a
transposed view, or a convolution's padded windows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from loomgrad.codegen.builder import Builder, kernel_name, lanes
from loomgrad.codegen.point import Point
from loomgrad.dtype import DType
from loomgrad.kernels.reductions import draft_for
from loomgrad.kernels.split_k import split_contraction
from loomgrad.kernels.tensor_cores import (
    PADDING_BYTES,
    PlainMultiplier,
    Tile,
    TileReader,
    UnitMultiplier,
    square_threads,
    unit_for,
)
from loomgrad.kernels.workgroups import aligned_width, at_vector, scattered
from loomgrad.plugin.kernels import Contraction, Ranges
from loomgrad.plugin.programs import Draft, Proposal
from loomgrad.plugin.target import MatrixUnit, Target
from loomgrad.uop.graph import UOp, as_index
from loomgrad.uop.ranges import max_volume, volume
from loomgrad.uop.shapes import ceil_div

_LONGEST_SUM = 1 << 14  # longer ones are split, which also keeps them accurate
_SHORTEST_SUM = 256
_THREADS_FOR_A_CORE = 512  # with fewer, a core waits for memory
_SIDES = (128, 64, 32, 16)
_ALTERNATIVES = 6


class _Plan(NamedTuple):
    tile: Tile
    threads: int
    unit: MatrixUnit | None
    across: int = 1

    def groups(self, kernel: Contraction) -> int:
        tiles = math.ceil(max_volume(kernel.m) / self.tile.m) * math.ceil(
            max_volume(kernel.n) / self.tile.n
        )
        return max_volume(kernel.batch) * tiles


def tiled_contractions(kernel: Contraction, target: Target) -> Iterator[Proposal]:
    """For each tile, from the best: the split of k that the formula asks for, and another."""
    k = max_volume(kernel.k)
    fewest = k // _LONGEST_SUM
    offered = unit_for((kernel.a, kernel.b), kernel.product.dtype, target)
    for plan in _plans(kernel, offered, target) or _plans(kernel, None, target):
        unit = plan.unit
        name = "tiled contraction" if unit is None else f"matrix-unit contraction ({unit.name})"
        room = _THREADS_FOR_A_CORE * target.cores // (plan.groups(kernel) * plan.threads)
        filling, most = min(room, k // _SHORTEST_SUM), 2 * k // _SHORTEST_SUM
        repays = filling >= 4 or k >= 8 * _SHORTEST_SUM
        choices = (filling, min(2 * filling, most)) if repays else (1, filling)
        for parts in dict.fromkeys(max(each, fewest, 1) for each in choices):
            if parts == 1:
                yield Proposal(name, (_build(kernel, plan, target),))
            else:
                partial, joining = split_contraction(kernel, parts)
                drafts = _build(partial, plan, target), draft_for(joining, target)
                yield Proposal(f"split {name}", drafts)


def _plans(kernel: Contraction, unit: MatrixUnit | None, target: Target) -> list[_Plan]:
    itemsize = (unit.operand if unit else kernel.product.dtype).itemsize
    plans = []
    for m, n in ((m, n) for m in _SIDES for n in _SIDES if max(m, n) <= 4 * min(m, n)):
        tile = Tile(m, n, max(64 // itemsize, unit.k if unit else 1))
        padded = (m + n + 2 * PADDING_BYTES // itemsize) * (tile.k + PADDING_BYTES // itemsize)
        if (
            2 * padded * itemsize > target.local_bytes
            or m * n * kernel.product.dtype.itemsize > 1 << 16
        ):
            continue
        if unit is None:
            plans.append(_Plan(tile, square_threads(min(m, n), target), None))
        elif m >= unit.m and n >= unit.n:
            down, across = min(2, m // unit.m), min(4 if m * n > 64 * 64 else 2, n // unit.n)
            if (threads := down * across * target.subgroup_size) <= target.max_threads:
                plans.append(_Plan(tile, threads, unit, across))

    def time(plan: _Plan) -> float:
        """A step costs its products and its loads. Few groups can be made more by splitting k."""
        m, n, _ = plan.tile
        parts = max(1, max_volume(kernel.k) // 1024)
        waves = max(plan.groups(kernel) / target.cores, 1 / parts)
        return (math.ceil(waves) if waves > 1 else waves) * (m * n + (64 if unit else 16) * (m + n))

    return sorted(plans, key=time)[:_ALTERNATIVES]


class _Stage:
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
        self.along_k = scattered([operand], k[-1]) <= scattered([operand], rows[-1]) and (
            max_volume(k[-1:]) >= 8 or scattered([operand], rows[-1]) > 0
        )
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

    def _place(self, turn: UOp) -> tuple[UOp, UOp, UOp]:
        """Where a thread's vector is, as a row and a k counted in vectors; and if it has one."""
        number, vectors = (
            turn * self.b.threads + self.b.thread,
            self.height * self.depth // self.width,
        )
        per_line = (self.depth if self.along_k else self.height) // self.width
        slow, fast = number // per_line, number % per_line
        return (slow, fast, number < vectors) if self.along_k else (fast, slow, number < vectors)

    def _widths(self) -> tuple[int, int]:
        return (1, self.width) if self.along_k else (self.width, 1)

    def fetch(self, point: Point, tile: UOp, step: UOp) -> None:
        row_width, k_width = self._widths()
        with self.b.loop(self.count, unroll=True) as turn:
            row, k, exists = self._place(turn)
            here = at_vector(
                point, self.rows, tile * (self.height // row_width) + row, row_width, exists
            )
            here = at_vector(here, self.k, step * (self.depth // k_width) + k, k_width)
            value = here.guard(self.k).where(here(self.operand), 0).cast(self.dtype)
            self.b.write(self.registers, turn * self.width + lanes(self.width), value)

    def _offset(self, step: UOp, row: UOp, k: UOp) -> UOp:
        return step % 2 * self.half + row * self.strides[0] + k * self.strides[1]

    def publish(self, step: UOp) -> None:
        row_width, k_width = self._widths()
        with self.b.loop(self.count, unroll=True) as turn:
            row, k, exists = self._place(turn)
            offset = self._offset(
                step, row * row_width + lanes(row_width), k * k_width + lanes(k_width)
            )
            self.b.write(
                self.memory,
                offset,
                self.b.read(self.registers, turn * self.width + lanes(self.width)),
                exists,
            )

    def reader(self, step: UOp) -> TileReader:
        return lambda row, k: self.b.read(self.memory, self._offset(step, row, k))


def _build(kernel: Contraction, plan: _Plan, target: Target) -> Draft:
    tile, unit = plan.tile, plan.unit
    b = Builder(kernel_name(kernel), plan.groups(kernel), plan.threads)
    downs, rights = (
        math.ceil(max_volume(kernel.m) / tile.m),
        math.ceil(max_volume(kernel.n) / tile.n),
    )
    point = Point().at(kernel.batch, b.group // (downs * rights))
    down, right = b.group % downs, b.group // downs % rights
    dtype = unit.operand if unit else kernel.product.dtype
    stages = {
        _Stage(b, kernel.a, kernel.m, kernel.k, (tile.m, tile.k), dtype, bool(unit), target): down,
        _Stage(b, kernel.b, kernel.n, kernel.k, (tile.n, tile.k), dtype, bool(unit), target): right,
    }
    multiplier = (
        UnitMultiplier(b, tile, unit, plan.across) if unit else PlainMultiplier(b, tile, dtype)
    )
    for stage, number in stages.items():
        stage.fetch(point, number, as_index(0))
    with b.loop(ceil_div(volume(kernel.k), tile.k)) as step:
        for stage in stages:
            stage.publish(step)
        b.barrier()
        for stage, number in stages.items():
            stage.fetch(point, number, step + 1)
        multiplier.multiply(*[stage.reader(step) for stage in stages])
    for row, column, width, value, _ in multiplier.results():
        here = point.at(kernel.m, down * tile.m + row).at(
            kernel.n, right * tile.n + column + lanes(width)
        )
        b.store_all(here.knowing(kernel.product, value).all(kernel.stores))
    return b.finish()
