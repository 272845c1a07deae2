"""Attention that never holds more than a block of scores.

Queries lie in the lanes throughout, so the running maximum and sum of each are plain vectors, and
keys and values are only ever broadcast.
"""

from __future__ import annotations

import math

from loomgrad.backend import (
    TRUE,
    Attention,
    Builder,
    Ops,
    Point,
    Proposal,
    Size,
    Target,
    UOp,
    as_index,
    ceil_div,
    dtypes,
    extent,
    kernel_name,
    keys_for_tile,
    lanes,
    max_volume,
    upper,
    volume,
)
from loomgrad_cpu.templates.simd import group_count, multiply_tile, shared_loops, transpose

_ROWS = 6  # of the register tile
_KEYS = 16 * _ROWS
_F32 = dtypes.float32
_LARGEST, _TOTAL, _FADING = range(3)  # the lines of the softmax's state


def streamed_attention(kernel: Attention, target: Target) -> Proposal:
    return Proposal("cpu attention", (_Attention(kernel, target).b.finish(),))


class _Attention:
    def __init__(self, kernel: Attention, target: Target) -> None:
        self.kernel, self.width = kernel, target.vector_bytes // _F32.itemsize
        most = (target.vector_registers - 1) // (_ROWS + 1)
        self.vectors = min(most, math.ceil(max_volume(kernel.queries) / self.width))
        self.queries = self.vectors * self.width
        tiles = ceil_div(volume(kernel.queries), self.queries)
        work = max_volume((*kernel.ranges, kernel.keys))
        groups = group_count(max_volume(kernel.batch) * upper(tiles), work, target)
        self.b = b = Builder(kernel_name(kernel), groups)
        self.key_pitch = self._padded(max_volume([kernel.product.depth]))
        self.value_pitch = self._padded(max_volume(kernel.width) + _ROWS)
        self.keys, self.values = (
            b.local(_F32, _KEYS * pitch) for pitch in (self.key_pitch, self.value_pitch)
        )
        # These have a line of queries for each step of depth, key, or column of the result.
        self.turned, self.scores, self.sums, self.state = (
            b.local(_F32, lines * self.queries)
            for lines in (self.key_pitch, _KEYS, self.value_pitch, 3)
        )
        with shared_loops(b, kernel.batch, tiles) as (point, tile):
            self._attend(point, tile * self.queries)

    def _padded(self, size: int) -> int:
        return math.ceil(size / self.width) * self.width

    def _place(self, line: Size, vector: Size) -> UOp:
        return (as_index(line) * self.vectors + vector) * self.width + lanes(self.width)

    def _attend(self, point: Point, first: UOp) -> None:
        b, kernel = self.b, self.kernel
        self._turn_queries(point, first)
        with b.loop(self.vectors) as vector:
            b.write(self.state, self._place(_LARGEST, vector), UOp.const(_F32, -math.inf))
            b.write(self.state, self._place(_TOTAL, vector), UOp.const(_F32, 0))
            with b.loop(self.value_pitch) as line:
                b.write(self.sums, self._place(line, vector), UOp.const(_F32, 0))
        keys = keys_for_tile(kernel, point, first, self.queries)
        with b.loop(ceil_div(keys, _KEYS)) as block:
            start, count = block * _KEYS, (keys - block * _KEYS).minimum(_KEYS)
            with b.loop(ceil_div(count, _ROWS) * _ROWS) as row:
                here = point.at([kernel.keys], start + row)
                self._pack(
                    self.keys,
                    row * self.key_pitch,
                    here,
                    kernel.product.key,
                    (kernel.product.depth,),
                )
                self._pack(self.values, row * self.value_pitch, here, kernel.value, kernel.width)
            self._multiply_keys(count)
            with b.loop(self.vectors) as vector:
                queries = point.at(kernel.queries, first + vector * self.width + lanes(self.width))
                self._soften(queries, vector, start, count)
            self._multiply_values(count)
        self._finish(point, first)

    def _turn_queries(self, point: Point, first: UOp) -> None:
        b, kernel, width = self.b, self.kernel, self.width
        with b.loop(self.vectors) as vector, b.loop(self.key_pitch // width) as step:
            here = point.at([kernel.product.depth], step * width + lanes(width))
            rows = [here.at(kernel.queries, first + vector * width + lane) for lane in range(width)]
            for line, row in enumerate(
                transpose([at(kernel.product.query).cast(_F32) for at in rows], width)
            ):
                b.write(self.turned, self._place(step * width + line, vector), row)

    def _pack(
        self, memory: UOp, start: UOp, point: Point, operand: UOp, ranges: tuple[UOp, ...]
    ) -> None:
        with self.b.loop(ceil_div(volume(ranges), self.width)) as step:
            position = step * self.width + lanes(self.width)
            self.b.write(memory, start + position, point.at(ranges, position)(operand).cast(_F32))

    def _multiply_keys(self, count: UOp) -> None:
        b = self.b
        with b.loop(ceil_div(count, _ROWS)) as tile:
            products = multiply_tile(
                b,
                _F32,
                self.width,
                (_ROWS, self.vectors),
                extent(self.kernel.product.depth),
                lambda row, step: b.read(self.keys, (tile * _ROWS + row) * self.key_pitch + step),
                lambda step, vector: b.read(self.turned, self._place(step, vector)),
            )
            for (row, vector), product in products.items():
                b.write(self.scores, self._place(tile * _ROWS + row, vector), product)

    def _soften(self, point: Point, vector: UOp, start: UOp, count: UOp) -> None:
        """Turns a block's products into weights, relative to the largest score so far."""
        b, kernel = self.b, self.kernel
        before = b.read(self.state, self._place(_LARGEST, vector))
        largest, total = b.register(_F32, 0, self.width), b.register(_F32, 0, self.width)
        largest.set(before)
        with b.loop(count) as key:
            product = b.read(self.scores, self._place(key, vector))
            score = point.at([kernel.keys], start + key, TRUE).knowing(
                kernel.product.node, product
            )(kernel.score)
            b.write(self.scores, self._place(key, vector), score)
            so_far = largest.get()
            largest.set((score > so_far).where(score, so_far))  # a NaN shows in the total instead
        after = largest.get()
        base = after.eq(-math.inf).where(0, after)
        with b.loop(count) as key:
            weight = (b.read(self.scores, self._place(key, vector)) - base).alu(Ops.EXP)
            b.write(self.scores, self._place(key, vector), weight)
            total.set(total.get() + weight)
        fading = (before - base).alu(Ops.EXP)
        earlier = b.read(self.state, self._place(_TOTAL, vector))
        for line, value in (
            (_LARGEST, after),
            (_TOTAL, earlier * fading + total.get()),
            (_FADING, fading),
        ):
            b.write(self.state, self._place(line, vector), value)

    def _multiply_values(self, count: UOp) -> None:
        b = self.b
        with b.loop(ceil_div(volume(self.kernel.width), _ROWS)) as tile:
            parts = multiply_tile(
                b,
                _F32,
                self.width,
                (_ROWS, self.vectors),
                count,
                lambda row, key: b.read(self.values, key * self.value_pitch + tile * _ROWS + row),
                lambda key, vector: b.read(self.scores, self._place(key, vector)),
            )
            for (row, vector), part in parts.items():
                place, fading = (
                    self._place(tile * _ROWS + row, vector),
                    b.read(self.state, self._place(_FADING, vector)),
                )
                b.write(self.sums, place, b.read(self.sums, place).alu(Ops.MULACC, fading, part))

    def _finish(self, point: Point, first: UOp) -> None:
        b, kernel, width = self.b, self.kernel, self.width
        tile = b.private(_F32, width * width)
        with b.loop(self.vectors) as vector, b.loop(ceil_div(volume(kernel.width), width)) as step:
            scale = 1 / b.read(self.state, self._place(_TOTAL, vector))
            lines = [
                b.read(self.sums, self._place(step * width + line, vector)) * scale
                for line in range(width)
            ]
            for number, row in enumerate(transpose(lines, width)):
                b.write(tile, number * width + lanes(width), row)
            with b.loop(width) as lane:
                here = point.at(kernel.queries, first + vector * width + lane)
                here = here.at(kernel.width, step * width + lanes(width))
                average = b.read(tile, lane * width + lanes(width))
                b.store_all(here.knowing(kernel.result, average).all(kernel.stores))
