"""Chooses the order of a contraction's k, which operand lies in the lanes, and how each is read."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from loomgrad.backend import (
    TRUE,
    Contraction,
    Ops,
    Point,
    Ranges,
    Size,
    Target,
    UOp,
    accesses_in,
    as_index,
    extent,
    is_constant,
    max_volume,
    stride_of,
    upper,
    volume,
)
from loomgrad_cpu.kernels.simd import access_cycles, vector_count
from loomgrad_cpu.kernels.vnni import Words, in_words

DEEPEST_BLOCK = 800  # of k, in 32-bit words: deeper ones would leave room for too few columns
_TRANSPOSE_CYCLES = 5
_MOST_TAPS = 49
_FEW_ROWS = 256  # past this, packing takes too little of the time to be worth a copy
_MOST_PADDING = 2  # times: a copy of small matrices would be mostly padding
_CHANNEL_BLOCK, _CHANNEL = 910, 911  # numbers for new ranges


@dataclass(frozen=True)
class Runs:
    """Ranges as runs: `inner` is taken as one axis, and each run is padded to whole vectors.

    If `interleaved`, the runs take turns, a vector each.
    """

    outer: Ranges
    inner: Ranges
    width: int
    interleaved: bool = False

    @property
    def vectors(self) -> Size:
        return volume(self.outer) * vector_count(self.inner, self.width)

    def at(self, point: Point, vector: UOp, lane: Size, exists: UOp) -> Point:
        """`exists` says whether there is such a vector."""
        per_run = vector_count(self.inner, self.width)
        run, number = vector.floordiv(per_run), vector.floormod(per_run)
        if not self.outer:
            number = vector
        elif self.interleaved:
            run, number = vector.floormod(volume(self.outer)), vector.floordiv(volume(self.outer))
        within = number * self.width + lane
        point = point.at(self.outer, run, exists)
        return point.at(self.inner, within, exists & (within < as_index(volume(self.inner))))


class Way(Enum):
    """How an operand's vectors are read for packing."""

    IN_PLACE = auto()  # it is not packed at all
    ACROSS = auto()  # along its rows or columns
    BY_RUN = auto()  # along the last range of k
    FLAT = auto()  # along all of k, taken as one axis


class Reading(NamedTuple):
    cycles: float  # for each vector
    way: Way


class Orientation(NamedTuple):
    """`kernel.b` is the operand that lies in the lanes, and `kernel.k` counts words."""

    cycles: float
    kernel: Contraction
    words: Words
    columns: Runs
    a: Reading
    b: Reading
    packs_once: bool  # all of B, which is steady


def orient(kernel: Contraction, target: Target) -> Orientation:
    options: list[Orientation] = []
    along_depth = functools.cache(_along_depth)
    for each in _orders_of_depth(kernel, target.vector_bytes // kernel.product.dtype.itemsize):
        swapped = dataclasses.replace(each, m=each.n, n=each.m, a=each.b, b=each.a)
        for grouped, words in (*in_words(each, target), *in_words(swapped, target)):
            a, b = (along_depth(operand, grouped.k, words) for operand in (grouped.a, grouped.b))
            options += _column_choices(grouped, words, a, b)
    return min(options, key=lambda option: option.cycles)


def _column_choices(
    kernel: Contraction, words: Words, a_along_depth: Reading, b_along_depth: Reading
) -> Iterator[Orientation]:
    m, k, width = max_volume(kernel.m), max_volume(kernel.k), words.width
    a = _cheaper(a_along_depth, Reading(3 * _cycles(kernel.a, kernel.m, words), Way.ACROSS))
    is_plain = kernel.a.op is Ops.LOAD and kernel.a.src[2] is TRUE and len(kernel.k) == 1
    if is_plain and kernel.a.dtype is words.dtype and stride_of(kernel.a, kernel.k) == 1:
        a = Reading(1, Way.IN_PLACE)
    turned = Reading(b_along_depth.cycles * (1 + _TRANSPOSE_CYCLES / 2), b_along_depth.way)
    n = kernel.n
    choices = [Runs(n[:cut], n[cut:], width) for cut in range(len(n))]
    for axis in _contiguous(n[:-1], [kernel.b], width):  # channels, before a window's taps
        choices.append(Runs(tuple(each for each in n if each is not axis), (axis,), width, True))
    for columns in choices:
        if isinstance(volume(columns.inner[1:]), int):
            b = _cheaper(Reading(_cycles(kernel.b, columns.inner, words), Way.ACROSS), turned)
            finish = access_cycles(kernel.stores, columns.inner)
            once = _packs_once(kernel, words, columns)
            each_vector = k * (m * words.cycles + (0 if once else b.cycles)) + m * finish
            cycles = upper(columns.vectors) * each_vector + m * k * a.cycles / width
            yield Orientation(cycles, kernel, words, columns, a, b, once)


def _packs_once(kernel: Contraction, words: Words, columns: Runs) -> bool:
    """A copy that is wider than the weights would take longer to read than they take to pack."""
    axes = kernel.batch + kernel.n + kernel.k
    if not is_constant(kernel.b) or not isinstance(count := volume(axes), int):
        return False
    memories = {access.src[0] for access in accesses_in([kernel.b])}
    stored = sum(memory.arg.size * memory.dtype.itemsize for memory in memories)
    vectors = max_volume(kernel.batch) * upper(columns.vectors)
    padded = vectors * words.width * (max_volume(kernel.k) + words.width)
    narrow = max(count, padded / _MOST_PADDING) * words.dtype.itemsize < 1.5 * stored
    return narrow and max_volume(kernel.m) <= _FEW_ROWS


def _cheaper(*readings: Reading) -> Reading:
    return min(readings, key=lambda reading: reading.cycles)


def _cycles(operand: UOp, along: Ranges, words: Words) -> int:
    """To read and pack a vector of words."""
    return words.group * access_cycles([operand], along) + 1


def _along_depth(operand: UOp, k: Ranges, words: Words) -> Reading:
    last = max_volume(k[-1:])
    padding = math.ceil(last / words.width) * words.width / last
    by_run = Reading(_cycles(operand, k[-1:] + words.along, words) * padding, Way.BY_RUN)
    if len(k) == 1 or not isinstance(volume(k[1:]), int):
        return by_run
    return _cheaper(by_run, Reading(_cycles(operand, k + words.along, words), Way.FLAT))


def _orders_of_depth(kernel: Contraction, width: int) -> Iterator[Contraction]:
    k = kernel.k
    cut = next((at for at in range(1, len(k) - 1) if max_volume(k[at:]) <= _MOST_TAPS), None)
    if cut is not None and isinstance(volume(k[cut:]), int):
        taps = UOp.range(volume(k[cut:]), k[-1].arg.number)  # a window's short ranges, as one
        yield _with_depth(kernel, (*k[:cut], taps), Point().at(k[cut:], taps))
    yield kernel
    for axis in _contiguous(k[:-1], [kernel.a, kernel.b], width):
        yield _channels_last(kernel, axis, width)


def _contiguous(ranges: Ranges, operands: list[UOp], width: int) -> list[UOp]:
    """Those of `ranges` that fill a vector, and along which some load has its elements in a row."""
    loads = accesses_in(operands)
    long = (axis for axis in ranges if isinstance(size := extent(axis), int) and size >= width)
    return [axis for axis in long if any(stride_of(each, [axis]) == 1 for each in loads)]


def _channels_last(kernel: Contraction, axis: UOp, width: int) -> Contraction:
    """Makes `axis` the last of k. A block then has all the taps for some of the channels, so that
    it uses up the cache lines of an operand that is stored the other way round."""
    taps, size = tuple(each for each in kernel.k if each is not axis), max_volume([axis])
    fitting = range(4 * width, DEEPEST_BLOCK // max_volume(taps) + 1, width)
    length = max((each for each in fitting if size % each == 0), default=size)
    if length == size:
        return dataclasses.replace(kernel, k=(*taps, axis))
    block, channel = UOp.range(size // length, _CHANNEL_BLOCK), UOp.range(length, _CHANNEL)
    point = Point().at([axis], block * length + channel)
    return _with_depth(kernel, (block, *taps, channel), point)


def _with_depth(kernel: Contraction, k: Ranges, point: Point) -> Contraction:
    a, b = UOp.sink(*point.all([kernel.a, kernel.b])).simplify().src
    return dataclasses.replace(kernel, k=k, a=a, b=b)
