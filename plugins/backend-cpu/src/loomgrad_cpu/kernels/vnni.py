"""A contraction over words, each of which holds the terms that a dot unit sums at once.

Its operands are then blocked and packed just as 32-bit numbers are.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

from loomgrad.backend import (
    TRUE,
    Builder,
    Contraction,
    DType,
    Intrinsic,
    Ops,
    Point,
    Ranges,
    Target,
    UOp,
    ceil_div,
    dtypes,
    extent,
    max_volume,
    multiply_add,
    shuffle,
    unsigned_of,
)
from loomgrad_cpu.dot_instructions import DotUnit, unit_for
from loomgrad_cpu.intrinsics import WORDS
from loomgrad_cpu.kernels.simd import RegisterTile

_WORD, _PART = 912, 913  # numbers for new ranges
_OFFSETS = 0x80808080  # a word of zeros, with 128 added to each


class Words(NamedTuple):
    """What operands are packed as. Without a unit, a word is one element in the product's dtype."""

    dtype: DType
    width: int
    unit: DotUnit | None = None
    part: Ranges = ()  # runs through a word's elements
    along: Ranges = ()  # `part` again, if it continues the last range of k

    @property
    def group(self) -> int:
        return max_volume(self.part)

    @property
    def side(self) -> int:
        """The rows of A, and the steps of k, that one instruction takes."""
        return self.unit.side if self.unit else 1

    @property
    def is_offset(self) -> bool:
        return self.unit is not None and self.unit.offsets_a

    @property
    def cycles(self) -> float:
        """To multiply a word by a vector of them. Matrices wait for the second-level cache."""
        return 1 / 2 if self.side == 1 else 2 / self.side

    def of(self, operand: UOp, point: Point) -> UOp:
        """Its words at a point. If that has `part` in its lanes, the elements are in place."""
        if self.unit is None:
            return point(operand).cast(self.dtype)
        if self.part[0] in point.known:
            count = self.width * self.group
            run = shuffle(elements := point(operand), elements, range(count), count)
            return UOp(Ops.INTRINSIC, self.dtype, (run,), Intrinsic(WORDS, (self.width,)))
        parts = (point.at(self.part, at, TRUE)(operand) for at in range(self.group))
        shifted = (part.cast(self.dtype) << 32 // self.group * at for at, part in enumerate(parts))
        return functools.reduce(operator.or_, shifted)

    def multiply_add(self, factor: UOp, vector: UOp, total: UOp) -> UOp:
        if self.unit is None:
            return multiply_add(factor, vector, total)
        instruction = Intrinsic(self.unit.intrinsic, (self.width,))
        return UOp(Ops.INTRINSIC, total.dtype, (total, factor, vector), instruction)


class WordTile:
    """A RegisterTile of words. If A is offset, one more row, of zeros, sums what that adds."""

    def __init__(self, b: Builder, dtype: DType, words: Words, rows: int, vectors: int) -> None:
        self.words, self.rows = words, rows
        self.registers = RegisterTile(b, dtype, words.width, rows + words.is_offset, vectors)

    def add(self, factor_at: Callable[[int], UOp], vector_at: Callable[[int], UOp]) -> None:
        def factor(row: int) -> UOp:
            return factor_at(row) if row < self.rows else UOp.const(self.words.dtype, _OFFSETS)

        self.registers.add(factor, vector_at, self.words.multiply_add)

    def items(self) -> Iterator[tuple[tuple[int, int], UOp]]:
        sums = dict(self.registers.items())
        for (row, at), total in sums.items():
            if row < self.rows:
                yield (row, at), total - sums[self.rows, at] if self.words.is_offset else total


def in_words(kernel: Contraction, target: Target) -> Iterator[tuple[Contraction, Words]]:
    """With a unit, each range of k in turn is cut into words, and zeros fill the last of them.

    The operands then give an element's bits.
    """
    width = target.vector_bytes // kernel.product.dtype.itemsize
    if (unit := unit_for(kernel, target)) is None:
        yield kernel, Words(kernel.product.dtype, width)
        return
    part, bits = UOp.range(unit.group, _PART), unsigned_of(unit.a)
    for axis in kernel.k:
        word = UOp.range(ceil_div(extent(axis), unit.group), _WORD)
        point = Point().at([axis], word * unit.group + part)
        narrow = point.all([kernel.a.cast(unit.a), kernel.b.cast(unit.b)])
        a, b = (point.inside.where(each.bitcast(bits), 0).simplify() for each in narrow)
        if unit.offsets_a:
            a ^= 128
        k = tuple(word if each is axis else each for each in kernel.k)
        words = Words(dtypes.uint32, width, unit, (part,), (part,) * (word is k[-1]))
        yield dataclasses.replace(kernel, k=k, a=a, b=b), words
