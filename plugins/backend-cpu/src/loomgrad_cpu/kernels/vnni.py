"""The VNNI format: consecutive elements along k share a 32-bit word, as dot instructions need.

A low-precision GEMM then counts k in words, and is blocked and packed just as a 32-bit one is.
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
from loomgrad_cpu.dot_instructions import DotInstruction, instruction_for
from loomgrad_cpu.intrinsics import REINTERPRET
from loomgrad_cpu.kernels.microkernel import Microkernel

_WORD, _PART = 912, 913  # range numbers
_ZERO_WORD = 0x80808080  # a word of zeros, with 128 added to each


class WordFormat(NamedTuple):
    """The format of packed operands. With no dot instruction, a word is a single element."""

    dtype: DType
    width: int
    instruction: DotInstruction | None = None
    part: Ranges = ()  # the range over a word's elements
    along: Ranges = ()  # `part` again, if it continues the last range of k

    @property
    def vnni_factor(self) -> int:
        return max_volume(self.part)

    @property
    def amx_size(self) -> int:
        """The rows of A, and the steps of k, that one instruction takes: 1 except on AMX."""
        return self.instruction.amx_size if self.instruction else 1

    @property
    def is_shifted(self) -> bool:
        return self.instruction is not None and self.instruction.shifts_a

    @property
    def spare(self) -> int:
        """The registers for a product that a second instruction must add, and any ones for it."""
        if self.instruction is None:
            return 0
        return 2 if self.instruction.widened_by else int(not self.instruction.accumulates)

    @property
    def cycles(self) -> float:
        """The cycles to multiply a word by a vector of words. AMX is bound by the L2 cache."""
        if self.instruction and self.instruction.widened_by:
            return 1
        return 1 / 2 if self.amx_size == 1 else 2 / self.amx_size

    def of(self, operand: UOp, point: Point) -> UOp:
        """Packs `operand` at `point` into words, by a bitcast if the lanes run along `part`."""
        if self.instruction is None:
            return point(operand).cast(self.dtype)
        if self.part[0] in point.known:
            count = self.width * self.vnni_factor
            run = shuffle(elements := point(operand), elements, range(count), count)
            return UOp(Ops.INTRINSIC, self.dtype, (run,), Intrinsic(REINTERPRET, (self.width,)))
        parts = (point.at(self.part, at, TRUE)(operand) for at in range(self.vnni_factor))
        bits = 32 // self.vnni_factor
        shifted = (part.cast(self.dtype) << bits * at for at, part in enumerate(parts))
        return functools.reduce(operator.or_, shifted)

    def multiply_add(self, factor: UOp, vector: UOp, total: UOp) -> UOp:
        if self.instruction is None:
            return multiply_add(factor, vector, total)
        intrinsic = Intrinsic(self.instruction.intrinsic, (self.width,))
        return UOp(Ops.INTRINSIC, total.dtype, (total, factor, vector), intrinsic)


class VnniMicrokernel:
    """A microkernel on words. If A is shifted by 128, an extra row sums the s8s8 compensation."""

    def __init__(
        self, b: Builder, dtype: DType, words: WordFormat, rows: int, vectors: int
    ) -> None:
        self.words, self.rows = words, rows
        self.registers = Microkernel(b, dtype, words.width, rows + words.is_shifted, vectors)

    def add(self, factor_at: Callable[[int], UOp], vector_at: Callable[[int], UOp]) -> None:
        def factor(row: int) -> UOp:
            return factor_at(row) if row < self.rows else UOp.const(self.words.dtype, _ZERO_WORD)

        self.registers.add(factor, vector_at, self.words.multiply_add)

    def items(self) -> Iterator[tuple[tuple[int, int], UOp]]:
        sums = dict(self.registers.items())
        for (row, at), total in sums.items():
            if row < self.rows:
                yield ((row, at), total - sums[self.rows, at] if self.words.is_shifted else total)


def vnni_forms(kernel: Contraction, target: Target) -> Iterator[tuple[Contraction, WordFormat]]:
    """The contraction with k counted in words, once for each range of k that could be split.

    The last word is padded with zeros, and the operands give each element's bits. With no dot
    instruction, the contraction is unchanged.
    """
    width = target.vector_bytes // kernel.product.dtype.itemsize
    if (instruction := instruction_for(kernel, target)) is None:
        yield kernel, WordFormat(kernel.product.dtype, width)
        return
    part, bits = UOp.range(instruction.vnni_factor, _PART), unsigned_of(instruction.a)
    for axis in kernel.k:
        word = UOp.range(ceil_div(extent(axis), instruction.vnni_factor), _WORD)
        point = Point().at([axis], word * instruction.vnni_factor + part)
        narrow = point.all([kernel.a.cast(instruction.a), kernel.b.cast(instruction.b)])
        a, b = (point.inside.where(each.bitcast(bits), 0).simplify() for each in narrow)
        if instruction.shifts_a:
            a ^= 128
        k = tuple(word if each is axis else each for each in kernel.k)
        words = WordFormat(dtypes.uint32, width, instruction, (part,), (part,) * (word is k[-1]))
        yield dataclasses.replace(kernel, k=k, a=a, b=b), words
