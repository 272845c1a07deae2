"""GEMM planning: the order of k, which operand is vectorised, and how each operand is packed."""

from __future__ import annotations

import dataclasses
import functools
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
    dtypes,
    extent,
    is_constant,
    max_volume,
    stride_of,
    upper,
    volume,
    volume_hint,
)
from loomgrad.kernels.simd import access_cycles, padding_factor, vector_count
from loomgrad_cpu.kernels.vnni import WordFormat, vnni_forms

MAX_KC = 800  # in 32-bit words: with more, too few columns of B would fit in the cache
_TRANSPOSE_CYCLES = 5
_UNRAVEL_CYCLES = 40  # to divide a row's number by a symbolic size, in packing and in the epilogue
_MAX_TAPS = 49
_MAX_PREPACKED_ROWS = 256  # past this, packing takes too little of the time to be worth a copy
_MAX_PADDING = 2  # a factor: a prepacked copy of small matrices would be mostly padding
_CHANNEL_BLOCK, _CHANNEL = 910, 911  # range numbers


@dataclass(frozen=True)
class ColumnVectors:
    """How n is cut into vectors: `inner` is flattened and padded, for each point of `outer`.

    If `interleaved`, consecutive vectors step through `outer` first.
    """

    outer: Ranges
    inner: Ranges
    width: int
    interleaved: bool = False

    @property
    def vectors(self) -> Size:
        return volume(self.outer) * vector_count(self.inner, self.width)

    @property
    def mean_vectors(self) -> float:
        length = volume_hint(self.inner) * padding_factor(volume(self.inner), self.width)
        return volume_hint(self.outer) * round(length / self.width, 6)

    def at(self, point: Point, vector: UOp, lane: Size, exists: UOp) -> Point:
        """The point at a lane of a vector. `exists` is false for a vector that is only padding."""
        per_run = vector_count(self.inner, self.width)
        run, number = vector.floordiv(per_run), vector.floormod(per_run)
        if not self.outer:
            number = vector
        elif self.interleaved:
            run, number = vector.floormod(volume(self.outer)), vector.floordiv(volume(self.outer))
        within = number * self.width + lane
        point = point.at(self.outer, run, exists)
        return point.at(self.inner, within, exists & (within < as_index(volume(self.inner))))


class PackMode(Enum):
    """The axis along which an operand's loads are vectorised while it is packed."""

    IN_PLACE = auto()  # it is not packed at all
    ALONG_MN = auto()  # along m for A, or n for B
    ALONG_LAST_K = auto()  # along the last range of k
    ALONG_FLAT_K = auto()  # along all of k, flattened


class Packing(NamedTuple):
    cycles: float  # for each vector
    mode: PackMode


class GemmPlan(NamedTuple):
    """`kernel.b` is the vectorised operand, and `kernel.k` counts words."""

    cycles: float
    kernel: Contraction
    words: WordFormat
    columns: ColumnVectors
    a: Packing
    b: Packing
    prepacked: bool  # whether B is constant, and packed once by a function of its own


def plan_gemm(kernel: Contraction, target: Target) -> GemmPlan:
    options: list[GemmPlan] = []
    along_k = functools.cache(_along_k)
    for each in _k_orders(kernel, target.vector_bytes // kernel.product.dtype.itemsize):
        swapped = dataclasses.replace(each, m=each.n, n=each.m, a=each.b, b=each.a)
        for grouped, words in (*vnni_forms(each, target), *vnni_forms(swapped, target)):
            a, b = (along_k(operand, grouped.k, words) for operand in (grouped.a, grouped.b))
            options += _column_choices(grouped, words, a, b)
    return min(options, key=lambda option: option.cycles)


def _column_choices(
    kernel: Contraction, words: WordFormat, a_along_k: Packing, b_along_k: Packing
) -> Iterator[GemmPlan]:
    m, k, width = volume_hint(kernel.m), volume_hint(kernel.k), words.width
    a = _cheaper(a_along_k, Packing(3 * _cycles(kernel.a, kernel.m, words), PackMode.ALONG_MN))
    is_plain = kernel.a.op is Ops.LOAD and kernel.a.src[2] is TRUE and len(kernel.k) == 1
    if is_plain and kernel.a.dtype is words.dtype and stride_of(kernel.a, kernel.k) == 1:
        a = Packing(1, PackMode.IN_PLACE)
    transposed = Packing(b_along_k.cycles * (1 + _TRANSPOSE_CYCLES / 2), b_along_k.mode)
    n, divisions = kernel.n, sum(isinstance(extent(axis), UOp) for axis in kernel.m[1:])
    choices = [ColumnVectors(n[:cut], n[cut:], width) for cut in range(len(n))]
    for axis in _contiguous(n[:-1], [kernel.b], width):  # channels, before a window's taps
        outer = tuple(each for each in n if each is not axis)
        choices.append(ColumnVectors(outer, (axis,), width, interleaved=True))
    for columns in choices:
        if isinstance(volume(columns.inner[1:]), int):
            along_n = Packing(_cycles(kernel.b, columns.inner, words), PackMode.ALONG_MN)
            b = _cheaper(along_n, transposed)
            epilogue = access_cycles(kernel.stores, columns.inner)
            prepacked = _should_prepack(kernel, words, columns)
            each_vector = k * (m * words.cycles + (0 if prepacked else b.cycles)) + m * epilogue
            cycles = columns.mean_vectors * each_vector + m * k * a.cycles / width
            cycles += m * divisions * _UNRAVEL_CYCLES
            yield GemmPlan(cycles, kernel, words, columns, a, b, prepacked)


def _should_prepack(kernel: Contraction, words: WordFormat, columns: ColumnVectors) -> bool:
    """Whether to pack B once, ahead of time. It must be constant, and its copy not much larger.

    A larger copy would take longer to read than the weights take to pack.
    """
    axes = kernel.batch + kernel.n + kernel.k
    if not is_constant(kernel.b) or not isinstance(count := volume(axes), int):
        return False
    memories = {access.src[0] for access in accesses_in([kernel.b])}
    stored = sum(memory.arg.size * memory.dtype.itemsize for memory in memories)
    vectors = max_volume(kernel.batch) * upper(columns.vectors)
    padded = vectors * words.width * (max_volume(kernel.k) + words.width)
    # Bytes that are widened to pairs of int16 take longer to pack than their copy takes to read.
    growth = 2.5 if words.instruction and words.instruction.a is dtypes.int16 else 1.5
    narrow = max(count, padded / _MAX_PADDING) * words.dtype.itemsize < growth * stored
    return narrow and volume_hint(kernel.m) <= _MAX_PREPACKED_ROWS


def _cheaper(*packings: Packing) -> Packing:
    return min(packings, key=lambda packing: packing.cycles)


def _cycles(operand: UOp, along: Ranges, words: WordFormat) -> int:
    """The cycles to read and pack a vector of words."""
    return words.vnni_factor * access_cycles([operand], along) + 1


def _along_k(operand: UOp, k: Ranges, words: WordFormat) -> Packing:
    padding = padding_factor(volume(k[-1:]), words.width)
    by_run = Packing(_cycles(operand, k[-1:] + words.along, words) * padding, PackMode.ALONG_LAST_K)
    if len(k) == 1 or not isinstance(volume(k[1:]), int):
        return by_run
    flat = Packing(_cycles(operand, k + words.along, words), PackMode.ALONG_FLAT_K)
    return _cheaper(by_run, flat)


def _k_orders(kernel: Contraction, width: int) -> Iterator[Contraction]:
    k = kernel.k
    cut = next((at for at in range(1, len(k) - 1) if max_volume(k[at:]) <= _MAX_TAPS), None)
    if cut is not None and isinstance(volume(k[cut:]), int):
        taps = UOp.range(volume(k[cut:]), k[-1].arg.number)  # a window's short ranges, as one
        yield _with_k(kernel, (*k[:cut], taps), Point().at(k[cut:], taps))
    yield kernel
    for axis in _contiguous(k[:-1], [kernel.a, kernel.b], width):
        yield _channels_last(kernel, axis, width)


def _contiguous(ranges: Ranges, operands: list[UOp], width: int) -> list[UOp]:
    """The `ranges` that are at least a vector long, and along which some load is contiguous."""
    loads = accesses_in(operands)
    long = (axis for axis in ranges if isinstance(size := extent(axis), int) and size >= width)
    return [axis for axis in long if any(stride_of(each, [axis]) == 1 for each in loads)]


def _channels_last(kernel: Contraction, axis: UOp, width: int) -> Contraction:
    """Makes `axis` the last range of k, blocked so that a block has all taps of some channels.

    A block then uses whole cache lines even of an operand that is stored with its taps last.
    """
    taps, size = tuple(each for each in kernel.k if each is not axis), max_volume([axis])
    fitting = range(4 * width, MAX_KC // volume_hint(taps) + 1, width)
    length = max((each for each in fitting if size % each == 0), default=size)
    if length == size:
        return dataclasses.replace(kernel, k=(*taps, axis))
    block, channel = UOp.range(size // length, _CHANNEL_BLOCK), UOp.range(length, _CHANNEL)
    point = Point().at([axis], block * length + channel)
    return _with_k(kernel, (block, *taps, channel), point)


def _with_k(kernel: Contraction, k: Ranges, point: Point) -> Contraction:
    a, b = UOp.sink(*point.all([kernel.a, kernel.b])).simplify().src
    return dataclasses.replace(kernel, k=k, a=a, b=b)
