"""Attention for GPUs: a workgroup takes a tile of queries through the keys, a block at a time.

Scores pass through LOCAL memory between the two products, so any multiplier serves for both.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from loomgrad.codegen.builder import Builder, kernel_name, lanes, reduce_lanes
from loomgrad.codegen.point import Point
from loomgrad.codegen.templates.contractions import unit_for
from loomgrad.codegen.templates.multipliers import PlainMultiplier, Tile, TileReader, UnitMultiplier
from loomgrad.codegen.templates.workgroups import (
    aligned_width,
    at_vector,
    combine_threads,
    power_of_two,
    usual_threads,
)
from loomgrad.dtype import DType, dtypes
from loomgrad.errors import PluginError
from loomgrad.plugin.target import MatrixUnit, Target
from loomgrad.records.kernels import Attention, Ranges
from loomgrad.records.programs import Proposal
from loomgrad.uop.node import UOp
from loomgrad.uop.op import Ops
from loomgrad.uop.ranges import max_volume
from loomgrad.uop.shapes import ceil_div

_F32 = dtypes.float32
_PADDING_BYTES = 16


def keys_for_tile(kernel: Attention, point: Point, first: UOp, count: int) -> UOp:
    """How many keys the `count` queries from `first` can see between them."""
    ends = [point.at(kernel.queries, at)(kernel.key_limit) for at in (first, first + (count - 1))]
    return ends[0].maximum(ends[1]).minimum(kernel.keys.src[0]).maximum(0).simplify()


class _Matrix(NamedTuple):
    memory: UOp
    pitch: int

    def reader(self, b: Builder, transposed: bool = False) -> TileReader:
        if transposed:
            return lambda row, k: b.read(self.memory, k * self.pitch + row)
        return lambda row, k: b.read(self.memory, row * self.pitch + k)


def streamed_attention(kernel: Attention, target: Target) -> Proposal:
    unit = unit_for((kernel.product.query, kernel.product.key, kernel.value), _F32, target)
    depth, width = (
        max(16, power_of_two(max_volume(each))) for each in ([kernel.product.depth], kernel.width)
    )
    itemsize = (unit.operand if unit else _F32).itemsize
    for side in (64, 32, 16):
        lines = (2 * depth + width + side) * itemsize + side * 4 + 5 * _PADDING_BYTES
        fits = side * lines + 4096 <= target.local_bytes
        if fits and (side == 16 or side < 2 * max_volume(kernel.queries)):
            writer = _Attention(kernel, target, unit, side, depth, width)
            return Proposal(
                f"streamed attention{f' ({unit.name})' if unit else ''}", (writer.b.finish(),)
            )
    raise PluginError(f"target {target.arch} has too little local memory for its attention_width")


class _Attention:
    def __init__(
        self,
        kernel: Attention,
        target: Target,
        unit: MatrixUnit | None,
        side: int,
        depth: int,
        width: int,
    ) -> None:
        self.kernel, self.target, self.unit, self.side = kernel, target, unit, side
        self.dtype = unit.operand if unit else _F32
        square = math.isqrt(1 << (usual_threads(target).bit_length() - 1 & ~1))
        threads = side // unit.m * target.subgroup_size if unit else min(square, side // 2) ** 2
        tiles = math.ceil(max_volume(kernel.queries) / side)
        self.b = b = Builder(kernel_name(kernel), max_volume(kernel.batch) * tiles, threads)
        # Under a causal mask the last queries take longest, so they start first.
        point, first = (
            Point().at(kernel.batch, b.group // tiles),
            (tiles - 1 - b.group % tiles) * side,
        )
        queries, keys, values, weights = (
            self._matrix(self.dtype, n) for n in (depth, depth, width, side)
        )
        products, self.factors = self._matrix(_F32, side), b.local(_F32, side)
        self.largest, self.total = b.register(_F32, -math.inf), b.register(_F32, 0)
        self.team = threads // side  # threads that share a query's scores
        sums = self._multiplier(Tile(side, width, side))
        self._stage(
            queries,
            depth,
            kernel.product.query,
            point,
            kernel.queries,
            first,
            (kernel.product.depth,),
        )
        with b.loop(ceil_div(keys_for_tile(kernel, point, first, side), side)) as block:
            self._stage(
                keys,
                depth,
                kernel.product.key,
                point,
                (kernel.keys,),
                block * side,
                (kernel.product.depth,),
            )
            self._stage(
                values, width, kernel.value, point, (kernel.keys,), block * side, kernel.width
            )
            b.barrier()
            scores = self._multiplier(Tile(side, side, depth))
            scores.multiply(queries.reader(b), keys.reader(b))
            for row, column, count, value, _ in scores.results():
                b.write(products.memory, row * products.pitch + column + lanes(count), value)
            b.barrier()
            self._soften(
                point.at(kernel.queries, first + b.thread // self.team),
                block * side,
                products,
                weights,
            )
            b.barrier()
            for row, _, _, value, place in sums.results():
                b.write(sums.sums, place, value * b.read(self.factors, row))
            sums.multiply(weights.reader(b), values.reader(b, transposed=True))
            b.barrier()
        self._publish(1 / self._across_team(self.total.get(), Ops.ADD))
        b.barrier()
        for row, column, count, value, _ in sums.results():
            here = point.at(kernel.queries, first + row).at(kernel.width, column + lanes(count))
            average = value * b.read(self.factors, row)
            b.store_all(here.knowing(kernel.result, average).all(kernel.stores))

    def _matrix(self, dtype: DType, columns: int) -> _Matrix:
        pitch = columns + _PADDING_BYTES // dtype.itemsize
        return _Matrix(self.b.local(dtype, self.side * pitch), pitch)

    def _multiplier(self, tile: Tile) -> PlainMultiplier | UnitMultiplier:
        return (
            UnitMultiplier(self.b, tile, self.unit, 1)
            if self.unit
            else PlainMultiplier(self.b, tile, _F32)
        )

    def _stage(
        self,
        matrix: _Matrix,
        columns: int,
        operand: UOp,
        point: Point,
        rows: Ranges,
        first: UOp,
        along: Ranges,
    ) -> None:
        """Fills `matrix` with rows of `operand` from `first` on, and with zeros past its ends."""
        b = self.b
        width = aligned_width([operand], along[-1], self.target) if along else 1
        width = min(width, _PADDING_BYTES // self.dtype.itemsize, self.side * columns // b.threads)
        with b.loop(self.side * columns // (width * b.threads), unroll=True) as turn:
            number, per_row = turn * b.threads + b.thread, columns // width
            row, vector = number // per_row, number % per_row
            here = at_vector(point.at(rows, first + row), along, vector, width)
            value = here.guard(rows + along).where(here(operand), 0).cast(self.dtype)
            b.write(matrix.memory, row * matrix.pitch + vector * width + lanes(width), value)

    def _across_team(self, value: UOp, op: Ops) -> UOp:
        return combine_threads(self.b, value, op, self.team, 1, self.target)

    def _publish(self, factor: UOp) -> None:
        b = self.b
        b.write(self.factors, b.thread // self.team, factor, (b.thread % self.team).eq(0))

    def _soften(self, point: Point, start: UOp, products: _Matrix, weights: _Matrix) -> None:
        """Turns a block's products into weights, relative to the largest score so far."""
        b, kernel, share = self.b, self.kernel, self.side // self.team
        row, width = b.thread // self.team, min(share, 4)
        scores, before = b.private(_F32, share), self.largest.get()

        def columns(step: UOp) -> UOp:
            return (step * self.team + b.thread % self.team) * width + lanes(width)

        with b.loop(share // width, unroll=True) as step:
            product = b.read(products.memory, row * products.pitch + columns(step))
            here = point.at([kernel.keys], start + columns(step)).knowing(
                kernel.product.node, product
            )
            score = here.guard([kernel.keys]).where(here(kernel.score), -math.inf)
            b.write(scores, step * width + lanes(width), score)
            self.largest.set(self.largest.get().maximum(reduce_lanes(score, Ops.MAX, width)))
        after = self._across_team(self.largest.get(), Ops.MAX)
        base = after.eq(-math.inf).where(0, after)
        fading = (before - base).alu(Ops.EXP)
        self.largest.set(after)
        self.total.set(self.total.get() * fading)
        self._publish(fading)
        with b.loop(share // width, unroll=True) as step:
            weight = (b.read(scores, step * width + lanes(width)) - base).alu(Ops.EXP)
            self.total.set(self.total.get() + reduce_lanes(weight, Ops.ADD, width))
            b.write(weights.memory, row * weights.pitch + columns(step), weight.cast(self.dtype))
