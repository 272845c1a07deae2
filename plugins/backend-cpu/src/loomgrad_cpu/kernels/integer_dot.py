"""A float32 vector times weights of up to six bits, on AVX2's byte multiplications.

The activations that share a weight's scale become 23-bit fixed point numbers, in three signed
bytes. So each is off by at most 2^-22 of its group's largest, where one byte would lose 2^-8.
Each half of a register holds sixteen codes of one group.
"""

from __future__ import annotations

import functools
import math
import operator
from itertools import product, takewhile
from typing import NamedTuple, TypeVar

import numpy as np

from loomgrad.backend import (
    TRUE,
    Accumulator,
    Builder,
    Intrinsic,
    Ops,
    Point,
    Ranges,
    Register,
    Size,
    UOp,
    accesses_in,
    dtypes,
    extent,
    lanes,
    load,
    max_volume,
    reduce_lanes,
    scratch,
    shuffle,
    stride_of,
    upper,
    volume,
)
from loomgrad.kernels.simd import CACHE_LINE
from loomgrad_cpu.dot_instructions import BYTE_PAIRS, WORD_PAIRS
from loomgrad_cpu.kernels.lane_tables import IrregularError, LaneTable, is_one_bit
from loomgrad_cpu.kernels.quantised import affine_parts

T = TypeVar("T")

WIDTH = 8
_HALF = 16  # bytes in half a register
_DIGITS = 3
_PREFETCH_BYTES = 2048
_MAX_CODE = 63  # so that four products fit 16 bits, and eight whole ones 32
_FRACTION_BITS = 22
_SMALLEST_UNIT = 27  # a biased exponent, with which a unit times any float16 is a normal number
_FITTING = range(77 << 23, 207 << 23)  # the bits of 2^-50 to 2^80
# By how many bits elements may on average be below their group's largest: in a row, and in a group.
_ROW_GAP, _GROUP_GAP = 8, 13
_COUNTED = 1 << 16  # the gaps of a group are summed in the low bits, and counted in the high ones


class _Memories(NamedTuple):
    digits: UOp
    units: UOp
    sums: UOp


class FixedPoint(NamedTuple):
    """Activations in fixed point. `groups` are in the order in which they are multiplied.

    What a group has one of is stored in tables of `span` groups: see `_table_order`.
    """

    x: UOp
    rows: Ranges
    groups: Ranges
    members: Ranges
    span: int

    def memories(self, number: int) -> _Memories:
        count = volume(self.rows + self.groups)
        sizes = _DIGITS * max_volume(self.members), WIDTH // self.span, WIDTH // self.span
        kinds = dtypes.int8, dtypes.float32, dtypes.float32
        pairs = enumerate(zip(kinds, sizes, strict=True), 1 + len(kinds) * number)
        return _Memories(*[scratch(kind, count * size, at) for at, (kind, size) in pairs])

    def convert(self, b: Builder, into: _Memories, is_unfit: Register) -> None:
        """Sets `is_unfit` if a row is not finite, is too large or small, or has outliers.

        An outlier leaves few bits to the rest of its group, which shows where its weight is zero.
        """
        with b.loop(volume(self.rows)) as row:
            largest, excess = (b.register(dtypes.int32, 0) for _ in range(2))
            with b.loop(volume(self.groups)) as group:
                point = Point().at(self.rows, row, TRUE).at(self.groups, group, TRUE)
                top, both = self._convert_group(b, point, row * volume(self.groups) + group, into)
                gaps, count = both & _COUNTED - 1, both >> 16
                largest.set(largest.get().maximum(top))
                excess.set(excess.get() + gaps - count * _ROW_GAP)
                is_unfit.set((gaps > count * _GROUP_GAP).where(1, is_unfit.get()))
            top = largest.get()
            fits = top.eq(0) | ((top >= _FITTING.start) & (top < _FITTING.stop))
            is_unfit.set((fits & (excess.get() <= 0)).where(is_unfit.get(), 1))

    def _convert_group(
        self, b: Builder, point: Point, group: UOp, into: _Memories
    ) -> tuple[UOp, UOp]:
        """Gives the bits of its largest magnitude, and the gaps of the others that are not zero."""
        starts = range(0, max_volume(self.members), _HALF)
        xs = [point.at(self.members, at + lanes(_HALF), TRUE)(self.x) for at in starts]
        magnitudes = [each.bitcast(dtypes.int32) & 0x7FFFFFFF for each in xs]
        top = reduce_lanes(functools.reduce(UOp.maximum, magnitudes), Ops.MAX, _HALF)
        exponent = ((top >> 23) + 1 - _FRACTION_BITS).maximum(_SMALLEST_UNIT)
        unit, inverse = ((x << 23).bitcast(dtypes.float32) for x in (exponent, 254 - exponent))
        whole = [(each * inverse).alu(Ops.ROUND).cast(dtypes.int32) for each in xs]
        for (piece, each), digit in product(enumerate(whole), range(_DIGITS)):
            byte = ((each + 0x808080 >> 8 * digit) - 128).cast(dtypes.int8)
            register = (group // 2 * len(xs) + piece) * _DIGITS + digit
            b.write(into.digits, (register * 2 + group % 2) * _HALF + lanes(_HALF), byte)
        total, copies = functools.reduce(operator.add, whole), WIDTH // self.span
        lane = group % 2 * 4 + group % self.span // 2 * copies + lanes(copies)
        share = reduce_lanes(total, Ops.ADD, _HALF).cast(dtypes.float32) * unit * (1 / copies)
        b.write(into.units, group // self.span * WIDTH + lane, unit)
        b.write(into.sums, group // self.span * WIDTH + lane, share)
        smaller = [(each, each.ne(0) & each.ne(top)) for each in magnitudes]
        gaps = [counts.where((top - each >> 23) + _COUNTED, 0) for each, counts in smaller]
        return top, reduce_lanes(functools.reduce(operator.add, gaps), Ops.ADD, _HALF)


def _table_order(groups: list[int]) -> list[int]:
    """A register's lanes for 2, 4 or 8 groups. Each is in the half in which it is multiplied."""
    return [each for each in groups[::2] + groups[1::2] for _ in range(WIDTH // len(groups))]


class IntegerDot:
    """One product, summed over `block`. `lines` are the other ranges of its sum.

    Raises IrregularError unless one factor is such weights, and the other is the same along `axis`.
    """

    def __init__(self, term: UOp, rows: Ranges, axis: UOp, lines: Ranges, block: Ranges) -> None:
        x, weight = sorted(term.src, key=lambda factor: axis in factor.ranges)
        if axis in x.ranges or (parts := affine_parts(weight, block)) is None:
            raise IrregularError
        codes, scale, offset = parts[0].src[0], *parts[1:]
        varying = scale.ranges if offset is None else scale.ranges | offset.ranges
        members = tuple(takewhile(lambda each: each not in varying, block[::-1]))[::-1]
        own, size = block[: len(block) - len(members)], max_volume(members)
        is_narrow = max(-codes.vmin, codes.vmax, codes.vmax - codes.vmin) <= _MAX_CODE
        if size not in (_HALF, 2 * _HALF) or max_volume(own) % 2 or not is_narrow:
            raise IrregularError
        # Neighbours in this order have their codes at the same bits, so one shift serves both.
        order = tuple(sorted(own, key=lambda each: each not in _shifted_by(codes)))
        rows, lowest = tuple(each for each in rows if each in x.ranges), int(codes.vmin)
        grid = np.arange(max_volume(own)).reshape([upper(extent(each)) for each in own])
        groups = grid.transpose([*map(own.index, order)]).ravel().tolist()
        self.lines, self.span = lines, math.gcd(len(groups), WIDTH)
        self.activations = FixedPoint(x, rows, lines + order, members, self.span)
        tables = [LaneTable(own, _table_order(each)) for each in _chunks(groups, self.span)]
        self.scales = [each.values(scale) for each in tables]
        if lowest:  # codes are counted from the lowest, which is an offset too
            offset = scale * lowest if offset is None else scale * lowest + offset
        self.offsets = [each.values(offset) for each in tables] if offset is not None else []
        self.pieces, self.steps = size // _HALF, len(groups) // 2
        self.ahead = _ahead(codes, lines, block)
        self.codes = [
            LaneTable(
                block, [group * size + at + lane for group in pair for lane in range(_HALF)]
            ).low_bytes(codes - lowest)
            for pair in _chunks(groups, 2)
            for at in range(0, size, _HALF)
        ]

    def add_to(self, total: Accumulator, point: Point, given: _Memories) -> None:
        """Accumulates the block at `point`."""
        block = _position(point, self.activations.rows + self.lines)
        codes, steps = iter(_chunks(point.all(self.codes), self.pieces)), self.span // 2
        for number, scale in enumerate(point.all(self.scales)):
            table = block * len(self.scales) + number
            scale = total.builder.emit(scale * load(given.units, table * WIDTH + lanes(WIDTH)))
            for step in range(steps):
                whole = _dot(next(codes), given.digits, table * steps + step)
                picks = [lane // 4 * 4 + step * 4 // steps for lane in range(WIDTH)]
                own = shuffle(scale, scale, picks, WIDTH) if steps > 1 else scale
                total.take(whole.cast(dtypes.float32) * own)
            if self.offsets:
                sums = load(given.sums, table * WIDTH + lanes(WIDTH))
                total.take(point(self.offsets[number]) * sums)


def _ahead(codes: UOp, lines: Ranges, block: Ranges) -> list[UOp]:
    """A load in each cache line of some later block."""
    first = next((each for each in accesses_in([codes]) if block[-1] in each.ranges), None)
    if first is None or not lines:
        return []
    memory, offset, _ = Point().at(block, 0)(first).src
    nbytes = min(stride_of(first, lines[-1:]) or 0, _PREFETCH_BYTES)
    return [load(memory, offset + _PREFETCH_BYTES + at) for at in range(0, nbytes, CACHE_LINE)]


def _chunks(items: list[T], size: int) -> list[list[T]]:
    return [items[at : at + size] for at in range(0, len(items), size)]


def _dot(codes: list[UOp], digits: UOp, step: Size) -> UOp:
    """Each lane has the products of four neighbouring codes in each register."""

    def place(digit: int) -> UOp:
        registers = ((step * len(codes) + at) * _DIGITS + digit for at in range(len(codes)))
        factors = (load(digits, each * 2 * _HALF + lanes(2 * _HALF)) for each in registers)
        pairs = [
            UOp(Ops.INTRINSIC, dtypes.int16, both, Intrinsic(BYTE_PAIRS, (_HALF,)))
            for both in zip(codes, factors, strict=True)
        ]
        return functools.reduce(operator.add, pairs)

    def widened(pairs: UOp, factor: int) -> UOp:
        operands = pairs, pairs.const_like(factor)
        return UOp(Ops.INTRINSIC, dtypes.int32, operands, Intrinsic(WORD_PAIRS, (WIDTH,)))

    return (widened(place(2), 256) + widened(place(1), 1) << 8) + widened(place(0), 1)


def _shifted_by(codes: UOp) -> frozenset[UOp]:
    """The ranges on which the place of a field of several bits depends."""
    nodes = codes.toposort()
    single = {each.src[0] for each in nodes if is_one_bit(each)}
    return UOp.sink(*[x.src[1] for x in nodes if x.op is Ops.SHR and x not in single]).ranges


def _position(point: Point, ranges: Ranges) -> UOp:
    position = lanes(1)
    for axis in ranges:
        position = position * extent(axis) + point.known[axis]
    return position.simplify()
